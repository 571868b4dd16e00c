"""The one table of what differs between model families and cannot be read from a model itself."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    packs: bool = False
    """Its attention says all that it needs in its arguments, so sequences can lie end to end with no mask.

    The tests compare each such family with its own plain forward.
    """
    gated_mlp: str | None = None
    """The class whose forward is exactly `down(act(gate(x)) * up(x))`."""
    input_weighted_experts: str | None = None
    """The class of fused experts whose inputs, and not outputs, are scaled by the router."""


# The keys are transformers' `model_type`.
FAMILIES = {
    "gemma": Family(packs=True, gated_mlp="GemmaMLP"),
    "gemma2": Family(gated_mlp="Gemma2MLP"),
    "gemma3_text": Family(packs=True, gated_mlp="Gemma3MLP"),
    "gpt2": Family(packs=True),
    "llama": Family(packs=True, gated_mlp="LlamaMLP"),
    "llama4_text": Family(input_weighted_experts="Llama4TextExperts"),
    "mistral": Family(packs=True, gated_mlp="MistralMLP"),
    "mixtral": Family(packs=True),
    "phi3": Family(packs=True),
    "qwen2": Family(packs=True, gated_mlp="Qwen2MLP"),
    "qwen3": Family(packs=True, gated_mlp="Qwen3MLP"),
    "qwen3_moe": Family(packs=True),
}
PACKABLE = {name for name, family in FAMILIES.items() if family.packs}
GATED_MLPS = {family.gated_mlp for family in FAMILIES.values()} - {None}
INPUT_WEIGHTED_EXPERTS = {family.input_weighted_experts for family in FAMILIES.values()} - {None}


def is_library_code(module: Any) -> bool:
    """Says whether a module's class is transformers' own. The table says nothing of a model's own code."""
    return type(module).__module__.startswith("transformers.models.")
