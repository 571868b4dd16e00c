"""The log-probabilities of targets, in float32 and a slice at a time. torch's own keeps three float32 copies."""

import operator
from typing import Any

import torch
from torch import Tensor

from lorakeet_trainer.device import device_of
from lorakeet_trainer.model.layers.compiled import Compiler


def target_logprobs(logits: Tensor, targets: Tensor, compiler: Compiler | None = None) -> Tensor:
    """Takes a row of logits for each target, and returns a float32 number for each."""
    # A compiled kernel makes no float32 copy, so it needs no slices.
    rows = len(logits) if compiler else device_of(logits.device).logits_per_slice // logits.shape[1]
    return _Logprobs.apply(logits, targets, max(rows, 1), compiler or (lambda function: function))


def _fix_width(logits: Tensor) -> None:
    """Makes the vocabulary's size a constant to the compiler. Its kernels would otherwise divide for each logit."""
    operator.index(logits.shape[1])


def _normalizers(logits: Tensor) -> Tensor:
    _fix_width(logits)
    return logits.float().logsumexp(1)


def _write_scaled_softmax(logits: Tensor, normalizers: Tensor, scales: Tensor, out: Tensor) -> None:
    _fix_width(logits)
    out.copy_((logits - normalizers[:, None]).exp_().mul_(scales[:, None]))


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, rows: int, compiler: Compiler) -> Tensor:
        context.rows = rows
        context.compiler = compiler
        normalizers = torch.cat([compiler(_normalizers)(part) for part in logits.detach().split(context.rows)])
        logprobs = logits.gather(1, targets[:, None]).squeeze(1) - normalizers
        context.save_for_backward(logits, targets, normalizers, logprobs)
        return logprobs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        logits, targets, normalizers, logprobs = context.saved_tensors
        scales = -gradient
        result = torch.empty_like(logits)
        # A logit's gradient is its probability, less one at the target, times the row's scale.
        slices = (tensor.split(context.rows) for tensor in (logits.detach(), normalizers, scales, result))
        for parts in zip(*slices, strict=True):
            context.compiler(_write_scaled_softmax)(*parts)
        at_targets = (torch.expm1(logprobs) * scales).to(result.dtype)
        return result.scatter_(1, targets[:, None], at_targets[:, None]), None, None, None
