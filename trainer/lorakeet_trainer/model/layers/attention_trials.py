"""Tries attention's fast kernels at a model's head shape before training. A trial raises if the results differ."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lorakeet_trainer.device import Device
from lorakeet_trainer.model.fallback import differ
from lorakeet_trainer.model.layers.cudnn_attention import shortest_for_cudnn
from lorakeet_trainer.model.layers.packed_attention import Packing, packed_attention

_TOLERANCE = 0.05


class HeadShape(NamedTuple):
    """The query heads of a layer, its key heads, and their size."""

    heads: int
    groups: int
    size: int
    has_sinks: bool


class _Row:
    """Random queries, keys and values of some sequences."""

    def __init__(self, lengths: list[int], shape: HeadShape, device: Device, dtype: torch.dtype) -> None:
        where = device.torch_device
        sizes = [(1, count, sum(lengths), shape.size) for count in (shape.heads, shape.groups, shape.groups)]
        self._inputs = [torch.randn(size, device=where, dtype=dtype, requires_grad=True) for size in sizes]
        # These take from a tenth to nearly all of a query's weight.
        self._sinks = torch.linspace(1, 4, shape.heads, device=where) if shape.has_sinks else None
        self.edges = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=where)

    def results(self, packing: Packing, window: int | None = None) -> list[Tensor]:
        """Returns the output, and the gradients of the inputs."""
        q, k, v = self._inputs
        output, _ = packed_attention(
            nn.Module(), q, k, v, None, packing=packing, sliding_window=window, s_aux=self._sinks
        )
        return [output, *torch.autograd.grad(output.square().sum(), self._inputs)]


def try_flash(shape: HeadShape, device: Device, dtype: torch.dtype) -> None:
    """Compares the flash kernel, whole and in parts, with sdpa, or with the plain formula where there are sinks."""
    lengths = [31, 17]
    row = _Row(lengths, shape, device, dtype)
    for window in (None, 8):
        expected = row.results(Packing(lengths, None), window)
        found = (row.results(Packing(lengths, row.edges, tiled), window) for tiled in (False, True))
        if any(differ(one, expected, _TOLERANCE) for one in found):
            raise RuntimeError(f"its results differ from {'the plain formula' if shape.has_sinks else 'sdpa'}'s")


def try_cudnn(shape: HeadShape, device: Device, dtype: torch.dtype) -> None:
    """Compares cuDNN with the flash kernel, on a long sequence that has a neighbour and must be filled up."""
    lengths = [shortest_for_cudnn(shape.heads, shape.size) | 1, 17]
    row = _Row(lengths, shape, device, dtype)
    found = row.results(Packing(lengths, row.edges, host_edges=row.edges.cpu()))
    if differ(found, row.results(Packing(lengths, row.edges)), _TOLERANCE):
        raise RuntimeError("its results differ from the flash kernel's")
