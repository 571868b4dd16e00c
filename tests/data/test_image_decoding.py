"""An image file gives the pixels that a viewer shows, or an error that says why not."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.images import Image
from tests.support.pictures import noise, png, saved

FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]
WHITE = [255] * 3


def opened(content):
    return PIL.Image.open(io.BytesIO(content))


@pytest.mark.parametrize("form", FORMATS)
def test_a_whole_file_gives_pillows_pixels_and_a_cut_one_is_refused(form):
    content = saved(noise(70, 50), form)
    assert np.array_equal(Image.of(content, 3500).pixels(), opened(content).convert("RGB"))
    with pytest.raises(BadRow, match="damaged"):
        Image.of(content[: len(content) * 9 // 10])


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_an_image_is_turned_upright_once(form):
    for orientation in range(1, 9):
        exif = PIL.Image.Exif()
        exif[274] = orientation
        image = Image.of(content := saved(noise(24, 16), form, exif=exif))
        assert image.size == ((16, 24) if orientation > 4 else (24, 16))
        assert np.array_equal(PIL.ImageOps.exif_transpose(image.pixels()), PIL.ImageOps.exif_transpose(opened(content)))


def two_pixels(mode, first, second, form="PNG", **options):
    picture = PIL.Image.new(mode, (2, 1), first)
    picture.putpixel((1, 0), second)
    return saved(picture, form, **options)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (two_pixels("RGBA", (9, 9, 9, 0), (0, 0, 0, 128)), [WHITE, [127] * 3]),
        (two_pixels("LA", (9, 0), (9, 255)), [WHITE, [9] * 3]),
        (two_pixels("P", (1, 2, 3), (4, 5, 6), transparency=0), [WHITE, [4, 5, 6]]),
        (two_pixels("RGB", (1, 2, 3), (4, 5, 6), transparency=(1, 2, 3)), [WHITE, [4, 5, 6]]),
        (two_pixels("1", 1, 0), [WHITE, [0] * 3]),
        (two_pixels("I;16", 65535, 257 * 100), [WHITE, [100] * 3]),
        (two_pixels("I;16", 7, 257 * 100, transparency=7), [WHITE, [100] * 3]),
        (two_pixels("F", 1.0, 0.2, "TIFF"), [WHITE, [51] * 3]),
        (two_pixels("CMYK", (0, 0, 0, 0), (0, 255, 255, 0), "TIFF"), [WHITE, [255, 0, 0]]),
        (two_pixels("L", 255, 9, "GIF", save_all=True, append_images=[noise(2, 1)]), [WHITE, [9] * 3]),
    ],
    ids=lambda value: opened(value).mode if isinstance(value, bytes) else "",
)
def test_every_mode_becomes_rgb_on_white(content, expected):
    assert np.asarray(Image.of(content).pixels()).tolist() == [expected]


def test_max_pixels_keeps_the_shape():
    assert Image.of(saved(noise(400, 100), "JPEG"), 1600).pixels().size == (80, 20)
    assert Image.of(saved(noise(5000, 1)), 1024).size == (1024, 1)


def claiming(side):
    """A file whose header alone is of a large image."""
    header = b"IHDR" + struct.pack(">II", side, side) + png(1)[24:29]
    return png(1)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(1)[33:]


def test_what_is_not_decoded():
    for content, cause in [
        (claiming(10_001), "100 million pixels"),
        (claiming(60_000), "100 million pixels"),
        (png(1) + bytes(64 << 20), "64 MiB"),
        (saved(noise(4, 4), "EPS"), "no format that is read"),
        (b"", "is empty"),
    ]:
        with pytest.raises(BadRow, match=cause):
            Image.of(content)
