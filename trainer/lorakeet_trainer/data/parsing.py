"""This module streams the rows of one data set as parsed rows, and holds the rules that span several rows."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.job import Spec
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.image_loading import Loader, Row
from lorakeet_trainer.data.image_places import ReadImage
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.preference_rows import PairReader, VerdictReader
from lorakeet_trainer.data.prompt_rows import PromptReader, is_named_by_rewards
from lorakeet_trainer.data.rows import raw_rows
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.data.sources import DataFile
from lorakeet_trainer.data.stray_markers import StrayMarkers


class Parsing:
    """One pass over a data set. Its counts are complete once `rows` has ended."""

    def __init__(
        self, spec: Spec, dataset: Dataset, blindness: str | None, files: set[str], notify: Callable[[str, str], None]
    ) -> None:
        """`blindness` says why the model takes no images, if it takes none. The files that are read go to `files`."""
        self._spec = spec
        self._dataset = dataset
        self._blindness = blindness
        self._files = files
        self._notify = notify
        self.left_out = 0  # These rows did not pass `where`.
        self.reader = self._new_reader()
        self.reader.blindness = blindness

    def _new_reader(self) -> RowReader:
        spec = self._spec
        if spec.grpo:
            return PromptReader(self._dataset, self._notify, partial(is_named_by_rewards, spec.grpo))
        return (PairReader if spec.dpo else VerdictReader if spec.kto else RowReader)(self._dataset, self._notify)

    def rows(self) -> Generator[tuple[str, Json, ParsedRow | BadRow]]:
        """Yields each row's file and line, its columns, and what it was parsed to or why it cannot be."""
        with closing(self._parsed()) as rows:
            yield from Loader(self._dataset.images).rows(rows)

    def _parsed(self) -> Generator[tuple[Row, ReadImage]]:
        """Yields the same before any image is opened, each with what reads the images of its file."""
        structured = False
        files: list[DataFile] = []
        strays = StrayMarkers(self._dataset, self._notify)
        is_header = self.reader.is_header
        rows = raw_rows(self._dataset, self._spec.output, is_header, self._files, self._notify, files.append)
        try:
            for where, row in itertools.islice(self._kept(rows), self._dataset.limit):
                read_image = files[-1].read_image
                try:
                    if isinstance(row, BadRow):
                        raise row
                    parsed = self.reader.read(row)
                    # A row with a misspelt key would otherwise be trained on its `text` column, unnoticed.
                    if parsed.kind == "text" and structured and len(row) > 1:
                        raise BadRow(f"the rows before have answers, and this one has only {', '.join(map(repr, row))}")
                    earlier = None if self._blindness else strays.check(where, parsed)
                except BadRow as error:
                    yield (where, {}, error), read_image
                else:
                    if earlier:
                        yield (earlier, {}, strays.error()), read_image
                    structured |= parsed.kind != "text"
                    yield (where, row, parsed), read_image
        finally:
            rows.close()
            self.reader.report()  # A preview stops early, and still warns of the rows that it has read.
            strays.report()

    def _kept(self, rows: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Yields the rows that pass `where`. One for which it cannot be evaluated comes as its BadRow."""
        for where, row in rows:
            try:
                if self.reader.keeps(row):
                    yield where, row
                else:
                    self.left_out += 1
            except BadRow as error:
                yield where, error
