"""The numbers of torch's fused CUDA attention kernels, which have no CPU counterpart, from the plain formula."""

from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]


def is_attention(name: str) -> bool:
    """Returns whether the operation of this name is a fused attention kernel."""
    return name.startswith(("_varlen_attn", "_scaled_dot_product"))


def attention(arguments: Arguments) -> list[Tensor]:
    """Returns a forward kernel's output, or a backward kernel's gradients for the query, the key and the value."""
    if arguments.get("dropout_p"):
        raise NotImplementedError("the null GPU has no numbers for dropout inside an attention kernel")
    tensors = [arguments["query"], arguments["key"], arguments["value"]]
    gradient = arguments.get("grad_out", arguments.get("grad_out_"))
    scale = arguments.get("scale") or tensors[0].shape[-1] ** -0.5
    if "cu_seq_q" not in arguments:
        return _attend(tensors, _batched_bias(arguments), scale, gradient)
    # The variable-length kernel has its tokens before its heads.
    tensors = [tensor.transpose(0, 1) for tensor in tensors]
    gradient = None if gradient is None else gradient.transpose(0, 1)
    return [result.transpose(0, 1) for result in _attend(tensors, _packed_bias(arguments), scale, gradient)]


def _batched_bias(arguments: Arguments) -> Tensor:
    visible = torch.ones(arguments["query"].shape[-2], arguments["key"].shape[-2])
    bias = (visible.tril() if arguments.get("is_causal") else visible).log()
    return bias if arguments.get("attn_bias") is None else bias + arguments["attn_bias"]


def _packed_bias(arguments: Arguments) -> Tensor:
    """Lets a token see those of its own sequence that are in its window. A negative side of the window has no end."""
    if not torch.equal(arguments["cu_seq_q"], arguments["cu_seq_k"]):
        raise NotImplementedError("the null GPU has no numbers for queries and keys of different lengths")
    if arguments["cu_seq_q"].diff().max() > min(arguments["max_q"], arguments["max_k"]):
        raise ValueError("a sequence is longer than the longest that the attention kernel was told of")
    positions = torch.arange(len(arguments["query"]))
    sequences = torch.bucketize(positions, arguments["cu_seq_q"], right=True)
    distances = positions[:, None] - positions
    left, right = arguments["window_size"]
    visible = sequences[:, None] == sequences
    if left >= 0:
        visible &= distances <= left
    if right >= 0:
        visible &= -distances <= right
    return visible.float().log()


def _attend(tensors: list[Tensor], bias: Tensor, scale: float, gradient: Tensor | None) -> list[Tensor]:
    """Computes attention, or its gradients, in float32. Each tensor is (..., heads, tokens, size)."""
    query, key, value = (tensor.float() for tensor in tensors)
    group = query.shape[-3] // key.shape[-3]
    key = key.repeat_interleave(group, -3)
    value = value.repeat_interleave(group, -3)
    weights = (query @ key.mT * scale + bias).softmax(-1)
    weights = weights.masked_fill(bias.isneginf().all(-1, keepdim=True), 0)
    if gradient is None:
        return [weights @ value]
    d_weights = gradient.float() @ value.mT
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True)) * scale
    d_key = d_scores.mT @ query
    d_value = weights.mT @ gradient.float()
    return [d_scores @ key, *(repeated.unflatten(-3, (-1, group)).sum(-3) for repeated in (d_key, d_value))]
