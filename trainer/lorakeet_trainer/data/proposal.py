"""This module looks at a model and a data set, and proposes a recipe for them."""

import itertools
import math
from contextlib import closing

from lorakeet.base import Json
from lorakeet.data import Columns, Dataset
from lorakeet.memory import Footprint
from lorakeet.operating import Output
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.refusals import is_preference_data
from lorakeet_trainer.data.rows import raw_rows
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.data.suggestions import answer_column, ends_with_answer, guess_columns

_SAMPLE_ROWS = 1000
_ENOUGH_STEPS = 60  # Fewer steps rarely change how a model answers.
_MOST_EPOCHS = 5
_LARGE_MODEL_BYTES = 20e9


def propose_reading(dataset: Dataset, output: Output) -> Json:
    """Returns the likeliest `columns` or `template` for a data set, or nothing where its rows are read whole."""
    reader = RowReader(dataset, lambda *_: None)
    with closing(raw_rows(dataset, output, reader.is_header, set(), lambda *_: None)) as rows:
        sample = [row for _, row in itertools.islice(rows, _SAMPLE_ROWS) if isinstance(row, dict)]
    columns = dataset.columns.dump() or _columns(sample, reader)
    reader = RowReader(dataset.model_copy(update={"columns": Columns.model_validate(columns)}), lambda *_: None)
    try:
        for row in sample:
            reader.read(row)
    except BadRow:
        pass  # The check reports it. A template could hide it, so none is proposed.
    else:
        if template := reader.suggested_template():
            return {"template": template}
    return {"columns": columns} if columns else {}


def _columns(sample: list[Json], reader: RowReader) -> dict[str, str]:
    if not sample:
        return {}
    row = {
        name: max((row[name] for row in sample if row.get(name) is not None), key=_fullness, default="")
        for name in sample[0]
    }
    if is_preference_data(row):
        return {}  # The check refuses it, and says how to train on the chosen answers.
    guess = guess_columns(row)
    # A text or an unanswered conversation would be recognised, and the answer or the label beside it left out.
    answered = answer_column(row) and "completion" in guess
    shape = reader.shape_of(list(row))
    return guess if not shape or (answered and shape in ("text", "conversation")) else {}


def _fullness(value: object) -> tuple[bool, int]:
    """Ranks a column's values, so that neither a short row nor an unanswered conversation decides the guess."""
    return ends_with_answer(value), len(str(value))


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
    if footprint.download > _LARGE_MODEL_BYTES and not footprint.expanded:
        settings["model"] = {"quantization": "nf4"}
    return settings
