"""Tells whether a tensor is finite, for tensors that are too large to copy."""

from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    """Looks at the extremes alone, which takes no memory. `isfinite` would take nearly twice the tensor's."""
    return not tensor.numel() or all(extreme.isfinite() for extreme in tensor.detach().aminmax())
