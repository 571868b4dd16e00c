"""This module stores a run's images with its tokens.

`images.bin` has the bytes of each different image's file, end to end. `<name>.images` has a record for each place where
a sequence of `<name>.tokens` shows one, in the order of the sequences.
"""

import sqlite3
from bisect import bisect_left, bisect_right
from pathlib import Path

import numpy as np

from lorakeet_trainer.data.images import Image, Region
from lorakeet_trainer.data.sequence import Placed
from lorakeet_trainer.storage.store import room_in

PACK = "images.bin"
_NUMBERS = ("sequence", "start", "end", "offset", "length", "width", "height")
_RECORD = np.dtype([*((name, "<i8") for name in _NUMBERS), ("sha256", "V32")])


class ImagePack:
    """Writes `images.bin`. Its index is on disk, so that its memory does not grow with the images."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / PACK
        self.count = 0
        self.size = 0
        self.tokens = 0  # Each image counts once here.
        self.repeats = False
        self._index = sqlite3.connect("")  # With no name, it is a temporary file.
        self._index.execute("CREATE TABLE images (sha256 BLOB PRIMARY KEY, at, length) WITHOUT ROWID")

    def add(self, sequence: int, placed: Placed) -> bytes:
        """Stores an image unless it is stored, and returns the record of its place.

        The image then reads its bytes from the pack, so that a row which is kept for scoring does not hold them.
        """
        image = placed.image
        digest = bytes.fromhex(image.digest)
        if found := self._index.execute("SELECT at, length FROM images WHERE sha256 = ?", [digest]).fetchone():
            self.repeats = True
        else:
            with room_in(self.path.parent), self.path.open("ab") as file:
                found = self.size, file.write(image.read())
            self._index.execute("INSERT INTO images VALUES (?, ?, ?)", [digest, *found])
            self.count += 1
            self.size += found[1]
            self.tokens += placed.end - placed.start
        image.content = Region(self.path, *found)
        return np.array((sequence, placed.start, placed.end, *found, *image.size, digest), _RECORD).tobytes()

    def close(self) -> None:
        self._index.close()


class PlacedImages:
    """Reads `<name>.images`, which tokens without images do not have."""

    def __init__(self, path: Path) -> None:
        self._pack = path.with_name(PACK)
        self._records = np.memmap(path, _RECORD, mode="r") if path.exists() else np.zeros(0, _RECORD)
        self._sequences = self._records["sequence"]

    def of(self, sequence: int) -> tuple[Placed, ...]:
        first, last = (search(self._sequences, sequence) for search in (bisect_left, bisect_right))
        return tuple(
            Placed(Image(Region(self._pack, offset, length), digest.hex(), (width, height)), start, end)
            for _, start, end, offset, length, width, height, digest in self._records[first:last].tolist()
        )
