"""Describes an adapter to peft, and attaches it."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.recipe import Lora
from lorakeet_trainer.compat import loads_per_expert_adapters, peft
from lorakeet_trainer.model.absent_towers import AbsentTower
from lorakeet_trainer.model.layers.storable import is_fused_experts
from lorakeet_trainer.model.skeleton import head_of, is_text, language_model_of, name_of, shared_parameters
from lorakeet_trainer.model.towers import is_vision
from lorakeet_trainer.storage.run_folder import Selection

MAIN_ADAPTER = "default"  # The tensors' names in a checkpoint contain this.
PREFIX = "base_model.model."  # The keys in an adapter's file begin with this.
# Unless the parent's name comes before them, peft reads these as naming the fused experts too.
_EXPERT_NAMES = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


class UntiedLora(Lora):
    """The settings of an earlier adapter that has its own embeddings or head, on a model that ties the two."""


def ends_with(name: str, entry: str) -> bool:
    return name == entry or name.endswith(f".{entry}")


def layer_of(key: str) -> str:
    """Returns the layer that a key of an adapter's file belongs to."""
    return key.removeprefix(PREFIX).partition(".lora_")[0]


def last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def matches(model: Any, field: str, entry: str, candidates: list[str], hint: str = "") -> list[str]:
    if not (found := [name for name in candidates if ends_with(name, entry)]):
        message = f"lora.{field}: {entry!r} matches no layer of this {model.config.model_type} model"
        raise Failure(Reason.INVALID_SPEC, f"{message}; it has {', '.join(last_parts(candidates))}{hint}")
    return found


def trained_whole(model: Any, lora: Lora) -> set[str]:
    """Returns the modules that `modulesToSave` names. Tied embeddings are one matrix, so naming one trains both."""
    owners = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    text = list(filter(is_text, owners))
    names: set[str] = set()
    for entry in lora.modules_to_save:
        # A name stands for a part of the vision tower or the projector only where the language model has no such part.
        of_images = [name for name in owners if is_vision(name) and ends_with(name, entry)]
        is_for_images = of_images and not any(ends_with(name, entry) for name in text)
        names.update(of_images if is_for_images else matches(model, "modulesToSave", entry, text))
    ends = set(embedding_names(model))
    return names | ends if is_tied(model) and names & ends and not isinstance(lora, UntiedLora) else names


def left_alone(model: Any, lora: Lora) -> set[str]:
    """Returns the modules that are never quantized, offloaded or sharded.

    peft copies those that are trained whole, and some blocks, as in Zamba, share their weights with other blocks.
    """
    return trained_whole(model, lora) | {name.rpartition(".")[0] for name in shared_parameters(model)}


def embedding_names(model: Any) -> tuple[str, str]:
    return name_of(model, model.get_input_embeddings()), name_of(model, head_of(model))


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is head_of(model).weight


def selects_exactly(model: nn.Module, entries: list[str], names: set[str]) -> bool:
    """Says whether these ends of names select those modules and no others."""
    endings = tuple(f".{entry}" for entry in entries)
    return {name for name, _ in model.named_modules() if f".{name}".endswith(endings)} == names


def _short_form(model: Any, names: set[str]) -> list[str]:
    """Returns `q_proj` instead of every layer's full name, where that selects the same modules."""
    if any(isinstance(module, AbsentTower) for module in model.modules()):
        return sorted(names)  # Whoever loads the adapter has the tower, whose layers may be named alike.
    parts = dict.fromkeys(names, 1)
    if any(map(is_fused_experts, model.modules())) or loads_per_expert_adapters(model.config.model_type):
        parts |= {name: 2 for name in names if name.rpartition(".")[2] in _EXPERT_NAMES}
    short = sorted({".".join(name.split(".")[-count:]) for name, count in parts.items()})
    return short if selects_exactly(model, short, names) else sorted(names)


def _short_parameters(model: nn.Module, names: list[str]) -> list[str]:
    """Returns `experts.down_proj` instead of every layer's full name, where that selects the same parameters."""
    short = sorted({".".join(name.split(".")[-2:]) for name in names})
    selected = [name for name, _ in model.named_parameters() if any(ends_with(name, entry) for entry in short)]
    return short if sorted(selected) == sorted(names) else names


def doubled_patterns(rank: int, alpha: float) -> Json:
    """Returns peft's settings for twice the rank on the experts' `gate_up_proj`, in its own words."""
    return {"rank_pattern": {r".*\.gate_up_proj": 2 * rank}, "alpha_pattern": {r".*\.gate_up_proj": 2 * alpha}}


def grow_embeddings(model: Any, size: int, rows: dict[int, list[int]]) -> None:
    """Makes room for added tokens, and gives each row that is trained its first value."""
    known = model.get_input_embeddings().num_embeddings
    if size > known:
        language_model_of(model).resize_token_embeddings(size, mean_resizing=False)
    for module in (model.get_input_embeddings(), head_of(model)):
        if rows and not module.weight.is_meta:
            weight = module.weight.data
            mean = weight[:known].mean(0, dtype=torch.float32)
            for row, sources in rows.items():
                weight[row] = weight[sources].float().mean(0) if sources else mean


def lora_config(model: Any, lora: Lora, selection: Selection, rows: list[int]) -> Any:
    """Returns peft's settings for a model that has no adapter yet. `rows` are the embeddings to train."""
    whole = trained_whole(model, lora)
    targets = set(selection.adapted)
    tied = is_tied(model)
    embedding, head = embedding_names(model)
    # `modulesToSave` wins over training single rows. peft carries the rows of a tied embedding over to the head.
    by_rows = [name for name in ([embedding] if tied else [embedding, head]) if rows and name not in whole]
    if rows and (clash := targets & {embedding, head}):
        message = (
            f"lora.targetModules names {min(clash)}, whose rows are trained for new tokens; move it to modulesToSave"
        )
        raise Failure(Reason.INVALID_SPEC, message)
    alpha = int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=alpha,
        lora_dropout=lora.dropout,
        use_rslora=lora.rs_lora,
        use_dora=lora.dora,
        target_modules=_short_form(model, targets),
        target_parameters=_short_parameters(model, selection.experts) or None,
        fan_in_fan_out=bool(targets) and all(isinstance(model.get_submodule(name), Conv1D) for name in targets),
        modules_to_save=_short_form(model, whole) if whole else None,
        trainable_token_indices=dict.fromkeys(by_rows, rows) or None,
        ensure_weight_tying=tied and embedding in whole and not isinstance(lora, UntiedLora),
        **(doubled_patterns(lora.rank, alpha) if selection.doubled else {}),
    )


def attach(model: Any, name: str, config: Any) -> Any:
    """Adds a float32 adapter to a base model or to peft's view of one. Returns that view, with the adapter active."""
    stated = {field: copy.copy(getattr(config, field)) for field in ("target_modules", "target_parameters")}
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
    # peft shortens a long list of names as it builds, and would read the shorter ones otherwise when it loads them.
    vars(adapted.peft_config[name]).update(stated)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def adapter_tensors(model: Any, name: str) -> dict[str, torch.Tensor]:
    """Returns an adapter's tensors, as they are named in `adapter_model.safetensors`."""
    return peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
