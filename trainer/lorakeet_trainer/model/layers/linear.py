"""Frozen linear layers, and the LoRA layer around them. They stay instances of the classes that peft knows."""

from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer.compat import PeftLoraLinear
from lorakeet_trainer.model.layers.mixins import mix_in
from lorakeet_trainer.model.layers.product import LowRank, frozen_product
from lorakeet_trainer.model.layers.storable import by_output, is_plain_linear
from lorakeet_trainer.model.weights.formats import StoredWeight


class Frozen(nn.Module):
    """A mixin for a linear layer whose weight is an ordinary parameter that is not trained."""

    weight: Tensor
    bias: Tensor | None

    def matrix(self) -> Tensor:
        """Returns the weight as (outputs, inputs)."""
        return by_output(self, self.weight)

    def product(self, x: Tensor, low_rank: LowRank | None = None) -> Tensor:
        return frozen_product(x, self.matrix, self.weight.dtype, self.bias, low_rank)

    def forward(self, x: Tensor) -> Tensor:
        # `modulesToSave` trains a copy of the layer, which has this class too.
        return super().forward(x) if self.weight.requires_grad else self.product(x)


class Stored(Frozen):
    """A mixin for a linear layer whose weight is quantized, offloaded or both."""

    stored: StoredWeight

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Expands the weight, for DoRA and for models that read a layer's weight instead of calling it."""
        return by_output(self, self.stored.expand())

    def matrix(self) -> Tensor:
        return self.stored.expand()

    def product(self, x: Tensor, low_rank: LowRank | None = None) -> Tensor:
        return frozen_product(x, self.stored.expand, self.stored.dtype, self.bias, low_rank)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)


class LoraLinear(PeftLoraLinear):
    """peft's LoRA layer, with the frozen product and the adapter's as one operation."""

    def forward(self, x: Tensor) -> Tensor:
        names = [] if self.disable_adapters else [name for name in self.active_adapters if name in self.lora_A]
        if len(names) != 1 or names[0] in self.lora_variant:
            return super().forward(x)  # This is the base alone, or DoRA.
        (name,) = names
        dropout = getattr(self.lora_dropout[name], "p", 0.0) if self.training else 0.0
        low_rank = LowRank(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name], dropout)
        return self.base_layer.product(x, low_rank)

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)


def use_stored_weight(layer: Any, stored: StoredWeight) -> None:
    del layer.weight
    layer.stored = stored
    mix_in(layer, Stored)


def freeze_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """Switches the plain linear layers to `Frozen`. A layer that computes otherwise, or in another type, stays."""
    for module in model.modules():
        if not hasattr(module, "stored") and is_plain_linear(module) and module.weight.dtype == dtype:
            mix_in(module, Frozen)


def fuse_adapters(model: nn.Module) -> None:
    """Switches peft's layers around frozen ones to `LoraLinear`."""
    for module in model.modules():
        if type(module) is PeftLoraLinear and isinstance(module.base_layer, Frozen):
            module.__class__ = LoraLinear
