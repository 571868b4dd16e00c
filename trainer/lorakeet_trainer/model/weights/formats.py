"""The formats in which a frozen matrix is stored.

A layer expands its matrix for the forward pass, drops it, and expands it again for the backward pass. So only the
stored form stays in memory, wherever it is. bitsandbytes supplies the formats and kernels but not the layers: its
8-bit layer also quantizes activations, which makes results depend on the micro-batch, and its 4-bit layer repacks
weights for inference on some CPUs, which breaks gradients.
"""

import copy

import torch
from torch import Tensor, nn

from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.compat import bitsandbytes
from lorakeet_trainer.model.weights.offload import Offload, Read

_NF4_BLOCK = 64


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns zeros that take no memory, for code that needs only a weight's shape, type and device."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


class StoredWeight(nn.Module):
    """An (outputs, inputs) matrix, kept as bytes. Each format is a subclass."""

    shapes_only = False
    """While this is set, `expand` gives a stand-in."""

    def __init__(self, weight: Tensor, spec: BaseModelSpec, device: torch.device, offload: Offload | None) -> None:
        """Stores `weight` for use on `device`. Its bytes wait there too, unless there is an `offload`."""
        super().__init__()
        self.shape = weight.shape
        self.dtype = weight.dtype
        self.device = device
        self._offload = offload
        data = self._pack(weight, spec).flatten().view(torch.uint8)
        if offload:
            self._read: Read = offload.put(data)
        else:
            # It is a parameter so that FSDP shards it, and bytes because a GPU's copy of floats rewrites NaN patterns.
            self.packed = nn.Parameter(data.to(device), requires_grad=False)

    @staticmethod
    def size(rows: int, columns: int, spec: BaseModelSpec, item_size: int) -> int:
        """Returns the bytes that a matrix takes in this format."""
        raise NotImplementedError

    def _pack(self, weight: Tensor, spec: BaseModelSpec) -> Tensor:
        raise NotImplementedError

    def _unpack(self, data: Tensor) -> Tensor:
        raise NotImplementedError

    def expand(self) -> Tensor:
        """Returns the matrix on its device, in its own type."""
        if self.shapes_only:
            return stand_in(self.shape, self.dtype, self.device)
        return self._unpack(self._offload.get(self._read) if self._offload else self.packed.data)

    def extra_repr(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, on {self._offload or self.device}"


class DenseWeight(StoredWeight):
    """A matrix that is not quantized."""

    @staticmethod
    def size(rows: int, columns: int, spec: BaseModelSpec, item_size: int) -> int:
        return rows * columns * item_size

    def _pack(self, weight: Tensor, spec: BaseModelSpec) -> Tensor:
        return weight.clone(memory_format=torch.contiguous_format)

    def _unpack(self, data: Tensor) -> Tensor:
        return data.view(self.dtype).view(self.shape)


class Int8Weight(StoredWeight):
    """A byte for each weight, and a scale for each row."""

    @staticmethod
    def size(rows: int, columns: int, spec: BaseModelSpec, item_size: int) -> int:
        return rows * columns + 4 * rows

    def _pack(self, weight: Tensor, spec: BaseModelSpec) -> Tensor:
        halves = weight.to(self.device, torch.float16).contiguous()
        data, maxima, _ = bitsandbytes.functional.int8_vectorwise_quant(halves)
        self._scales = (maxima.float() / 127).unsqueeze(1)
        return data

    def _unpack(self, data: Tensor) -> Tensor:
        dense = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return torch.mul(data.view(torch.int8).view(self.shape), self._scales, out=dense)


class Nf4Weight(StoredWeight):
    """Four bits for each weight, and a scale for each block of 64, as in QLoRA."""

    @staticmethod
    def size(rows: int, columns: int, spec: BaseModelSpec, item_size: int) -> int:
        count = rows * columns
        return count // 2 + count // _NF4_BLOCK * (1 if spec.double_quantization else 4)

    def _pack(self, weight: Tensor, spec: BaseModelSpec) -> Tensor:
        options = {"blocksize": _NF4_BLOCK, "compress_statistics": spec.double_quantization, "quant_type": "nf4"}
        data, self._state = bitsandbytes.functional.quantize_4bit(weight.to(self.device).contiguous(), **options)
        if self._offload:
            self._state.absmax = self._state.absmax.cpu()  # The scales are up to an eighth of the size.
        return data

    def _unpack(self, data: Tensor) -> Tensor:
        state = self._state
        if self._offload:
            state = copy.copy(state)
            state.absmax = state.absmax.to(self.device)
        return bitsandbytes.functional.dequantize_4bit(data.view(-1, 1), state).view(self.shape)


# The keys are the values of `model.quantization`.
FORMATS: dict[str, type[StoredWeight]] = {"none": DenseWeight, "int8": Int8Weight, "nf4": Nf4Weight}


def stored_bytes(rows: int, columns: int, spec: BaseModelSpec, item_size: int) -> int:
    return FORMATS[spec.quantization].size(rows, columns, spec, item_size)
