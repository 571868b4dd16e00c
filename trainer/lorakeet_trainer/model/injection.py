"""Puts an adapter's layers into a loaded model, whose weights may be quantized, offloaded or sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lorakeet.errors import Failure, Reason
from lorakeet_trainer.compat import BaseTunerLayer, PeftLoraLinear
from lorakeet_trainer.model.layers.experts import EXPERT_TENSORS, PerExpert
from lorakeet_trainer.model.layers.linear import fuse_adapters, transposed_if_conv1d
from lorakeet_trainer.model.lora import attach
from lorakeet_trainer.model.weights.formats import StoredWeight, stand_in
from lorakeet_trainer.model.weights.sharding import gathered


def inject(model: Any, blocks: list[nn.Module], name: str, config: Any, dtype: torch.dtype) -> Any:
    """Adds an adapter to a base model or to peft's view of one, and returns that view with the adapter active."""
    with _shapes_only(model):
        adapted = attach(model, name, config)
    _refuse_offloaded_experts(adapted, name)
    if config.use_dora:
        _set_magnitudes(blocks, name)
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            module.cast_input_dtype_enabled = False  # Autocast casts the small adapter instead of the large input.
        elif isinstance(module, nn.Embedding) and module.weight.requires_grad:
            # A trained copy is float32. Every block would carry that on, and a CPU's 16-bit layer norm refuses it.
            module.register_forward_hook(lambda _, __, output: output.to(dtype))
    fuse_adapters(adapted)
    return adapted


def _refuse_offloaded_experts(adapted: Any, name: str) -> None:
    """Raises a Failure where peft would adapt fused experts, and has missed some because they are offloaded."""
    wanted = set(EXPERT_TENSORS).intersection(adapted.peft_config[name].target_parameters or ())
    if wanted and any(isinstance(module, PerExpert) for module in adapted.modules()):
        problem = "lora.targetModules also selects this model's routed experts, which cannot be trained while offloaded"
        fix = "name only the attention's layers there, set model.quantization, or use more memory without offload"
        raise Failure(Reason.INVALID_SPEC, f"{problem}; {fix}")


@contextmanager
def _shapes_only(model: nn.Module) -> Iterator[None]:
    """Shows peft a stand-in for each weight that is stored or sharded.

    It reads every weight for its shape. That would expand each stored one, and give only this rank's part of the rest.
    """
    stored = [module for module in model.modules() if isinstance(module, StoredWeight)]
    sharded = [
        (module, attribute, parameter)
        for module in model.modules()
        for attribute, parameter in module.named_parameters(recurse=False)
        if isinstance(parameter, DTensor)
    ]
    for weight in stored:
        weight.shapes_only = True
    for module, attribute, parameter in sharded:
        whole = stand_in(parameter.shape, parameter.dtype, parameter.device)
        module.register_parameter(attribute, nn.Parameter(whole, requires_grad=False))
    try:
        yield
    finally:
        for weight in stored:
            weight.shapes_only = False
        for module, attribute, parameter in sharded:
            module.register_parameter(attribute, parameter)


@torch.no_grad()
def _set_magnitudes(blocks: list[nn.Module], name: str) -> None:
    """Starts DoRA from the norms of the real weights, where peft saw stand-ins."""
    for block in blocks:
        with gathered(block):
            for layer in block.modules():
                if isinstance(layer, PeftLoraLinear) and name in layer.lora_magnitude_vector:
                    matrix = transposed_if_conv1d(layer.base_layer, layer.base_layer.weight)
                    layer.lora_magnitude_vector[name].weight.copy_(torch.linalg.norm(matrix, dim=1))
