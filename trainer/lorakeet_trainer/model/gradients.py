"""An adapter's gradients, laid out so that a step needs one all-reduce and one wait for the device."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from lorakeet_trainer.compat import add_each, norm_of_each
from lorakeet_trainer.process.world import World

_EXTRAS = 64


class Gradients:
    """Makes each parameter's gradient a view into one flat tensor on its device."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        by_device = defaultdict(list)
        for parameter in parameters:
            by_device[parameter.device].append(parameter)
        self._flats = []
        for device, group in by_device.items():
            sizes = [parameter.numel() for parameter in group]
            flat = torch.zeros(sum(sizes) + _EXTRAS, device=device)
            self._flats.append(flat)
            for parameter, view in zip(group, flat[:-_EXTRAS].split(sizes), strict=True):
                parameter.grad = view.view_as(parameter)
        self.extras = self._flats[0][-_EXTRAS:]
        """Room for numbers that are summed over the ranks together with the gradients."""
        self._other_lanes: dict[int, list[Tensor]] = {}

    def zero(self) -> None:
        for flat in self._flats:
            flat.zero_()
        self._other_lanes.clear()

    def backward(self, loss: Tensor, lane: int) -> None:
        """Adds a loss's gradients. Each lane keeps its own sum, or the order of arrival would change the rounding."""
        if not lane:
            loss.backward()
            return
        found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        if lane in self._other_lanes:
            found = tuple(map(torch.add, self._other_lanes[lane], found))
        self._other_lanes[lane] = list(found)

    def reduce(self, world: World) -> Tensor:
        """Sums the gradients and the extras over the lanes and the ranks, and returns the gradients' norm."""
        for lane in sorted(self._other_lanes):
            totals: list[Any] = [parameter.grad for parameter in self._parameters]
            add_each(totals, self._other_lanes.pop(lane))
        for flat in self._flats if world.size > 1 else ():
            flat.copy_(world.reduce(flat.to(self.extras.device)))
        # The norm is taken in pieces, since one float32 sum over millions of values loses digits on a CPU.
        norms = [norm_of_each(flat[:-_EXTRAS].split(1 << 16)) for flat in self._flats]
        return torch.cat([pieces.to(self.extras.device) for pieces in norms]).norm()

    def scale(self, factor: float) -> None:
        for flat in self._flats:
            flat[:-_EXTRAS].mul_(factor)
