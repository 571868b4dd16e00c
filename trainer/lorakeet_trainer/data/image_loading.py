"""This module fetches and decodes the images of a stream of rows in a few threads, and keeps the rows in order."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from lorakeet.base import Json
from lorakeet.data import Images
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.image_places import ReadImage, read_image
from lorakeet_trainer.data.image_sources import Source, without_image_data
from lorakeet_trainer.data.images import Image
from lorakeet_trainer.data.parsed_row import ParsedRow

Row = tuple[str, Json, ParsedRow | BadRow]

_THREADS = 8
_AHEAD_ROWS = 32
_AHEAD_BYTES = 32 << 20
_ASSUMED_BYTES = 2 << 20  # A file that has not arrived counts as this much.
_RECENT_IMAGES = 32
_RECENT_BYTES = 16 << 20


def load(source: Source, read: ReadImage, settings: Images) -> Image:
    """Fetches and decodes one image, or raises BadRow."""
    content = read_image(source.location, read, settings.fetch) if source.content is None else source.content
    return Image.of(content, settings.max_pixels)


def named(error: BadRow, source: Source, number: int) -> BadRow:
    """Returns an error with the name of its image, which is the row's image of that number, counting from 1."""
    return BadRow(f"{source.shown!r}: {error}" if source.location else f"image {number} of the row: {error}")


def with_loaded(parsed: ParsedRow, images: list[Image]) -> ParsedRow:
    """Returns the row with its images in place of their sources."""
    rejected = parsed.rejected and with_loaded(parsed.rejected, images)
    return replace(parsed, images=images, sources=[], rejected=rejected)


class _Loading(NamedTuple):
    source: Source
    image: Future[Image]

    @property
    def size(self) -> int:
        """Returns how many bytes it holds, or is expected to."""
        if self.source.content is not None:
            return len(self.source.content)
        if not self.image.done():
            return _ASSUMED_BYTES
        return 0 if self.image.exception() else len(self.image.result().read())


class Loader:
    """A loader serves one pass over a data set."""

    def __init__(self, settings: Images) -> None:
        self._settings = settings
        self._pool = ThreadPoolExecutor(_THREADS, "images")  # It starts no thread before the first image.
        self._recent: dict[tuple[Source, ReadImage], _Loading] = {}
        self._waiting: deque[tuple[Row, list[_Loading]]] = deque()

    def rows(self, rows: Iterator[tuple[Row, ReadImage]]) -> Generator[Row]:
        """Yields the rows with their images. Each comes with what reads the paths in its file."""
        waiting = self._waiting
        try:
            while True:
                try:
                    row, read = next(rows)
                except StopIteration:
                    break
                except Exception:
                    # The rows before a fault in the file come first, as they do where nothing is read ahead.
                    yield from self._all_waiting()
                    raise
                sources = row[2].sources if isinstance(row[2], ParsedRow) else []
                if not (sources or waiting):
                    yield row
                    continue
                if sources:
                    row = row[0], without_image_data(row[1], sources), row[2]
                waiting.append((row, [self._start(source, read) for source in sources]))
                while waiting and self._is_first_due():
                    yield self._first()
            yield from self._all_waiting()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _start(self, source: Source, read: ReadImage) -> _Loading:
        recent = self._recent
        loading = recent.pop((source, read), None)
        loading = loading or _Loading(source, self._pool.submit(load, source, read, self._settings))
        recent[source, read] = loading
        # The newest stays whatever its size, since the next row is the likeliest to have it again.
        while len(recent) > 1 and (
            len(recent) > _RECENT_IMAGES or sum(one.size for one in recent.values() if one.image.done()) > _RECENT_BYTES
        ):
            del recent[next(iter(recent))]
        return loading

    def _is_first_due(self) -> bool:
        """Returns whether the first row is ready, or no more rows may be read before it is."""
        if len(self._waiting) >= _AHEAD_ROWS or all(one.image.done() for one in self._waiting[0][1]):
            return True
        return sum(one.size for _, loadings in self._waiting for one in loadings) >= _AHEAD_BYTES

    def _all_waiting(self) -> Iterator[Row]:
        while self._waiting:
            yield self._first()

    def _first(self) -> Row:
        (where, columns, parsed), loadings = self._waiting.popleft()
        if isinstance(parsed, BadRow) or not loadings:
            return where, columns, parsed
        for number, one in enumerate(loadings, start=1):
            if isinstance(error := one.image.exception(), BadRow):
                return where, {}, named(error, one.source, number)
            if error:
                raise error
        return where, columns, with_loaded(parsed, [one.image.result() for one in loadings])
