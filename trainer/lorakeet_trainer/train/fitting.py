"""Fits a run onto the hardware that it finds, and again each time that it runs out of memory."""

import logging
import math
from collections import Counter
from dataclasses import dataclass

import psutil

from lorakeet.base import as_quantity, quantity_value
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.memory import Footprint, MicroBatching
from lorakeet.placement import Hardware, Placement, place
from lorakeet.planning import advice
from lorakeet_trainer.data.sequence import Example
from lorakeet_trainer.model.fallback import Notify
from lorakeet_trainer.model.footprint import block_sizes, measure
from lorakeet_trainer.model.layers.compiled import is_worthwhile
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import text_parameters
from lorakeet_trainer.process.world import World
from lorakeet_trainer.train.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass
class Fit:
    """Where a run's weights are, and the micro-batching that is thought to fit beside them."""

    spec: Spec
    footprint: Footprint
    hardware: Hardware
    placement: Placement
    micro_batching: MicroBatching
    compiled: bool = False

    def out_of_memory(self, problem: str) -> Failure:
        """Returns the failure for a problem, with the changes that would make this job fit."""
        return Failure(Reason.OUT_OF_MEMORY, f"{problem}; {advice(self.spec, self.footprint, self.hardware)}")

    def can_shrink(self, failed: list[Example]) -> bool:
        """Says whether a micro-batch that ran out of memory can be computed in less."""
        may_recompute = self.spec.runtime.activation_checkpointing != "never"
        return len(failed) > 1 or (may_recompute and self.micro_batching.recomputed < len(self.placement.blocks))

    def shrink(self, failed: list[Example], notify: Notify) -> None:
        """Halves the micro-batch that ran out of memory or, if it was one example, recomputes more blocks."""
        tokens = sum(example.tokens for example in failed)
        blocks = len(self.placement.blocks)
        recomputed = self.micro_batching.recomputed
        if len(failed) > 1:
            self.micro_batching = MicroBatching(max(tokens // 2, 1), recomputed)
        elif self.can_shrink(failed):
            more = min(max(2 * recomputed, math.ceil(blocks / 4)), blocks)
            self.micro_batching = MicroBatching(self.micro_batching.tokens, more)
        else:
            raise self.out_of_memory(f"one example of {tokens} tokens does not fit on the GPU")
        message = (
            f"the GPU ran out of memory; going on with micro-batches of {self.micro_batching.tokens} tokens and "
            f"{self.micro_batching.recomputed} of {blocks} layers recomputed, which changes only the speed"
        )
        notify("OutOfMemoryRecovered", message)


def _compiles(config: RunConfig, world: World) -> bool:
    """Returns what `runtime.compile` stands for in this run."""
    spec = config.spec
    if spec.runtime.compile != "auto":
        return spec.runtime.compile == "always"
    data = config.plan.data
    tokens = Schedule(spec.training, data.examples).epochs * data.tokens / world.size
    return is_worthwhile(world.device, text_parameters(config.inputs.skeleton), tokens)


def fit_run(config: RunConfig, world: World) -> Fit:
    """Plans for the smallest of the ranks' machines, so that all come to the same answer."""
    spec = config.spec
    free = world.device.free_memory()
    # A container sees its node's memory, which is not all its own.
    host = quantity_value(spec.resources.memory) if spec.resources.memory else psutil.virtual_memory().available
    hardware = Hardware(world.nodes, world.local_size, None if free is None else world.least(free), world.least(host))

    footprint = measure(config)
    sizes = block_sizes(config)
    compiled = _compiles(config, world)
    placement = place(spec, footprint, sizes, hardware, compiled)
    log.info("strategy %s: %s", placement.strategy, placement.why)
    totals: Counter[str] = Counter()
    for size, (device, tier) in zip(sizes, placement.blocks, strict=True):
        totals[f"device {device}" if tier == "device" else tier] += size
    log.info("device map of the frozen layers: %s", ", ".join(f"{as_quantity(n)} on {at}" for at, n in totals.items()))
    return Fit(spec, footprint, hardware, placement, placement.micro_batching, compiled)
