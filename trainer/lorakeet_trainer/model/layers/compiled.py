"""Compiles the element-wise work between the matrix products: norms, rotary embeddings, gated activations, the loss.

Each is several passes over memory in eager mode and one when compiled. As whole blocks are not compiled, there are only
a few small graphs, which take any length, so lengths need no buckets and a start needs no cache.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer.compat import COMPILE_ERRORS, limit_recompiles
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.fallback import Notify, fall_back
from lorakeet_trainer.model.families import GATED_MLPS, is_library_code
from lorakeet_trainer.model.layers.mixins import mix_in

log = logging.getLogger(__name__)

Function = Callable[..., Any]
Compiler = Callable[[Function], Function]
# A norm has a graph for each rank of input, each device, one row or several, and with gradients or without.
_MOST_GRAPHS = 128
_WORTHWHILE_OPERATIONS = 1e17  # This is about five minutes of an H100.


def is_worthwhile(device: Device, parameters: int, tokens: float) -> bool:
    """Says whether a run is long enough to repay the time that compiling takes."""
    return device.has_own_memory and 4 * parameters * tokens >= _WORTHWHILE_OPERATIONS


def _compile(notify: Notify, function: Function) -> Function:
    """Returns the function compiled. Once a graph of it fails to compile, it runs eagerly."""
    current = torch.compile(function, dynamic=True)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal current
        try:
            return current(*args, **kwargs)
        except COMPILE_ERRORS as error:
            fall_back(notify, "SlowPath", f"cannot compile {function.__qualname__}, so it runs eagerly", error)
            current = function
            return function(*args, **kwargs)

    return run


def _gate(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


class Compiled(nn.Module):
    """A mixin for a module whose whole forward is compiled."""

    compiled_forward: Function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.compiled_forward(self, *args, **kwargs)


class CompiledGate(nn.Module):
    """A mixin for a gated MLP whose activation and product are compiled."""

    compiled_gate: Function
    act_fn: nn.Module
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.compiled_gate(self.act_fn, self.gate_proj(x), self.up_proj(x)))


def compile_blocks(blocks: list[nn.Module], device: Device, dtype: torch.dtype, notify: Notify) -> Compiler | None:
    """Compiles the blocks' element-wise work. Returns the compiler, or None where this machine has none."""
    limit_recompiles(_MOST_GRAPHS)
    try:
        probe = torch.ones(1, 5, 8, device=device.torch_device, dtype=dtype, requires_grad=True)
        torch.compile(_gate, dynamic=True)(nn.SiLU(), probe, probe + 1).sum().backward()
    except COMPILE_ERRORS as error:
        # The image may have no compiler, or Triton may not support the GPU.
        fall_back(notify, "SlowPath", "cannot compile here, so training goes on without", error)
        return None
    compiler = cache(partial(_compile, notify))
    for module in (module for block in blocks for module in block.modules() if is_library_code(module)):
        kind = type(module)
        if kind.__name__.endswith("RMSNorm"):
            mix_in(module, Compiled)
            vars(module)["compiled_forward"] = compiler(kind.forward)
        elif kind.__name__ in GATED_MLPS:
            mix_in(module, CompiledGate)
            vars(module)["compiled_gate"] = compiler(_gate)
        elif kind.__name__.endswith("Attention"):
            # transformers applies rotary embeddings in a function of the model's file, and not in a layer.
            source: Any = sys.modules[kind.__module__]
            if hasattr(source, "apply_rotary_pos_emb"):
                source.apply_rotary_pos_emb = compiler(inspect.unwrap(source.apply_rotary_pos_emb))
    log.info("compiled the norms, rotary embeddings, activations and loss")
    return compiler
