"""This module finds the header of a table that people have laid out, and names the cells below it."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lorakeet_trainer.data.errors import BadFile
from lorakeet_trainer.data.left_out import Note
from lorakeet_trainer.data.shapes import names_a_pair
from lorakeet_trainer.data.values import folded

HEADER_LINES = 20  # The header may be this far down, below a title and notes.


class Header(NamedTuple):
    """A header is a row that may name the columns. In a text file, it is read with one separator."""

    start: int  # This is the index of its first line.
    end: int  # The rows start at this index.
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def span(self) -> int:
        # Spreadsheets pad lines with empty cells, and pandas writes its index under an empty name on the left.
        return max(position for position, name in enumerate(self.names, start=1) if name)

    def fits(self, is_header: Callable[[list[str]], bool]) -> bool:
        """Returns whether the rows would be usable with these names."""
        return is_header([name for name in self.names if name])


def find_header(candidates: Iterable[Header], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Returns the widest row whose names are usable, or else the likeliest, so that an error can list its names."""
    usable: list[Header] = []
    others: list[Header] = []
    for candidate in candidates:
        typed = candidate._replace(names=[name.strip() for name in candidate.names])
        # A line break in a name counts as a space, unless the data set spells the name with it.
        joined = typed._replace(names=[re.sub(r"\s*\n\s*", " ", name) for name in typed.names])
        if typed.width:
            fitting = [header for header in (joined, typed) if header.fits(is_header)]
            (usable if fitting else others).append(fitting[0] if fitting else joined)
    plausible = [header for header in others if header.width > 1 and are_short(header.names)]
    if not usable:
        # A title with a comma in it is plausible too, and is often narrower than the table.
        return max(plausible, key=lambda h: (names_a_pair(h.names), h.span), default=next(iter(others), None))
    best = max(usable, key=lambda header: header.width)
    if any(is_header([name]) for name in best.names if name):
        # One word such as "Text" is a usable header, but it may be a cell below the real one, or a title above it.
        for rival in plausible:
            above = rival.start < best.start and rival.width >= best.width > 1
            below = rival.start > best.start and best.width == 1 and rival.width == len(best.names)
            if rival.separator == best.separator and (above or below):
                return rival
    return best


def are_short(names: list[str]) -> bool:
    """Returns whether the cells are as short as the names of columns usually are."""
    return all(len(name) <= 40 and len(name.split()) <= 3 for name in names)


class Table:
    """A table names the cells of each row, and notes those that have no name."""

    def __init__(self, header: Header, candidates: list[Header], note: Note) -> None:
        self._names = header.names
        self._folded = [folded(name) for name in header.names]
        self._note = note
        self._unnamed: set[int] = set()  # These columns have been noted.
        if repeated := [name for name in header.names if name and self._folded.count(folded(name)) > 1]:
            raise BadFile(header.start + 1, f"the column {repeated[0]!r} appears twice; rename one")
        above = [row for row in candidates if row.end <= header.start and row.separator == header.separator]
        # One full line is a title, but several are rows.
        if sum(row.width >= header.width > 1 for row in above) > 1:
            note("CellsIgnored", f"the {header.start} rows above the header")

    def is_row(self, cells: list[str]) -> bool:
        """Returns whether the cells are neither blank nor the header again, as in files that were joined."""
        if len(self._names) > 1 and len(cells) == len(self._names):
            again = (folded(re.sub(r"\s*\n\s*", " ", cell.removeprefix("\ufeff")[:200])) for cell in cells)
            if all(cell == name.replace("\n", " ") for cell, name in zip(again, self._folded, strict=True)):
                return False
        return any(map(str.strip, cells))

    def row(self, cells: list[str]) -> dict[str, str]:
        """Returns a row's cells by name."""
        row = {name: "" for name in self._names if name}
        for position, cell in enumerate(cells):
            if position < len(self._names) and self._names[position]:
                row[self._names[position]] = cell
            elif cell.strip() and position not in self._unnamed and not (position == 0 and cell.isdigit()):
                self._unnamed.add(position)
                self._note("CellsIgnored", f"column {position + 1}, which holds {cell[:30]!r}")
        return row
