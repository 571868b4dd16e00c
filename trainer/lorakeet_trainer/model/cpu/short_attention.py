"""Causal attention over one short example, as plain matrix products, for CPUs with bfloat16 instructions.

There torch's tiled kernel takes several times as long, and a short example's weights are small enough to keep.
"""

from typing import Any

import torch
from torch import Tensor

from lorakeet_trainer.compat import softmax_backward


def suits(query: Tensor) -> bool:
    """Says whether a sequence is short: the attention weights that are kept are at most six times the queries."""
    return query.dtype == torch.bfloat16 and query.shape[2] <= 6 * query.shape[3]


def short_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Takes and returns (1, heads, tokens, size). The heads that share a key become rows of one product."""
    rows = query.reshape(key.shape[1], -1, query.shape[3])
    output = _Attention.apply(rows, key[0], value[0], scale or query.shape[3] ** -0.5)
    return output.view(*query.shape[:3], -1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        length = key.shape[1]
        future = torch.full((length, length), -torch.inf).triu_(1).repeat(query.shape[1] // length, 1)
        # Scores are float32, as in the tiled kernel: some models' scores are in the thousands, and differ by ones.
        weights = torch.baddbmm(future, query.float(), key.float().mT, alpha=scale).softmax(2).to(value.dtype)
        context.save_for_backward(query, key, value, weights)
        context.scale = scale
        return weights @ value

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, weights = context.saved_tensors
        d_scores = softmax_backward(gradient @ value.mT, weights, 2)
        d_query = d_scores @ key
        d_key = d_scores.mT @ query
        return d_query.mul_(context.scale), d_key.mul_(context.scale), weights.mT @ gradient, None
