"""Attention over sequences that lie end to end in one row, so that no padding is computed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from lorakeet_trainer.compat import VARLEN_TAKES_GROUPED_HEADS
from lorakeet_trainer.device import Device, device_of
from lorakeet_trainer.model.fallback import Notify, fall_back
from lorakeet_trainer.model.families import is_library_code, is_listed_as_packing
from lorakeet_trainer.model.skeleton import attends_both_ways, blocks_of, first_layer_config

log = logging.getLogger(__name__)

PACKED = "lorakeet_packed"
_CHANGING_THE_SCORES = ("softcap", "s_aux", "position_bias", "indices")


@dataclass(frozen=True)
class Packing:
    """Where the sequences of a row begin and end."""

    lengths: list[int]
    edges: Tensor | None
    """The lengths' running sum from zero, on the GPU. It is set where flash attention is used."""


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Computes attention for transformers. It takes (1, heads, tokens, size) and gives (1, tokens, heads, size)."""
    if attention_mask is not None or any(others.get(name) is not None for name in _CHANGING_THE_SCORES):
        raise NotImplementedError(f"{type(module).__name__} changes its attention scores; set runtime.attention: eager")
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    device = device_of(value.device)
    # A model's layers may have heads of different sizes.
    takes_flash = value.shape[3] <= query.shape[3] and device.has_flash_attention(value.dtype, query.shape[3])
    if packing.edges is not None and not dropout and takes_flash:
        return _flash(query, key, value, packing, scaling, sliding_window), None
    parts = (part.to(device.product_dtype(value.dtype)).split(packing.lengths, dim=2) for part in (query, key, value))
    outputs = []
    for q, k, v in zip(*parts, strict=True):
        length = q.shape[2]
        mask = None
        if sliding_window and length > sliding_window:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - sliding_window)
        with torch.autocast(q.device.type, enabled=False):
            outputs.append(device.attend(q, k, v, mask, dropout, scaling).transpose(1, 2))
    return torch.cat(outputs, dim=1).to(value.dtype), None


def _flash(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float | None, window: int | None
) -> Tensor:
    assert packing.edges is not None
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if VARLEN_TAKES_GROUPED_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    edges = packing.edges.to(query.device)
    longest = max(packing.lengths)
    size = value.shape[3]
    if size < query.shape[3]:
        value = nn.functional.pad(value, (0, query.shape[3] - size))  # The kernel takes heads of one size.
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    output = varlen_attn(q, k, v, edges, edges, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output[None, :, :, :size] if size < query.shape[3] else output.unsqueeze(0)


@contextmanager
def unpacked(model: nn.Module) -> Iterator[None]:
    """Switches a model to sdpa for a while. transformers' own switch fails if an unused tower has no sdpa."""
    held = (vars(module).get("config") for module in model.modules())
    configs: list[Any] = [config for config in held if getattr(config, "_attn_implementation", None) == PACKED]
    try:
        for config in configs:
            config._attn_implementation = "sdpa"
        yield
    finally:
        for config in configs:
            config._attn_implementation = PACKED


@dataclass(frozen=True)
class Attention:
    """How a model computes attention."""

    implementation: str | None
    """Its name in transformers. None stands for the model's default."""
    flash: bool = False

    @property
    def packed(self) -> bool:
        return self.implementation == PACKED

    def __str__(self) -> str:
        if self.packed:
            return f"{'flash' if self.flash else 'sdpa'} attention without padding"
        return f"the model's {self.implementation or 'default'} attention on length-sorted padded batches"


def needs_eager_attention(text_config: Any) -> bool:
    """Says whether sdpa would be wrong. It cannot cap scores, and goes without the mask that makes PaliGemma causal."""
    return bool(getattr(text_config, "attn_logit_softcapping", None)) or attends_both_ways(text_config)


def can_pack(skeleton: Any) -> bool:
    """Says whether sequences can lie end to end. A listed family may be configured with layers that would mix them."""
    config = skeleton.config.get_text_config()
    if not (is_listed_as_packing(skeleton.config) and is_library_code(skeleton)):
        return False
    convolves = any(isinstance(one, nn.Conv1d) for block in blocks_of(skeleton).values() for one in block.modules())
    return not convolves and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}


def choose_attention(wanted: str, skeleton: Any, device: Device, dtype: torch.dtype, notify: Notify) -> Attention:
    """Returns what `runtime.attention` stands for with this model and device, ready for transformers to load."""
    config = skeleton.config.get_text_config()
    if wanted == "eager" or needs_eager_attention(config):
        attention = Attention("eager")
    elif can_pack(skeleton):
        transformers.AttentionInterface.register(PACKED, packed_attention)
        flash = wanted != "sdpa" and _takes_flash(first_layer_config(skeleton.config), device, dtype, notify)
        attention = Attention(PACKED, flash)
    else:
        attention = Attention(None)
    if (wanted == "flash" and not attention.flash) or (wanted == "sdpa" and needs_eager_attention(config)):
        log.warning(
            "runtime.attention is %s, which this model, device or dtype cannot take; using %s", wanted, attention
        )
    return attention


def _takes_flash(config: Any, device: Device, dtype: torch.dtype, notify: Notify) -> bool:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if not device.has_flash_attention(dtype, size):
        return False
    try:
        _compare_with_sdpa(heads, getattr(config, "num_key_value_heads", None) or heads, size, device, dtype)
    except RuntimeError as error:
        fall_back(notify, "SlowPath", "flash attention does not work on this GPU, so training uses sdpa", error)
        return False
    return True


def _compare_with_sdpa(heads: int, groups: int, size: int, device: Device, dtype: torch.dtype) -> None:
    """Runs the flash kernel forward and backward at a model's head shape, and raises unless sdpa agrees."""
    shapes = [(1, count, 48, size) for count in (heads, groups, groups)]
    inputs = [torch.randn(shape, device=device.torch_device, dtype=dtype, requires_grad=True) for shape in shapes]

    def results(edges: Tensor | None, window: int | None) -> list[Tensor]:
        q, k, v = inputs
        packing = Packing([31, 17], edges)
        output, _ = packed_attention(nn.Module(), q, k, v, None, packing=packing, sliding_window=window)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    edges = torch.tensor([0, 31, 48], dtype=torch.int32, device=device.torch_device)
    for window in (None, 8):
        for fast, plain in zip(results(edges, window), results(None, window), strict=True):
            error = (fast - plain).float().norm()
            if error.isnan() | (error > 0.05 * plain.float().norm()):
                raise RuntimeError("its results differ from sdpa's")
