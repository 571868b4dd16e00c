"""Decides what is trained, and attaches it through peft."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakeet.errors import Failure, Reason
from lorakeet.recipe import Lora
from lorakeet_trainer.compat import peft
from lorakeet_trainer.model.layers.experts import is_fused_experts
from lorakeet_trainer.model.skeleton import is_linear, is_text, name_of

MAIN_ADAPTER = "default"  # The tensors' names in a checkpoint contain this.
# In some models peft reads these as naming the fused experts too, and it cannot adapt experts that are quantized.
_EXPERT_NAMES = {"gate_proj", "up_proj", "down_proj"}


class UntiedLora(Lora):
    """The settings of an earlier adapter that has its own embeddings or head, on a model that ties the two."""


def _ends_with(name: str, entry: str) -> bool:
    return name == entry or name.endswith(f".{entry}")


def _last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def _matches(model: Any, field: str, entry: str, candidates: list[str]) -> list[str]:
    if not (found := [name for name in candidates if _ends_with(name, entry)]):
        message = f"lora.{field}: {entry!r} matches no layer of this {model.config.model_type} model"
        raise Failure(Reason.INVALID_SPEC, f"{message}; it has {', '.join(_last_parts(candidates))}")
    return found


def trained_whole(model: Any, lora: Lora) -> set[str]:
    """Returns the modules that `modulesToSave` names. Tied embeddings are one matrix, so naming one trains both."""
    owners = [
        name for name, module in model.named_modules() if is_text(name) and list(module.parameters(recurse=False))
    ]
    names = {name for entry in lora.modules_to_save for name in _matches(model, "modulesToSave", entry, owners)}
    ends = set(embedding_names(model))
    return names | ends if is_tied(model) and names & ends and not isinstance(lora, UntiedLora) else names


def embedding_names(model: Any) -> tuple[str, str]:
    return name_of(model, model.get_input_embeddings()), name_of(model, model.get_output_embeddings())


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def target_names(model: Any, lora: Lora) -> set[str]:
    """Returns the modules that get a low-rank adapter."""
    modules = {name: module for name, module in model.named_modules() if is_text(name)}
    # peft could not wrap a subclass with a forward of its own, such as Llama 4's router.
    adaptable = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Embedding | Conv1D)
        or (isinstance(module, nn.Linear) and "Router" not in type(module).__name__)
    ]
    head = model.get_output_embeddings()
    targets: set[str] = set()
    for entry in lora.target_modules:
        if entry == "all-linear":
            linear = (name for name in adaptable if is_linear(name, modules[name]) and modules[name] is not head)
            targets.update(name for name in linear if ".experts." not in name and not _bypassed(name, modules))
        else:
            targets.update(_matches(model, "targetModules", entry, adaptable))
    if not (targets := targets - trained_whole(model, lora)):
        raise Failure(Reason.INVALID_SPEC, "lora.targetModules leaves no layer to adapt; name some linear layers")
    return targets


def _bypassed(name: str, modules: dict[str, nn.Module]) -> bool:
    """Says whether a Mamba mixer hands this layer's weight to its kernel, which would ignore an adapter."""
    parent, _, last = name.rpartition(".")
    mixer = modules[parent]
    return "Mamba" in type(mixer).__name__ + parent.title() and hasattr(mixer, "A_log") and last != "in_proj"


def _short_form(model: nn.Module, names: set[str]) -> list[str]:
    """Returns `q_proj` instead of every layer's full name, where that selects the same modules."""
    short = _last_parts(names)
    selected = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    return short if selected == names else sorted(names)


def grow_embeddings(model: Any, size: int, rows: dict[int, list[int]]) -> None:
    """Makes room for added tokens, and gives each row that is trained its first value."""
    known = model.get_input_embeddings().num_embeddings
    if size > known:
        model.resize_token_embeddings(size, mean_resizing=False)
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        if rows and not module.weight.is_meta:
            weight = module.weight.data
            mean = weight[:known].mean(0, dtype=torch.float32)
            for row, sources in rows.items():
                weight[row] = weight[sources].float().mean(0) if sources else mean


def lora_config(model: Any, lora: Lora, rows: list[int], quantized: bool) -> Any:
    """Returns peft's settings for a model that has no adapter yet. `rows` are the embeddings to train."""
    whole = trained_whole(model, lora)
    targets = target_names(model, lora)
    tied = is_tied(model)
    embedding, head = embedding_names(model)
    # `modulesToSave` wins over training single rows. peft carries the rows of a tied embedding over to the head.
    by_rows = [name for name in ([embedding] if tied else [embedding, head]) if rows and name not in whole]
    if rows and (clash := targets & {embedding, head}):
        message = (
            f"lora.targetModules names {min(clash)}, whose rows are trained for new tokens; move it to modulesToSave"
        )
        raise Failure(Reason.INVALID_SPEC, message)
    names = _short_form(model, targets)
    if quantized and _EXPERT_NAMES.intersection(names) and any(map(is_fused_experts, model.modules())):
        names = sorted(targets)
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        lora_dropout=lora.dropout,
        use_rslora=lora.rs_lora,
        use_dora=lora.dora,
        target_modules=names,
        fan_in_fan_out=all(isinstance(model.get_submodule(name), Conv1D) for name in targets),
        modules_to_save=_short_form(model, whole) if whole else None,
        trainable_token_indices=dict.fromkeys(by_rows, rows) or None,
        ensure_weight_tying=tied and embedding in whole and not isinstance(lora, UntiedLora),
    )


def attach(model: Any, name: str, config: Any) -> Any:
    """Adds a float32 adapter to a base model or to peft's view of one. Returns that view, with the adapter active."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(model, peft.PeftModel):
                adapted = model
                adapted.add_adapter(name, config)
                adapted.base_model.enable_adapter_layers()
                adapted.base_model.set_adapter(name)
            else:
                adapted = peft.get_peft_model(model, config, name)
    except (ValueError, TypeError) as error:
        raise Failure(Reason.INVALID_SPEC, f"peft cannot build these adapters: {error}") from None
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def adapter_tensors(model: Any, name: str) -> dict[str, torch.Tensor]:
    """Returns an adapter's tensors, as they are named in `adapter_model.safetensors`."""
    return peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
