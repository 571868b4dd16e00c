"""Lays sequences out as a model's inputs: end to end in one row, or in a padded row each."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lorakeet_trainer.device import Device
from lorakeet_trainer.model.layers.answer_cache import AnswerCache
from lorakeet_trainer.model.layers.attention import Attention, Packing
from lorakeet_trainer.model.layers.shared_prompts import Sharing, shared_places


class Batch(NamedTuple):
    ids: NDArray[np.int64]
    places: NDArray[np.int64]
    """This has the place of each of the sequences' tokens in the flattened `ids`."""
    inputs: dict[str, Any]
    """These are the model's other inputs."""


def packed(
    sequences: list[NDArray[np.int64]],
    attention: Attention,
    device: Device,
    tiled: bool,
    shares: bool = False,
    cache: AnswerCache | None = None,
) -> Batch:
    """With `shares`, sequences that begin alike have that beginning once."""
    lengths = [len(sequence) for sequence in sequences]
    edges = np.cumsum([0, *lengths], dtype=np.int32)
    ids = np.concatenate(sequences)
    positions = np.arange(len(ids)) - np.repeat(edges[:-1], lengths)
    sharing = None
    if (places := shared_places(sequences) if shares else None) is None:
        places = np.arange(len(ids))
    else:
        firsts = np.unique(places, return_index=True)[1]
        sharing = Sharing(device.send(places), device.send(firsts))
        ids = ids[firsts]
        positions = positions[firsts]
    host_edges = torch.from_numpy(edges) if attention.cudnn else None
    packing = Packing(lengths, device.send(edges) if attention.flash else None, tiled, sharing, cache, host_edges)
    return Batch(ids[None], places, {"position_ids": device.send(positions[None]), "packing": packing})


def padded(sequences: list[NDArray[np.int64]], device: Device) -> Batch:
    """The padding is on the right."""
    lengths = np.array([len(sequence) for sequence in sequences])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, np.int64)
    ids[real] = np.concatenate(sequences)
    return Batch(ids, np.flatnonzero(real), {"attention_mask": device.send(real.astype(np.int64))})
