"""Stored weights for modules whose own code must run, such as DBRX's experts or DeepSeek V4's grouped projection."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorakeet_trainer.model.layers.mixins import mix_in
from lorakeet_trainer.model.layers.storable import by_output

# These are the weights that this thread has expanded for the forward pass that it is in.
_expanded: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("expanded", default=None)


def use_expanding_weights(module: nn.Module, parent: nn.Module, stored: dict[str, nn.Module]) -> None:
    """Replaces each of these parameters by a stored weight, or by a list of them."""
    for name in stored:
        delattr(module, name)
    module.stored = nn.ModuleDict(stored)
    mix_in(module, StoredTensors)
    # Experts may read the weights of a module inside them.
    reader = parent if type(parent).__name__.endswith("Experts") else module
    if not isinstance(reader, Expanding):
        mix_in(reader, Expanding)


class StoredTensors(nn.Module):
    """A mixin that expands a stored weight when the module's code reads it as an attribute."""

    def __getattr__(self, name: str) -> Any:
        all_stored: Any = self._modules.get("stored") or ()
        if name not in all_stored:
            return super().__getattr__(name)
        stored = all_stored[name]
        kept = {} if (current := _expanded.get()) is None else current
        if stored not in kept:
            is_stack = isinstance(stored, nn.ModuleList)
            kept[stored] = by_output(
                self, torch.stack([one.expand() for one in stored]) if is_stack else stored.expand()
            )
        return kept[stored]


class Expanding(nn.Module):
    """A mixin that runs the module again in the backward pass, where autograd would keep its expanded weights."""

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return checkpoint(self._expanding_once, *args, use_reentrant=False, **kwargs)
        return self._expanding_once(*args, **kwargs)

    def _expanding_once(self, *args: Any, **kwargs: Any) -> Any:
        token = _expanded.set({})
        try:
            return super().forward(*args, **kwargs)
        finally:
            _expanded.reset(token)
