"""This module defines an image as the trainer holds it: the bytes of its file, which are decoded on each use."""

import hashlib
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import PIL.Image
import PIL.ImageOps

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
        width, height = _upright(content).size
        scale = min(1, math.sqrt((max_pixels or math.inf) / (width * height)))
        size = max(1, int(width * scale)), max(1, int(height * scale))
        return cls(content, hashlib.sha256(content).hexdigest(), size)

    @property
    def key(self) -> str:
        """Returns a name that two images share only if they have the same pixels."""
        return f"{self.digest}-{self.size[0]}x{self.size[1]}"

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read()

    def pixels(self) -> PIL.Image.Image:
        """Returns the image in RGB, at its `size`."""
        return _upright(self.read()).resize(self.size, PIL.Image.Resampling.BICUBIC)


def _upright(content: bytes) -> PIL.Image.Image:
    return PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content))).convert("RGB")
