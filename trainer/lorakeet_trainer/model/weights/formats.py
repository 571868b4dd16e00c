"""The formats in which a frozen matrix is stored.

A layer expands its matrix for the forward pass, drops it, and expands it again for the backward pass. So only the
stored form stays in memory, wherever it is. bitsandbytes supplies its formats and kernels but not the layers: its
8-bit layer also quantizes activations, which makes results depend on the micro-batch, and its 4-bit layer repacks
weights for inference on some CPUs, which breaks gradients.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.compat import bitsandbytes
from lorakeet_trainer.model.stand_ins import stand_in
from lorakeet_trainer.model.weights.offload import Offload, Read

_NF4_BLOCK = 64
_OWN_SEGMENT = 10 * 2**20  # torch's allocator gives a tensor of this size a segment that fits it.
_ALIGNMENT = 512  # Each of its tensors starts at a multiple of this.
_SHARING = 32  # This many matrices share an allocation, and are held twice while they move into it.


@dataclass(frozen=True)
class Destination:
    """The type and the device of a matrix when it is expanded. Its bytes wait there too, unless it is offloaded."""

    dtype: torch.dtype
    device: torch.device
    offload: Offload | None = None


class StoredWeight(nn.Module):
    """An (outputs, inputs) matrix, kept as bytes. Each format is a subclass."""

    shapes_only = False
    """While this is set, `expand` gives a stand-in."""

    def __init__(self, shape: torch.Size, destination: Destination, *data: Tensor) -> None:
        """Keeps the bytes of `data`, one tensor after the other."""
        super().__init__()
        self.shape = shape
        self.dtype = destination.dtype
        self.device = destination.device
        self._offload = destination.offload
        if not data:
            return
        # This copies, so nothing stays mapped from a file.
        packed = torch.cat([part.contiguous().flatten().view(torch.uint8) for part in data])
        if self._offload:
            self._read: Read = self._offload.put(packed)
        else:
            # It is a parameter so that FSDP shards it, and bytes because a GPU's copy of floats rewrites NaN patterns.
            self.packed = nn.Parameter(packed.to(self.device), requires_grad=False)

    def _bytes(self) -> Tensor:
        return self._offload.get(self._read) if self._offload else self.packed.data

    def _unpack(self) -> Tensor:
        raise NotImplementedError

    def expand(self) -> Tensor:
        """Returns the matrix on its device, in its own type."""
        return stand_in(self.shape, self.dtype, self.device) if self.shapes_only else self._unpack()

    def extra_repr(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, on {self._offload or self.device}"


class DenseWeight(StoredWeight):
    """A matrix that is not quantized."""

    @classmethod
    def of(cls, weight: Tensor, spec: BaseModelSpec, destination: Destination) -> Self:
        return cls(weight.shape, destination, weight)

    def _unpack(self) -> Tensor:
        return self._bytes().view(self.dtype).view(self.shape)


class Int8Weight(StoredWeight):
    """A byte for each weight, and a scale for each row."""

    def __init__(self, data: Tensor, maxima: Tensor, destination: Destination) -> None:
        super().__init__(data.shape, destination, data)
        self._scales = (maxima.to(self.device).float() / 127).unsqueeze(1)

    @classmethod
    def of(cls, weight: Tensor, spec: BaseModelSpec, destination: Destination) -> Self:
        halves = weight.to(destination.device, torch.float16).contiguous()
        data, maxima, _ = bitsandbytes.functional.int8_vectorwise_quant(halves)
        return cls(data, maxima, destination)

    def _unpack(self) -> Tensor:
        dense = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return torch.mul(self._bytes().view(torch.int8).view(self.shape), self._scales, out=dense)


class Nf4Weight(StoredWeight):
    """Four bits for each weight, and a scale for each block of 64, as in QLoRA. A checkpoint's may be fp4 instead."""

    def __init__(self, data: Tensor, state: Any, destination: Destination) -> None:
        """Takes bitsandbytes' `QuantState`, on the destination's device."""
        super().__init__(state.shape, destination, data)
        self._state = state
        if self._offload:
            state.absmax = state.absmax.cpu()  # The scales are up to an eighth of the size.

    @classmethod
    def of(cls, weight: Tensor, spec: BaseModelSpec, destination: Destination) -> Self:
        options = {"blocksize": _NF4_BLOCK, "compress_statistics": spec.double_quantization, "quant_type": "nf4"}
        data, state = bitsandbytes.functional.quantize_4bit(weight.to(destination.device).contiguous(), **options)
        return cls(data, state, destination)

    def _unpack(self) -> Tensor:
        state = self._state
        if self._offload:
            state = copy.copy(state)
            state.absmax = state.absmax.to(self.device)
        return bitsandbytes.functional.dequantize_4bit(self._bytes().view(-1, 1), state).view(self.shape).to(self.dtype)


class JoinedWeight(StoredWeight):
    """Matrices that a checkpoint stores apart and the model takes as one, such as an expert's gate and up."""

    def __init__(self, parts: list[StoredWeight]) -> None:
        shape = torch.Size([sum(part.shape[0] for part in parts), parts[0].shape[1]])
        super().__init__(shape, Destination(parts[0].dtype, parts[0].device))
        self.parts: Any = nn.ModuleList(parts)

    def _unpack(self) -> Tensor:
        return torch.cat([part.expand() for part in self.parts])


class TransposedWeight(StoredWeight):
    """A matrix that a checkpoint stores as (inputs, outputs)."""

    def __init__(self, original: StoredWeight) -> None:
        super().__init__(torch.Size(reversed(original.shape)), Destination(original.dtype, original.device))
        self.original = original

    def _unpack(self) -> Tensor:
        return self.original.expand().T


# The keys are the values of `model.quantization`.
FORMATS: dict[str, type[DenseWeight | Int8Weight | Nf4Weight]] = {
    "none": DenseWeight,
    "int8": Int8Weight,
    "nf4": Nf4Weight,
}


def share_allocations(matrices: list[StoredWeight]) -> None:
    """Moves the bytes of many small matrices into a few allocations.

    torch puts small tensors into segments of a fixed size, and gpt-oss's experts would leave a sixth of those empty.
    """
    parts: Iterator[Any] = (part for matrix in matrices for part in matrix.modules())
    small = [part.packed for part in parts if hasattr(part, "packed") and part.packed.nbytes < _OWN_SEGMENT]
    for start in range(0, len(small), _SHARING):
        group = small[start : start + _SHARING]
        sizes = [-(-packed.nbytes // _ALIGNMENT) * _ALIGNMENT for packed in group]
        for packed, room in zip(group, group[0].new_empty(sum(sizes)).split(sizes), strict=True):
            packed.data = room[: packed.nbytes].copy_(packed)


def stored_bytes(kind: str, rows: int, columns: int, double_quantization: bool, item_size: int) -> tuple[int, int]:
    """Returns the bytes of a matrix in a format, and how many of them are scales that stay apart from the rest."""
    count = rows * columns
    if kind in ("nf4", "fp4"):
        scales = count // _NF4_BLOCK * (1 if double_quantization else 4)
        return count // 2 + scales, scales
    if kind == "int8":
        return count + 4 * rows, 4 * rows
    # FP8 has four bytes of scale for 128 by 128 weights, and MXFP4 one for 32.
    return {"none": count * item_size, "fp8": count + count // 4096, "mxfp4": count // 2 + count // 32}[kind], 0
