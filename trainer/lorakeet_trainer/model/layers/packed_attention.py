"""Attention over sequences that lie end to end in one row, so that no padding is computed.

The compiler can trace the plain flash path. The other paths loop over sequences or heads, and are hidden from it.
"""

import operator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorakeet_trainer.device import device_of
from lorakeet_trainer.model.layers.answer_cache import AnswerCache
from lorakeet_trainer.model.layers.cudnn_attention import FlashAndCudnn
from lorakeet_trainer.model.layers.flash_attention import Flash, flash_in_parts
from lorakeet_trainer.model.layers.heads import heads_in_parts
from lorakeet_trainer.model.layers.image_attention import ImageBlocks, with_image_blocks
from lorakeet_trainer.model.layers.shared_prompts import Sharing
from lorakeet_trainer.model.layers.tiled_attention import Scoring, tiled_attention

_CHANGING_THE_SCORES = ("position_bias", "indices")
_LONGEST_MASK = 2048  # sdpa takes a window as a square mask, and keeps it for the backward pass.


@dataclass(frozen=True)
class Packing:
    """Where the sequences of a row begin and end."""

    lengths: list[int]
    edges: Tensor | None
    """The lengths' running sum from zero, on the GPU. It is set where flash attention is used."""
    tiled: bool = False
    """Whether memory is so short that attention should take a few heads at a time."""
    sharing: Sharing | None = None
    """Where this is set, the row is shorter than `lengths` say."""
    cache: AnswerCache | None = None
    """This is set while answers are sampled."""
    host_edges: Tensor | None = None
    """This is `edges` on the host. It is set where cuDNN takes the long sequences."""
    images: ImageBlocks | None = None
    """This is set where the tokens of an image see each other."""
    longest: int = field(init=False)
    """A compiled block reads this and never `lengths`, for each count of which it would be compiled again."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "longest", max(self.lengths))

    def at_a_time(self, heads: int) -> int:
        """Returns how many of a layer's heads may be computed together."""
        return -(-heads // 8) if self.tiled else heads


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Computes attention for transformers. It takes (1, heads, tokens, size) and gives (1, tokens, heads, size)."""
    if attention_mask is not None or any(others.get(name) is not None for name in _CHANGING_THE_SCORES):
        raise NotImplementedError(f"{type(module).__name__} changes its attention scores; set runtime.attention: eager")
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    sinks = None if s_aux is None else s_aux.float()
    if packing.cache:
        if packing.cache.is_filled:
            scoring = Scoring(scaling or query.shape[3] ** -0.5, sliding_window, dropout, softcap)
            return packing.cache.attend(query, key, value, sinks, scoring), None
        packing.cache.fill(key, value)
    if packing.sharing:
        query, key, value = (packing.sharing.spread(one) for one in (query, key, value))
    output = _attend(query, key, value, sinks, packing, scaling, sliding_window, dropout, softcap)
    if packing.images:
        scoring = Scoring(scaling or query.shape[3] ** -0.5, sliding_window, dropout, softcap)
        output = with_image_blocks(output, query, key, value, packing.images, scoring)
    return packing.sharing.gathered(output) if packing.sharing else output, None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    packing: Packing,
    scaling: float | None,
    window: int | None,
    dropout: float,
    softcap: float | None,
) -> Tensor:
    # A model's layers may have heads of different sizes. Taking the index makes the size a constant to the compiler.
    size = operator.index(query.shape[3])
    suits_flash = not (dropout or softcap) and value.shape[3] <= size and _has_flash(value.device, value.dtype, size)
    if packing.edges is None or not suits_flash:
        scoring = Scoring(scaling or size**-0.5, window, dropout, softcap)
        return _without_flash(query, key, value, sinks, packing, scoring)
    row = packing.edges.to(query.device), packing.longest, scaling, window
    flash = Flash(*row) if packing.host_edges is None else FlashAndCudnn(*row, packing.host_edges)
    # Indexing would fill a tensor of zeros in the backward pass, and squeezing does not.
    q, k, v = (one.squeeze(0).transpose(0, 1) for one in (query, key, value))
    if packing.tiled or sinks is not None:
        return flash_in_parts(flash, q, k, v, sinks, packing.at_a_time(q.shape[1])).unsqueeze(0)
    return flash.attend(q, k, v)[0].unsqueeze(0)


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return device_of(device).has_flash_attention(dtype, head_size)


@torch.compiler.disable
def _without_flash(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, packing: Packing, scoring: Scoring
) -> Tensor:
    device = device_of(value.device)
    q, k, v = (one.to(device.product_dtype(value.dtype)) for one in (query, key, value))
    most_heads = packing.at_a_time(q.shape[1])
    has_large_mask = scoring.window and packing.longest > max(scoring.window, _LONGEST_MASK)
    with torch.autocast(value.device.type, enabled=False):
        if scoring.cap or sinks is not None or has_large_mask:
            output = tiled_attention(q, k, v, sinks, packing.lengths, scoring, most_heads)
        elif packing.tiled and device.has_own_memory:
            output = _sdpa_in_parts(q, k, v, packing.lengths, scoring, most_heads)
        else:
            output = _sdpa(q, k, v, packing.lengths, scoring)
    return output.to(value.dtype)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scoring: Scoring) -> Tensor:
    device = device_of(query.device)
    outputs = []
    for q, k, v in zip(*(one.split(lengths, dim=2) for one in (query, key, value)), strict=True):
        length = q.shape[2]
        mask = None
        if scoring.window and length > scoring.window:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - scoring.window)
        outputs.append(device.attend(q, k, v, mask, scoring.dropout, scoring.scale).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _sdpa_in_parts(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scoring: Scoring, most_heads: int
) -> Tensor:
    """Attends with a few heads at a time. Each part runs again in the backward pass, so that it keeps no output."""
    parts = heads_in_parts(query.shape[1], key.shape[1], most_heads)
    # A split joins its gradients once, where each slice would fill a whole tensor with zeros.
    queries = query.split([heads.stop - heads.start for heads, _ in parts], dim=1)
    widths = {groups.start: groups.stop - groups.start for _, groups in parts}
    keys, values = (dict(zip(widths, one.split([*widths.values()], dim=1), strict=True)) for one in (key, value))
    attend = partial(checkpoint, _sdpa, use_reentrant=False, preserve_rng_state=bool(scoring.dropout))
    outputs = [
        attend(q, keys[groups.start], values[groups.start], lengths, scoring)
        for q, (_, groups) in zip(queries, parts, strict=True)
    ]
    return torch.cat(outputs, dim=2)
