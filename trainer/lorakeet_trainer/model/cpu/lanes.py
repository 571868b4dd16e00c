"""Runs a step's micro-batches side by side on a CPU, each on its own share of the cores.

Spread over all cores, one micro-batch leaves most of them waiting through every small operation and every line of
Python between two large ones.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from lorakeet.placement import Placement
from lorakeet_trainer.model.forward import Forward
from lorakeet_trainer.train.micro_batches import share_out

T = TypeVar("T")

_LEAST_BUSY = 0.85  # with more of the cores idle than this allows, lanes lose what they gain


def allows_lanes(forward: Forward, placement: Placement) -> bool:
    """Threads can share a model whose code is known, and which keeps no state and draws no random numbers."""
    if forward.device.type != "cpu" or not forward.attention.packed or forward.compiled:
        return False
    if placement.strategy == "shard" or any(place != "device" for _, place in placement.blocks):
        return False
    rope = str(getattr(forward.model.config, "rope_parameters", ""))  # these two kinds remember the last input's length
    return "longrope" not in rope and "dynamic" not in rope and not forward.draws_random_numbers()


def lane_shares(lengths: list[int], budget: int, threads: int) -> list[list[int]]:
    """Positions in `lengths`, for each lane. The lanes share the budget, so they take no more memory than one."""
    for count in range(min(threads, len(lengths), budget // max(lengths, default=1)), 1, -1):
        shares = share_out(lengths, count)
        slowest = max(sum(lengths[index] for index in share) for share in shares) / (threads // count)
        if sum(lengths) / threads >= _LEAST_BUSY * slowest:
            return shares
    return [list(range(len(lengths)))]


def side_by_side(work: Callable[[int], T], lanes: int) -> list[T]:
    if lanes == 1:
        return [work(0)]
    threads, with_gradients = torch.get_num_threads(), torch.is_grad_enabled()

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
