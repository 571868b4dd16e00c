"""Cuts a step's examples into ranks and micro-batches. These take lengths and return positions in that list."""

import math


def _longest_first(lengths: list[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def share_out(lengths: list[int], ranks: int) -> list[list[int]]:
    """Token counts differ by at most one example's."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in _longest_first(lengths):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += lengths[index]
    return shares


def packed_batches(lengths: list[int], budget: int) -> list[list[int]]:
    """Few batches, of even size: a small last one would run the matrix products slowly."""
    count = math.ceil(sum(min(length, budget) for length in lengths) / budget)
    batches: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in _longest_first(lengths):
        lightest = loads.index(min(loads))
        if batches[lightest] and loads[lightest] + lengths[index] > budget:
            lightest = len(batches)
            batches.append([])
            loads.append(0)
        batches[lightest].append(index)
        loads[lightest] += lengths[index]
    return batches


def padded_batches(lengths: list[int], budget: int) -> list[list[int]]:
    """Examples of similar length, so that padding, which counts against the budget, is at most a quarter."""
    batches: list[list[int]] = []
    for index in _longest_first(lengths):
        width = lengths[batches[-1][0]] if batches else 0
        if batches and width * (len(batches[-1]) + 1) <= budget and 4 * lengths[index] >= 3 * width:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
