"""This module looks at a model and a data set, and proposes a recipe for them."""

import itertools
import math
from contextlib import closing

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.memory import Footprint
from lorakeet.operating import Output
from lorakeet_trainer.data.rows import raw_rows
from lorakeet_trainer.data.shapes import RowReader, guess_columns, is_likely_answer

_ENOUGH_STEPS = 60  # Fewer steps rarely change how a model answers.
_MOST_EPOCHS = 5
_LARGE_MODEL_BYTES = 20e9


def propose_columns(dataset: Dataset, output: Output) -> dict[str, str]:
    """Returns the likeliest `columns` for a data set, or nothing where its rows are recognised as they are."""
    reader = RowReader(dataset, lambda *_: None)
    with closing(raw_rows(dataset, output, reader.is_header, set(), lambda *_: None)) as rows:
        sample = [row for _, row in itertools.islice(rows, 50) if isinstance(row, dict)]
    if not sample:
        return {}
    # Each column's longest value is taken, so that one short first row does not decide.
    row = {name: max((row.get(name) or "" for row in sample), key=lambda v: len(str(v))) for name in sample[0]}
    # A `text` column alone would be recognised, and the answers beside it left out.
    answered = any(map(is_likely_answer, row)) and reader.shape_of(list(row)) == "text"
    return guess_columns(row) if answered or not reader.shape_of(list(row)) else {}


def propose_settings(examples: int, footprint: Footprint) -> Json:
    """Returns spec fields that suit this much data and a model of this size.

    A small data set gets smaller steps, more passes and a higher rate, or it would hardly leave a mark.
    """
    batch_size = 16 if examples >= 16 * _ENOUGH_STEPS else 8 if examples >= 4 * _ENOUGH_STEPS else 4
    epochs = min(math.ceil(_ENOUGH_STEPS / math.ceil(examples / batch_size)), _MOST_EPOCHS)
    settings: Json = {
        "training": {"epochs": epochs, "batchSize": batch_size, "learningRate": 0.0002 if epochs == 1 else 0.0005}
    }
    if examples >= 10:
        settings["evaluation"] = {"fraction": float(f"{min(0.1, 200 / examples):.1g}")}
    if footprint.download > _LARGE_MODEL_BYTES:
        settings["model"] = {"quantization": "nf4"}
    return settings
