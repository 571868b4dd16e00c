"""This module streams the rows of a local file, each with its line number."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from lorakeet.data import Dataset, Format
from lorakeet_trainer.data.csv_rows import csv_rows
from lorakeet_trainer.data.errors import BadFile, BadRow
from lorakeet_trainer.data.json_rows import json_rows
from lorakeet_trainer.data.json_tables import TABLE_START, table_rows
from lorakeet_trainer.data.left_out import Note
from lorakeet_trainer.data.table import HEADER_LINES
from lorakeet_trainer.data.text_syntax import check_plain
from lorakeet_trainer.data.values import (
    MAX_ROW_CHARACTERS,
    MAX_WITH_IMAGES,
    TOO_LARGE,
    check_utf8,
    counted_length,
    parse_json,
)

# A row that cannot be parsed comes as its BadRow, so that reading can go on.
Rows = Iterator[tuple[int | str, Any]]


def read_rows(path: Path, form: Format, dataset: Dataset, is_header: Callable[[list[str]], bool], note: Note) -> Rows:
    """Yields each row of a file with its line number. In Parquet, Arrow and Excel files, the number is the row's."""
    last = 0
    try:
        for number, row in _rows(path, form, dataset, is_header, note):
            last = number if isinstance(number, int) else last
            yield number, row
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # The system's errors have a number, and those of the Arrow and Excel readers name their own fix.
        packed = form not in ("parquet", "arrow", "xlsx") and not getattr(error, "errno", None)
        fix = "; copy it again if it is damaged, or else unpack it" if packed else ""
        raise BadFile(last + 1, f"cannot read the file: {error}{fix}") from None


def _rows(path: Path, form: Format, dataset: Dataset, is_header: Callable[[list[str]], bool], note: Note) -> Rows:
    # These two readers' libraries take memory and time that the text formats do not need.
    if form in ("parquet", "arrow"):
        from lorakeet_trainer.data.arrow_rows import arrow_rows

        yield from enumerate(arrow_rows(path, form), start=1)
        return
    if form == "xlsx":
        from lorakeet_trainer.data.xlsx_rows import xlsx_rows

        yield from xlsx_rows(path, dataset.sheet, is_header, note)
        return
    # A template can pick its text out of an object of any form, so its names do not show that one is a table.
    names_table = (lambda _: False) if dataset.template else is_header
    if form == "text" and dataset.format == "auto":
        check_plain(_first_lines(path, HEADER_LINES), is_header, note)
    with _open(path) as file:
        if form == "json" or (form == "jsonl" and _is_one_value(_first_lines(path, 2), names_table)):
            yield from json_rows(file, dataset.json_key, names_table, note)
        elif form == "csv":
            yield from csv_rows(_whole_lines(file), is_header, note)
        elif form == "document":
            yield from _document(file)
        else:
            yield from _line_rows(file, _jsonl_row if form == "jsonl" else lambda line: {"text": line})


def _open(path: Path) -> IO[str]:
    """Opens a text file. Its first bytes say how it is compressed, since downloads often lose or keep an ending."""
    with path.open("rb") as file:
        start = file.read(10)
    stream: Any
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.open(path)  # noqa: SIM115
    elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", start):
        stream = io.BufferedReader(_Streams(path, bz2.BZ2Decompressor))
    elif start.startswith(b"\xfd7zXZ\0"):
        stream = io.BufferedReader(_Streams(path, lzma.LZMADecompressor))
    elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):
        import pyarrow

        stream = pyarrow.input_stream(str(path), compression="zstd")
    else:
        stream = path.open("rb")
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


class _Streams(io.RawIOBase):
    """This unpacks every stream of a file. `bz2.open` and `lzma.open` stop in silence at padding or a damaged one."""

    def __init__(self, path: Path, decompressor: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> None:
        self._file = path.open("rb")
        self._new = decompressor
        self._stream = decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                        return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (packed := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError("it ends in the middle of a compressed stream")
            if unpacked := self._stream.decompress(packed, len(buffer)):
                buffer[: len(unpacked)] = unpacked
                return len(unpacked)

    def close(self) -> None:
        self._file.close()
        super().close()


def _first_lines(path: Path, count: int) -> list[str]:
    """Returns the first lines up to `count` that are not blank, with those that are. It stops at one that is cut."""
    lines = []
    with _open(path) as file:
        for line in itertools.islice(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1000):
            lines.append(line)
            count -= bool(line.strip())
            if not count or not line.endswith("\n"):
                break
    return lines


def _is_one_value(top: list[str], is_header: Callable[[list[str]], bool]) -> bool:
    """Returns whether a file that is named as JSONL starts like an array, indented JSON or one whole table."""
    if not (lines := [line.strip() for line in top if line.strip()]):
        return False
    first = lines[0]
    if first == "{" or re.match(r"\[\s*(\{|$)", first):
        return len(lines) == 1 or not first.endswith("]")
    if len(lines) > 1 or not TABLE_START.match(first):
        return False
    try:
        return table_rows(parse_json(first), is_header) is not None
    except BadRow:
        return len(top[-1]) == MAX_ROW_CHARACTERS and first.partition(":")[2].lstrip().startswith('{"0"')


def _document(file: IO[str]) -> Rows:
    text = file.read(MAX_ROW_CHARACTERS + 1)
    check_utf8(text, 1)
    if len(text) > MAX_ROW_CHARACTERS:
        yield 1, BadRow("the document is over the limit of 8 Mi characters; split it into several files")
    elif "\0" in text:
        raise BadFile(1, "not UTF-8 text; save the file as UTF-8, or leave it out with a glob")
    else:
        yield 1, {"text": text}


def _lines(file: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Yields each line with its number. None stands for a line past the limit, which is never held whole."""
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not _fits(line := _with_its_images(line, file)):
            yield number, None
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS)
        else:
            check_utf8(line, number)
            yield number, line


def _fits(line: str) -> bool:
    return counted_length(line) <= MAX_ROW_CHARACTERS + line.endswith("\n")


def _with_its_images(line: str, file: IO[str]) -> str:
    """Reads on in a long line, for as long as only images make it so long."""
    while not line.endswith("\n") and _fits(line) and (more := file.readline(len(line))):
        line += more
    return line


def _whole_lines(file: IO[str]) -> Iterator[str]:
    for number, line in _lines(file):
        if line is None:
            raise BadFile(number, TOO_LARGE)
        # The limit is raised only here, so that a quote that is never closed does not take in so much of a file.
        if len(line) > MAX_ROW_CHARACTERS + 1:
            csv.field_size_limit(MAX_WITH_IMAGES)
        yield line


def _line_rows(file: IO[str], parse: Callable[[str], Any]) -> Rows:
    for number, line in _lines(file):
        # Files that were joined with `cat` have a byte-order mark in the middle.
        if line is not None and not (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
            continue
        try:
            yield number, BadRow(TOO_LARGE) if line is None else parse(line)
        except BadRow as error:
            yield number, error


def _jsonl_row(line: str) -> Any:
    if line.strip() in ("[", "{") or line.startswith("[{"):
        raise BadRow("JSONL has one object on each line; for an array or indented JSON, set `format: json`")
    return parse_json(line)
