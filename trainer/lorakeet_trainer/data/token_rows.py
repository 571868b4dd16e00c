"""This module reads rows that come tokenized, with their masks and the bounds of the sequences packed in them."""

import itertools
from dataclasses import replace

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.unused import Unused, has_value
from lorakeet_trainer.data.values import as_list, as_number

IGNORED = -100
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_BOUNDS = ("seq_lengths", "cu_seqlens")
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", *MASKS, "position_ids", *_BOUNDS)


def read_tokens(values: Json, columns: dict[str, str], unused: Unused) -> ParsedRow:
    """Returns a row's tokens without its padding. A token is a target where the labels and all the masks agree."""
    if isinstance(length := as_number(values.get("seq_lengths")), int):
        values = values | {"seq_lengths": [length]}
    given = [field for field in TOKEN_FIELDS if field in values and (field not in _BOUNDS or has_value(values[field]))]
    lists = {field: _numbers(values[field], columns[field]) for field in given}
    ids = lists["input_ids"]
    for field, numbers in lists.items():
        if field not in _BOUNDS and len(numbers) != len(ids):
            raise BadRow(f"{columns[field]!r} and {columns['input_ids']!r} differ in length")
    masks = [lists[field] for field in MASKS if field in lists]
    if "labels" in lists:
        if any(label not in (IGNORED, token) for token, label in zip(ids, lists["labels"], strict=True)):
            raise BadRow("each label must be -100 or the token at the same position; do not shift the labels")
        masks.append([label != IGNORED for label in lists["labels"]])
    trained = list(map(all, zip(*masks, strict=True))) if masks else None
    real = lists.get("attention_mask") or [1] * len(ids)
    # Labels that mask a prompt are complete, so a mask that takes more away may be shifted or stale.
    if "labels" in lists and trained and trained != masks[-1] and not all(itertools.compress(masks[-1], real)):
        names = " and ".join(repr(columns[field]) for field in MASKS if field in lists)
        unused.doubt(f"tokens that {columns['labels']!r} trains are masked by {names}; to train them, remove the mask")
    kept = list(itertools.compress(range(len(ids)), real))
    return ParsedRow(
        "tokens",
        ids=list(itertools.compress(ids, real)),
        trained=trained and list(itertools.compress(trained, real)),
        starts=_starts(lists, kept, columns),
    )


def _numbers(value: object, column: str) -> list[int]:
    numbers = as_list(value, repr(column))
    if set(map(type, numbers)) <= {int, bool}:
        return numbers
    # Masks are often stored as floats.
    if not all(isinstance(number, int) or (isinstance(number, float) and number in (0, 1)) for number in numbers):
        raise BadRow(f"{column!r} must be a flat list of whole numbers")
    return list(map(int, numbers))


def _starts(lists: dict[str, list[int]], kept: list[int], columns: dict[str, str]) -> list[int]:
    """Returns where each sequence after the first starts, counted among the positions that are `kept`."""
    # Each of these lists numbers the sequences, as LLaMA-Factory's attention mask does.
    numberings = [lists["attention_mask"]] if max(lists.get("attention_mask") or [0]) > 1 else []
    for field in lists.keys() & _BOUNDS:
        lengths = lists[field]
        if field == "cu_seqlens":
            lengths = [end - start for start, end in itertools.pairwise([0, *lengths])]
        total = len(lists["input_ids"])
        if sum(lengths) not in (total, len(kept)) or min(lengths, default=0) < 0:
            raise BadRow(f"{columns[field]!r} covers {sum(lengths)} tokens, and the row has {total}; pack it again")
        numbers = (number for number, length in enumerate(lengths) for _ in range(length))
        numbered = dict(zip(range(total) if sum(lengths) == total else kept, numbers, strict=True))
        numberings.append([numbered.get(position, 0) for position in range(total)])
    positions = lists.get("position_ids")
    if not numberings and not positions:
        return []
    return [
        at
        for at, (before, position) in enumerate(itertools.pairwise(kept), start=1)
        if any(numbers[before] != numbers[position] for numbers in numberings)
        or (positions and positions[position] <= positions[before])
    ]


def unpacked(row: ParsedRow) -> list[ParsedRow]:
    """Returns each sequence that is packed in a row as a row of its own, so that none attends to another."""
    if not row.starts:
        return [row]
    return [
        replace(row, ids=row.ids[start:end], trained=row.trained and row.trained[start:end], starts=[])
        for start, end in itertools.pairwise([0, *row.starts, len(row.ids)])
    ]
