"""This module recognises a JSON object that is a whole table, as pandas' `to_json` and `to_dict` write one."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadRow

TABLE_START = re.compile(r'\{\s*("columns"\s*:\s*\[|"(?:[^"\\]|\\.)*"\s*:\s*(\{|\[\s*"))')


def table_rows(table: Json, is_header: Callable[[list[str]], bool]) -> Iterable[Any] | None:
    """Returns the rows of a table, or None for an object that is one row."""
    values = list(table.values())
    if isinstance(table.get("data"), list):
        if isinstance(table.get("columns"), list) and table.keys() <= {"columns", "index", "data"}:
            return (_row(list(map(str, table["columns"])), cells) for cells in table["data"])
        if table.keys() == {"schema", "data"} and isinstance(table["schema"], dict) and "fields" in table["schema"]:
            return table["data"]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        # One conversation, or one list of token ids, has no list of texts.
        texts = any(isinstance(cell, str) for value in values for cell in value[:1])
        rows = (dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True))
        return rows if texts and is_header(list(table)) else None
    if not values or not all(value and isinstance(value, dict) for value in values):
        return None
    labels = list(values[0])
    by_column = all(value.keys() == values[0].keys() for value in values)
    if is_header(labels) and not is_header(list(table)):
        return values
    # A prompt and a completion that are each one turn have the same keys too.
    named_rows = is_header(list(table)) and len(labels) > 1 and not {"role", "from"}.intersection(labels)
    if by_column and (_are_numbers(labels) or named_rows):
        return ({name: column[label] for name, column in table.items()} for label in labels)
    return values if _are_numbers(table) else None


def _are_numbers(labels: Iterable[str]) -> bool:
    return all(label.isdigit() for label in labels)


def _row(names: list[str], cells: Any) -> Json | BadRow:
    if len(set(names)) < len(names):
        return BadRow(f"the column {max(names, key=names.count)!r} appears twice; rename one")
    if not isinstance(cells, list) or len(cells) != len(names):
        return BadRow(f"the row must be a list with a value for each of the {len(names)} columns")
    return dict(zip(names, cells, strict=True))
