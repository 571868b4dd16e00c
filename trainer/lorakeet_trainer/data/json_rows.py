"""This module streams the rows of a JSON file, which may be larger than memory."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from lorakeet_trainer.data.errors import BadFile, BadRow
from lorakeet_trainer.data.json_tables import TABLE_START, table_rows
from lorakeet_trainer.data.left_out import Note
from lorakeet_trainer.data.values import (
    DECODER,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    check_depth,
    check_utf8,
    counted_length,
)

_SPACE = re.compile(r"[ \t\n\ufeff]*")
_CHUNK = 1 << 16
MAX_TABLE_CHARACTERS = 128 << 20  # A table that is stored by column must be held whole.
_ROW_TOO_LARGE = f"{TOO_LARGE}; if the rows are under a key, set `jsonKey`"
_TABLE_TOO_LARGE = (
    "the object is over the limit of 128 Mi characters; if the rows are under a key, set `jsonKey`, "
    "and if pandas wrote it, use to_json(orient='records', lines=True)"
)


def json_rows(
    file: IO[str], key: str | None, is_header: Callable[[list[str]], bool], note: Note
) -> Iterator[tuple[int | str, Any]]:
    """Yields the items of an array, of the array under `key`, a table's rows, or objects that follow one another."""
    cursor = _Cursor(file)
    if not key and cursor.peek() == "{":
        yield from _first_object(cursor, is_header)
    while next_character := cursor.peek():
        if key:
            yield from _under_key(cursor, key, note)
        elif next_character == "[":
            yield from _items(cursor)
        else:
            yield cursor.value(_ROW_TOO_LARGE)


def _first_object(cursor: "_Cursor", is_header: Callable[[list[str]], bool]) -> Iterator[tuple[int | str, Any]]:
    """Yields the rows of a file that is one table, or else its first object as a row."""
    if cursor.comes_next(TABLE_START):
        line, value = cursor.value(_TABLE_TOO_LARGE, MAX_TABLE_CHARACTERS)
    else:
        line, value = cursor.value(_ROW_TOO_LARGE)
    size = cursor.last_size
    rows = table_rows(value, is_header) if isinstance(value, dict) and not cursor.peek() else None
    if rows is not None:
        for number, row in enumerate(rows, start=1):
            large = size > MAX_ROW_CHARACTERS and counted_length(str(row)) > MAX_ROW_CHARACTERS
            yield f"{line}, row {number}", BadRow(TOO_LARGE) if large else row
    elif size > MAX_ROW_CHARACTERS:
        raise BadFile(line, _ROW_TOO_LARGE)
    else:
        yield line, value


def _items(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    cursor.expect("[")
    while not cursor.take("]"):
        yield cursor.value()
        if cursor.peek() != "]":
            cursor.expect(",")


def _under_key(cursor: "_Cursor", key: str, note: Note) -> Iterator[tuple[int, Any]]:
    if not cursor.take("{"):
        raise BadFile(cursor.line, "`jsonKey` is set, but the file is not a JSON object; remove it")
    keys = []
    while not cursor.take("}"):
        keys.append(cursor.value()[1])
        cursor.expect(":")
        if cursor.peek() == "[" and keys[-1] == key:
            yield from _items(cursor)
        elif cursor.peek() == "[":
            if rows := sum(isinstance(item, dict) for _, item in _items(cursor)):
                note("KeyIgnored", f"{keys[-1]!r} with {rows:,}")
        elif keys[-1] == key:
            raise BadFile(cursor.line, f"the value of {key!r} is not a list of rows")
        else:
            cursor.value()
        if cursor.peek() != "}":
            cursor.expect(",")
    if key not in keys:
        raise BadFile(1, f"there is no key {key!r}; set `jsonKey` to one of: {', '.join(map(repr, keys[:20]))}")


class _Cursor:
    """A cursor reads JSON values from a file one at a time, and knows which line it is on."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._buffer = ""
        self._at = 0
        self.line = 1
        self.last_size = 0  # The last value had this many characters, without its images.

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        chunk = self._file.read(max(_CHUNK, len(rest)))
        check_utf8(chunk, self.line + rest.count("\n"))
        self._buffer = rest + chunk
        self._at = 0
        return bool(chunk)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def peek(self) -> str:
        """Returns the next character that is not white space, or an empty string at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space
            self._move_to(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def comes_next(self, pattern: re.Pattern[str]) -> bool:
        """Returns whether the text that has been read ahead starts with the pattern."""
        return bool(pattern.match(self._buffer, self._at))

    def take(self, character: str) -> bool:
        """Moves past the character if it comes next, and returns whether it did."""
        found = self.peek() == character
        self._at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            found = repr(self.peek()) if self.peek() else "the end of the file"
            raise BadFile(self.line, f"not valid JSON: expected {character!r} and found {found}")

    def value(self, too_large: str = TOO_LARGE, limit: int = MAX_ROW_CHARACTERS) -> tuple[int, Any]:
        """Returns the next value with its line number. A value that is nested too deeply comes as its BadRow."""
        self.peek()
        line = self.line
        value, end = self._decode(too_large, limit)
        text = self._buffer[self._at : end]
        self.last_size = counted_length(text)
        if self.last_size > limit:
            raise BadFile(line, too_large)
        try:
            check_depth(value, text)
        except BadRow as error:
            value = error
        self._move_to(end)
        return line, value

    def _decode(self, too_large: str, limit: int) -> tuple[Any, int]:
        more = True
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
                # A number close to the buffer's end may go on in the next chunk, as in "1" ".5" or "1" "e+5".
                if end + 2 < len(self._buffer) or not more:
                    return value, end
            except RecursionError:
                raise BadFile(self.line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated string") or error.pos > len(self._buffer) - 16
                if not (cut_short and more):
                    line = self.line + self._buffer.count("\n", self._at, error.pos)
                    raise BadFile(line, f"not valid JSON: {error.msg.removesuffix(' at')} here") from None
                if len(self._buffer) - self._at > limit and counted_length(self._buffer[self._at :]) > limit:
                    raise BadFile(self.line, too_large) from None
            except ValueError:
                raise BadFile(self.line, "a number has too many digits; put it in quotes") from None
            more = self._read_more()
