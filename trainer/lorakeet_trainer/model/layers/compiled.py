"""Compiles the element-wise work between the matrix products: norms, rotary embeddings, gated activations, the loss.

Each is several passes over memory in eager mode and one when compiled. As whole blocks are not compiled, there are only
a few small graphs, which take any length, so lengths need no buckets and a start needs no cache.
"""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

# Their forward is exactly down(act(gate(x)) * up(x)).
_GATED = {"LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "GemmaMLP", "Gemma2MLP", "Gemma3MLP"}
_WORTHWHILE_OPERATIONS = 1e17  # about five minutes of an H100


def is_worthwhile(device: torch.device, parameters: int, tokens: float) -> bool:
    return device.type == "cuda" and 4 * parameters * tokens >= _WORTHWHILE_OPERATIONS


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def _gate(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(compiled(_gate)(mlp.act_fn, mlp.gate_proj(x), mlp.up_proj(x)))


def compile_blocks(blocks: list[nn.Module], device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether this machine can compile."""
    try:
        probe = torch.ones(1, 5, 8, device=device, dtype=dtype, requires_grad=True)
        compiled(_gate)(nn.SiLU(), probe, probe + 1).sum().backward()
    except Exception as error:  # no compiler in the image, or a GPU that Triton does not support
        log.warning("cannot compile here, so training without: %s", str(error).strip().partition("\n")[0])
        return False
    torch._dynamo.config.suppress_errors = True  # a graph that fails later runs eagerly
    for module in (module for block in blocks for module in block.modules()):
        kind = type(module)
        if not kind.__module__.startswith("transformers.models."):
            continue
        if kind.__name__.endswith("RMSNorm"):
            module.forward = partial(compiled(kind.forward), module)
        elif kind.__name__ in _GATED:
            module.forward = partial(_gated_mlp, module)
        elif kind.__name__.endswith("Attention"):
            source: Any = sys.modules[kind.__module__]
            if hasattr(source, "apply_rotary_pos_emb") and not hasattr(source, "eager_rotary"):
                source.eager_rotary = source.apply_rotary_pos_emb
                source.apply_rotary_pos_emb = compiled(source.eager_rotary)
    log.info("compiled the norms, rotary embeddings, activations and loss")
    return True
