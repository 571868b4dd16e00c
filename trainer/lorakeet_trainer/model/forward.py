"""The loss of one micro-batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorakeet_trainer.data.token_files import unpack
from lorakeet_trainer.model.attention import Attention, Packing

# Logits that are in float32 at a time: few enough for a CPU's cache, and many enough to spare a GPU launches.
_LOSS_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 25}


class Forward:
    def __init__(
        self, model: Any, blocks: list[nn.Module], attention: Attention, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self.attention, self.device, self._dtype = model, attention, device, dtype
        self.recomputed = 0  # how many blocks, from the first, are run again in the backward pass
        self._positions: Tensor | None = None
        # The model's own head runs, with whatever scale or soft cap follows it, but only where there is a target.
        model.get_output_embeddings().register_forward_pre_hook(self._keep_targets)
        for index, block in enumerate(blocks):
            block.forward = partial(self._run_block, index, block.forward)

    def _keep_targets(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        return None if self._positions is None else (args[0].flatten(0, 1)[self._positions].unsqueeze(0),)

    def _run_block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index < self.recomputed and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def loss_sum(self, examples: list[NDArray[np.uint32]]) -> Tensor:
        """The cross entropy summed over the examples' targets."""
        lengths = [len(example) for example in examples]
        inputs: dict[str, Any]
        if self.attention.packed:
            packed = np.concatenate(examples)[None]
            edges = self._tensor(np.cumsum([0, *lengths], dtype=np.int32)) if self.attention.flash else None
            positions = np.concatenate([np.arange(length) for length in lengths])[None]
            inputs = {"position_ids": self._tensor(positions), "packing": Packing(lengths, edges)}
        else:
            real = np.arange(max(lengths)) < np.array(lengths)[:, None]
            packed = np.zeros(real.shape, np.uint32)
            packed[real] = np.concatenate(examples)
            inputs = {"attention_mask": self._tensor(real.astype(np.int64))}
        ids, is_target = unpack(packed)
        # An example's first token is never a target, so the position before a target is in the same example.
        targets = np.flatnonzero(is_target)
        self._positions = self._tensor(targets - 1)
        try:
            with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
                logits = self.model(input_ids=self._tensor(ids), use_cache=False, **inputs).logits
        finally:
            self._positions = None
        assert logits.shape[:2] == (1, len(targets)), "the model did not call its output embeddings"
        return _CrossEntropy.apply(logits.squeeze(0), self._tensor(ids.ravel()[targets]))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pinned memory, the copy does not wait for the GPU to finish the micro-batch before.
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


class _CrossEntropy(torch.autograd.Function):
    """In float32, a slice at a time. torch's own keeps three float32 copies of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        rows = max(_LOSS_CHUNK[logits.device.type] // logits.shape[1], 1)
        normalizers = torch.cat([part.float().logsumexp(1) for part in logits.split(rows)])
        context.save_for_backward(logits, labels, normalizers)
        context.rows = rows
        return (normalizers - logits.gather(1, labels[:, None]).squeeze(1)).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        saved = context.saved_tensors
        result = torch.empty_like(saved[0])
        slices = (tensor.split(context.rows) for tensor in (*saved, result))
        for logits, labels, normalizers, out in zip(*slices, strict=True):
            probabilities = (logits - normalizers[:, None]).exp_()
            probabilities.scatter_add_(1, labels[:, None], probabilities.new_full((len(labels), 1), -1.0))
            torch.mul(probabilities, gradient, out=out)
        return result, None
