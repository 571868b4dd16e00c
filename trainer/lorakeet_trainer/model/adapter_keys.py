"""The keys of an adapter's file. peft renames them as it loads, by the rules that transformers has for checkpoints.

Some rules also match a name that is right already, and spoil it. Such a layer goes by its name in the checkpoint.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer.compat import convert_adapter_keys, peft, revert_weight_conversion
from lorakeet_trainer.model.layers.storable import is_fused_experts
from lorakeet_trainer.model.lora import PREFIX, layer_of
from lorakeet_trainer.model.stored_tensors import TensorMap


def _module_of(key: str) -> str:
    """Returns the layer that a key belongs to. peft wraps fused experts twice."""
    return layer_of(key).removesuffix(".base_layer")


def _renamed(key: str, layer: str) -> str:
    """Returns the key for the same part of another layer's adapter."""
    return PREFIX + layer + key.removeprefix(PREFIX + _module_of(key))


def names_in_files(skeleton: Any, layers: Iterable[str]) -> dict[str, str]:
    """Returns the name by which peft finds each of these layers. A layer that it finds by none is left out."""

    def found_by(names: dict[str, str]) -> dict[str, str]:
        keys = {f"{PREFIX}{name}.lora_A.weight": torch.empty(0) for name in names.values()}
        loaded = set(map(_module_of, convert_adapter_keys(skeleton, peft.LoraConfig(), keys)))
        return {layer: name for layer, name in names.items() if layer in loaded}

    def name_in_checkpoint(layer: str) -> str:
        # Fused experts have no `weight`, so that name is only renamed, where their own tensors would be cut up.
        weight = getattr(skeleton.get_submodule(layer), "weight", torch.empty(0)).data
        return next(iter(revert_weight_conversion(skeleton, {f"{layer}.weight": weight}))).removesuffix(".weight")

    own = {layer: layer for layer in layers}
    found = found_by(own)
    return found | found_by({layer: name_in_checkpoint(layer) for layer in own.keys() - found})


def with_loadable_keys(skeleton: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns an adapter's tensors under keys that peft takes to the layers that they are named after here."""
    layers = {
        name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear) or is_fused_experts(module)
    }
    modules = {key: _module_of(key) for key in tensors if ".lora_" in key}
    names = names_in_files(skeleton, layers.intersection(modules.values()))
    keys = {key: _renamed(key, names[module]) for key, module in modules.items() if module in names}
    return {keys.get(key, key): tensor for key, tensor in tensors.items()}


def with_model_keys(skeleton: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns an adapter's tensors under the names of the model's own layers, where its file has a checkpoint's."""
    modules = dict(skeleton.named_modules(remove_duplicate=False))
    unknown = {_module_of(key) for key in tensors if ".lora_" in key} - modules.keys()
    locate = TensorMap(skeleton).locate
    names = {}
    for layer in unknown:
        for key in (f"{layer}.weight", f"{layer}.down_proj"):
            if (location := locate(key)).name != key and not location.converter:
                names[layer] = location.name.rpartition(".")[0]
    return {
        _renamed(key, names[layer]) if (layer := _module_of(key)) in names else key: tensor
        for key, tensor in tensors.items()
    }
