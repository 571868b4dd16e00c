"""This module reads the values by which a row gives its images: paths, addresses, bytes and encoded bytes."""

import base64
import binascii
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from lorakeet.base import Json
from lorakeet.uris import split_query
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.unused import Unused, has_value
from lorakeet_trainer.data.values import Keys, key_name, parse_cell

# Columns and keys of these names hold images. Of several such columns, the first here is read.
IMAGE_NAMES = ("images", "image", "img", "imagepaths", "imagepath", "imagefile", "imageurls", "imageurl", "inputimage")
_ENCODED_KEYS = ("bytes", "base64", "data")
_PLACE_KEYS = (
    *("image", "imageurl", "inputimage", "source", "inlinedata", "filedata", "s3location"),
    *("url", "uri", "fileuri", "path", "imagepath", "imagefile", "filename", "src", "value"),
)
_FIX = "give the image's path, its URL, a data URL or its file's bytes"
_DATA_URL = re.compile(r"\s*data:([\w.+-]+/[\w.+-]+)?([^,]{0,200}),", re.IGNORECASE)
_DATA_URL_INSIDE = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=-]*", re.ASCII)
_BASE64 = re.compile(r"[\w+/\r\n-]{24,}+=*\s*", re.ASCII)
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM....\0{4}|II[*+]\0|MM\0[*+]|....ftyp", re.DOTALL)
_OTHER_MEDIA = re.compile(
    r"(?P<audio>^audio/|\.(wav|mp3|flac|ogg|m4a|aac|opus)$)|(?P<video>^video/|\.(mp4|mov|mkv|avi|webm|mpe?g|m4v)$)",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Source:
    """A source is an image as its row gives it, before it is fetched and decoded."""

    location: str  # This is a path or a URI. Beside `content` it is only a name, and may be empty.
    content: bytes | None = field(default=None, repr=False)

    @property
    def shown(self) -> str:
        """Returns the location as messages may show it."""
        return _without_secrets(self.location)[:300]


def _without_secrets(location: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", split_query(location)[0])


def starts_as_image(content: object) -> bool:
    return isinstance(content, bytes) and bool(_SIGNATURE.match(content))


def not_trainable(what: str, medium: str) -> BadRow:
    """Returns the error for audio or video."""
    return BadRow(f"{what} has {medium}, and only text and images can be trained on; remove it, or leave the row out")


def sources_in(value: Any, what: str, unused: Unused) -> list[Source]:
    """Returns the images of a column or a key, which holds one, a list of them or none. `what` names it in errors."""
    value = _parsed(value)
    found = (source_of(item, what, unused) for item in (value if isinstance(value, list) else [value]))
    return [source for source in found if source]


def source_of(value: Any, what: str, unused: Unused) -> Source | None:
    """Returns the one image that a value gives, or None for an empty value."""
    if not has_value(value):
        return None
    if isinstance(value, bytes):
        return Source("", value)
    if isinstance(value, str):
        return _of_text(value.strip(), what)
    if not isinstance(value, dict):
        found = "a list" if isinstance(value, list) else "a number"
        raise BadRow(f"{what} holds {found} where an image belongs; {_FIX}")
    keys = Keys(value)
    source = take_source(keys, what, unused)
    if not source and (others := [name for name, item in value.items() if has_value(item)]):
        raise BadRow(f"{what} holds an object with {', '.join(map(repr, others[:10]))} where an image belongs; {_FIX}")
    unused.keys(keys.rest(), "an image")
    return source


def take_source(keys: Keys, what: str, unused: Unused) -> Source | None:
    """Takes an image out of an object, as `datasets`, OpenAI, Anthropic, Vertex or Bedrock writes it."""
    _refuse_other_media(str(keys.take("mimetype", "mediatype")), what)
    # The file itself says what its format is.
    keys.take("type")
    keys.take("format")
    if keys.rest().get("detail") == "auto":
        keys.take("detail")
    if has_value(keys.take("fileid")):
        raise BadRow(f"{what} names an image by the id of a file that was uploaded elsewhere; {_FIX}")
    encoded = keys.take(*_ENCODED_KEYS)
    if not has_value(encoded):
        return source_of(keys.take(*_PLACE_KEYS), what, unused)
    name = str(keys.take("path", "filename") or "")
    _refuse_other_media(name, what)
    if isinstance(encoded, str) and not _DATA_URL.match(encoded):
        return Source(name, _from_base64(encoded, what))
    source = source_of(encoded, what, unused)
    return source and Source(name or source.location, source.content)


def _parsed(value: Any) -> Any:
    """Returns the list or the object that a table's cell spells, and any other value as it is."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        with suppress(BadRow):  # A file's name may start with a bracket too.
            return parse_cell(value)
    return value


def _of_text(text: str, what: str) -> Source:
    if url := _DATA_URL.match(text):
        _refuse_other_media(url[1] or "", what)
        body = text[url.end() :]
        return Source("", _from_base64(body, what) if "base64" in url[2].lower() else unquote_to_bytes(body))
    if _is_encoded_image(text):
        return Source("", _from_base64(text, what))
    if not text.startswith(("audio/", "video/")):  # Here these are folders, and not media types.
        _refuse_other_media(split_query(text)[0], what)
    return Source(text)


def _refuse_other_media(name: str, what: str) -> None:
    """Refuses the media type or the file name of audio or video."""
    if found := _OTHER_MEDIA.search(name[-300:]):
        raise not_trainable(what, str(found.lastgroup))


def _from_base64(text: str, what: str) -> bytes:
    try:
        plain = b"".join((unquote_to_bytes(text) if "%" in text else text.encode("ascii")).split())
        return base64.b64decode(plain + b"=" * (-len(plain) % 4), b"-_", validate=True)
    except (binascii.Error, UnicodeError):
        raise BadRow(f"{what} holds an image that is not valid base64; encode the file again") from None


def _is_encoded_image(text: str) -> bool:
    """Returns whether a text is base64 that starts as an image file does, which no path is by chance."""
    start = text[:24]
    is_base64 = re.fullmatch(r"[\w+/-]{24}", start, re.ASCII)
    return bool(is_base64 and _SIGNATURE.match(base64.urlsafe_b64decode(start)) and _BASE64.fullmatch(text))


def without_image_data(row: Json, sources: list[Source]) -> Json:
    """Returns a row as it may be stored: with no image's bytes, and no query in an image's address."""
    locations = {source.location for source in sources}

    def cleaned(value: Any, holds_images: bool) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item, holds_images or key_name(key) in IMAGE_NAMES) for key, item in value.items()}
        if isinstance(value, list):
            return [cleaned(item, holds_images) for item in value]
        if not isinstance(value, str):
            return None if isinstance(value, bytes) else value
        if _DATA_URL.match(value) or _is_encoded_image(value.strip()):
            return None
        if (cell := _parsed(value)) is not value:
            clean = cleaned(cell, holds_images)
            return value if clean == cell else json.dumps(clean, ensure_ascii=False)
        return (
            _without_secrets(value) if holds_images or value.strip() in locations else _DATA_URL_INSIDE.sub("", value)
        )

    return cleaned(row, False)
