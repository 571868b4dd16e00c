"""Tokenized examples, as the model and the objectives see them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakeet_trainer.data.images import Image


class Placed(NamedTuple):
    """An image, and the run of a sequence's tokens that stands for it. None of them is a target."""

    image: Image
    start: int
    end: int

    def moved(self, by: int) -> "Placed":
        return Placed(self.image, self.start + by, self.end + by)


def cut_outside(images: tuple[Placed, ...], end: int) -> tuple[int, tuple[Placed, ...]]:
    """Returns the last place up to `end` that is not inside an image, and the images before it."""
    end = next((one.start for one in images if one.start < end < one.end), end)
    return end, tuple(one for one in images if one.end <= end)


@dataclass(frozen=True, eq=False)
class Sequence:
    """Tokens that attend to each other. The first is never a target, since nothing predicts it."""

    ids: NDArray[np.int64]
    is_target: NDArray[np.bool_]
    values: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """What an objective knows of each target, such as its log-probability under a reference."""
    images: tuple[Placed, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> NDArray[np.int64]:
        return self.ids[self.is_target]

    def head(self, most: int) -> "Sequence":
        """Returns at most so many of the first tokens. An image is kept whole or left out."""
        end, images = cut_outside(self.images, most)
        return Sequence(self.ids[:end], self.is_target[:end], images=images)


class Origin(NamedTuple):
    """Where an example is stored."""

    file: str
    """This is `train` or `eval`."""
    position: int
    rows: int
    """The file has this many examples."""


@dataclass(frozen=True, eq=False)
class Example:
    """The sequences that one loss is computed from. Unless it is divisible, they share a micro-batch."""

    sequences: list[Sequence]
    fields: dict[str, Any] = field(default_factory=dict)
    """What else an objective knows of the row."""
    origin: Origin | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """What the objective has measured without a gradient. A step reports the mean of each over its examples."""
    is_divisible: bool = False
    """Its loss is a sum over its sequences, so they may go to different micro-batches and ranks."""
    needs_pass: bool = True
    """This is false where its loss is known to be zero, so that it counts in the divisor and is not computed."""

    @property
    def is_held_out(self) -> bool:
        return bool(self.origin and self.origin.file == "eval")

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences))


def shortest_sequence() -> Sequence:
    """Returns a sequence of one target, for running the model when the result does not matter."""
    return Sequence(np.zeros(2, np.int64), np.array([False, True]))


def as_prompt(ids: list[int] | NDArray[np.int64], images: Iterable[Placed] = ()) -> Sequence:
    """Returns a sequence with no targets."""
    return Sequence(np.array(ids, np.int64), np.zeros(len(ids), bool), images=tuple(images))


def answered(prompt: Sequence, answer: list[int]) -> Sequence:
    """Returns a prompt with an answer, whose tokens are the targets."""
    ids = np.append(prompt.ids, np.array(answer, np.int64))
    return Sequence(ids, np.arange(len(ids)) >= len(prompt), images=prompt.images)
