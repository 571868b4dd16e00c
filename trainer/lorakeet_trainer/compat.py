"""Everything that the trainer takes from a library's private parts, and the libraries that need care to import.

When a new release of a library breaks the trainer, this is the first file to read.
"""

import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Hides the `kernels` package for the length of an import.

    On a CPU with AVX512-BF16, importing bitsandbytes would ask the Hub for a kernel that training never uses.
    """
    present = sys.modules.pop("kernels", None)
    logger = logging.getLogger("bitsandbytes")
    level = logger.level
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if present:
            sys.modules["kernels"] = present


with _without_hub_kernels():
    import bitsandbytes

# These come after bitsandbytes, since they may import it themselves.
import peft  # noqa: E402
from peft.tuners.lora import Linear as PeftLoraLinear  # noqa: E402
from peft.tuners.lora.layer import ParamWrapper  # noqa: E402
from peft.tuners.tuners_utils import BaseTunerLayer  # noqa: E402
from peft.utils import transformers_weight_conversion as _peft_conversion  # noqa: E402
from torch._dynamo.exc import FailOnRecompileLimitHit, RestartAnalysis, TorchDynamoException  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten  # noqa: E402
from transformers.conversion_mapping import get_model_conversion_mapping  # noqa: E402
from transformers.core_model_loading import (  # noqa: E402
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils import import_utils  # noqa: E402
from transformers.utils.chat_template_utils import _compile_jinja_template as compile_chat_template  # noqa: E402

__all__ = [
    "BaseTunerLayer",
    "Concatenate",
    "MergeModulelist",
    "ParamWrapper",
    "PeftLoraLinear",
    "TorchDispatchMode",
    "Transpose",
    "WeightConverter",
    "WeightRenaming",
    "bitsandbytes",
    "compile_chat_template",
    "get_model_conversion_mapping",
    "peft",
    "rename_source_key",
    "revert_weight_conversion",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

# It changes a `LoraConfig` in place, as peft does whenever it builds an adapter.
rewrite_for_fused_experts = _peft_conversion.convert_peft_config_for_transformers
# It renames an adapter's tensors, as peft does whenever it loads them.
convert_adapter_keys = _peft_conversion.convert_peft_adapter_state_dict_for_transformers

COMPILE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)
COMPILE_RESTARTS = RestartAnalysis  # By this the compiler asks for a function to be traced again.
# These options let `varlen_attn` take fewer key heads than query heads, which torch 2.11 does unasked.
VARLEN_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def loads_per_expert_adapters(model_type: str) -> bool:
    """Says whether peft can join an adapter that has matrices for each expert, for this model's fused experts."""
    return _peft_conversion._MODEL_TO_CONVERSION_PATTERN.get(model_type) in _peft_conversion._MOE_FUSED_TARGETS


def forbid_attention_from_the_hub() -> None:
    """Keeps transformers from fetching flash attention from the Hub and running it, as importing GPT-Neo would."""
    import_utils.is_flash_attn_kernel_fallback_available = lambda *_, **__: False


def mutates(operation: Any) -> bool:
    """Says whether one of torch's operations writes to an argument."""
    return operation._schema.is_mutable


def configure_compiler(most_graphs: int, cache_tag: str) -> None:
    """Lets a function have this many compiled graphs, and makes one more an error instead of a quiet eager run."""
    from torch._inductor import config as kernels
    from torch.fx.experimental import _config as shapes

    torch._dynamo.config.recompile_limit = most_graphs
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    # Floats are settings, and sizes that are equal in the first micro-batch need not be in the next.
    torch._dynamo.config.specialize_float = True
    shapes.use_duck_shape = False
    # A fused kernel would skip the roundings to 16 bits, and DoRA's magnitudes start from norms that are rounded.
    kernels.emulate_precision_casts = True
    torch.compiler.config.cache_key_tag = cache_tag


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compiles a captured graph as `torch.compile` does by default."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs)


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def add_each(totals: list[Tensor], parts: list[Tensor]) -> None:
    """Adds each part to its total in place, in one call."""
    torch._foreach_add_(totals, parts)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def norm_of_each(tensors: tuple[Tensor, ...]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def softmax_backward(gradient: Tensor, output: Tensor, dim: int) -> Tensor:
    return torch._softmax_backward_data(gradient, output, dim, output.dtype)


def varlen_attention_backward(
    gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    lse: Tensor,
    edges: Tensor,
    longest: int,
    scale: float | None,
    window_size: tuple[int, int],
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs the backward kernel of `varlen_attn`, which takes the output and the log-sum-exp on trust."""
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=output.device)
    sequences = (edges, edges, longest, longest)
    is_causal = window_size == (-1, 0)
    return torch.ops.torch_attn._varlen_attn_backward(
        gradient, *inputs, output, lse, *sequences, is_causal, no_dropout, scale, list(window_size)
    )


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Runs cuDNN's causal kernel on (sequences, heads, tokens, size). The log-sum-exp comes second, with size 1."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, True, scale=scale)[:2]


def cudnn_attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs its backward kernel, which takes the output and the log-sum-exp on trust."""
    no_dropout = [torch.empty((), dtype=torch.int64, device=query.device)] * 2
    no_bias_or_edges = [None] * 3
    lengths = query.shape[2], key.shape[2]
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        gradient, query, key, value, output, lse, *no_dropout, *no_bias_or_edges, *lengths, 0.0, True, scale=scale
    )


def tanh_backward(gradient: Tensor, output: Tensor) -> Tensor:
    """Overwrites the gradient of a tanh's output with that of its input, in one pass."""
    return torch.ops.aten.tanh_backward.grad_input(gradient, output, grad_input=gradient)
