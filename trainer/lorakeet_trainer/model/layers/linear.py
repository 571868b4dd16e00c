"""A frozen linear layer and its adapter as one operation.

peft adds the adapter's output with a cast, a scaling and a sum, each a pass over the layer's whole output. Here the
matrix product accumulates it in place. The weight is asked for again in the backward pass instead of being kept, so it
may be quantized, offloaded or sharded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorakeet_trainer.model.precision import product_dtype

Weight = Callable[[], Tensor]  # (outputs, inputs)


def frozen_linear(
    x: Tensor,
    weight: Weight,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    adapter: tuple[Any, ...] = (None, None, 0, 0),
) -> Tensor:
    """`adapter` is A, B, their scale and the dropout rate."""
    with torch.autocast(x.device.type, enabled=False):
        y = _Linear.apply(x.reshape(-1, x.shape[-1]).to(dtype), weight, bias, *adapter)
    return y.view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor,
        scale: float,
        dropout: float,
    ) -> Tensor:
        work = product_dtype(x)
        inputs = x.to(work)
        y = nn.functional.linear(inputs, weight().to(work), None if bias is None else bias.to(work))
        context.weight, context.scale, context.dropout = weight, scale, dropout
        if a is not None:
            inputs, kept = torch.native_dropout(inputs, dropout, True) if dropout else (inputs, None)
            a, b = a.to(work), b.to(work)
            low = inputs @ a.T
            y.addmm_(low, b.T, alpha=scale)
            context.save_for_backward(x, kept, low, a, b)
        return y.to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dy = gradient.to(product_dtype(gradient))
        dx = dy @ context.weight().to(dy.dtype) if context.needs_input_grad[0] else None
        da = db = None
        if saved := context.saved_tensors:
            x, kept, low, a, b = saved
            # Dropout's own scaling goes on the small side of each product.
            d_low = (dy @ b).mul_(context.scale / (1 - context.dropout))
            db = (dy.T @ low).float().mul_(context.scale)
            da = (d_low.T @ (x if kept is None else x * kept).to(dy.dtype)).float()
            if dx is not None:
                dx = dx.addmm_(d_low, a) if kept is None else dx.addcmul_(d_low @ a, kept)
        return None if dx is None else dx.to(gradient.dtype), None, None, da, db, None, None


def _weight_of(layer: Any) -> Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _adapted(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    dropout = getattr(layer.lora_dropout["default"], "p", 0.0) if layer.training else 0.0
    adapter = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"], dropout
    return frozen_linear(x, partial(_weight_of, layer.base_layer), dtype, layer.base_layer.bias, adapter)


def _plain(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    return frozen_linear(x, partial(_weight_of, layer), dtype, layer.bias)


def fuse_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """Leaves DoRA to peft, and a layer with a forward of its own to itself."""

    def is_plain(layer: Any) -> bool:
        ordinary = type(layer) in (nn.Linear, Conv1D) or hasattr(layer, "stored")
        return ordinary and not any(parameter.requires_grad for parameter in layer.parameters())

    for module in model.modules():
        if type(module) is lora.Linear and not module.lora_variant and is_plain(module.base_layer):
            module.forward = partial(_adapted, module, dtype)
        elif type(module) in (nn.Linear, Conv1D) and is_plain(module) and module.weight.dtype == dtype:
            module.forward = partial(_plain, module, dtype)
