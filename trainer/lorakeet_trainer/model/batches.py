"""Lays sequences out as a model's inputs: end to end in one row, or in a padded row each."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lorakeet_trainer.data.images import Image
from lorakeet_trainer.data.sequence import Sequence
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.layers.answer_cache import AnswerCache
from lorakeet_trainer.model.layers.attention import Attention, Packing
from lorakeet_trainer.model.layers.image_attention import ImageBlocks
from lorakeet_trainer.model.layers.shared_prompts import Sharing, shared_places


class Batch(NamedTuple):
    ids: NDArray[np.int64]
    places: NDArray[np.int64]
    """This has the place of each of the sequences' tokens in the flattened `ids`."""
    inputs: dict[str, Any]
    """These are the model's other inputs."""
    images: list[Image]
    """These come in the order of their tokens in `ids`."""
    in_image: NDArray[np.bool_]
    """This says for each of the `ids` whether it is one of those tokens."""


def _batch(sequences: list[Sequence], ids: NDArray[np.int64], places: NDArray[np.int64], **inputs: Any) -> Batch:
    images = {}  # An image that sequences share has one place.
    in_image = np.zeros(ids.size, bool)
    first = 0
    for sequence in sequences:
        for image, start, end in sequence.images:
            images[places[first + start]] = image
            in_image[places[first + start : first + end]] = True
        first += len(sequence)
    return Batch(ids, places, inputs, list(images.values()), in_image.reshape(ids.shape))


def packed(
    sequences: list[Sequence],
    attention: Attention,
    device: Device,
    tiled: bool,
    shares: bool = False,
    cache: AnswerCache | None = None,
) -> Batch:
    """With `shares`, sequences that begin alike have that beginning once."""
    lengths = [len(sequence) for sequence in sequences]
    edges = np.cumsum([0, *lengths], dtype=np.int32)
    ids = np.concatenate([sequence.ids for sequence in sequences])
    positions = np.arange(len(ids)) - np.repeat(edges[:-1], lengths)
    blocks = _image_blocks(ids, positions, attention)
    sharing = None
    if (places := shared_places(_told_apart(sequences)) if shares else None) is None:
        places = np.arange(len(ids))
    else:
        firsts = np.unique(places, return_index=True)[1]
        sharing = Sharing(device.send(places), device.send(firsts))
        ids = ids[firsts]
        positions = positions[firsts]
    host_edges = torch.from_numpy(edges) if attention.cudnn else None
    packing = Packing(
        lengths, device.send(edges) if attention.flash else None, tiled, sharing, cache, host_edges, blocks
    )
    return _batch(sequences, ids[None], places, position_ids=device.send(positions[None]), packing=packing)


def _told_apart(sequences: list[Sequence]) -> list[NDArray[np.int64]]:
    """Returns each sequence's ids, with a number of its own for the tokens of each different image."""
    numbers: dict[str, int] = {}
    rows = [sequence.ids.copy() for sequence in sequences]
    for sequence, ids in zip(sequences, rows, strict=True):
        for image, start, end in sequence.images:
            ids[start:end] = numbers.setdefault(image.key, -1 - len(numbers))
    return rows


def _image_blocks(ids: NDArray[np.int64], positions: NDArray[np.int64], attention: Attention) -> ImageBlocks | None:
    if not attention.within_images:
        return None
    token, only_in_windows = attention.within_images
    edges = np.flatnonzero(np.diff(ids == token, prepend=False, append=False)).reshape(-1, 2)
    runs = [(start - int(positions[start]), start, end) for start, end in edges.tolist()]
    return ImageBlocks(runs, only_in_windows) if runs else None


def padded(sequences: list[Sequence], device: Device, on_the_left: bool = False) -> Batch:
    lengths = np.array([len(sequence) for sequence in sequences])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, np.int64)
    if on_the_left:
        real = real[:, ::-1]
        # A model's own settings may have a repetition penalty, to which one of a row's own tokens adds nothing.
        ids += [[sequence.ids[-1 if sequence.images else 0]] for sequence in sequences]
    ids[real] = np.concatenate([sequence.ids for sequence in sequences])
    return _batch(sequences, ids, np.flatnonzero(real), attention_mask=device.send(real.astype(np.int64)))
