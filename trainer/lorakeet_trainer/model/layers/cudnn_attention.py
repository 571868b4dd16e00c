"""Gives the long sequences of a row to cuDNN's attention, which on Hopper is much faster than torch's flash kernel.

cuDNN takes a tenth of a second to plan for each new shape, and torch keeps no plan of its kernel for ragged rows. So a
sequence goes to the kernel for plain batches, at one of a few lengths. The tokens that follow it in the row make up the
difference, since causal attention never looks at them. Tensors are (tokens, heads, size) here.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer import compat
from lorakeet_trainer.device import device_of
from lorakeet_trainer.model.layers.flash_attention import Flash

# A sequence's work is its heads' width times its length squared. With less, a call of its own costs more than it saves.
LEAST_WORK = 4096 * 1536**2
_TILE = 128  # cuDNN builds another kernel for lengths that are no multiple of this.
_NO_WEIGHT = 1e30  # A query with this log-sum-exp gives each key a weight of zero.


def shortest_for_cudnn(heads: int, size: int) -> int:
    return math.isqrt(LEAST_WORK // (heads * size))


def planned_length(length: int) -> int:
    """Rounds a length up to whole tiles, and to one of 16 lengths between two powers of two."""
    step = max(_TILE, 1 << length.bit_length() >> 5)
    return -(-length // step) * step


@dataclass(frozen=True)
class FlashAndCudnn(Flash):
    """Both kernels as one operator, so that a compiled block has one graph whichever of them a row needs."""

    host_edges: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return _attend(query, key, value, self.edges, self.host_edges, self.scale, self.window)

    def gradients(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        row = self.edges, self.host_edges, self.scale, self.window
        return _gradients(gradient, query, key, value, output, lse, *row)


@dataclass(frozen=True)
class _Cudnn:
    """cuDNN's kernel for neighbours of one length. Its inputs may go on past their end."""

    count: int
    length: int
    scale: float | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = map(self._batched, (query, key, value))
        output, lse = compat.cudnn_attention(query, key, value, self.scale)
        return self._in_a_row(output), self._in_a_row(lse).squeeze(2).T

    def gradients(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        gradient, query, key, value, output = map(self._batched, (gradient, query, key, value, output))
        # The queries that only fill up the length must add nothing to the gradients of the keys and values.
        own = lse.unflatten(1, (self.count, self.length)).transpose(0, 1)
        sums = nn.functional.pad(own, (0, planned_length(self.length) - self.length), value=_NO_WEIGHT)
        lse = sums.contiguous().unsqueeze(3)
        found = compat.cudnn_attention_backward(gradient, query, key, value, output, lse, self.scale)
        return tuple(map(self._in_a_row, found))

    def _batched(self, heads: Tensor) -> Tensor:
        """Returns (sequences, heads, tokens, size). The strides never vary, as they are a part of the plan."""
        missing = self.count * planned_length(self.length) - len(heads)
        heads = nn.functional.pad(heads, (0, 0, 0, 0, 0, missing)) if missing else heads
        return heads.contiguous().unflatten(0, (self.count, -1)).transpose(1, 2)

    def _in_a_row(self, batch: Tensor) -> Tensor:
        return batch.transpose(1, 2).flatten(0, 1)[: self.count * self.length]


def _calls(
    query: Tensor, value: Tensor, edges: Tensor, host_edges: Tensor, scale: float | None, window: int | None
) -> Iterator[tuple[Flash | _Cudnn, slice, slice]]:
    """Yields the kernel for each run of sequences, with the run's own tokens and those that the kernel reads."""
    _, heads, size = query.shape
    is_possible = value.shape[2] == size and device_of(query.device).has_cudnn_attention(query.dtype, size)
    starts = host_edges.tolist()
    lengths = [end - start for start, end in pairwise(starts)]

    def suits_cudnn(index: int) -> bool:
        return is_possible and shortest_for_cudnn(heads, size) <= lengths[index] <= (window or math.inf)

    for is_for_cudnn, run in groupby(range(len(lengths)), suits_cudnn):
        first, *others = run
        end = first + 1 + len(others)
        own = slice(starts[first], starts[end])
        length = lengths[first]
        if not is_for_cudnn:
            own_edges = edges[first : end + 1]
            yield Flash(own_edges - own.start if first else own_edges, max(lengths[first:end]), scale, window), own, own
        elif set(lengths[first:end]) == {planned_length(length)}:
            yield _Cudnn(end - first, length, scale), own, own
        else:
            for start, stop in pairwise(starts[first : end + 1]):
                read = slice(start, start + planned_length(stop - start))
                yield _Cudnn(1, stop - start, scale), slice(start, stop), read


def _joined(parts: tuple[Tensor, ...], dim: int = 0) -> Tensor:
    return (torch.cat(parts, dim) if len(parts) > 1 else parts[0]).contiguous()


@torch.library.custom_op("lorakeet::attention", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Tensor,
    host_edges: Tensor,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    calls = _calls(query, value, edges, host_edges, scale, window)
    found = [kernel.attend(query[read], key[read], value[read]) for kernel, _, read in calls]
    outputs, sums = zip(*found, strict=True)
    return _joined(outputs), _joined(sums, 1)


@_attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    return query.new_empty(tokens, heads, value.shape[2]), query.new_empty(heads, tokens, dtype=torch.float32)


@torch.library.custom_op("lorakeet::attention_gradients", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    edges: Tensor,
    host_edges: Tensor,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    found = [
        kernel.gradients(gradient[read], query[read], key[read], value[read], output[read], lse[:, own].contiguous())
        for kernel, own, read in _calls(query, value, edges, host_edges, scale, window)
    ]
    d_query, d_key, d_value = map(_joined, zip(*found, strict=True))
    return d_query, d_key, d_value


@_gradients.register_fake
def _(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, edges, host_edges, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(query, key, value, *output, edges, host_edges)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, *ctx.saved_tensors, ctx.scale, ctx.window), None, None, None, None


_attend.register_autograd(_differentiate, setup_context=_keep)
