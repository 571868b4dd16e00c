"""Mixture-of-experts layers whose experts are fused into one tensor, run one expert at a time, with their adapters."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer.compat import ParamWrapper
from lorakeet_trainer.model.layers.mixins import mix_in
from lorakeet_trainer.model.layers.product import LowRank, frozen_product
from lorakeet_trainer.model.layers.storable import by_output, expert_tensors, is_fused_experts, weights_its_inputs

LowRanks = dict[str, list[LowRank]]  # For each of the experts' tensors that is adapted, each expert's part.


def use_stored_experts(experts: Any, parent: nn.Module, stored: dict[str, nn.Module]) -> None:
    """Replaces each fused tensor by a list of stored weights."""
    # The order of the parameters decides how peft names their adapters.
    names = [name for name, _ in experts.named_parameters(recurse=False) if name in stored]
    for name in names:
        delattr(experts, name)
    experts.stored = nn.ModuleDict({name: stored[name] for name in names})
    _run_per_expert(experts, parent)


def fuse_expert_adapters(model: nn.Module) -> None:
    """Switches peft's layers around fused experts to `LoraExperts`."""
    for parent in list(model.modules()):
        children: Iterator[Any] = parent.children()
        for module in children:
            if type(module) is ParamWrapper and is_fused_experts(experts := module.get_base_layer()):
                module.__class__ = LoraExperts
                _run_per_expert(experts, parent)


def _run_per_expert(experts: nn.Module, parent: nn.Module) -> None:
    if not isinstance(experts, PerExpert):
        mix_in(experts, PerExpert)
        if weights_its_inputs(experts):
            mix_in(parent, SparselyRouted)


def expert_factors(experts: Any, count: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns peft's two matrices for a fused tensor as (experts, rank, inputs) and (experts, outputs, rank)."""
    a = a.unflatten(0, (count, -1))
    b = b.unflatten(1, (-1, count)).permute(2, 0, 1)
    # peft cannot tell that Llama 4's matrices are transposed, so there its A is on the side of the outputs.
    return (b.mT, a.mT) if weights_its_inputs(experts) else (a, b)


class LoraExperts(ParamWrapper):
    """peft's LoRA layer for one fused tensor, which hands its factors to the experts. peft's own copies the tensor."""

    def forward(self, *args: Any, low_ranks: LowRanks | None = None, **kwargs: Any) -> Tensor:
        low_ranks = dict(low_ranks or {})
        for name in [] if self.disable_adapters else self.lora_A.keys() & self.active_adapters:
            factors = expert_factors(
                self.get_base_layer(), self.num_experts, self.lora_A[name].weight, self.lora_B[name].weight
            )
            pairs = zip(*(factor.contiguous().unbind() for factor in factors), strict=True)
            low_ranks[self.parameter_name] = [LowRank(a, b, self.scaling[name], 0.0) for a, b in pairs]
        return self.base_layer(*args, low_ranks=low_ranks, **kwargs)

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)


class PerExpert(nn.Module):
    """A mixin for fused experts that expands and runs only the experts that were chosen, one at a time."""

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, low_ranks: LowRanks | None = None
    ) -> Tensor:
        up, down = expert_tensors(self)
        choices = top_k_index.flatten()
        positions = choices.argsort(stable=True)
        tokens = positions // top_k_index.shape[1]
        counts = choices.bincount().tolist()
        weights = top_k_weights.flatten()[positions, None]
        weighs_inputs = weights_its_inputs(self)
        count = len(self.stored[down] if hasattr(self, "stored") else self.down_proj)
        outputs = []
        for expert, (x, weight) in enumerate(
            zip(hidden_states[tokens].split(counts), weights.split(counts), strict=True)
        ):
            if expert >= count:
                outputs.append(x * 0)  # Some routers choose a number past the last expert, which stands for none.
            elif len(x):
                inner = self._activate(self._project(up, expert, x * weight if weighs_inputs else x, low_ranks))
                y = self._project(down, expert, inner, low_ranks)
                if getattr(self, "has_post_expert_norm", False):
                    y = self._apply_post_expert_norm(y, choices.new_full((len(y),), expert))
                outputs.append(y if weighs_inputs else y * weight)
        return torch.zeros_like(hidden_states).index_add(0, tokens, torch.cat(outputs).to(hidden_states.dtype))

    def _project(self: Any, name: str, expert: int, x: Tensor, low_ranks: LowRanks | None) -> Tensor:
        low_rank = low_ranks[name][expert] if low_ranks and name in low_ranks else None
        if hasattr(self, "stored"):
            y = frozen_product(x, self.stored[name][expert].expand, self.stored[name][expert].dtype, None, low_rank)
        else:
            # The parameter is looked up again in the backward pass, when FSDP has gathered it anew.
            dtype = getattr(self, name).dtype
            y = frozen_product(x, lambda: by_output(self, getattr(self, name)[expert]), dtype, None, low_rank)
        return y + getattr(self, f"{name}_bias")[expert] if getattr(self, "has_bias", False) else y

    def _activate(self: Any, x: Tensor) -> Tensor:
        if weights_its_inputs(self):
            gate, up = x.chunk(2, -1)
            return up * self.act_fn(gate)
        return self._apply_gate(x) if self.has_gate else self.act_fn(x)


class SparselyRouted(nn.Module):
    """A mixin for Llama 4's MoE layer, whose own code runs every expert on every token, most of them on zeros."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        chosen = logits.topk(self.top_k, dim=1).indices
        return self.shared_expert(x) + self.experts(x, chosen, scores.gather(1, chosen)), logits
