"""torch's flash kernel for sequences of different lengths. Tensors are (tokens, heads, size) here."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from lorakeet_trainer import compat
from lorakeet_trainer.model.layers.heads import Heads, heads_in_parts


@dataclass(frozen=True)
class Flash:
    """The kernel, set up for one row and one layer."""

    edges: Tensor
    longest: int
    scale: float | None
    window: int | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, which autograd can go through, and the scores' log-sum-exp as (heads, tokens)."""
        options: dict[str, Any] = {"scale": self.scale, "window_size": self._sides, "return_aux": AuxRequest(lse=True)}
        options |= compat.VARLEN_GROUPED_HEADS
        inputs = query, key, _widened(value, query.shape[2])
        output, lse = varlen_attn(*inputs, self.edges, self.edges, self.longest, self.longest, **options)
        return _narrowed(output, value.shape[2]), lse

    def gradients(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient, wide_value, output = (_widened(one, query.shape[2]) for one in (gradient, value, output))
        d_query, d_key, d_value = compat.varlen_attention_backward(
            gradient, (query, key, wide_value), output, lse, self.edges, self.longest, self.scale, self._sides
        )
        return d_query, d_key, _narrowed(d_value, value.shape[2])

    @property
    def _sides(self) -> tuple[int, int]:
        return self.window - 1 if self.window else -1, 0


def _widened(heads: Tensor, size: int) -> Tensor:
    """Fills heads up with zeros, since the kernel wants the values as wide as the queries."""
    return nn.functional.pad(heads, (0, size - heads.shape[2])) if heads.shape[2] < size else heads


def _narrowed(heads: Tensor, size: int) -> Tensor:
    return heads[:, :, :size] if heads.shape[2] > size else heads


@torch.compiler.disable
def flash_in_parts(
    flash: Flash, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, most_heads: int
) -> Tensor:
    """Attends with up to `most_heads` at a time, since the backward kernel works in four times their queries' memory.

    A sink is one more score in the softmax, whose weight goes to no value. The kernel knows nothing of it, but its
    backward pass takes each weight to be exp(score - lse). With the sink in `lse` and in the output, it is exact.
    """
    parts = heads_in_parts(query.shape[1], key.shape[1], most_heads)
    return _InParts.apply(query, key, value, sinks, flash, parts)


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, flash: Flash, parts: list[Heads]
    ) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        sums = []
        for heads, groups in parts:
            attended, lse = flash.attend(query[:, heads], key[:, groups], value[:, groups])
            if sinks is None:
                output[:, heads] = attended
            else:
                sink = sinks[heads, None]
                torch.mul(attended, (lse - sink).sigmoid_().T.unsqueeze(2), out=output[:, heads])
                lse = torch.logaddexp(lse, sink)
            sums.append(lse)
            del attended
        context.save_for_backward(query, key, value, sinks, output, *sums)
        context.flash = flash
        context.parts = parts
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, *sums = context.saved_tensors
        d_sinks = None
        if context.needs_input_grad[3]:
            weights = (sinks[:, None] - torch.cat(sums)).exp_()
            along_output = [(gradient[:, heads].float() * output[:, heads]).sum(2).T for heads, _ in context.parts]
            d_sinks = -(weights * torch.cat(along_output)).sum(1)
        if len(sums) == 1:
            return *context.flash.gradients(gradient, query, key, value, output, *sums), d_sinks, None, None
        d_query, d_key, d_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for (heads, groups), lse in zip(context.parts, sums, strict=True):
            d_query[:, heads], of_keys, of_values = context.flash.gradients(
                gradient[:, heads], query[:, heads], key[:, groups], value[:, groups], output[:, heads], lse
            )
            d_key[:, groups].add_(of_keys)
            d_value[:, groups].add_(of_values)
            del of_keys, of_values
        return d_query, d_key, d_value, d_sinks, None, None
