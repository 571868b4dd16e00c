"""The trainable parameters with their gradients and optimizer state."""

from collections import defaultdict
from typing import Any

import bitsandbytes
import torch
from torch import Tensor, nn

from lorakeet.base import Json
from lorakeet.recipe import Training
from lorakeet_trainer.process.world import World


class Optimizer:
    """Gradients are views into one flat tensor on each device, so that a step needs one all-reduce."""

    def __init__(self, parameters: dict[str, nn.Parameter], training: Training, extras: int) -> None:
        self.parameters, self._max_norm = parameters, training.max_grad_norm
        by_device = defaultdict(list)
        for parameter in parameters.values():
            by_device[parameter.device].append(parameter)
        self._flats, self._gradients = [], []
        for device, group in by_device.items():
            sizes = [parameter.numel() for parameter in group]
            flat = torch.zeros(sum(sizes) + extras, device=device)
            self._flats.append(flat)
            self._gradients.append(flat[:-extras])
            for parameter, view in zip(group, flat[:-extras].split(sizes), strict=True):
                parameter.grad = view.view_as(parameter)
        self.extras = self._flats[0][-extras:]  # numbers that travel with the gradients
        self._other_lanes: dict[int, list[Tensor]] = {}

        groups = [
            {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": training.weight_decay},
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        self._inner: Any
        if training.optimizer == "adamw":
            self._inner = torch.optim.AdamW(groups, fused=True)
        else:
            paged = training.optimizer == "pagedAdamw8bit" and self.extras.is_cuda  # paging is between GPU and host
            self._inner = (bitsandbytes.optim.PagedAdamW8bit if paged else bitsandbytes.optim.AdamW8bit)(groups)

    def zero(self) -> None:
        for flat in self._flats:
            flat.zero_()
        self._other_lanes.clear()

    def backward(self, loss: Tensor, lane: int) -> None:
        """Each lane sums its own gradients. In one place, the order of arrival would change the rounding."""
        if not lane:
            loss.backward()
            return
        found = list(torch.autograd.grad(loss, list(self.parameters.values()), materialize_grads=True))
        earlier = self._other_lanes.get(lane)
        self._other_lanes[lane] = list(torch._foreach_add(earlier, found)) if earlier else found

    def reduce(self, world: World) -> Tensor:
        """Sums gradients and extras over the lanes and the ranks, and returns the gradients' norm."""
        for lane in sorted(self._other_lanes):
            totals: list[Any] = [parameter.grad for parameter in self.parameters.values()]
            torch._foreach_add_(totals, self._other_lanes.pop(lane))
        for flat in self._flats if world.size > 1 else ():
            flat.copy_(world.reduce(flat.to(self.extras.device)))
        # In pieces: one float32 sum over millions of values loses digits on a CPU.
        norms = [torch._foreach_norm(gradient.split(1 << 16)) for gradient in self._gradients]
        return torch.cat([torch.stack(pieces).to(self.extras.device) for pieces in norms]).norm()

    def step(self, rate: float, norm: float, loss_scale: float) -> None:
        factor = min(self._max_norm / (norm + 1e-6), 1.0) if self._max_norm else 1.0
        if factor != loss_scale:
            for gradient in self._gradients:
                gradient.mul_(factor / loss_scale)
        for group in self._inner.param_groups:
            group["lr"] = rate
        self._inner.step()

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def state(self) -> tuple[dict[str, Tensor], Json]:
        """Copies of its tensors and its plain values, under `<parameter>/<key>`."""
        values = {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self._inner.state[parameter].items()
        }
        tensors = {key: value.detach().to("cpu", copy=True) for key, value in values.items() if torch.is_tensor(value)}
        return tensors, {key: value for key, value in values.items() if key not in tensors}

    def load_state(self, tensors: dict[str, Tensor], plain: Json) -> None:
        # Not `load_state_dict`, which would turn 8-bit state into the parameter's type.
        for path, value in (tensors | plain).items():
            name, _, key = path.rpartition("/")
            parameter = self.parameters[name]
            if key in ("state1", "state2"):  # bitsandbytes' moments, which it may want in paged memory
                value = self._inner.get_state_buffer(parameter, value.dtype).copy_(value)
            elif torch.is_tensor(value):
                value = value.to(parameter.device, copy=True)
            self._inner.state[parameter][key] = value
