"""Finds the parts of a model that only images go through: its vision tower and its projector."""

import re
from typing import Any

import transformers
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lorakeet_trainer.model.absent_towers import AbsentTower

_TOWER = re.compile(r"(^|[._])(vision|visual)([._]|$)")
_AROUND_IT = re.compile(r"(^|[._])(image|multi_modal|projector|connector|aligner)([._]|$)")
_HOST_COPIES = WeakIdKeyDictionary()


def is_vision(name: str) -> bool:
    """Says whether a module or a parameter belongs to the vision tower or the projector."""
    return bool(_TOWER.search(name) or _AROUND_IT.search(name)) and "audio" not in name


def blindness(skeleton: Any) -> str | None:
    """Returns a clause that says why a model takes no images, or None if it takes them."""
    model = f"this {skeleton.config.model_type} model"
    if any(isinstance(module, AbsentTower) for module in skeleton.modules()):
        return f"the vision tower of {model} needs timm, so Lorakeet leaves it out"
    has_tower = any(_TOWER.search(name) for name, _ in skeleton.named_parameters())
    return None if has_tower else f"{model} sees no images"


def vision_linears(model: Any) -> list[str]:
    """Returns the linear layers that can take an adapter. torch's own attention never calls its output layer."""
    modules = dict(model.named_modules())
    return [
        name
        for name, module in modules.items()
        if is_vision(name) and isinstance(module, nn.Linear)
        if not isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention)
    ]


def tower_blocks(model: Any) -> dict[str, nn.Module]:
    """Returns the tower's layers by name. They are its longest list of modules, and of several the largest."""
    lists = [(name, one) for name, one in model.named_modules() if isinstance(one, nn.ModuleList) and is_vision(name)]
    sizes = {name: (len(one), sum(weight.numel() for weight in one.parameters())) for name, one in lists}
    name, layers = max(lists, key=lambda item: sizes[item[0]], default=("", []))
    return {f"{name}.{index}": layer for index, layer in enumerate(layers)}


def use_own_attention(model: Any) -> None:
    """Gives the tower an attention of transformers' own, whichever the language model has."""
    text = model.config, model.config.get_text_config()
    for name, module in model.named_modules():
        is_part = isinstance(module, transformers.PreTrainedModel) and is_vision(name)
        if is_part and not any(module.config is config for config in text):
            module.config._attn_implementation = "sdpa" if module._supports_sdpa else "eager"


def suit_to_single_images(model: Any) -> None:
    """Spares a tower that gets one image at a time the work of keeping several apart."""
    for block in tower_blocks(model).values():
        block.register_forward_pre_hook(_with_edges_on_host, with_kwargs=True)
    for module in model.modules():
        if type(module).__name__ == "PixtralTransformer":
            module.register_forward_pre_hook(_without_mask, with_kwargs=True)


def _with_edges_on_host(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Each layer of Qwen's towers reads where its images end, and would wait for the GPU to do so."""
    if (edges := kwargs.get("cu_seqlens")) is None or edges.is_cpu:
        return None
    if edges not in _HOST_COPIES:
        _HOST_COPIES[edges] = edges.cpu()
    return args, kwargs | {"cu_seqlens": _HOST_COPIES[edges]}


def _without_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """One image's mask hides nothing. sdpa would keep it for the backward pass, and pass over its flash kernel."""
    return args, kwargs | {"attention_mask": None}
