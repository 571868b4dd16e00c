"""This module reads the values in rows. Numbers keep their spelling, and size and nesting have limits."""

import ast
import json
import re
from functools import lru_cache
from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadFile, BadRow

MAX_ROW_CHARACTERS = 8 << 20
MAX_WITH_IMAGES = 96 << 20  # Images in base64 count only towards this limit, which has room for the largest file.
MAX_DEPTH = 64
TOO_LARGE = "the row is over the limit of 8 Mi characters, or 96 Mi with images in it; split it into several rows"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep; flatten it"
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
# This is a data URL, or base64 that starts as PNG, JPEG, GIF, WebP or TIFF does. JSON may escape each slash.
_ENCODED_IMAGE = re.compile(
    r"(?:data:image\\?/[\w.+-]{1,20};base64,|iVBORw0KGgo|/9j\\?/|R0lGOD|UklGR|SUkqA|TU0AK)[A-Za-z0-9+/=\\]{1000,}+"
)


def counted_length(text: str) -> int:
    """Returns the length of a row's text, or of its start, as it counts towards MAX_ROW_CHARACTERS."""
    if not MAX_ROW_CHARACTERS < len(text) <= MAX_WITH_IMAGES:
        return len(text)
    return len(text) - sum(found.end() - found.start() for found in _ENCODED_IMAGE.finditer(text))


class TypedFloat(float):
    """This number prints as it was typed, so that the answer 1.10 is not trained as 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class WithRepeats(Json):
    """This object had a key twice. As in any JSON parser the last value counts, and `lost` has the earlier one."""

    lost: Json


def _object(pairs: list[tuple[str, Any]]) -> Json:
    whole = dict(pairs)
    if len(whole) == len(pairs):
        return whole
    repeating = WithRepeats(whole)
    repeating.lost = {key: value for key, value in pairs if value != whole[key]}
    return repeating


# pandas writes NaN for a missing value.
DECODER = json.JSONDecoder(parse_float=TypedFloat, parse_constant=lambda _: None, object_pairs_hook=_object)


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


def parse_cell(text: str) -> Any:
    """Parses a list or an object in a cell. It is JSON, or Python's own spelling, which pandas writes to CSV."""
    try:
        return parse_json(text)
    except BadRow as error:
        try:
            return parse_json(json.dumps(ast.literal_eval(text.strip())))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise error from None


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
        kind = {list: "a list", bytes: "binary data"}.get(type(value), "an object")
        raise BadRow(f"{what} is {kind}, not text; pick the text out of it with `template`")
    return str(value)


def as_number(value: Any) -> float | None:
    """Returns the number that a value is or spells, with 1 and 0 for true and false. It is None for anything else."""
    if isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(r"[-+]?[0-9]{1,100}", text):
            return int(text)
        return float(text) if _DECIMAL.fullmatch(text) else {"true": 1, "false": 0}.get(text)
    return value if isinstance(value, int | float) else None


def as_list(value: Any, what: str) -> list[Any]:
    """Returns a value as a list. CSV cells, and many exports, hold one as JSON text."""
    if isinstance(value, str):
        try:
            value = parse_cell(value)
        except BadRow as error:
            raise BadRow(f"{what} must be a list, and its text is {error}") from None
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list")
    return value


def as_object(value: Any, what: str) -> Json:
    """Returns a value as an object. Like a list, it may be JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = parse_cell(value)
        except BadRow as error:
            raise BadRow(f"{what} is {error}") from None
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be a JSON object")
    return value


def folded(name: str) -> str:
    """Returns the form in which column names are compared, which ignores case and the spaces around them."""
    return name.strip().casefold()


@lru_cache(maxsize=1024)
def key_name(name: str) -> str:
    """Returns the form in which keys are compared, in which `tool_calls` and `toolCalls` are both `toolcalls`."""
    return re.sub(r"[-_ ]", "", folded(name))


class Keys:
    """This holds the keys of an object that have not been used yet. They are asked for by their `key_name`."""

    def __init__(self, values: Json) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._spellings = {key_name(key): key for key in self._values}

    def __contains__(self, name: str) -> bool:
        return name in self._spellings

    def among(self, names: frozenset[str]) -> list[str]:
        """Returns those of the names that are present."""
        return [name for name in self._spellings if name in names]

    def spelling(self, name: str) -> str:
        """Returns a key as the file has it."""
        return self._spellings[name]

    def take(self, *names: str) -> Any:
        """Removes and returns the value of the first name that has one, or else an empty value, or None.

        The other names go too where they are empty or repeat that value.
        """
        present = [name for name in dict.fromkeys(names) if name in self._spellings]
        values = [self._values[self._spellings[name]] for name in present]
        taken = next((value for value in values if value not in ("", [], {})), values[0] if values else None)
        for name, value in zip(present, values, strict=True):
            if value in (taken, "", [], {}):
                self._values.pop(self._spellings.pop(name))
        return taken

    def take_all(self) -> Json:
        """Removes and returns all that is left."""
        values = self._values
        self._values = {}
        self._spellings = {}
        return values

    def rest(self) -> Json:
        """Returns what has not been taken."""
        return self._values
