"""This module streams the rows of a Parquet or Arrow file, with each value as a text file would have it."""

import math
import mmap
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
_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20
_BINARY_ROWS = 8


def arrow_rows(path: Path, form: Format) -> Iterator[Any]:
    """Yields each row, or raises OSError for a file that is not valid."""
    try:
        for batch in _parquet_batches(path) if form == "parquet" else _arrow_batches(path):
            converters = _converters(batch.schema)
            for row in batch.to_pylist():
                yield {name: _without_nulls(value) for name, value in _converted(row, converters).items()}
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        fix = "unpack it if it was compressed as a whole, export it again, or set `format`"
        raise OSError(f"it is not valid {form.title()} ({error}); {fix}") from None
    except OverflowError as error:
        raise OSError(f"a date or time cannot be converted ({error}); export that column as text") from None


def _rows_in_batch(rows: int, size: int) -> int:
    """Returns how many to take at a time of rows that have this size together. With images, each may be megabytes."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))


def _parquet_batches(path: Path) -> Iterator[Any]:
    # With a buffer, a row group is read a page at a time.
    file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    # A dictionary stores an image once however many rows have it, so there the stored size says too little.
    has_bytes = any(one.physical_type == "BYTE_ARRAY" and one.logical_type.type == "NONE" for one in file.schema)
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        count = min(_rows_in_batch(group.num_rows, group.total_byte_size), _BINARY_ROWS if has_bytes else _BATCH_ROWS)
        yield from file.iter_batches(batch_size=count, row_groups=[index])


def _arrow_batches(path: Path) -> Iterator[Any]:
    if not path.stat().st_size:
        raise pyarrow.ArrowInvalid("the file is empty")
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if mapped[:6] == b"ARROW1":
        reader = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped))
    for batch in batches:
        count = _rows_in_batch(batch.num_rows, batch.get_total_buffer_size())
        for start in range(0, batch.num_rows, count):
            yield batch.slice(start, count)
            mapped.madvise(mmap.MADV_DONTNEED)  # Pages that have been read would count as this process's memory.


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
