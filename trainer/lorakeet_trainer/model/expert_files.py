"""The two forms that an adapter of fused experts has in a file.

In training, and for a model whose checkpoints are fused, one pair of matrices holds all of a tensor's experts. For a
model whose checkpoints hold each expert apart, vLLM wants a pair for each expert's gate, up and down. peft loads both.
"""

import copy
import math
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lorakeet.base import Json
from lorakeet_trainer.compat import loads_per_expert_adapters, revert_weight_conversion
from lorakeet_trainer.model.adapter_keys import with_loadable_keys, with_model_keys
from lorakeet_trainer.model.layers.experts import expert_factors
from lorakeet_trainer.model.layers.storable import is_fused_experts
from lorakeet_trainer.model.lora import PREFIX, doubled_patterns, ends_with, layer_of
from lorakeet_trainer.model.stored_tensors import TensorMap

Tensors = dict[str, Tensor]
_PER_EXPERT = re.compile(rf"{re.escape(PREFIX)}(.+\.experts\.\d+\.\w+)\.lora_([AB])\.weight")


def fused_prefixes(names: list[str]) -> dict[str, str]:
    """Returns how the keys of each fused tensor's adapter begin. peft wraps a module once for each of its tensors."""
    prefixes = {}
    later: dict[str, int] = defaultdict(int)
    for name in reversed(names):
        module = name.rpartition(".")[0]
        prefixes[name] = f"{PREFIX}{module}{'.base_layer' * later[module]}"
        later[module] += 1
    return prefixes


def adapted_experts(skeleton: Any, config: Json, tensors: Tensors) -> list[str]:
    """Returns the fused tensors that an adapter in the fused form changes, in the model's order."""
    return [
        f"{name}.{tensor}"
        for name, module in skeleton.named_modules()
        if is_fused_experts(module) and f"{PREFIX}{name}.lora_A.weight" in tensors
        for tensor, _ in module.named_parameters(recurse=False)
        if any(ends_with(f"{name}.{tensor}", entry) for entry in config.get("target_parameters") or ())
    ]


def factors_of(skeleton: Any, names: list[str], tensors: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
    """Takes the fused tensors' adapters out of `tensors`, as (experts, rank, inputs) and (experts, outputs, rank)."""
    found = {}
    for name, prefix in fused_prefixes(names).items():
        a, b = (tensors.pop(f"{prefix}.lora_{side}.weight") for side in "AB")
        experts = skeleton.get_submodule(name.rpartition(".")[0])
        found[name] = expert_factors(experts, len(skeleton.get_parameter(name)), a, b)
    return found


def as_published(skeleton: Any, settings: Any, tensors: Tensors) -> tuple[Any, Tensors]:
    """Returns peft's settings and tensors of an adapter that was trained, in the form that servers take."""
    settings, tensors = _per_expert(skeleton, settings, tensors)
    return settings, with_loadable_keys(skeleton, tensors)


def _per_expert(skeleton: Any, settings: Any, tensors: Tensors) -> tuple[Any, Tensors]:
    """Returns the adapter with a pair for each expert, or as it is where checkpoints are fused or peft needs that."""
    names = adapted_experts(skeleton, vars(settings), tensors)
    # With twice the rank, the gate and the up of an expert cannot be told apart.
    if not names or settings.rank_pattern or not loads_per_expert_adapters(skeleton.config.model_type):
        return settings, tensors
    locate = TensorMap(skeleton).locate
    keys = revert_weight_conversion(skeleton, {name: skeleton.get_parameter(name).data for name in names})
    locations = {key.removesuffix(".weight"): locate(key) for key in keys}
    if any(location.expert is None for location in locations.values()):
        return settings, tensors
    tensors = dict(tensors)
    factors = factors_of(skeleton, names, tensors)
    for module, location in locations.items():
        a, b = (factor[location.expert] for factor in factors[location.name])
        for side, part in (("A", a), ("B", b.chunk(location.parts)[location.part])):
            tensors[f"{PREFIX}{module}.lora_{side}.weight"] = part.clone(memory_format=torch.contiguous_format)
    settings = copy.deepcopy(settings)
    settings.target_modules |= {f"experts.{module.rpartition('.')[2]}" for module in locations}
    settings.target_parameters = None
    if settings.use_rslora:
        # peft joins the gate and the up at twice the rank and twice the alpha, which keeps only the plain scale.
        settings.use_rslora = False
        settings.lora_alpha *= math.sqrt(settings.r)
    return settings, tensors


def as_fused(skeleton: Any, config: Json, tensors: Tensors) -> tuple[Json, Tensors]:
    """Returns an `adapter_config.json` and its tensors in the fused form. Raises ValueError if experts are missing."""
    tensors = with_model_keys(skeleton, tensors)
    matches = {key: match for key in tensors if (match := _PER_EXPERT.fullmatch(key))}
    if not matches or not any(map(is_fused_experts, skeleton.modules())):
        return config, tensors
    locate = TensorMap(skeleton).locate
    found: dict[str, dict[tuple[str, int, int], Tensor]] = defaultdict(dict)
    parts = {}
    for key, match in matches.items():
        if (location := locate(f"{match[1]}.weight")).expert is None:
            raise ValueError(f"the model has no {match[1]}")
        found[location.name][match[2], location.part, location.expert] = tensors[key]
        parts[location.name] = location.parts
    stacks = {}
    for name, parameter in skeleton.named_parameters():
        if name in found:
            if len(found[name]) != 2 * parts[name] * len(parameter):
                raise ValueError(f"it adapts only some of the matrices in {name}")
            stacks[name] = [
                [torch.stack([found[name][side, part, expert] for expert in range(len(parameter))]) for side in "AB"]
                for part in range(parts[name])
            ]
    # Lorakeet trains one A for an expert's gate and up. Where each has its own, peft takes twice the rank.
    doubled = not all(torch.equal(a, pairs[0][0]) for pairs in stacks.values() for a, _ in pairs)
    result = {key: tensor for key, tensor in tensors.items() if key not in matches}
    for name, prefix in fused_prefixes(list(stacks)).items():
        a_parts, b_parts = zip(*stacks[name], strict=True)
        if doubled:
            a = torch.cat(a_parts, dim=1)
            b = torch.stack([torch.block_diag(*blocks) for blocks in zip(*b_parts, strict=True)])
        else:
            a = a_parts[0]
            b = torch.cat(b_parts, dim=1)
        result[f"{prefix}.lora_A.weight"] = a.flatten(0, 1)
        result[f"{prefix}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
    modules = {layer_of(key) for key in tensors.keys() - matches if ".lora_" in key}
    changes = {"target_modules": sorted(modules), "target_parameters": list(stacks)}
    return config | changes | (doubled_patterns(config["r"], config["lora_alpha"]) if doubled else {}), result
