"""Mixture-of-experts layers whose experts are fused into one tensor, run on one stored matrix for each expert."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer.model.families import INPUT_WEIGHTED_EXPERTS
from lorakeet_trainer.model.layers.mixins import mix_in
from lorakeet_trainer.model.layers.product import frozen_product

EXPERT_TENSORS = ("gate_up_proj", "down_proj")


def weights_its_inputs(module: nn.Module) -> bool:
    return type(module).__name__ in INPUT_WEIGHTED_EXPERTS


def is_fused_experts(module: Any) -> bool:
    if not all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in EXPERT_TENSORS):
        return False
    # Most MoE models use transformers' shared interface for experts.
    shared_interface = hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False)
    return shared_interface or weights_its_inputs(module)


def is_transposed(module: Any) -> bool:
    """Says whether each expert's matrix is (inputs, outputs)."""
    return weights_its_inputs(module) or module.is_transposed


def use_stored_experts(experts: Any, parent: nn.Module, stored: dict[str, nn.Module]) -> None:
    """Replaces each fused tensor by a list of stored weights."""
    for name in EXPERT_TENSORS:
        delattr(experts, name)
    experts.stored = nn.ModuleDict(stored)
    if weights_its_inputs(experts):
        mix_in(parent, SparselyRouted)
    else:
        mix_in(experts, PerExpert)


def _project(experts: Any, name: str, expert: int, x: Tensor) -> Tensor:
    weight = experts.stored[name][expert]
    return frozen_product(x, weight.expand, weight.dtype)


def _route(x: Tensor, chosen: Tensor, run: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
    """Sums `run(expert, its tokens, their positions in the flattened choices)` over the experts that were chosen."""
    choices = chosen.flatten()
    positions = choices.argsort(stable=True)
    tokens = positions // chosen.shape[1]
    counts = choices.bincount().tolist()
    groups = zip(x[tokens].split(counts), positions.split(counts), strict=True)
    outputs = [run(expert, inputs, own) for expert, (inputs, own) in enumerate(groups) if len(own)]
    return torch.zeros_like(x).index_add(0, tokens, torch.cat(outputs).to(x.dtype))


class PerExpert(nn.Module):
    """A mixin for fused experts that expands and runs only the experts that were chosen, one at a time."""

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def project(name: str, expert: int, x: Tensor) -> Tensor:
            y = _project(self, name, expert, x)
            return y + getattr(self, f"{name}_bias")[expert] if self.has_bias else y

        def run(expert: int, x: Tensor, positions: Tensor) -> Tensor:
            inner = self._apply_gate(project("gate_up_proj", expert, x))
            return project("down_proj", expert, inner) * top_k_weights.flatten()[positions, None]

        return _route(hidden_states, top_k_index, run)


class SparselyRouted(nn.Module):
    """A mixin for Llama 4's MoE layer, whose own code runs every expert on every token, most of them on zeros."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        chosen = logits.topk(self.top_k, dim=1).indices
        weights = scores.gather(1, chosen).flatten()

        def run(expert: int, inputs: Tensor, positions: Tensor) -> Tensor:
            gate, up = _project(self.experts, "gate_up_proj", expert, inputs * weights[positions, None]).chunk(2, -1)
            return _project(self.experts, "down_proj", expert, up * self.experts.act_fn(gate))

        return self.shared_expert(x) + _route(x, chosen, run), logits
