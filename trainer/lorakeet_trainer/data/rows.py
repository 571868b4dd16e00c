"""This module streams the rows of a data set as its files have them, each with its file and line."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.output import Output
from lorakeet.uris import without_query
from lorakeet_trainer.data.errors import BadFile
from lorakeet_trainer.data.left_out import warn
from lorakeet_trainer.data.readers import read_rows
from lorakeet_trainer.data.sources import DataFile, data_files


def raw_rows(
    dataset: Dataset,
    output: Output,
    is_header: Callable[[list[str]], bool],
    opened: set[str],
    notify: Callable[[str, str], None],
    on_file: Callable[[DataFile], None] = lambda _: None,
) -> Generator[tuple[str, Any]]:
    """Yields each row of a data set as its file has it, with its file and line.

    Before a file's rows, it adds the file to `opened` and calls `on_file`.
    """
    with tempfile.TemporaryDirectory() as listing:
        files = data_files(dataset, output, Path(listing), notify)
    noted: dict[str, list[str]] = defaultdict(list)
    try:
        for file in files:
            part = file.dataset.json_key or file.dataset.sheet
            opened.add(f"{file.name} ({part})" if part else file.name)
            on_file(file)
            yield from _file_rows(file, is_header, noted)
    finally:
        for reason, names in noted.items():
            warn(notify, reason, without_query(dataset.uri), names)


def _file_rows(
    file: DataFile, is_header: Callable[[list[str]], bool], noted: dict[str, list[str]]
) -> Generator[tuple[str, Any]]:
    def note(reason: str, what: str) -> None:
        noted[reason].append(f"{file.path}: {what}")

    unit = "row" if file.format in ("parquet", "arrow", "xlsx") else "line"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for number, row in read_rows(file.fetch(Path(scratch)), file.format, file.dataset, is_header, note):
                yield f"{file.name}, {unit} {number}", row
        except BadFile as error:
            raise Failure(Reason.INVALID_DATASET, f"{file.name}, {unit} {error.line}: {error}") from None
