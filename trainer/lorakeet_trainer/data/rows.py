"""This module streams the rows of a data set as its files have them, each with its file and line."""

import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.operating import Output
from lorakeet_trainer.data.errors import BadFile
from lorakeet_trainer.data.readers import read_rows
from lorakeet_trainer.data.sources import data_files


def raw_rows(
    dataset: Dataset,
    output: Output,
    is_header: Callable[[list[str]], bool],
    opened: set[str],
    notify: Callable[[str, str], None],
) -> Generator[tuple[str, Any]]:
    """Yields each row of a data set as its file has it, with its file and line. It adds the files to `opened`."""
    with tempfile.TemporaryDirectory() as listing:
        files = data_files(dataset, Path(listing))
    for file in files:
        opened.add(f"{file.name} ({dataset.json_key})" if dataset.json_key else file.name)
        unit = "row" if file.format in ("parquet", "arrow") else "line"
        with tempfile.TemporaryDirectory() as scratch:
            try:
                for number, row in read_rows(file.fetch(Path(scratch)), file.format, dataset.json_key, is_header):
                    yield f"{file.name}, {unit} {number}", row
            except BadFile as error:
                raise Failure(Reason.INVALID_DATASET, f"{file.name}, {unit} {error.line}: {error}") from None
