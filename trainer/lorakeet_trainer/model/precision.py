"""Settles `dtype: auto`."""

from functools import cache

import torch


def choose_dtype(wanted: str, device: torch.device) -> torch.dtype:
    if wanted != "auto":
        return getattr(torch, wanted)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


@cache
def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def product_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type to multiply it in. Emulated 16-bit products are up to 50 times slower than going through float32."""
    native = tensor.device.type != "cpu" or (tensor.dtype == torch.bfloat16 and cpu_has_bfloat16())
    return tensor.dtype if native else torch.float32
