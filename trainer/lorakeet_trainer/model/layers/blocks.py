"""Decoder blocks that can be recomputed, and that can lie on different devices."""

from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.utils.checkpoint import checkpoint


class Recomputable(nn.Module):
    """A mixin for a block that can keep only its input, and run again in the backward pass."""

    recomputed = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(super().forward, *args, use_reentrant=False, **kwargs)
        return super().forward(*args, **kwargs)


def pass_between_devices(blocks: list[nn.Module], devices: list[torch.device], first: torch.device) -> None:
    """Sends each block's inputs to its device, and the last one's output back to `first`, which has the head."""

    def arrive(device: torch.device, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return send_to_device((args, kwargs), device)

    for block, device in zip(blocks, devices, strict=True):
        block.register_forward_pre_hook(partial(arrive, device), with_kwargs=True)
    blocks[-1].register_forward_hook(lambda _, __, output: send_to_device(output, first))
