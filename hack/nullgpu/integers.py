"""Gives `shapes` the numbers of its integers and masks, by which a vision tower sizes its work."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hack.nullgpu import driver
from hack.nullgpu.values import INDEXING, Args, Kwargs, Values, on_device, on_host

_COUNTING = (torch.bool, torch.int32, torch.int64)


def _places(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """Returns a mask as the places where it is set, since the CUDA code would count those with a kernel."""
    if index is None or index.dtype != torch.bool or not index.is_cuda:
        return (index,)
    driver.count_wait()
    return on_device(on_host(index).nonzero(), index.device).unbind(1)


class _Integers(Values):
    """A dispatch mode that computes only the operations whose tensors are all integers or masks."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """torch compiles under this mode, which leaves a graph's numbers alone."""
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        kinds = [
            one.dtype if isinstance(one, Tensor) else one for one in leaves if isinstance(one, Tensor | torch.dtype)
        ]
        is_counting = all(kind in _COUNTING for kind in kinds)
        if is_counting and operation._opname == "_local_scalar_dense" and args[0].is_cuda:
            driver.count_wait()
            return on_host(args[0]).item()
        if is_counting:
            return super().__torch_dispatch__(operation, types, args, kwargs)
        if operation._opname in INDEXING:
            args = (args[0], [places for index in args[1] for places in _places(index)], *args[2:])
        result = operation(*args, **kwargs)
        # What comes of a float reads as zero, as everything does in `shapes`.
        for one in () if operation.is_view or operation._schema.is_mutable else tree_leaves(result):
            if isinstance(one, Tensor) and one.is_cuda and one.dtype in _COUNTING:
                on_host(one).zero_()
        return result


def compute_integers() -> None:
    """Gives numbers to the integers of this thread, and of the backward passes that it starts."""
    _Integers().__enter__()
