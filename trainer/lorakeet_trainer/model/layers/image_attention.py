"""Lets the tokens of an image see each other, as Gemma's do, in a packed row whose attention is otherwise causal.

Any causal kernel first computes the whole row. The few rows of its output that belong to images are then replaced.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lorakeet_trainer.device import device_of
from lorakeet_trainer.model.layers.tiled_attention import Scoring


@dataclass(frozen=True)
class ImageBlocks:
    """The runs of image tokens in the whole sequences, laid end to end."""

    runs: list[tuple[int, int, int]]
    """Each has the start of its sequence, its own start, and its end."""
    only_in_windows: bool
    """Whether the layers without a sliding window stay causal."""


@torch.compiler.disable
def with_image_blocks(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, blocks: ImageBlocks, scoring: Scoring
) -> Tensor:
    """Takes the causal output as (1, tokens, heads, size), and the others as (1, heads, tokens, size)."""
    if blocks.only_in_windows and not scoring.window:
        return output
    device = device_of(value.device)
    window = scoring.window or key.shape[2]
    asking = [range(start, end) for _, start, end in blocks.runs]
    seen = [range(max(first, start - window + 1), end) for first, start, end in blocks.runs]
    rows, columns = (
        device.send(np.concatenate([np.arange(one.start, one.stop) for one in runs])) for runs in (asking, seen)
    )

    def pieces(heads: Tensor, places: Tensor, runs: list[range]) -> tuple[Tensor, ...]:
        # One selection joins its gradients once, where each slice would fill a whole tensor with zeros.
        return heads.index_select(2, places).to(device.product_dtype(value.dtype)).split(list(map(len, runs)), dim=2)

    outputs = []
    each = zip(pieces(query, rows, asking), pieces(key, columns, seen), pieces(value, columns, seen), strict=True)
    with torch.autocast(value.device.type, enabled=False):
        for q, k, v in each:
            if k.shape[2] <= window and device.has_flash_attention(q.dtype, q.shape[3]):
                # A mask would hide nothing here, and would keep sdpa from its flash kernel.
                one = scaled_dot_product_attention(q, k, v, None, scoring.dropout, scale=scoring.scale, enable_gqa=True)
            else:
                # A window limits how far back a token sees, and not how far ahead.
                mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(k.shape[2] - q.shape[2] - window + 1)
                one = device.attend(q, k, v, mask, scoring.dropout, scoring.scale)
            outputs.append(one.transpose(1, 2))
    return output.index_copy(1, rows, torch.cat(outputs, dim=1).to(output.dtype))
