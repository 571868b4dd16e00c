"""This module describes a model's rotary position embedding in llama.cpp's terms."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lorakeet.base import Json
from lorakeet_trainer.export.formats.gguf.families import Family
from lorakeet_trainer.export.formats.gguf.refusal import refusal

_CONTEXT_STEP = 256  # llama.cpp rounds a context's length up to a multiple of this.
_UNSCALED = ("default", "dynamic")  # Dynamic scaling begins only beyond the model's limit on positions.
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


@dataclass
class Rope:
    settings: Json
    """These are metadata, without the architecture's prefix."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    short_context: int | None = None
    """In a longer context than this, llama.cpp rotates short texts otherwise than transformers does."""


def rope_of(decoder: Any, family: Family) -> Rope:
    """Returns the rope of the decoder's skeleton, or raises a Failure if llama.cpp has none like it."""
    config = decoder.config
    given = config.rope_parameters
    if family.architecture == "gemma3":
        return _of_gemma_3(given, config.head_dim, family)
    kind = _kind(given, family.scalings)
    rotary = type(decoder.rotary_emb)(copy.deepcopy(config))  # The skeleton's own has no values.
    size = 2 * len(rotary.inv_freq)
    rope = Rope({"rope.freq_base": float(given["rope_theta"]), "rope.dimension_count": size})
    original = given.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        factor = float(given["factor"] or config.max_position_embeddings / original)
        rope.settings |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        unusual = [name for name, fixed in _FIXED_YARN.items() if given.get(name) not in (None, fixed)]
        if not math.isclose(rotary.attention_scaling, 1 + 0.1 * math.log(factor), rel_tol=1e-4):
            unusual.append("attention factor")
        if unusual:
            raise refusal(f"the model's yarn scaling has its own {unusual[0]}, which llama.cpp does not read")
        rope.settings["rope.scaling.original_context_length"] = original
    elif kind == "llama3":
        plain = given["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
        rope.tensors["rope_freqs.weight"] = (plain / rotary.inv_freq).float()
    elif kind == "longrope":
        if original % _CONTEXT_STEP:
            cause = f"the model's longrope scaling changes at {original} tokens"
            raise refusal(f"{cause}, and llama.cpp's contexts are multiples of {_CONTEXT_STEP}")
        rope.settings["rope.scaling.original_context_length"] = original
        rope.settings["rope.scaling.attn_factor"] = float(rotary.attention_scaling)
        for length in ("long", "short"):
            rope.tensors[f"rope_factors_{length}.weight"] = torch.tensor(given[f"{length}_factor"], dtype=torch.float32)
        rope.short_context = original if given["long_factor"] != given["short_factor"] else None
    return rope


def _of_gemma_3(given: Json, size: int, family: Family) -> Rope:
    """Gemma 3 has one rope for the layers with a window, and one for the others. Only the second may be scaled."""
    local, full = given["sliding_attention"], given["full_attention"]
    _kind(local, ())
    settings = {"rope.freq_base": float(full["rope_theta"]), "rope.dimension_count": size}
    # llama.cpp reads the first of these names, and Ollama the second.
    settings |= dict.fromkeys(("rope.freq_base_swa", "rope.local.freq_base"), float(local["rope_theta"]))
    if _kind(full, family.scalings) == "linear":
        return Rope(settings | {"rope.scaling.type": "linear", "rope.scaling.factor": float(full["factor"])})
    return Rope(settings)


def _kind(given: Json, scalings: tuple[str, ...]) -> str:
    if (kind := given["rope_type"]) not in (*_UNSCALED, *scalings):
        raise refusal(f"the model has {kind} rope scaling where llama.cpp takes {' or '.join(scalings) or 'none'}")
    return kind
