"""Compiles decoder blocks, which fuses the element-wise work between their matrix products.

A graph takes any number of tokens and serves every block of its kind, so lengths need no buckets. Only the blocks of
models that pack are compiled whole. Others may loop over the tokens, and have just their norms and MLPs compiled.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, fx, nn

from lorakeet.version import __version__
from lorakeet_trainer.compat import COMPILE_ERRORS, COMPILE_RESTARTS, configure_compiler, inductor
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.fallback import Notify, fall_back
from lorakeet_trainer.model.layers.mixins import mix_in
from lorakeet_trainer.model.layers.traced_product import join_siblings

Function = Callable[..., Any]
Compiler = Callable[[Function], Function]
# A function has a graph for each kind of layer, each device, one token or several, and with gradients or without.
_MOST_GRAPHS = 128
# This is about two minutes of an H100. Compiling takes 15 seconds there with many cores, and saves a quarter.
_WORTHWHILE_OPERATIONS = 5e16


def is_worthwhile(device: Device, parameters: int, tokens: float) -> bool:
    """Says whether a run is long enough to repay the time that compiling takes."""
    return device.has_own_memory and 4 * parameters * tokens >= _WORTHWHILE_OPERATIONS


def _build(notify: Notify, module: fx.GraphModule, inputs: list[Any]) -> Any:
    """Builds the kernels of a captured graph. If that fails, the graph runs as it is."""
    join_siblings(module.graph)
    module.recompile()
    try:
        return inductor(module, inputs)
    except COMPILE_RESTARTS:
        raise
    except Exception as error:  # Each of the compiler's stages has errors of its own.
        fall_back(notify, "SlowPath", "cannot compile a part of the model, so it runs eagerly", error)
        return module.forward


def _compile(notify: Notify, backend: Function, function: Function) -> Function:
    """Returns the function compiled. Once it has failed to be traced, it runs eagerly where it has no graph.

    The graphs that it has stay in use, since a block must be recomputed just as it was first run.
    """
    compiled = torch.compile(function, dynamic=True, backend=backend)
    has_failed = False

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        if not has_failed:
            try:
                return compiled(*args, **kwargs)
            except COMPILE_ERRORS as error:
                fall_back(notify, "SlowPath", f"cannot compile {function.__qualname__}, so it runs eagerly", error)
                has_failed = True
        with torch.compiler.set_stance("eager_on_recompile"):
            return compiled(*args, **kwargs)

    return run


def _probe(x: Tensor) -> Tensor:
    return nn.functional.silu(x) * x


def find_compiler(device: Device, dtype: torch.dtype, notify: Notify) -> Compiler | None:
    """Returns the compiler, or None where this machine has none."""
    # A cached graph holds the backward pass of Lorakeet's own operators, which another release may change.
    configure_compiler(_MOST_GRAPHS, cache_tag=f"lorakeet {__version__}")
    try:
        x = torch.ones(1, 5, 8, device=device.torch_device, dtype=dtype, requires_grad=True)
        torch.compile(_probe, dynamic=True, backend=inductor)(x).sum().backward()
    except COMPILE_ERRORS as error:
        # The image may have no compiler, or Triton may not support the GPU.
        fall_back(notify, "SlowPath", "cannot compile here, so training goes on without", error)
        return None
    return cache(partial(_compile, notify, partial(_build, notify)))


class Compiled(nn.Module):
    """A mixin for a module whose forward is compiled, by itself or as a part of the block around it."""

    compiled_forward: Function
    runs_eagerly = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.runs_eagerly:
            return super().forward(*args, **kwargs)
        return self.compiled_forward(self, *args, **kwargs)


class Uncompiled(nn.Module):
    """A mixin for a module that interrupts a compiled graph, because its work depends on the data."""

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


def compile_modules(modules: list[nn.Module], compiler: Compiler) -> None:
    """Compiles each module's forward. Routed experts inside them stay as they are."""
    for module in modules:
        for inner in module.modules():
            if "Experts" in type(inner).__name__ and not isinstance(inner, Uncompiled):
                mix_in(inner, Uncompiled)
        vars(module)["compiled_forward"] = compiler(type(module).forward)
        mix_in(module, Compiled)
