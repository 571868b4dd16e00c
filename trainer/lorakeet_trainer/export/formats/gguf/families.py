"""This module lists the architectures that are exported, with what llama.cpp can compute for each."""

from dataclasses import dataclass, replace
from typing import Any

from lorakeet_trainer.export.formats.gguf.refusal import refusal


@dataclass(frozen=True)
class Family:
    architecture: str
    """This is llama.cpp's name for it."""
    scalings: tuple[str, ...]
    """These are the kinds of rope scaling that it takes."""
    biases: tuple[str, ...] = ()
    """These are the projections that may have a bias."""
    interleaves: bool = False
    """llama.cpp rotates neighbouring values of a head, where transformers pairs the head's two halves."""
    has_free_heads: bool = True
    """The heads together need not be as wide as the model."""
    has_own_head: bool = True
    """The head need not be the embeddings."""
    window_period: int | None = None
    """llama.cpp gives a sliding window to all layers but each so-manieth. Without this, it applies no window."""
    largest_depth: int | None = None
    """With this many layers, llama.cpp scales attention by the model's width for a head, and not by a head's size."""

    @property
    def is_gemma(self) -> bool:
        return self.architecture.startswith("gemma")


_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA = Family(
    "llama", ("linear", "yarn", "llama3"), (*_QKV, "o_proj", "gate_proj", "up_proj", "down_proj"), interleaves=True
)
_GEMMA_3 = Family("gemma3", ("linear",), window_period=6, largest_depth=62)
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Family("qwen2", ("linear", "yarn"), _QKV, has_free_heads=False),
    "qwen3": Family("qwen3", ("linear", "yarn")),
    "gemma2": replace(
        _GEMMA_3, architecture="gemma2", scalings=(), has_own_head=False, window_period=2, largest_depth=46
    ),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "phi3": Family("phi3", ("longrope",), has_free_heads=False),
}


def family_of(skeleton: Any) -> Family:
    """Returns a model's family, or raises a Failure."""
    kind = skeleton.config.model_type
    if kind not in _FAMILIES:
        raise refusal(f"the model's architecture is {kind}, and only {', '.join(_FAMILIES)} are exported")
    if not type(skeleton).__module__.startswith("transformers.models."):
        cause = "the model brings its own code, which llama.cpp does not run"
        raise refusal(cause, f"remove model.trustRemoteCode to train transformers' own {kind}, or remove `gguf`")
    return _FAMILIES[kind]
