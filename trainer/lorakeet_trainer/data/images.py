"""This module defines an image as the trainer holds it: the bytes of its file, which are decoded on each use."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import PIL.Image

from lorakeet_trainer.data.decoding import checked_size, decoded

# In a message's content, this stands where an image goes. Unicode keeps it for such use inside a program.
IMAGE = "\ufdd0"


class Region(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


@dataclass(eq=False)
class Image:
    """An image file that is known to decode."""

    content: bytes | Region
    """These are the file's bytes, or where they are stored."""
    digest: str
    size: tuple[int, int]
    """The width and height that the model's processor gets: upright, and within `images.maxPixels`."""

    @classmethod
    def of(cls, content: bytes, max_pixels: int | None = None) -> Self:
        """Decodes a file to its end, or raises BadRow."""
        width, height = checked_size(content)
        most = max_pixels or width * height
        scale = min(1, math.sqrt(most / (width * height)))
        size = min(max(1, int(width * scale)), most), min(max(1, int(height * scale)), most)
        return cls(content, hashlib.sha256(content).hexdigest(), size)

    @property
    def key(self) -> str:
        """Returns a name that two images share only if they have the same pixels."""
        return f"{self.digest}-{self.size[0]}x{self.size[1]}"

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read()

    def pixels(self) -> PIL.Image.Image:
        """Returns the image in RGB, at its `size`."""
        return decoded(self.read(), self.size)
