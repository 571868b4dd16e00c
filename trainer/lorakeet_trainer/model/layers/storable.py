"""Tells which modules hold the large frozen matrices, and how each lays them out."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorakeet_trainer.model.families import INPUT_WEIGHTED_EXPERTS
from lorakeet_trainer.model.skeleton import is_inside, is_linear, is_router, is_text

# Conv1D is GPT-2's linear layer, whose weight is (inputs, outputs).
PLAIN_LINEARS = (nn.Linear, Conv1D)


def is_plain_linear(module: nn.Module) -> bool:
    """Says whether a module computes just what `nn.Linear` or `Conv1D` does. A subclass is tried on small numbers."""
    if type(module) in PLAIN_LINEARS or not isinstance(module, nn.Linear):
        return type(module) in PLAIN_LINEARS
    # These are small whole numbers, whose products are exact in 16 bits.
    numbers = (torch.arange(26, device="cpu") * 5 % 7 - 3).bfloat16()
    x, weight, bias = numbers[:6].view(1, 2, 3), numbers[6:21].view(5, 3), numbers[21:]
    probe = copy.copy(module)
    own = {"weight": weight, "bias": None if module.bias is None else bias}
    vars(probe).update(_parameters=dict(module.named_parameters(recurse=False)) | own)
    try:
        found = probe.forward(x)
        return found.dtype == x.dtype and torch.equal(found, nn.functional.linear(x, weight, own["bias"]))
    except Exception:  # Its own forward may need anything.
        return False


def weights_its_inputs(module: nn.Module) -> bool:
    return any(kind.__name__ in INPUT_WEIGHTED_EXPERTS for kind in type(module).__mro__)


def is_fused_experts(module: Any) -> bool:
    """Says whether a module is routed experts that Lorakeet can run one by one. Most use transformers' interface."""
    return (hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")) or weights_its_inputs(module)


def is_transposed(module: Any) -> bool:
    """Says whether the module's matrices are (inputs, outputs)."""
    return isinstance(module, Conv1D) or weights_its_inputs(module) or getattr(module, "is_transposed", False)


def by_output(module: nn.Module, weight: Tensor) -> Tensor:
    """Turns a module's weight into (outputs, inputs), or back."""
    return weight.mT if is_transposed(module) else weight


def expert_tensors(experts: Any) -> tuple[str, str]:
    """Returns the names of fused experts' two stacks of matrices."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def matrix_names(module: nn.Module) -> tuple[str, ...]:
    """Returns the names of a module's own parameters that are frozen matrices, or stacks of them."""
    if is_fused_experts(module):
        return expert_tensors(module)
    if isinstance(module, PLAIN_LINEARS):
        return ("weight",)
    kind = type(module).__name__
    own = module.named_parameters(recurse=False) if "Expert" in kind and "Norm" not in kind else ()
    return tuple(name for name, parameter in own if parameter.ndim in (2, 3) and "bias" not in name)


def matrices(module: Any) -> list[tuple[int, int, int]]:
    """Returns the count, the outputs and the inputs of the matrices in each of those parameters."""
    shapes = (by_output(module, getattr(module, name)).shape for name in matrix_names(module))
    return [(shape[:-2].numel(), shape[-2], shape[-1]) for shape in shapes]


def storable(block_name: str, block: nn.Module, left_alone: set[str]) -> dict[str, nn.Module]:
    """Returns the modules of a block whose weights can be quantized and offloaded, but for those in `left_alone`."""
    return {
        name: module
        for name, module in block.named_modules(prefix=block_name)
        if (is_linear(name, module) or is_fused_experts(module) or _is_other_experts(name, module))
        and not any(is_inside(name, whole) for whole in left_alone)
    }


def _is_other_experts(name: str, module: nn.Module) -> bool:
    return bool(matrix_names(module)) and is_text(name) and not is_router(name)
