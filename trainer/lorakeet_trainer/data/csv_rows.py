"""This module streams the rows of a CSV or TSV file as spreadsheets and people save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from lorakeet_trainer.data.errors import BadFile, BadRow
from lorakeet_trainer.data.shapes import names_a_pair
from lorakeet_trainer.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, folded

_SEPARATORS = ",;\t|"
_HEADER_LINES = 20  # The header may be this far down, below a title and notes.


class _Header(NamedTuple):
    """A header is a line that may name the columns, read with one separator."""

    line_index: int
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def csv_rows(lines: Iterator[str], is_header: Callable[[list[str]], bool]) -> Iterator[tuple[int, Any]]:
    """Yields each row below the header with its line number. A row with too few or too many cells is a BadRow."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(itertools.islice(lines, _HEADER_LINES))
    if not (found := _find_header(top, is_header)):
        return
    index, separator, names = found
    named = [folded(name) for name in names if name]
    if repeated := [name for name in names if named.count(folded(name)) > 1]:
        raise BadFile(index + 1, f"the column {repeated[0]!r} appears twice; rename one")
    # Where the header has a space after each separator, as in `a, "b, c"`, those spaces are layout and not text.
    spaced = separator != "\t" and len(names) > 1 and top[index].count(separator + " ") >= len(names) - 1
    body = itertools.chain(top[index + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=spaced)
    header = [folded(name) for name in names]
    while True:
        line = index + 2 + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            quoting = 'a quoted cell is not closed properly; put the cell in quotes and double each " inside it'
            raise BadFile(line, TOO_LARGE if "field limit" in str(error) else quoting) from None
        if cells is None:
            return
        # Joined files repeat their header.
        repeats = len(names) > 1 and [folded(cell.removeprefix("\ufeff")) for cell in cells] == header
        if any(map(str.strip, cells)) and not repeats:
            yield line, _row(names, cells, separator)


def _span(names: list[str]) -> int:
    # Spreadsheets pad lines with empty cells, and pandas writes its index under an empty name on the left.
    return max(position for position, name in enumerate(names, start=1) if name)


def _row(names: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    width = _span(names)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        return BadRow(
            f"the row has {len(cells)} cells and the header has {width}; "
            f"give every column a cell, and put quotes around cells that hold {separator!r} or a line break"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _find_header(top: list[str], is_header: Callable[[list[str]], bool]) -> _Header | None:
    """Returns the widest line whose names are usable, or else the likeliest, so that an error can list its names."""
    stated = re.fullmatch(r'"?sep=(.)"?\n', top[0]) if top else None  # Excel states the separator in this way.
    usable: list[_Header] = []
    others: list[_Header] = []
    for index, line in enumerate(top):
        for separator in stated[1] if stated else _SEPARATORS:
            with suppress(csv.Error):
                names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                if any(names) and not (stated and index == 0):
                    (usable if is_header([n for n in names if n]) else others).append(_Header(index, separator, names))
    plausible = [header for header in others if header.width > 1 and _short_names(header.names)]
    if not usable:
        # A title with a comma in it is plausible too, and is often narrower than the table.
        return max(
            plausible,
            key=lambda header: (names_a_pair(header.names), _span(header.names)),
            default=next(iter(others), None),
        )
    best = max(usable, key=lambda header: header.width)
    if any(is_header([name]) for name in best.names if name):
        # One word such as "Text" is a usable header, but it may be a cell below the real one, or a title above it.
        for rival in plausible:
            above = rival.line_index < best.line_index and rival.width >= best.width > 1
            below = rival.line_index > best.line_index and best.width == 1 and rival.width == len(best.names)
            if rival.separator == best.separator and (above or below):
                return rival
    return best


def _short_names(names: list[str]) -> bool:
    return all(len(name) <= 40 and len(name.split()) <= 3 for name in names)
