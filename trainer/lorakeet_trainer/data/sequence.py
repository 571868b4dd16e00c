"""Tokenized examples, as the model and the objectives see them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Sequence:
    """Tokens that attend to each other. The first is never a target, since nothing predicts it."""

    ids: NDArray[np.int64]
    is_target: NDArray[np.bool_]
    values: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """What an objective knows of each target, such as its log-probability under a reference."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> NDArray[np.int64]:
        return self.ids[self.is_target]


@dataclass(frozen=True, eq=False)
class Example:
    """The sequences that one loss is computed from. They are never split between micro-batches."""

    sequences: list[Sequence]
    fields: dict[str, Any] = field(default_factory=dict)
    """What else an objective knows of the row."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences))


def shortest_sequence() -> Sequence:
    """Returns a sequence of one target, for running the model when the result does not matter."""
    return Sequence(np.zeros(2, np.int64), np.array([False, True]))
