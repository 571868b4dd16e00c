"""This module picks the rows that are held out, and those that a fractional `weight` repeats."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def _picks(fraction: float, seed: int | str) -> Iterator[bool]:
    """Yields, without end, true for one random row in each stretch of 1/fraction rows, and false for the others."""
    draw = random.Random(seed).random
    for stretch in itertools.count():
        start, end = (math.ceil(round(edge / fraction, 6)) for edge in (stretch, stretch + 1))
        chosen = start + int(draw() * (end - start))
        yield from (index == chosen for index in range(start, end))


def hold_out(rows: Iterable[T], fraction: float | None, seed: int) -> Iterator[tuple[bool, T]]:
    """Marks one random row in each stretch of 1/fraction rows, in one pass, and at least one."""
    if not fraction:
        yield from ((False, row) for row in rows)
        return
    any_held = False
    pairs = itertools.pairwise(itertools.chain(rows, [None]))
    for (row, following), picked in zip(pairs, _picks(fraction, seed), strict=False):
        assert row is not None
        held = picked or (following is None and not any_held)
        any_held |= held
        yield held, row


def copies(weight: float, seed: str) -> Iterator[int]:
    """Yields, without end, how often the next row is used. Over many rows the mean is the weight."""
    whole = int(weight)
    fraction = round(weight - whole, 9)
    return (whole + extra for extra in _picks(fraction, seed)) if fraction else itertools.repeat(whole)
