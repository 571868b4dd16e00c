"""This module decodes an image file to what a viewer shows: its first frame, upright, in RGB, on white."""

import io
import threading
import warnings
from contextlib import nullcontext, suppress

import numpy as np
import PIL.features
import PIL.Image
from PIL.ExifTags import Base
from PIL.Image import DecompressionBombError, DecompressionBombWarning, Transpose

from lorakeet_trainer.data.errors import BadRow

MAX_PIXELS = 100_000_000
MAX_BYTES = 64 << 20
TOO_MANY_BYTES = "the image's file is over the limit of 64 MiB; scale it down, or save it as JPEG"
_TOO_MANY_PIXELS = "the image is over the limit of 100 million pixels; scale it down"
# Pillow reads many more formats, and for some of them, such as EPS, it runs another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", *(["AVIF"] if "avif" in PIL.features.get_supported() else []))
# These undo each EXIF orientation. From 5 on, the width and the height change places.
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_LARGE_PIXELS = 8_000_000
_one_large_image = threading.Lock()  # Threads that each held a large image could fill the memory.

# The limit here takes the place of Pillow's, which warns a little below it.
warnings.filterwarnings("ignore", category=DecompressionBombWarning)


def checked_size(content: bytes) -> tuple[int, int]:
    """Decodes a file to its end and returns its upright width and height, or raises BadRow."""
    if len(content) > MAX_BYTES:
        raise BadRow(TOO_MANY_BYTES)
    try:
        with _open(content) as picture:
            width, height = picture.size
            if width * height > MAX_PIXELS:
                raise BadRow(_TOO_MANY_PIXELS)
            picture.draft(None, (1, 1))  # A JPEG is still read to its end, and is only made at an eighth of its size.
            with _one_large_image if picture.width * picture.height > _LARGE_PIXELS else nullcontext():
                picture.load()
                _in_rgb(picture.crop((0, 0, 1, 1)))
                orientation = _orientation(picture)
                picture.close()
    except BadRow:
        raise
    except (DecompressionBombError, DecompressionBombWarning):
        raise BadRow(_TOO_MANY_PIXELS) from None
    except PIL.UnidentifiedImageError:
        cause = "is in no format that is read, or its start is damaged" if content else "is empty"
        raise BadRow(f"the image's file {cause}; save it as one of {', '.join(_FORMATS)}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many classes for a damaged file.
        raise BadRow(f"the image is damaged or cut short ({str(error)[:100]}); copy or export it again") from None
    return (height, width) if orientation >= 5 else (width, height)


def decoded(content: bytes, size: tuple[int, int]) -> PIL.Image.Image:
    """Returns the pixels of a file that has been checked, scaled to a size."""
    picture = _open(content)
    picture.load()
    turn = _UPRIGHT.get(_orientation(picture))
    pixels = _in_rgb(picture if turn is None else picture.transpose(turn)).resize(size, PIL.Image.Resampling.BICUBIC)
    pixels.info = {}  # A processor that found the orientation here would turn the image again.
    return pixels


def _open(content: bytes) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(content), formats=_FORMATS)


def _orientation(picture: PIL.Image.Image) -> int:
    """Returns the EXIF orientation that is left to undo once the picture is loaded. Damaged EXIF data has none."""
    with suppress(Exception):
        if (orientation := picture.getexif().get(Base.Orientation)) in _UPRIGHT:
            return int(orientation)
    return 1


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _in_eight_bits(picture)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _in_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scales deep greys, which Pillow would clip at 255."""
    values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0)
    white = 65535.0
    if not picture.mode.startswith("I;16"):
        # Such a file does not say which value is white, so it is the least usual one that clips nothing.
        brightest = float(values.max())
        white = next((usual for usual in (1.0, 255.0, white) if brightest <= usual), brightest)
    if "transparency" in picture.info:
        values[values == picture.info["transparency"]] = white
    return PIL.Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
