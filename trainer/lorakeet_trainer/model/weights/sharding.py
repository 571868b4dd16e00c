"""Shares the blocks' frozen weights out between the ranks, with FSDP2. No rank ever holds more than its share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard

from lorakeet_trainer.model.stand_ins import stand_in

log = logging.getLogger(__name__)


class Shares:
    """This rank's part of each parameter, collected while the model loads."""

    def __init__(self, rank: int, ranks: int, device: torch.device) -> None:
        self._rank = rank
        self._ranks = ranks
        self._device = device
        self._parts: dict[tuple[nn.Module, str], Tensor] = {}

    def keep(self, module: nn.Module, attribute: str, whole: Tensor) -> Tensor:
        """Copies this rank's rows, as FSDP divides them, to the device. Returns a stand-in for the whole."""
        rows = -(-len(whole) // self._ranks)
        part = whole[self._rank * rows : (self._rank + 1) * rows]
        self._parts[module, attribute] = part.to(self._device, copy=True, memory_format=torch.contiguous_format)
        return stand_in(whole.shape, whole.dtype, self._device)

    def shard(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        """Hands the parts to FSDP. Every other parameter, and each adapter added later, stays whole on every rank."""
        mesh = init_device_mesh(self._device.type, (self._ranks,))
        # FSDP lays itself out on parameters with no data, and takes the real parts and their types when it first runs.
        # The empty ones are floats, since torch 2.11 cannot lay out bytes.
        for module, attribute in self._parts:
            empty = torch.empty(getattr(module, attribute).shape, device="meta")
            module.register_parameter(attribute, nn.Parameter(empty, requires_grad=False))
        unsharded = {parameter for parameter in model.parameters() if not parameter.is_meta}
        for block in blocks:
            fully_shard(block, mesh=mesh, ignored_params=unsharded, reshard_after_forward=True)
        # A root that owns nothing lets FSDP see the order of the blocks, and fetch the next one ahead.
        fully_shard(model, mesh=mesh, ignored_params=unsharded)
        held = 0
        total = 0
        for (module, attribute), part in self._parts.items():
            whole = getattr(module, attribute)
            sharded = DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
            module.register_parameter(attribute, nn.Parameter(sharded, requires_grad=False))
            held += part.nbytes
            total += whole.numel() * part.itemsize
        self._parts.clear()
        log.info("this rank holds %.0f%% of the blocks' frozen weights", 100 * held / total)


@contextmanager
def gathered(block: nn.Module) -> Iterator[None]:
    """Makes a block's weights whole for a moment. If it is sharded, every rank must enter this."""
    if isinstance(block, FSDPModule):
        block.unshard()
    try:
        yield
    finally:
        if isinstance(block, FSDPModule):
            block.reshard()
