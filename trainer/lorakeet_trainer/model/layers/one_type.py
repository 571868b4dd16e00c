"""Modules whose code needs all of its tensors in one type. On a GPU, autocast turns norms into float32."""

from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer.model.families import ONE_TYPE_MODULES
from lorakeet_trainer.model.layers.mixins import mix_in


class _OneType(nn.Module):
    """A mixin for a module that computes in autocast's type throughout, as it would in a plain 16-bit model."""

    def forward(self, *args: Tensor) -> Any:
        device = args[0].device.type
        if torch.is_autocast_enabled(device):
            args = tuple(one.to(torch.get_autocast_dtype(device)) if one.is_floating_point() else one for one in args)
        with torch.autocast(device, enabled=False):
            return super().forward(*args)


def keep_one_type(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ in ONE_TYPE_MODULES:
            mix_in(module, _OneType)
