"""This module streams the rows of a Parquet or Arrow file, with each value as a text file would have it."""

import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from pyarrow import types

from lorakeet.data import Format
from lorakeet_trainer.data.errors import BadFile
from lorakeet_trainer.data.values import TypedFloat

_Convert = Callable[[Any], Any]


def arrow_rows(path: Path, form: Format) -> Iterator[Any]:
    """Yields each row, or raises OSError for a file that is not valid."""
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
            converters = _converters(batch.schema)
            for start in range(0, batch.num_rows, 256):
                for row in batch.slice(start, 256).to_pylist():
                    yield {name: _without_nulls(value) for name, value in _converted(row, converters).items()}
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        fix = "unpack it if it was compressed as a whole, export it again, or set `format`"
        raise OSError(f"it is not valid {form.title()} ({error}); {fix}") from None
    except OverflowError as error:
        raise OSError(f"a date or time cannot be converted ({error}); export that column as text") from None


def _converters(fields: Any) -> dict[str, _Convert]:
    """Returns what converts each of a table's or a struct's fields, for those that need it."""
    names = [field.name for field in fields]
    if len(set(names)) < len(names):
        raise BadFile(1, f"the column {max(names, key=names.count)!r} appears twice; rename one")
    return {field.name: convert for field in fields if (convert := _converter(field.type))}


def _converted(row: dict[str, Any], converters: dict[str, _Convert]) -> dict[str, Any]:
    return row | {name: convert(row[name]) for name, convert in converters.items() if row[name] is not None}


def _converter(kind: Any) -> _Convert | None:
    """Returns what converts a value of this type that is not null, or None if the type holds no fractional number."""
    if types.is_floating(kind):
        # The shortest digits that give the stored number in its own width are those that were typed.
        narrow = {16: np.float16, 32: np.float32, 64: float}[kind.bit_width]
        return lambda value: None if math.isnan(value) else float(str(narrow(value)))
    if types.is_decimal(kind):
        return _decimal
    if types.is_struct(kind):
        fields = _converters(kind)
        return (lambda value: _converted(value, fields)) if fields else None
    if types.is_map(kind):
        item = _converter(kind.item_type)
        return item and (lambda pairs: [(key, None if value is None else item(value)) for key, value in pairs])
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _converter(kind.value_type)
    if types.is_nested(kind) and hasattr(kind, "value_type") and (element := _converter(kind.value_type)):
        return lambda values: [None if value is None else element(value) for value in values]
    return None


def _decimal(value: Decimal) -> float:
    text = format(value, "f")
    return TypedFloat(text) if "." in text else int(text)


def _without_nulls(value: Any) -> Any:
    """Drops the nulls that Arrow gives an object for the other objects' keys. A chat template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
