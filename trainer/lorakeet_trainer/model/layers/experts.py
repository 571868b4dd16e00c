"""Mixture-of-experts layers whose experts are fused into one tensor, run on one stored matrix for each expert."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

EXPERT_TENSORS = ("gate_up_proj", "down_proj")


def is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_fused_experts(module: Any) -> bool:
    if not all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in EXPERT_TENSORS):
        return False
    # transformers' shared experts interface, which most MoE models use.
    return is_llama4(module) or (hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False))


def is_transposed(module: Any) -> bool:
    """Whether each expert's matrix is (inputs, outputs)."""
    return is_llama4(module) or module.is_transposed


def use_stored_experts(experts: Any, parent: Any) -> None:
    for name in EXPERT_TENSORS:
        delattr(experts, name)
    if is_llama4(experts):
        parent.forward = partial(_llama4_layer, parent)
    else:
        experts.forward = partial(_weighted_outputs, experts)


def _route(x: Tensor, chosen: Tensor, run: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
    """Sums `run(expert, its tokens, their places in the flattened choices)` over the experts that were chosen."""
    choices = chosen.flatten()
    places = choices.argsort(stable=True)
    tokens, counts = places // chosen.shape[1], choices.bincount().tolist()
    groups = zip(x[tokens].split(counts), places.split(counts), strict=True)
    outputs = [run(expert, inputs, place) for expert, (inputs, place) in enumerate(groups) if len(place)]
    return torch.zeros_like(x).index_add(0, tokens, torch.cat(outputs).to(x.dtype))


def _weighted_outputs(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def project(name: str, expert: int, x: Tensor) -> Tensor:
        y = experts.stored[name][expert](x)
        return y + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else y

    def run(expert: int, x: Tensor, places: Tensor) -> Tensor:
        inner = experts._apply_gate(project("gate_up_proj", expert, x))
        return project("down_proj", expert, inner) * top_k_weights.flatten()[places, None]

    return _route(hidden_states, top_k_index, run)


def _llama4_layer(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 weights an expert's input. Its own code runs every expert on every token, most of them on zeros."""
    x = hidden_states.flatten(0, -2)
    scores, logits = layer.router(x)
    chosen = logits.topk(layer.top_k, dim=1).indices
    weights = scores.gather(1, chosen).flatten()

    def run(expert: int, inputs: Tensor, places: Tensor) -> Tensor:
        gate, up = layer.experts.stored["gate_up_proj"][expert](inputs * weights[places, None]).chunk(2, dim=-1)
        return layer.experts.stored["down_proj"][expert](up * layer.experts.act_fn(gate))

    return layer.shared_expert(x) + _route(x, chosen, run), logits
