"""Builds an adapter's optimizer, takes its steps, and saves and restores its state."""

from typing import Any

import torch
from torch import Tensor

from lorakeet.base import Json
from lorakeet.recipe import Training
from lorakeet_trainer.compat import bitsandbytes
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.adapter import Adapter


def build_optimizer(adapter: Adapter, training: Training, device: Device) -> torch.optim.Optimizer:
    parameters = adapter.parameters.values()
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": training.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if training.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    # Paging moves the state between a GPU and the host.
    paged = training.optimizer == "pagedAdamw8bit" and device.has_own_memory
    return (bitsandbytes.optim.PagedAdamW8bit if paged else bitsandbytes.optim.AdamW8bit)(groups)


def update(adapter: Adapter, rate: float, norm: float, max_norm: float) -> None:
    """Takes the loss scale out of the gradients, clips them to `max_norm` unless that is 0, and takes a step."""
    factor = min(max_norm / (norm + 1e-6), 1.0) if max_norm else 1.0
    if factor != adapter.state.loss_scale:
        adapter.gradients.scale(factor / adapter.state.loss_scale)
    for group in adapter.optimizer.param_groups:
        group["lr"] = rate
    adapter.optimizer.step()


def optimizer_state(adapter: Adapter) -> tuple[dict[str, Tensor], Json]:
    """Returns copies of the optimizer's tensors and of its plain values, each named `<parameter>/<key>`."""
    values = {
        f"{name}/{key}": value
        for name, parameter in adapter.parameters.items()
        for key, value in adapter.optimizer.state[parameter].items()
    }
    tensors = {key: value.detach().to("cpu", copy=True) for key, value in values.items() if torch.is_tensor(value)}
    return tensors, {key: value for key, value in values.items() if key not in tensors}


def load_optimizer_state(adapter: Adapter, tensors: dict[str, Tensor], plain: Json) -> None:
    """Restores what `optimizer_state` gave. torch's `load_state_dict` would turn 8-bit state into float32."""
    optimizer: Any = adapter.optimizer
    for path, value in (tensors | plain).items():
        name, _, key = path.rpartition("/")
        parameter = adapter.parameters[name]
        if key in ("state1", "state2"):
            # These are bitsandbytes' moments, which it may want in paged memory.
            value = optimizer.get_state_buffer(parameter, value.dtype).copy_(value)
        elif torch.is_tensor(value):
            value = value.to(parameter.device, copy=True)
        optimizer.state[parameter][key] = value
