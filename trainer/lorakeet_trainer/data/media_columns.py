"""This module tells a column of images, audio or video from one that only has such a name."""

import re

from lorakeet.base import Json
from lorakeet_trainer.data.content import MEDIA
from lorakeet_trainer.data.image_sources import IMAGE_NAMES
from lorakeet_trainer.data.unused import has_value
from lorakeet_trainer.data.values import as_number, key_name

_FILE = re.compile(r"[\[{].*|data:.*|\w+://.*|.*\.[A-Za-z][A-Za-z0-9]{1,3}|\S{100,}", re.DOTALL)
_PLACEHOLDER = re.compile(r"<(image|img|video|audio)")


def holds_media(name: str, row: Json) -> bool:
    """Returns whether a column has the images, sound or video that a row's answer is about."""
    value = row[name]
    if key_name(name) not in MEDIA or not has_value(value):
        return False
    # A text that is no file, address or encoded data may be a caption, or the name of a container image.
    return as_number(value) is None and (_is_like_file(value) or bool(_PLACEHOLDER.search(str(row))))


def _is_like_file(value: object) -> bool:
    return not isinstance(value, str) or bool(_FILE.fullmatch(value.strip()))


def without_images(row: Json) -> Json:
    """Returns the row without its columns of image files, which hold neither a prompt nor an answer."""
    files = [name for name in image_columns(row, list(row)) if _is_like_file(row[name])]
    return {name: value for name, value in row.items() if name not in files}


def image_columns(row: Json, names: list[str]) -> list[str]:
    """Returns those of the columns that hold images by their name and their value, with the one to read first."""
    found = [name for name in names if key_name(name) in IMAGE_NAMES and holds_media(name, row)]
    if len(found) > 1:
        found.sort(key=lambda name: (not _is_like_file(row[name]), IMAGE_NAMES.index(key_name(name))))
    return found
