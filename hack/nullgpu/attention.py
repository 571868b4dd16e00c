"""The numbers of torch's fused CUDA attention kernels, which have no CPU counterpart, from the plain formula."""

from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]


def is_attention(name: str) -> bool:
    """Returns whether the operation of this name is a fused attention kernel."""
    return name.startswith(("_varlen_attn", "_scaled_dot_product"))


def attention(arguments: Arguments) -> list[Tensor]:
    """Returns a forward kernel's output, or a backward kernel's gradients for the query, key, value and bias.

    The variable-length kernel also returns the scores' log-sum-exp. Its backward kernel trusts the one that it is
    given, and the output, as the real one does.
    """
    if arguments.get("dropout_p"):
        raise NotImplementedError("the null GPU has no numbers for dropout inside an attention kernel")
    is_packed = "cu_seq_q" in arguments

    def heads_first(tensor: Tensor) -> Tensor:
        """Swaps the tokens and the heads of the variable-length kernel, which has its tokens first."""
        return tensor.transpose(0, 1) if is_packed else tensor

    query, key, value = (heads_first(arguments[name]).float() for name in ("query", "key", "value"))
    group = query.shape[-3] // key.shape[-3]
    key = key.repeat_interleave(group, -3)
    value = value.repeat_interleave(group, -3)
    scale = arguments.get("scale") or query.shape[-1] ** -0.5
    bias = _packed_bias(arguments) if is_packed else _batched_bias(arguments)
    scores = query @ key.mT * scale + bias
    gradient = arguments.get("grad_out", arguments.get("grad_out_"))
    if is_packed and gradient is not None:
        weights = (scores - _as_in_memory(arguments["lse"]).unsqueeze(-1)).exp()
        output = heads_first(arguments["out"]).float()
    else:
        weights = scores.softmax(-1).masked_fill(bias.isneginf().all(-1, keepdim=True), 0)
        output = weights @ value
    if gradient is None:
        return [heads_first(output), scores.logsumexp(-1)] if is_packed else [output]
    gradient = heads_first(gradient).float()
    d_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, keepdim=True)) * scale
    d_key, d_value = (one.unflatten(-3, (-1, group)).sum(-3) for one in (d_scores.mT @ query, weights.mT @ gradient))
    return [heads_first(one) for one in (d_scores @ key, d_key, d_value, d_scores / scale)]


def _as_in_memory(lse: Tensor) -> Tensor:
    """Reads a log-sum-exp as the kernel does, which takes it to be contiguous and does not check."""
    return lse.as_strided(lse.shape, (lse.shape[1], 1))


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
