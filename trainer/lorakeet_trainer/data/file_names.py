"""This module says what a file's name implies: its format, whether it is data at all, and which globs it matches."""

import fnmatch
import re
from pathlib import PurePosixPath

from lorakeet.data import Format

EXTENSIONS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".txt": "text",
    ".md": "document",
    ".markdown": "document",
}
_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
_IMAGE = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.|__|_SUCCESS(/|$))")
_METADATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|markdown|txt|rst))?|requirements\.txt|dataset_(infos?|dict)\.json"
    r"|thumbs\.db|desktop\.ini|~\$.*"
)


def uncompressed(path: str) -> str:
    """Returns the name without the ending that a compressor adds."""
    return _COMPRESSION.sub("", path)


def format_of(path: str) -> Format | None:
    """Returns the format that a file's name implies, if it implies one."""
    return EXTENSIONS.get(PurePosixPath(uncompressed(path).lower()).suffix)


def is_image(path: str) -> bool:
    """Returns whether a file has the name of an image, which rows may name and which holds no rows."""
    return bool(_IMAGE.search(path))


def base_name(path: str) -> str:
    """Returns the file's name in lower case, without its folders."""
    return path.rpartition("/")[2].lower()


def is_hidden(path: str) -> bool:
    """Returns whether the file, or a folder that it is in, has a name that tools use for their own files."""
    return bool(_HIDDEN.search(path))


def is_metadata(path: str) -> bool:
    """Returns whether files of this name describe a folder's data, and hold none of it."""
    return bool(_METADATA.fullmatch(base_name(path)))


def matches(pattern: str, path: str) -> bool:
    """Returns whether a path matches a glob, in which `*` stays inside a name and `**` crosses folders."""

    def match(wanted: list[str], parts: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted and not parts
        if wanted[0] == "**":
            return len(wanted) == 1 or any(match(wanted[1:], parts[skip:]) for skip in range(len(parts)))
        return fnmatch.fnmatchcase(parts[0], wanted[0]) and match(wanted[1:], parts[1:])

    return match(pattern.split("/"), path.split("/"))
