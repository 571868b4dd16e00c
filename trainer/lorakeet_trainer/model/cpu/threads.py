"""Runs a step's micro-batches side by side, each on its own share of the cores.

Spread over all cores, one micro-batch leaves most of them waiting through every small operation and every line of
Python between two large ones.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def side_by_side(work: Callable[[int], T], lanes: int) -> list[T]:
    """Calls `work` with each lane's number, each in a thread of its own."""
    threads = torch.get_num_threads()
    with_gradients = torch.is_grad_enabled()

    def run(lane: int) -> T:
        # Both settings belong to a thread.
        torch.set_num_threads(threads // lanes)
        with torch.set_grad_enabled(with_gradients):
            return work(lane)

    try:
        with ThreadPoolExecutor(lanes, "lane") as pool:
            return list(pool.map(run, range(lanes)))
    finally:
        torch.set_num_threads(threads)
