"""This module looks at a model and a data set, and proposes a recipe for them."""

import itertools
import math
from collections.abc import Callable
from contextlib import closing

from lorakeet.base import Json
from lorakeet.data import Columns, Dataset
from lorakeet.memory import Footprint
from lorakeet.method import LEARNING_RATE
from lorakeet.output import Output
from lorakeet_trainer.data.answer_reader import NoPrompt
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.file_names import is_image
from lorakeet_trainer.data.image_sources import starts_as_image
from lorakeet_trainer.data.markers import MARKER
from lorakeet_trainer.data.media_columns import image_columns, without_images
from lorakeet_trainer.data.preference_rows import PairReader
from lorakeet_trainer.data.rows import raw_rows
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.data.suggestions import (
    answer_column,
    caption_template,
    ends_with_answer,
    guess_columns,
    is_likely_answer,
)
from lorakeet_trainer.data.unused import has_value
from lorakeet_trainer.data.values import folded, key_name
from lorakeet_trainer.data.verdicts import verdict_of

_SAMPLE_ROWS = 1000
_SAMPLE_CHARACTERS = 64 << 20  # Rows may hold images.
_ENOUGH_STEPS = 60  # Fewer steps rarely change how a model answers.
_MOST_EPOCHS = 5
_LARGE_MODEL_BYTES = 20e9


def propose_reading(
    dataset: Dataset, output: Output, sees_images: Callable[[], bool] = lambda: False
) -> tuple[Json | None, Json]:
    """Returns the `method` that a data set is for, and its likeliest `columns` or `template`. Each may be empty.

    `sees_images` says whether the model does, and is called only for data with a column of images.
    """
    sample = _sample(dataset, output)
    column = _image_column(sample, dataset)
    if not (column and sees_images()):
        return _propose(dataset, sample)
    is_recognised = any(image_columns(row, [column]) for row in sample if column in row)
    sample = [{name: value for name, value in without_images(row).items() if name != column} for row in sample]
    method, reading = _propose(dataset, sample)
    if caption := None if method else _caption_column(dataset, sample[0], reading):
        reading = {"template": caption_template(caption)}
    if "template" in reading or not is_recognised:
        reading["columns"] = reading.get("columns", {}) | {"images": column}
    return method, reading


def _sample(dataset: Dataset, output: Output) -> list[Json]:
    reader = RowReader(dataset, lambda *_: None)
    pairs = PairReader(dataset, lambda *_: None)

    def is_header(names: list[str]) -> bool:
        return reader.is_header(names) or pairs.is_header(names)

    sample = []
    size = 0
    with closing(raw_rows(dataset, output, is_header, set(), lambda *_: None)) as rows:
        for _, row in itertools.islice(rows, _SAMPLE_ROWS):
            sample += [row] if isinstance(row, dict) else []
            if (size := size + len(str(row))) > _SAMPLE_CHARACTERS:
                break
    return sample


def _image_column(sample: list[Json], dataset: Dataset) -> str | None:
    """Returns the column that holds the rows' images, going by its name or else by its values."""
    for row in sample:
        names = [name for name in row if name not in dataset.columns.dump().values() and has_value(row[name])]
        if known := image_columns(row, names):
            return known[0]
        for name in names:
            first = row[name][0] if isinstance(row[name], list) else row[name]
            stored = first if isinstance(first, dict) and first.keys() <= {"bytes", "path"} else {"bytes": first}
            if is_image(str(stored.get("path"))) or starts_as_image(stored.get("bytes")):
                return name
            # Any row may mention an image's file, so it counts only in an image folder's layout, or beside a marker.
            if isinstance(first, str) and is_image(first) and (name == "file_name" or MARKER in str(row)):
                return name
    return None


def _caption_column(dataset: Dataset, row: Json, reading: Json) -> str | None:
    """Returns the column of a row that has only one text beside its images."""
    if reading:
        columns = reading.get("columns", {})
        is_only_answer = columns.keys() == {"completion"} and not RowReader(dataset, lambda *_: None).shape_of(
            list(row)
        )
        return columns["completion"] if is_only_answer else columns.get("text")
    is_text = RowReader(dataset, lambda *_: None).shape_of(list(row)) == "text"
    return next(name for name in row if folded(name) == "text") if is_text else None


def _propose(dataset: Dataset, sample: list[Json]) -> tuple[Json | None, Json]:
    reader = RowReader(dataset, lambda *_: None)
    pairs = PairReader(dataset, lambda *_: None)
    named = dataset.columns.dump()
    if sample and not dataset.columns.completion and pairs.has_pair(list(sample[0])):
        columns = named or _prompt_of_pairs(sample[0], pairs)
        return {"dpo": {}}, {"columns": columns} if columns else {}
    if verdicts := _verdict_column(sample, named, reader):
        sample = [{name: value for name, value in row.items() if name != verdicts} for row in sample]
    return {"kto": {}} if verdicts else None, _reading(dataset, sample, named or _columns(sample, reader))


def _prompt_of_pairs(row: Json, reader: PairReader) -> dict[str, str]:
    """Returns the `columns` that name a pair's prompt, where it is not found without."""
    try:
        reader.read(row)
    except NoPrompt as error:
        return {"prompt": error.likeliest} if error.likeliest else {}
    except BadRow:
        pass  # The check reports it.
    return {}


def _verdict_column(sample: list[Json], named: dict[str, str], reader: RowReader) -> str | None:
    """Returns the column that marks answers as good or bad."""
    for name in sample[0] if sample else ():
        if key_name(name) not in ("label", "ktotag", "desirable") or name in named.values():
            continue
        others = {other: value for other, value in sample[0].items() if other != name}
        is_known = reader.shape_of(list(others)) in ("pair", "instruction") or any(
            map(ends_with_answer, others.values())
        )
        has_answer = is_known or "completion" in named or any(map(is_likely_answer, others))
        values = [row.get(name) for row in sample]
        verdicts = set(map(verdict_of, values))
        if key_name(name) != "label":
            is_marked = False in verdicts
        else:
            # A `label` may also be a class, so it counts only in KTO's usual forms, or where it is true and false.
            are_booleans = {str(value).strip().lower() for value in values} == {"true", "false"}
            is_marked = verdicts == {True, False} and "completion" not in named and (is_known or are_booleans)
        if is_marked and has_answer:
            return name
    return None


def _reading(dataset: Dataset, sample: list[Json], columns: dict[str, str]) -> Json:
    reader = RowReader(dataset.model_copy(update={"columns": Columns.model_validate(columns)}), lambda *_: None)
    try:
        for row in sample:
            reader.read(row)
    except BadRow:
        pass  # The check reports it. A template could hide it, so none is proposed.
    else:
        if not reader.image_column and (template := reader.suggested_template()):
            return {"template": template}
    return {"columns": columns} if columns else {}


def _columns(sample: list[Json], reader: RowReader) -> dict[str, str]:
    if not sample:
        return {}
    row = {
        name: max((row[name] for row in sample if row.get(name) is not None), key=_fullness, default="")
        for name in sample[0]
    }
    guess = guess_columns(row)
    # A text or an unanswered conversation would be recognised, and the answer or the label beside it left out.
    answered = answer_column(row) and "completion" in guess
    shape = reader.shape_of(list(row))
    return guess if not shape or (answered and shape in ("text", "conversation")) else {}


def _fullness(value: object) -> tuple[bool, int]:
    """Ranks a column's values, so that neither a short row nor an unanswered conversation decides the guess."""
    return ends_with_answer(value), len(str(value))


def propose_settings(examples: int, footprint: Footprint, has_method: bool = False) -> Json:
    """Returns spec fields that suit this much data and a model of this size.

    A small data set gets smaller steps, more passes and a higher rate, or it would hardly leave a mark.
    """
    batch_size = 16 if examples >= 16 * _ENOUGH_STEPS else 8 if examples >= 4 * _ENOUGH_STEPS else 4
    epochs = min(math.ceil(_ENOUGH_STEPS / math.ceil(examples / batch_size)), _MOST_EPOCHS)
    usual, raised = (LEARNING_RATE, 0.00005) if has_method else (0.0002, 0.0005)
    settings: Json = {
        "training": {"epochs": epochs, "batchSize": batch_size, "learningRate": usual if epochs == 1 else raised}
    }
    if examples >= 10:
        settings["evaluation"] = {"fraction": float(f"{min(0.1, 200 / examples):.1g}")}
    if footprint.download > _LARGE_MODEL_BYTES and not footprint.expanded:
        settings["model"] = {"quantization": "nf4"}
    return settings
