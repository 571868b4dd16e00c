"""This module reads the values in rows. Numbers keep their spelling, and size and nesting have limits."""

import json
from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadFile, BadRow

MAX_ROW_CHARACTERS = 8 << 20
MAX_DEPTH = 64
TOO_LARGE = "the row is over the limit of 8 Mi characters; split it into several rows"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep; flatten it"


class TypedFloat(float):
    """This number prints as it was typed, so that the answer 1.10 is not trained as 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


# pandas writes NaN for a missing value.
DECODER = json.JSONDecoder(parse_float=TypedFloat, parse_constant=lambda _: None)


def parse_json(text: str) -> Any:
    """Parses a row or a cell, or raises BadRow."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except ValueError:
        raise BadRow("a number has too many digits; put it in quotes") from None
    check_depth(value, text)
    return value


def check_depth(value: Any, source: str) -> None:
    """Raises BadRow if a value is nested too deeply. A source with few brackets spares the walk."""
    if source.count("[") + source.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)


def check_utf8(text: str, line: int) -> None:
    """Raises BadFile, with its line, for a byte that is not UTF-8. Files are opened with `surrogateescape` for this."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise BadFile(line, "not UTF-8 text; save the file as UTF-8 (in Excel: CSV UTF-8)") from None


def as_text(value: Any, what: str) -> str:
    """Returns a single value as the text that its file has. `what` names it in errors."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None:
        raise BadRow(f"{what} has no value")
    if isinstance(value, dict | list | bytes):
        kind = {dict: "an object", list: "a list", bytes: "binary data"}[type(value)]
        raise BadRow(f"{what} is {kind}, not text; pick the text out of it with `template`")
    return str(value)


def as_list(value: Any, what: str) -> list[Any]:
    """Returns a value as a list. CSV cells, and many exports, hold one as JSON text."""
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except BadRow as error:
            raise BadRow(f"{what} must be a list, and its text is {error}") from None
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list")
    return value


def as_object(value: Any, what: str) -> Json:
    """Returns a value as an object. Like a list, it may be JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = parse_json(value)
        except BadRow as error:
            raise BadRow(f"{what} is {error}") from None
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be a JSON object")
    return value


def folded(name: str) -> str:
    """Returns the form in which column names are compared, which ignores case and the spaces around them."""
    return name.strip().casefold()
