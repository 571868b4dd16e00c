"""This module streams the rows of a local file, each with its line number."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from lorakeet.data import Format
from lorakeet_trainer.data.csv_rows import csv_rows
from lorakeet_trainer.data.errors import BadFile, BadRow
from lorakeet_trainer.data.json_rows import json_rows
from lorakeet_trainer.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, check_utf8, parse_json

# A row that cannot be parsed comes as its BadRow, so that reading can go on.
Rows = Iterator[tuple[int, Any]]


def read_rows(path: Path, form: Format, json_key: str | None, is_header: Callable[[list[str]], bool]) -> Rows:
    """Yields each row of a file with its line number. In Parquet and Arrow files, the number is the row's, from 1."""
    number = 0
    try:
        if form in ("parquet", "arrow"):
            for number, row in enumerate(_table_rows(path, form), start=1):
                yield number, row
            return
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            if form == "json":
                rows = json_rows(file, json_key)
            elif form == "csv":
                rows = csv_rows(_whole_lines(file), is_header)
            else:
                rows = _line_rows(file, _jsonl_row if form == "jsonl" else lambda line: {"text": line})
            for number, row in rows:
                yield number, row
    except (OSError, EOFError, zlib.error) as error:
        raise BadFile(number + 1, f"cannot read the file: {error}") from None


def _lines(file: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Yields each line with its number. None stands for a line past the limit, which is never held whole."""
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield number, None
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS)
        else:
            check_utf8(line, number)
            yield number, line


def _whole_lines(file: IO[str]) -> Iterator[str]:
    for number, line in _lines(file):
        if line is None:
            raise BadFile(number, TOO_LARGE)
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


def _table_rows(path: Path, form: Format) -> Iterator[Any]:
    import pyarrow  # It takes 40 MB, which text formats do not need.
    import pyarrow.parquet

    try:
        if form == "parquet":
            batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches(batch_size=256)
        else:
            source = pyarrow.memory_map(str(path))
            if source.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(source)
        for batch in batches:
            for start in range(0, batch.num_rows, 256):
                for row in batch.slice(start, 256).to_pylist():
                    yield {column: _without_nulls(value) for column, value in row.items()}
    except pyarrow.ArrowException as error:
        raise OSError(f"it is not valid {form.title()} ({error}); export it again, or set `format`") from None


def _without_nulls(value: Any) -> Any:
    """Drops the nulls that Arrow gives an object for the other objects' keys. A chat template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
