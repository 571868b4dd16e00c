"""Attention over examples that lie end to end in one row, so that no padding is computed."""

import inspect
import logging
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from lorakeet_trainer.model.cpu.short_attention import short_attention, suits
from lorakeet_trainer.model.precision import product_dtype

log = logging.getLogger(__name__)

PACKED = "lorakeet_packed"
# A custom attention function is given no mask, so it is right only for models that say all they need in its arguments.
# The tests compare each of these with its own plain forward.
PACKABLE = {"gemma", "gemma3_text", "gpt2", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"}
_FLASH_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters


@dataclass(frozen=True)
class Packing:
    lengths: list[int]
    edges: Tensor | None  # their running sum from zero, on the GPU; set where flash attention is used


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
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size)."""
    query, key = query.to(value.dtype), key.to(value.dtype)
    if packing.edges is not None and not dropout:
        return _flash(query, key, value, packing, scaling, sliding_window), None
    outputs, work = [], product_dtype(value)
    for q, k, v in zip(*(part.to(work).split(packing.lengths, dim=2) for part in (query, key, value)), strict=True):
        length, mask = q.shape[2], None
        if sliding_window and length > sliding_window:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - sliding_window)
        # On a GPU, only the flash kernel takes grouped heads. The others would fall back to the quadratic one.
        if q.is_cuda:
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        with torch.autocast(q.device.type, enabled=False):
            if mask is None and not dropout and suits(q):
                output = short_attention(q, k, v, scaling)
            else:
                output = nn.functional.scaled_dot_product_attention(
                    q, k, v, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=not q.is_cuda
                )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).to(value.dtype), None


def _flash(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float | None, window: int | None
) -> Tensor:
    assert packing.edges is not None
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _FLASH_TAKES_GROUPS:
        options["enable_gqa"] = True
    else:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    edges, longest = packing.edges.to(query.device), max(packing.lengths)
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    output = varlen_attn(q, k, v, edges, edges, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output.unsqueeze(0)


transformers.AttentionInterface.register(PACKED, packed_attention)


@dataclass(frozen=True)
class Attention:
    implementation: str | None  # as transformers names it; None is its default
    flash: bool = False

    @property
    def packed(self) -> bool:
        return self.implementation == PACKED

    def __str__(self) -> str:
        if self.packed:
            return f"{'flash' if self.flash else 'sdpa'} attention without padding"
        return f"the model's {self.implementation or 'default'} attention on length-sorted padded batches"


def choose_attention(wanted: str, skeleton: Any, device: torch.device, dtype: torch.dtype) -> Attention:
    config = skeleton.config
    softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # which sdpa cannot do
    own_code = not type(skeleton).__module__.startswith("transformers.models.")
    if wanted == "eager" or softcap:
        attention = Attention("eager")
    elif config.model_type not in PACKABLE or own_code or getattr(config, "use_bidirectional_attention", False):
        attention = Attention(None)
    else:
        attention = Attention(PACKED, flash=wanted != "sdpa" and _flash_works(config, device, dtype))
    if (wanted == "flash" and not attention.flash) or (wanted == "sdpa" and softcap):
        log.warning(
            "runtime.attention is %s, which this model, device or dtype cannot take; using %s", wanted, attention
        )
    return attention


def _flash_works(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Tries the kernel on this GPU, at this model's head shape, against sdpa: forward and backward."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    groups = getattr(config, "num_key_value_heads", None) or heads
    inputs = [
        torch.randn(1, n, 48, size, device=device, dtype=dtype, requires_grad=True) for n in (heads, groups, groups)
    ]

    def results(edges: Tensor | None, window: int | None) -> list[Tensor]:
        q, k, v = inputs
        output, _ = packed_attention(
            nn.Module(), q, k, v, None, packing=Packing([31, 17], edges), sliding_window=window
        )
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    try:
        edges = torch.tensor([0, 31, 48], dtype=torch.int32, device=device)
        for window in (None, 8):
            for fast, plain in zip(results(edges, window), results(None, window), strict=True):
                if not (fast - plain).float().norm() <= 0.05 * plain.float().norm():
                    raise RuntimeError("its results differ from sdpa's")
    except (RuntimeError, TypeError, ValueError) as error:
        log.info("flash attention is not used here: %s", str(error).partition("\n")[0])
        return False
    return True
