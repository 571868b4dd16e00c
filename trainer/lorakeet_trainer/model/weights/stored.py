"""Frozen weights that are quantized, offloaded or both.

A layer expands its matrix for the forward pass, drops it, and expands it again for the backward pass. So only the
stored form stays in memory, wherever it is. bitsandbytes supplies the formats and kernels but not the layers: its
8-bit layer also quantizes activations, which makes results depend on the micro-batch, and its 4-bit layer repacks
weights for inference on some CPUs, which breaks gradients.
"""

import os
import tempfile
from pathlib import Path

import bitsandbytes.functional as bnb
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.model.layers.linear import frozen_linear
from lorakeet_trainer.model.weights.offload import Prefetcher

_NF4_BLOCK = 64


def stored_bytes(rows: int, columns: int, spec: BaseModelSpec, item_size: int) -> int:
    count = rows * columns
    if spec.quantization == "nf4":
        return count // 2 + count // _NF4_BLOCK * (1 if spec.double_quantization else 4)
    return count + 4 * rows if spec.quantization == "int8" else count * item_size


class Disk:
    """One nameless scratch file, which goes away with the process."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def put(self, data: Tensor) -> tuple[int, int]:
        offset = self._file.tell()
        self._file.write(data.cpu().view(torch.uint8).numpy().data)
        self._file.flush()
        return offset, self._file.tell() - offset

    def get(self, offset: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        view, done = data.numpy().data, 0
        while done < size:  # one read returns at most 2 GiB
            done += os.preadv(self._file.fileno(), [view[done:]], offset + done)
        return data


class StoredMatrix(nn.Module):
    """An (outputs, inputs) matrix. `home` is where its bytes wait, and `device` is where it is used."""

    def __init__(
        self,
        weight: Tensor,
        spec: BaseModelSpec,
        device: torch.device,
        home: torch.device | Disk,
        prefetcher: Prefetcher | None = None,
    ) -> None:
        """An offloaded matrix has a `prefetcher`."""
        super().__init__()
        self._prefetcher = prefetcher
        self.shape, self.dtype, self.device, self.format = weight.shape, weight.dtype, device, spec.quantization
        if self.format == "nf4":
            options = {"blocksize": _NF4_BLOCK, "compress_statistics": spec.double_quantization, "quant_type": "nf4"}
            data, self._state = bnb.quantize_4bit(weight.to(device).contiguous(), **options)
        elif self.format == "int8":
            data, scales, _ = bnb.int8_vectorwise_quant(weight.to(device, torch.float16).contiguous())
            self._state = (scales.float() / 127).unsqueeze(1)
        else:
            data = weight.clone(memory_format=torch.contiguous_format)
        data = data.flatten().view(torch.uint8)
        self._on_disk = (home, home.put(data)) if isinstance(home, Disk) else None
        if not isinstance(home, Disk):
            # A parameter, which is what FSDP shards. Bytes, as a GPU's copy of floats rewrites NaN patterns.
            self.packed = nn.Parameter(data.to(home), requires_grad=False)
        if self.format == "nf4" and prefetcher:
            self._state.absmax = self._state.absmax.cpu()  # up to an eighth of the size

    def _read(self) -> Tensor:
        return self._on_disk[0].get(*self._on_disk[1]) if self._on_disk else self.packed.data

    def expand(self) -> Tensor:
        data = self._prefetcher.get(self._read) if self._prefetcher else self._read().to(self.device, non_blocking=True)
        if self.format == "nf4":
            kept, self._state.absmax = self._state.absmax, self._state.absmax.to(self.device)
            try:
                return bnb.dequantize_4bit(data.view(-1, 1), self._state).view(self.shape)
            finally:
                self._state.absmax = kept
        if self.format == "int8":
            dense = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            return torch.mul(data.view(torch.int8).view(self.shape), self._state, out=dense)
        return data.view(self.dtype).view(self.shape)

    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(x, self.expand, self.dtype)


class _Frozen:
    stored: StoredMatrix
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(x, self.stored.expand, self.stored.dtype, self.bias)


class FrozenLinear(_Frozen, nn.Linear):  # type: ignore[misc]
    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For DoRA, and for models that read a layer's weight instead of calling it."""
        return self.stored.expand()


class FrozenConv1D(_Frozen, Conv1D):
    """GPT-2's linear layer, whose weight is (inputs, outputs)."""

    @property
    def weight(self) -> Tensor:
        return self.stored.expand().T


FROZEN_CLASSES: dict[type, type] = {nn.Linear: FrozenLinear, Conv1D: FrozenConv1D}
