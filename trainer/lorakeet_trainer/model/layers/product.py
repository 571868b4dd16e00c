"""The product of a frozen matrix and of its adapter, as one operation.

peft adds the adapter's output with a cast, a scaling and a sum, each a pass over the layer's whole output. Here the
matrix product accumulates it in place. The weight is asked for again in the backward pass instead of being kept, so it
may be quantized, offloaded or sharded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakeet_trainer.device import device_of

Weight = Callable[[], Tensor]  # It returns the matrix as (outputs, inputs).


class LowRank(NamedTuple):
    """An adapter's part of one layer, which adds `scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


def frozen_product(
    x: Tensor, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None, low_rank: LowRank | None = None
) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        y = _Product.apply(x.reshape(-1, x.shape[-1]).to(dtype), weight, bias, *(low_rank or (None, None, 0, 0)))
    return y.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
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
        work = device_of(x.device).product_dtype(x.dtype)
        inputs = x.to(work)
        y = nn.functional.linear(inputs, weight().to(work), None if bias is None else bias.to(work))
        context.work = work
        context.weight = weight
        context.scale = scale
        context.dropout = dropout
        if a is not None:
            inputs, kept = torch.native_dropout(inputs, dropout, True) if dropout else (inputs, None)
            a = a.to(work)
            b = b.to(work)
            low = inputs @ a.T
            y.addmm_(low, b.T, alpha=scale)
            context.save_for_backward(x, kept, low, a, b)
        return y.to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dy = gradient.to(context.work)
        dx = dy @ context.weight().to(dy.dtype) if context.needs_input_grad[0] else None
        da = None
        db = None
        if saved := context.saved_tensors:
            x, kept, low, a, b = saved
            # Dropout's own scaling goes on the small side of each product.
            d_low = (dy @ b).mul_(context.scale / (1 - context.dropout))
            db = (dy.T @ low).float().mul_(context.scale)
            da = (d_low.T @ (x if kept is None else x * kept).to(dy.dtype)).float()
            if dx is not None:
                dx = dx.addmm_(d_low, a) if kept is None else dx.addcmul_(d_low @ a, kept)
        return None if dx is None else dx.to(gradient.dtype), None, None, da, db, None, None
