"""Chooses how a model computes attention."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from lorakeet_trainer.device import Device
from lorakeet_trainer.model.fallback import Notify, fall_back
from lorakeet_trainer.model.families import encodes_images_apart, is_library_code, is_listed_as_packing, within_images
from lorakeet_trainer.model.layers.attention_trials import HeadShape, try_cudnn, try_flash
from lorakeet_trainer.model.layers.cudnn_attention import shortest_for_cudnn
from lorakeet_trainer.model.layers.packed_attention import Packing, packed_attention
from lorakeet_trainer.model.skeleton import attends_both_ways, blocks_of, first_layer_config

__all__ = [
    "Attention",
    "Packing",
    "can_pack",
    "caps_scores",
    "choose_attention",
    "has_sinks",
    "needs_eager_attention",
    "unpacked",
]

log = logging.getLogger(__name__)

PACKED = "lorakeet_packed"


@contextmanager
def unpacked(model: nn.Module) -> Iterator[None]:
    """Switches a model to sdpa for a while, or to eager attention where sdpa would leave out a soft cap or sinks.

    transformers' own switch fails if an unused tower has no sdpa.
    """
    held: dict[int, Any] = {id(one): one for one in (vars(module).get("config") for module in model.modules())}
    before = [(one, one._attn_implementation) for one in held.values() if hasattr(one, "_attn_implementation")]
    configs = [config for config, implementation in before if implementation == PACKED]
    plain = "eager" if any(map(caps_scores, configs)) or has_sinks(model) else "sdpa"
    try:
        for config in configs:
            config._attn_implementation = plain
        yield
    finally:
        # A whole model's setting also goes to its tower, whose own comes after it here.
        for config, implementation in before:
            config._attn_implementation = implementation


@dataclass(frozen=True)
class Attention:
    """How a model computes attention."""

    implementation: str | None
    """Its name in transformers. None stands for the model's default."""
    flash: bool = False
    in_tiles: bool = False
    """Whether a soft cap or sinks leave it to plain torch, over tiles of queries."""
    cudnn: bool = False
    """Whether cuDNN takes the long sequences from the flash kernel."""
    within_images: tuple[int, bool] | None = None
    """The id of the tokens that see the rest of their image, and whether they do so only in a sliding window."""

    @property
    def packed(self) -> bool:
        return self.implementation == PACKED

    def __str__(self) -> str:
        if self.packed:
            kernel = "flash" if self.flash else "tiled" if self.in_tiles else "sdpa"
            return f"{kernel} attention without padding" + (", and cuDNN's for long examples" if self.cudnn else "")
        return f"the model's {self.implementation or 'default'} attention on length-sorted padded batches"


def caps_scores(text_config: Any) -> bool:
    return bool(getattr(text_config, "attn_logit_softcapping", None))


def has_sinks(model: nn.Module) -> bool:
    return any(getattr(module, "sinks", None) is not None for module in model.modules())


def needs_eager_attention(text_config: Any) -> bool:
    """Says whether sdpa would be wrong for padded batches.

    It cannot cap scores, and goes without the mask that makes PaliGemma causal.
    """
    return caps_scores(text_config) or attends_both_ways(text_config)


def can_pack(skeleton: Any, has_images: bool = False) -> bool:
    """Says whether sequences can lie end to end. A listed family may be configured with layers that would mix them."""
    config = skeleton.config.get_text_config()
    if not (is_listed_as_packing(skeleton.config) and is_library_code(skeleton)) or attends_both_ways(config):
        return False
    if has_images and (not encodes_images_apart(skeleton) or (within_images(skeleton.config) and caps_scores(config))):
        return False
    convolves = any(isinstance(one, nn.Conv1d) for block in blocks_of(skeleton).values() for one in block.modules())
    return not convolves and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}


def choose_attention(
    wanted: str,
    skeleton: Any,
    longest: int,
    device: Device,
    dtype: torch.dtype,
    notify: Notify,
    has_images: bool = False,
) -> Attention:
    """Returns what `runtime.attention` stands for with this model, longest example and device, ready to be loaded."""
    config = skeleton.config.get_text_config()
    if wanted != "eager" and can_pack(skeleton, has_images):
        transformers.AttentionInterface.register(PACKED, packed_attention)
        capped = caps_scores(config)
        flash = wanted != "sdpa" and not capped and _takes_flash(_heads_of(skeleton), device, dtype, notify)
        cudnn = flash and wanted == "auto" and _takes_cudnn(_heads_of(skeleton), longest, device, dtype, notify)
        layers = within_images(skeleton.config) if has_images else None
        within = (skeleton.config.image_token_id, layers == "sliding") if layers else None
        attention = Attention(PACKED, flash, not flash and (capped or has_sinks(skeleton)), cudnn, within)
    else:
        attention = Attention("eager" if wanted == "eager" or needs_eager_attention(config) else None)
    lacks_sdpa = attention.in_tiles or attention.implementation == "eager"
    if (wanted == "flash" and not attention.flash) or (wanted == "sdpa" and lacks_sdpa):
        log.warning(
            "runtime.attention is %s, which this model, device or dtype cannot take; using %s", wanted, attention
        )
    return attention


def _heads_of(skeleton: Any) -> HeadShape:
    config = first_layer_config(skeleton.config)
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return HeadShape(heads, groups, size, has_sinks(skeleton))


def _takes_flash(shape: HeadShape, device: Device, dtype: torch.dtype, notify: Notify) -> bool:
    if not device.has_flash_attention(dtype, shape.size):
        return False
    try:
        try_flash(shape, device, dtype)
    except RuntimeError as error:
        instead = "tiled attention" if shape.has_sinks else "sdpa"
        fall_back(notify, "SlowPath", f"flash attention does not work on this GPU, so training uses {instead}", error)
        return False
    return True


def _takes_cudnn(shape: HeadShape, longest: int, device: Device, dtype: torch.dtype, notify: Notify) -> bool:
    if not (device.has_cudnn_attention(dtype, shape.size) and longest >= shortest_for_cudnn(shape.heads, shape.size)):
        return False
    try:
        try_cudnn(shape, device, dtype)
    except RuntimeError as error:
        fall_back(notify, "SlowPath", "cuDNN's attention does not work here, so long examples take longer", error)
        return False
    return True
