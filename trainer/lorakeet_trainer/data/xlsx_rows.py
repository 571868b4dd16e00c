"""This module streams the rows of an Excel workbook's sheet, with each cell as the text that the sheet shows."""

import itertools
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils.cell import range_boundaries

from lorakeet_trainer.data.cell_text import cell_text
from lorakeet_trainer.data.errors import BadFile, BadRow
from lorakeet_trainer.data.left_out import Note, mention
from lorakeet_trainer.data.table import HEADER_LINES, Header, Table, find_header

MAX_WORKBOOK_BYTES = 512 << 20  # Its texts are all held in memory.
_DAMAGE = (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, LookupError, TypeError, ValueError)


def xlsx_rows(
    path: Path, name: str | None, is_header: Callable[[list[str]], bool], note: Note
) -> Iterator[tuple[int, Any]]:
    """Yields each row below the header with its number. Without a name, the first sheet that is usable is read."""
    try:
        with path.open("rb") as file:
            archive = zipfile.ZipFile(file)
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise BadFile(1, "the workbook is over the limit of 512 MiB when unpacked; save the sheet as CSV UTF-8")
            # A program that computes no formulas asks for this, and may store 0 as the result of each.
            uncomputed = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))
            with warnings.catch_warnings(action="ignore"):  # It warns of styles and extensions that it would not save.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                if sheet := _choose_sheet(path, book.worksheets, name, is_header, note):
                    yield from _rows(sheet, uncomputed, is_header, note)
    except _DAMAGE as error:
        fix = "save it as an Excel workbook (.xlsx) without a password, or set `format`"
        raise OSError(f"it is not a valid workbook ({error}); {fix}") from None


def _choose_sheet(
    path: Path, sheets: list[Any], name: str | None, is_header: Callable[[list[str]], bool], note: Note
) -> Any:
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs state a size that is too small.
    if name:
        titles = [sheet.title for sheet in sheets]
        if not (named := [sheet for sheet in sheets if sheet.title.strip().casefold() == name.strip().casefold()]):
            raise BadFile(1, f"there is no sheet {name!r}; set `sheet` to one of: {', '.join(map(repr, titles))}")
        chosen = next((sheet for sheet in named if sheet.title == name), named[0])
        mention(path.name, "other sheets", [title for title in titles if title != chosen.title])
        return chosen

    def rank(sheet: Any) -> tuple[bool, bool]:
        header = find_header(_candidates(sheet), is_header)
        return sheet.sheet_state == "visible", bool(header and header.fits(is_header))

    filled = [sheet for sheet in sheets if any(v is not None for row in sheet.values for v in row)]
    chosen = max(filled, key=rank, default=None)
    for sheet in filled:
        if sheet is not chosen:
            note("SheetIgnored", repr(sheet.title))
    return chosen


def _texts(cells: tuple[Any, ...]) -> list[str]:
    return ["" if cell.value is None else cell_text(cell.value, cell.number_format) for cell in cells]


def _candidates(sheet: Any) -> list[Header]:
    top = list(map(_texts, itertools.islice(sheet.rows, HEADER_LINES)))
    # As in a CSV export, a title is as wide as the table below it.
    width = max((at for cells in top for at, cell in enumerate(cells, start=1) if cell), default=0)
    return [Header(index, index + 1, "", (cells + [""] * width)[:width]) for index, cells in enumerate(top)]


def _rows(
    sheet: Any, uncomputed: bool, is_header: Callable[[list[str]], bool], note: Note
) -> Iterator[tuple[int, Any]]:
    candidates = _candidates(sheet)
    if not (header := find_header(candidates, is_header)):
        if any(value is not None for row in sheet.values for value in row):
            raise BadFile(1, f"the first {HEADER_LINES} rows of {sheet.title!r} are empty; move the header up")
        return
    table = Table(header, candidates, note)
    merges, formulas = _merges_and_formulas(sheet, uncomputed)
    merged: dict[int, tuple[int, str]] = {}  # A column has this text down to this row.
    for number, cells in enumerate(sheet.rows, start=1):
        if number <= header.end:
            continue
        texts = _texts(cells)
        texts += [""] * (len(header.names) - len(texts))
        is_row = table.is_row(texts)
        for column, last in merges.get(number, ()):
            merged[column] = (last, texts[column] if column < len(texts) else "")
        for column, (last, text) in merged.items():
            if number <= last and column < len(texts):
                texts[column] = text
        if place := formulas.get(number):
            fix = "open the workbook in a spreadsheet program and save it, or replace the formula with its value"
            yield number, BadRow(f"the formula in {place} has no stored result; {fix}")
        elif failed := next((cell for cell in cells if cell.data_type == "e" and cell.value), None):
            yield number, BadRow(f"{failed.coordinate} shows the error {failed.value}; mend or clear the cell")
        elif is_row:
            yield number, table.row(texts)


def _merges_and_formulas(sheet: Any, uncomputed: bool) -> tuple[dict[int, list[tuple[int, int]]], dict[int, str]]:
    """Returns, by row, the column and last row of each merged cell that starts there, and a formula with no result.

    openpyxl shows neither while it streams a sheet's values.
    """
    merges = defaultdict(list)
    formulas: dict[int, str] = {}
    number = 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                left, top, _, bottom = range_boundaries(element.get("ref", ""))
                if left and top and bottom:
                    merges[top].append((left - 1, bottom))
            elif tag == "row":
                number = int(element.get("r", number + 1))
                for cell in element:
                    if len(cell) and cell.find("{*}f") is not None and cell.get("t") not in ("str", "inlineStr"):
                        result = cell.findtext("{*}v")
                        if not result or (uncomputed and result == "0"):
                            formulas.setdefault(number, cell.get("r", "this row"))
                element.clear()
    return merges, formulas
