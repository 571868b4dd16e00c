"""Cross entropy in float32, a slice at a time. torch's own keeps three float32 copies of the logits."""

from typing import Any

import torch
from torch import Tensor

from lorakeet_trainer.model.layers.compiled import compiled

# Logits that are in float32 at a time: few enough for a CPU's cache, and many enough to spare a GPU launches.
_SLICE = {"cpu": 1 << 19, "cuda": 1 << 25}


def cross_entropy_sum(logits: Tensor, labels: Tensor, compile_slices: bool) -> Tensor:
    return _CrossEntropy.apply(logits, labels, compile_slices)


def _normalizers(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1)


def _write_slopes(logits: Tensor, normalizers: Tensor, gradient: Tensor, out: Tensor) -> None:
    """Right everywhere but at the labels."""
    out.copy_((logits - normalizers[:, None]).exp_().mul_(gradient))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, compile_slices: bool) -> Tensor:
        context.rows, context.compile_slices = max(_SLICE[logits.device.type] // logits.shape[1], 1), compile_slices
        normalize = compiled(_normalizers) if compile_slices else _normalizers
        normalizers = torch.cat([normalize(part) for part in logits.detach().split(context.rows)])
        losses = normalizers - logits.gather(1, labels[:, None]).squeeze(1)
        context.save_for_backward(logits, labels, normalizers, losses)
        return losses.sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, normalizers, losses = context.saved_tensors
        write, result = compiled(_write_slopes) if context.compile_slices else _write_slopes, torch.empty_like(logits)
        slices = (tensor.split(context.rows) for tensor in (logits.detach(), normalizers, result))
        for part, part_normalizers, out in zip(*slices, strict=True):
            write(part, part_normalizers, gradient, out)
        at_labels = (torch.expm1(-losses) * gradient).to(result.dtype)
        return result.scatter_(1, labels[:, None], at_labels[:, None]), None, None
