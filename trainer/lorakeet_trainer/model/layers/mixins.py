"""Gives a library's module new behaviour while it keeps its name, its parameters and its place in the model."""

from functools import cache

from torch import nn


@cache
def _subclass(mixin: type, kind: type) -> type:
    # transformers and peft read `__module__` to find a class's source.
    return type(f"{mixin.__name__}{kind.__name__}", (mixin, kind), {"__module__": kind.__module__})


def mix_in(module: nn.Module, mixin: type) -> None:
    """Makes the module an instance of a subclass that is named after both, so that `print(model)` shows what runs."""
    kind: type = type(module)
    module.__class__ = _subclass(mixin, kind)
