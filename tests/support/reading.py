"""Reads a data set's rows without a model, which is many times quicker than a check."""

from dataclasses import dataclass

import pytest

from lorakeet.data import Dataset
from lorakeet.errors import Failure
from lorakeet.operating import Output
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.rows import raw_rows
from lorakeet_trainer.data.shapes import RowReader


@dataclass
class Read:
    rows: list
    warnings: dict

    @property
    def texts(self):
        return [row["text"] for row in self.rows]


def read(uri, output=None, **fields):
    """The rows, with a bad one as its message, and the one warning of each reason."""
    dataset = Dataset.model_validate({"uri": str(uri)} | fields)
    warnings = {}

    def notify(reason, message):
        assert reason not in warnings and len(message) <= 1000
        warnings[reason] = message

    output = Output.model_validate(output or {"uri": "s3://elsewhere/out"})
    rows = raw_rows(dataset, output, RowReader(dataset, notify).is_header, set(), notify)
    return Read([f"{where}: {row}" if isinstance(row, BadRow) else row for where, row in rows], warnings)


def refusal(uri, **fields):
    with pytest.raises(Failure) as caught:
        read(uri, **fields)
    assert caught.value.reason == "InvalidDataset"
    return caught.value.message


def write(folder, files):
    """Writes files, and returns their folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
