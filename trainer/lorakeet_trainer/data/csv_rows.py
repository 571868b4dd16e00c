"""This module streams the rows of a CSV or TSV file as spreadsheets and people save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lorakeet_trainer.data.errors import BadFile, BadRow
from lorakeet_trainer.data.left_out import Note
from lorakeet_trainer.data.table import HEADER_LINES, Header, Table, find_header
from lorakeet_trainer.data.values import MAX_ROW_CHARACTERS, TOO_LARGE

SEPARATORS = ",;\t|"
_UNJOIN = (
    'if the quote is part of the text, put its cell in quotes and double each " in it, as in """Large" for "Large; '
    "if the lines are one row, save the file with commas as the separator, or as .xlsx or JSONL"
)


def csv_rows(lines: Iterator[str], is_header: Callable[[list[str]], bool], note: Note) -> Iterator[tuple[int, Any]]:
    """Yields each row below the header with its line number. A row with too few or too many cells is a BadRow."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(itertools.islice(lines, HEADER_LINES))
    candidates = _candidates(top, is_header)
    if not (header := find_header(candidates, is_header)):
        return
    table = Table(header, candidates, note)
    separator = header.separator
    width = header.span
    # Where the header has a space after each separator, as in `a, "b, c"`, those spaces are layout and not text.
    gaps = "".join(top[header.start : header.end]).count(separator + " ")
    spaced = separator != "\t" and 0 < len(header.names) - 1 <= gaps
    body, copy = itertools.tee(itertools.chain(top[header.end :], lines))
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        before = reader.line_num
        line = header.end + 1 + before
        try:
            cells = next(reader, None)
        except csv.Error as error:
            quoting = 'a quoted cell is not closed properly; put the cell in quotes and double each " inside it'
            raise BadFile(line, TOO_LARGE if "field limit" in str(error) else quoting) from None
        if cells is None:
            return
        typed = list(itertools.islice(copy, reader.line_num - before))
        if len(typed) > 1 and _look_like_rows(typed, header, spaced):
            joined = f"lines {line} to {line + len(typed) - 1}"
            # Many programs write TSV with no quoting, and few cells hold tabs, so there the quote is likely stray.
            if separator == "\t":
                raise BadFile(line, f'a quote (") joins {joined} into one row, though each looks like a row; {_UNJOIN}')
            note("StrayQuote", joined)
        if not table.is_row(cells):
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            fix = f"give every column a cell, and put quotes around cells that hold {separator!r} or a line break"
            if len(typed) > 1:
                fix = f'a quote (") joins this line with the next {len(typed) - 1}; {fix}'
            yield line, BadRow(f"the row has {len(cells)} cells and the header has {width}; {fix}")
        else:
            yield line, table.row(cells)


def _candidates(top: list[str], is_header: Callable[[list[str]], bool]) -> list[Header]:
    """Returns the cells that start on each line, with each separator."""
    stated = re.fullmatch(r'"?sep=(.)"?\n', top[0]) if top else None  # Excel states the separator in this way.
    candidates = []
    above_header = True  # Below a usable header, a cell that spans lines is data.
    for index in range(1 if stated else 0, len(top)):
        found = []
        for separator in stated[1] if stated else SEPARATORS:
            # A title may have a quote that is never closed, and is then read as one line.
            for lines, strict in [(top[index:], True)] * above_header + [([top[index]], False)]:
                with suppress(csv.Error):
                    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
                    names = next(reader)
                    found.append(Header(index, index + reader.line_num, separator, names))
                    break
        candidates += found
        above_header &= not any(header.fits(is_header) for header in found)
    return candidates


def _look_like_rows(lines: list[str], header: Header, spaced: bool) -> bool:
    """Returns whether the lines of one row would each be a row, if its quotes were ordinary characters.

    Prose has a space after its commas, code starts its lines with tabs, and a program that quotes doubles its quotes.
    """
    separator = re.escape(header.separator) + ("" if spaced or header.separator == "\t" else "(?! )")
    rows = [re.split(separator, line) for line in lines if line.strip()]
    if header.span < 2 or any('""' in cell and cell.strip() != '""' for cells in rows for cell in cells):
        return False
    # A first cell may be empty in a wider table, as it is for a row that has no system prompt.
    indented = any(not any(map(str.strip, cells[: 1 if header.span == 2 else -1])) for cells in rows[1:])
    return not indented and all(
        len(cells) >= header.span and not "".join(cells[header.span :]).strip() for cells in rows
    )
