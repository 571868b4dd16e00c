"""Decides which layers get an adapter."""

import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakeet.errors import Failure, Reason
from lorakeet.recipe import Lora
from lorakeet_trainer.model.adapter_keys import names_in_files
from lorakeet_trainer.model.layers.storable import expert_tensors, is_fused_experts, matrix_names
from lorakeet_trainer.model.lora import ends_with, last_parts, matches, trained_whole
from lorakeet_trainer.model.skeleton import head_of, is_linear, is_text
from lorakeet_trainer.model.towers import is_vision, vision_linears
from lorakeet_trainer.model.tracing import Trace
from lorakeet_trainer.storage.run_folder import Selection

_EXPERT_PROJECTIONS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3", "experts"}


def select(model: Any, lora: Lora, trace: Trace | None, has_images: bool = False) -> Selection:
    """Returns what `lora` stands for in a model. With no trace, layers are told by their names alone."""
    for entry in lora.modules_to_save:
        names = [name for name in trained_whole(model, lora) if ends_with(name, entry)]
        is_trained = any(map(trace.can_train if trace else is_text, names))
        if not (is_trained or (has_images and any(map(is_vision, names)))):
            problem = f"lora.modulesToSave: no gradient reaches {entry!r}, which this model does not use on text"
            raise Failure(Reason.INVALID_SPEC, f"{problem}; remove it")
    adapted = target_names(model, lora, trace, has_images)
    return Selection(adapted=sorted(adapted), experts=_fused_experts(model, trace, adapted) if lora.experts else [])


def target_names(model: Any, lora: Lora, trace: Trace | None, has_images: bool = False) -> set[str]:
    """Returns the linear layers and embeddings that get an adapter.

    With images, a pattern reaches the vision tower and the projector too. So does a name that the language model lacks.
    """
    modules = {name: module for name, module in model.named_modules() if is_text(name)}
    # peft could not wrap a subclass with a forward of its own, such as Llama 4's router.
    layers = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Embedding | Conv1D)
        or (isinstance(module, nn.Linear) and "Router" not in type(module).__name__)
    ]
    usable = {name for name in layers if trace is None or trace.can_adapt(name)}
    if trace:
        linears = {name for name in usable if isinstance(modules[name], nn.Linear)}
        usable -= linears - names_in_files(model, linears).keys()
    of_images = set(names_in_files(model, vision_linears(model))) if has_images else set()
    usable -= of_images
    head = head_of(model)
    projections = {name for name in usable if is_linear(name, modules[name]) and modules[name] is not head}
    # These are the experts of a model that has a module for each.
    routed = {name for name in projections if ".experts." in name}
    targets = set(routed) if lora.experts else set()
    if lora.target_pattern:
        targets |= _by_pattern(lora.target_pattern, sorted(usable - routed | of_images))
    for entry in () if lora.target_pattern else lora.target_modules:
        if entry == "all-linear":
            targets |= {name for name in projections - routed if not _bypassed(name, modules)}
        elif not any(ends_with(name, entry) for name in usable) and (named := _within(entry, of_images)):
            targets |= named
        else:
            targets |= _by_name(model, entry, layers, usable)
    if not (targets := targets - trained_whole(model, lora)) and not lora.experts:
        field = "targetPattern" if lora.target_pattern else "targetModules"
        raise Failure(Reason.INVALID_SPEC, f"lora.{field} leaves no layer to adapt; name some linear layers")
    return targets


def _within(entry: str, layers: set[str]) -> set[str]:
    """Returns the layers that have this name, or are inside a module that has it."""
    return {name for name in layers if f".{entry}." in f".{name}."}


def _by_name(model: Any, entry: str, layers: list[str], usable: set[str]) -> set[str]:
    names_experts = entry.rpartition(".")[2] in _EXPERT_PROJECTIONS and any(map(is_fused_experts, model.modules()))
    hint = "; for the routed experts, set lora.experts instead" if names_experts else ""
    if not (found := usable.intersection(named := matches(model, "targetModules", entry, layers, hint))):
        problem = f"lora.targetModules: {entry!r} names {named[0]}"
        cause = "which this model does not use on text, or not as a layer that peft can adapt"
        fix = f"remove {entry!r}; it does use {', '.join(last_parts(usable))}"
        raise Failure(Reason.INVALID_SPEC, f"{problem}, {cause}; {fix}")
    return found


def _by_pattern(pattern: str, usable: list[str]) -> set[str]:
    if not (found := set(filter(re.compile(pattern).fullmatch, usable))):
        problem = f"lora.targetPattern: {pattern!r} matches no layer that this model uses on text"
        example = usable[len(usable) // 2]
        raise Failure(Reason.INVALID_SPEC, f"{problem}; it must match the whole of a name such as {example}")
    return found


def _bypassed(name: str, modules: dict[str, nn.Module]) -> bool:
    """Says whether a Mamba mixer hands this layer's weight to its kernel, which would ignore an adapter."""
    parent, _, last = name.rpartition(".")
    mixer = modules[parent]
    return "Mamba" in type(mixer).__name__ + parent.title() and hasattr(mixer, "A_log") and last != "in_proj"


def _fused_experts(model: Any, trace: Trace | None, adapted: set[str]) -> list[str]:
    """Returns the names of the routed experts' fused tensors, in the model's order."""
    modules = {name: module for name, module in model.named_modules() if is_text(name)}
    fused = [name for name in modules if is_fused_experts(modules[name]) and (trace is None or trace.can_train(name))]
    if fused or any(".experts." in name for name in adapted):
        return [f"{name}.{tensor}" for name in fused for tensor in expert_tensors(modules[name])]
    has_others = any("Expert" in type(module).__name__ and matrix_names(module) for module in modules.values())
    problem = "keeps its experts in a layout that peft cannot adapt" if has_others else "has no routed experts"
    raise Failure(Reason.INVALID_SPEC, f"lora.experts: this {model.config.model_type} model {problem}; remove it")
