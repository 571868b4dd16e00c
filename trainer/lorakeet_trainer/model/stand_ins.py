"""Tensors that take no memory, and a way to run a model of any size on them."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lorakeet_trainer.compat import TorchDispatchMode, mutates, tree_flatten, tree_map_only, tree_unflatten

_SMALL = 1 << 14  # Operations on at most this many numbers are really computed.


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns zeros that take no memory, for code that needs only a weight's shape, type and device."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


class SkipLargeOperations(TorchDispatchMode):
    """Gives a stand-in as the result of each large operation on floats. Autograd records the operation as usual.

    The meta device would be simpler, but models branch on positions, masks and the choice of experts. Here those are
    computed, since they are small or are integers.
    """

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A stand-in cannot be viewed as complex numbers, which need two floats side by side.
        if operation is torch.ops.aten.view_as_complex.default and args[0].stride(-1) == 0:
            return stand_in(args[0].shape[:-1], args[0].dtype.to_complex(), args[0].device)
        if operation.is_view:
            return operation(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if mutates(operation):
            written = kwargs.get("out", args[0])
            is_shared = any(size > 1 and not step for size, step in zip(written.shape, written.stride(), strict=True))
            return written if is_shared or any(map(_is_large, inputs)) else operation(*args, **kwargs)
        described = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else (leaf,) for leaf in leaves)
        results = _results_on_meta(operation, described, structure)
        outputs = [leaf for leaf in tree_flatten(results)[0] if isinstance(leaf, Tensor)]
        if not outputs or not any(map(_is_large, inputs + outputs)):
            return operation(*args, **kwargs)
        return tree_map_only(Tensor, _zeros_like, results)


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > _SMALL and (tensor.is_floating_point() or tensor.is_complex())


def _zeros_like(tensor: Tensor) -> Tensor:
    if _is_large(tensor):
        return stand_in(tensor.shape, tensor.dtype, torch.device("cpu"))
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


@lru_cache(4096)
def _results_on_meta(operation: Any, described: tuple[tuple[Any, ...], ...], structure: Any) -> Any:
    """Returns an operation's results with no values, or None if their shapes depend on values. Layers repeat them."""
    leaves = [torch.empty(one[0], dtype=one[1], device="meta") if len(one) == 2 else one[0] for one in described]
    args, kwargs = tree_unflatten(leaves, structure)
    try:
        return operation(*args, **kwargs | ({"device": "meta", "pin_memory": False} if "device" in kwargs else {}))
    except (RuntimeError, TypeError):
        return None
