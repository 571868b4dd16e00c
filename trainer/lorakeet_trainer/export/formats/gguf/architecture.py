"""This module describes a model's shape and settings in llama.cpp's terms, or refuses what that would not compute."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lorakeet.base import Json
from lorakeet_trainer.export.formats.gguf.families import Family, family_of
from lorakeet_trainer.export.formats.gguf.refusal import refusal
from lorakeet_trainer.export.formats.gguf.rope import Rope, rope_of


@dataclass(frozen=True)
class Architecture:
    family: Family
    metadata: Json
    rope_tensors: dict[str, Tensor]
    head_size: int
    query_scale: float
    """Queries are multiplied by this, since llama.cpp takes no scale of attention from the file."""


def architecture_of(skeleton: Any, notify: Callable[[str, str], None]) -> Architecture:
    family = family_of(skeleton)
    decoder = skeleton.get_decoder()
    config = decoder.config
    attention = decoder.layers[0].self_attn
    width, heads, head_size = config.hidden_size, config.num_attention_heads, attention.head_dim
    _check_activation(config, family)
    if not family.has_free_heads and heads * head_size != width:
        raise refusal(f"llama.cpp needs a {family.architecture} model's heads to be as wide together as the model")
    rope = rope_of(decoder, family)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": _context_length(config, family, rope, notify),
        "embedding_length": width,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    settings |= rope.settings | (_of_gemma(skeleton, config, family) if family.is_gemma else {})
    assumed = width // heads if config.num_hidden_layers == family.largest_depth else head_size
    metadata = {f"{family.architecture}.{name}": value for name, value in settings.items()}
    return Architecture(family, metadata, rope.tensors, head_size, attention.scaling * math.sqrt(assumed))


def _check_activation(config: Any, family: Family) -> None:
    activation = config.hidden_activation if family.is_gemma else config.hidden_act
    known = ("gelu_pytorch_tanh", "gelu_new") if family.is_gemma else ("silu", "swish")
    if activation not in known:
        raise refusal(f"the model's activation is {activation}, where llama.cpp always computes {known[0]}")


def _of_gemma(skeleton: Any, config: Any, family: Family) -> Json:
    period = family.window_period
    assert period
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    if windowed != [number % period > 0 for number in range(1, len(windowed) + 1)]:
        raise refusal(f"the model's layer_types differ from llama.cpp's, where one layer in {period} has no window")
    if family.architecture == "gemma2":
        caps = {name: getattr(config, name) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
        if missing := [name for name, cap in caps.items() if not cap]:
            raise refusal(f"the model has no {missing[0]}, and llama.cpp always applies one")
    else:
        # Gemma 3 never caps attention, and its multimodal class does not cap the logits either.
        cap = config.final_logit_softcapping if skeleton.config.model_type == "gemma3_text" else None
        caps = {"final_logit_softcapping": cap} if cap else {}
    return {"attention.sliding_window": config.sliding_window} | {name: float(cap) for name, cap in caps.items()}


def _context_length(config: Any, family: Family, rope: Rope, notify: Callable[[str, str], None]) -> int:
    """Returns the longest context in which llama.cpp computes what transformers does."""
    length = config.max_position_embeddings
    limits = []
    if not family.window_period and (window := _window(config)):
        limits.append((window, "llama.cpp ignores this model's sliding window"))
    if rope.short_context:
        limits.append((rope.short_context, "llama.cpp applies longrope's long factors to all of a longer context"))
    if not limits or min(limits)[0] >= length:
        return length
    limit, cause = min(limits)
    effect = f"so the GGUF file's context is {limit:,} tokens and not {length:,}"
    notify("GgufContextCapped", f"{cause}, {effect}; serve the merged model for longer texts")
    return limit


def _window(config: Any) -> int | None:
    """Returns the sliding window that any layer has. A config.json may state one that the model does not use."""
    if config.model_type in ("qwen2", "qwen3"):
        return config.sliding_window if "sliding_attention" in config.layer_types else None
    return None if config.model_type == "llama" else config.sliding_window
