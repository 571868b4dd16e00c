"""This module decides what `<image>` means in a row without images, which depends on the data set's other rows."""

from collections.abc import Callable

from lorakeet.data import Dataset
from lorakeet.uris import without_query
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.markers import MARKER, has_marker
from lorakeet_trainer.data.parsed_row import ParsedRow

_NO_IMAGE = f"the row has the marker {MARKER} and 0 images, while other rows have images; add its image, or remove it"


class StrayMarkers:
    """A marker is text in a data set that has no images, and a fault in one that has any."""

    def __init__(self, dataset: Dataset, notify: Callable[[str, str], None]) -> None:
        self._dataset = dataset
        self._notify = notify
        self._has_images = False
        self._first = ""  # This is where a marker was first taken for text.
        self._count = 0

    def check(self, where: str, parsed: ParsedRow) -> str | None:
        """Raises BadRow for a stray marker. At the first image, it returns where an earlier one was."""
        if parsed.sources:
            is_first = not self._has_images
            self._has_images = True
            # An earlier row cannot be skipped any more, so there it is left to the warning.
            return self._first if is_first and self._dataset.on_invalid == "fail" else None
        if has_marker(parsed):
            if self._has_images:
                raise self.error()
            self._first = self._first or where
            self._count += 1
        return None

    @staticmethod
    def error() -> BadRow:
        return BadRow(_NO_IMAGE)

    def report(self) -> None:
        """Warns of the markers that are trained as text."""
        if not self._count or (self._has_images and self._dataset.on_invalid == "fail"):
            return
        fix = "if a column holds their images, name it in `columns.images`"
        if self._has_images:
            fix = "they came before the first row with images, and are not skipped; add their images, or remove them"
        found = f"rows with {MARKER} and no image, where it is trained as text: {self._count}, first {self._first}"
        self._notify("ImageMarkerAsText", f"{without_query(self._dataset.uri)[-200:]}: {found}; {fix}")
