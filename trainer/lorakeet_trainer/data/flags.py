"""This module reads the flags by which other tools say that a turn is not to be trained."""

from typing import Any

from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.unused import Unused
from lorakeet_trainer.data.values import Keys, as_number

# A turn is not trained where one of these is 0 or false. docs/data.md lists them.
_FLAGS = (
    *("weight", "lossweight", "loss", "lossscale", "lossmask", "steplossmask"),
    *("train", "training", "trainable", "label"),
)
_PER_SPAN = ("traindetail", "trainingdetail")
_NAMES = frozenset((*_FLAGS, *_PER_SPAN, "masked"))


def take_trained(keys: Keys, role: str, what: str, unused: Unused) -> bool | None:
    """Takes the flags out of a turn or a part. Returns whether it is to be trained, or None where it has no flag."""
    verdicts = []
    for name in keys.among(_NAMES):
        spelling = keys.spelling(name)
        value = keys.take(name)
        weight = _spans_weight(value, role, spelling, what) if name in _PER_SPAN else as_number(value)
        if weight is not None and weight < 0 and role == "assistant":
            raise BadRow(f"{what} has a negative `{spelling}`; use 0 for an answer that is not to be trained")
        if weight is not None:
            weight = float(not weight) if name == "masked" else weight
            verdicts.append(bool(weight))
        # An answer counts once or not at all, and no other turn counts.
        if weight not in (0, float(role == "assistant")):
            unused.keys(
                {spelling: value}, "an answer, unless it is 0 or 1" if role == "assistant" else f"a {role} turn"
            )
    return all(verdicts) if verdicts else None


def _spans_weight(spans: Any, role: str, spelling: str, what: str) -> float | None:
    """Returns the one weight of Axolotl's flags for ranges of characters."""
    listed = spans if isinstance(spans, list) else []
    weights = {as_number(span.get("train")) for span in listed if isinstance(span, dict)}
    if role == "assistant" and len(weights) > 1:
        raise BadRow(f"`{spelling}` trains only a part of {what}, and a turn is trained whole; remove it")
    return 0 if weights == {0} else None
