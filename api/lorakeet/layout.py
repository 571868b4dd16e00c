"""Lays a model's blocks out over given hardware, and counts the memory that this takes."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress, pairwise
from typing import Literal

from lorakeet.base import quantity_value
from lorakeet.job import Spec
from lorakeet.memory import (
    PAGE_BYTES,
    Activations,
    Footprint,
    MicroBatching,
    activations,
    adapter_bytes,
    micro_batch_tokens,
    training_bytes,
)
from lorakeet.micro_batching import (
    FULL_SPEED_TOKENS,
    lean_micro_batching,
    leanest_micro_batching,
    most_logits,
    smallest_micro_batching,
)
from lorakeet.operating import Strategy
from lorakeet.reserves import CUDA_CONTEXT, GIB, card_for, tensor_room

Tier = Literal["device", "cpu", "disk"]  # A block's frozen weights wait in one of these.

PROCESS_OVERHEAD = {"cpu": 0.7 * GIB, "gpu": 3 * GIB}  # Python takes this with its libraries loaded.
DISK_HOST_CACHE = 32 * GIB  # `offload: disk` fills this much host memory, unless the spec says how much there is.
_INPUTS_IN_FLIGHT = 2
_HOST_USABLE = 0.8  # The rest goes to the page cache and to the allocator.
_CUBLAS_WORKSPACES = 64 * 2**20  # These come from torch's allocator: one for the forward pass and one for the backward.
_LOSS_SLICE = 128 * 2**20  # The loss converts this much of the logits to float32 at a time.


@dataclass(frozen=True)
class Hardware:
    """The machines that a job trains on."""

    nodes: int
    devices: int  # Each node has this many GPUs, or CPU processes.
    gpu_memory: float | None  # This much is free before the model loads. It is None on the CPU.
    host_memory: float

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices


def cap_of(quantity: str | None) -> float:
    """Returns a cap in bytes, which is infinite where none is stated."""
    return math.inf if quantity is None else quantity_value(quantity)


@dataclass(frozen=True)
class Layout:
    """One process's part of a model under one strategy."""

    spec: Spec
    footprint: Footprint
    sizes: list[int]  # These are the bytes of each block's frozen weights.
    hardware: Hardware
    strategy: Strategy
    compiled: bool = False
    lean: bool = False  # It counts on tiles and on offloaded activations, without which the job does not fit.

    @property
    def processes(self) -> int:
        """Returns the number of processes on a node that hold weights."""
        return 1 if self.strategy == "split" else self.hardware.devices

    @property
    def _is_sharded(self) -> bool:
        return self.strategy == "shard" and self.hardware.ranks > 1

    @cached_property
    def runs(self) -> list[range]:
        """Returns each device's equal share of consecutive blocks. The first device also holds the other weights."""
        count = len(self.sizes)
        if self.strategy != "split" or self.hardware.gpu_memory is None:
            return [range(count)]
        starts = list(accumulate(self.sizes, initial=self.footprint.other_weights))
        share = starts[-1] / self.hardware.devices
        # A block goes to the device in whose share its middle lies.
        edges = [
            bisect_left(range(count), device * share, key=lambda index: (starts[index] + starts[index + 1]) / 2)
            for device in range(self.hardware.devices)
        ]
        return [range(start, stop) for start, stop in pairwise([*edges, count])]

    @cached_property
    def _may_offload(self) -> bool:
        """Says whether the spec allows offload and, on GPUs, the model needs it. Fetching takes room itself."""
        runtime = self.spec.runtime
        if runtime.offload == "none" or self.strategy == "shard":
            return False
        whole = self.spec.model_copy(update={"runtime": runtime.model_copy(update={"offload": "none"})})
        return self.hardware.gpu_memory is None or not replace(self, spec=whole).fits

    @cached_property
    def resident(self) -> list[bool]:
        """Says whether each block's weights stay on its device. Without offload they all do, even if too large."""
        if not self._may_offload:
            return [True] * len(self.sizes)
        resident = []
        for device, run in enumerate(self.runs):
            room = self.weight_room(device)
            for index in run:
                resident.append(self.sizes[index] <= room)
                room -= self.sizes[index] * resident[-1]
        return resident

    @property
    def offloaded_bytes(self) -> int:
        """Returns the frozen weights that all of a node's processes keep off their devices."""
        return self.processes * (sum(self.sizes) - sum(compress(self.sizes, self.resident)))

    def block_bytes(self, device: int) -> float:
        """Returns the blocks' frozen weights on a device."""
        if self._is_sharded:
            return sum(self.sizes) / self.hardware.ranks
        run = slice(self.runs[device].start, self.runs[device].stop)
        return sum(compress(self.sizes[run], self.resident[run]))

    def other_bytes(self, device: int) -> int:
        """Returns the frozen weights outside the blocks on a device."""
        return 0 if device else self.footprint.other_weights

    def _activations(self, device: int, micro_batching: MicroBatching) -> Activations:
        ranks = self.hardware.nodes * self.processes
        attention = self.spec.runtime.attention
        run = self.runs[device]
        logits = most_logits(self.spec, self.footprint, micro_batching.tiled, self.hardware.gpu_memory is not None)
        return activations(self.footprint, micro_batching, attention, run, not device, ranks, self.compiled, logits)

    @cached_property
    def smallest(self) -> MicroBatching:
        """Returns the micro-batching that the weights must leave room for."""
        if self.lean:
            return leanest_micro_batching(self.spec, self.footprint)
        return smallest_micro_batching(self.spec, self.footprint, self.hardware.gpu_memory is not None)

    def holds(self, micro_batching: MicroBatching) -> bool:
        """Says whether the GPUs have room for a micro-batching beside the weights."""
        assert self.hardware.gpu_memory is not None
        return self.card_bytes(micro_batching) <= self.hardware.gpu_memory + CUDA_CONTEXT

    def host_activation_bytes(self, micro_batching: MicroBatching | None = None) -> float:
        """Returns the host memory of a node's offloaded activations, by default of as many as this layout needs."""
        if self.hardware.gpu_memory is None:
            return 0
        if not micro_batching:
            micro_batching = lean_micro_batching(self.spec, self.footprint, self.holds)
            if self.spec.runtime.activation_offload == "always" and not self.spec.runtime.micro_batch_tokens:
                micro_batching = replace(micro_batching, tokens=FULL_SPEED_TOKENS["gpu"])
        if not micro_batching.offloaded:
            return 0
        # The host may begin a micro-batch while the last inputs of the one before are still on their way back.
        inputs = micro_batching.offloaded + _INPUTS_IN_FLIGHT
        return self.processes * (inputs * self._input_bytes(micro_batching) + PAGE_BYTES)

    def _input_bytes(self, micro_batching: MicroBatching) -> float:
        tokens = micro_batch_tokens(self.footprint, micro_batching.tokens, self.hardware.nodes * self.processes)
        return tokens * self.footprint.block_input

    def within_host_room(self, micro_batching: MicroBatching, room: float) -> MicroBatching:
        """Returns the micro-batching with no more inputs offloaded than a node has this many bytes for."""
        most = (room / self.processes - PAGE_BYTES) / max(self._input_bytes(micro_batching), 1) - _INPUTS_IN_FLIGHT
        return replace(micro_batching, offloaded=int(max(min(micro_batching.offloaded, most), 0)))

    @property
    def _expanded_group(self) -> int:
        """Returns the bytes of quantized experts that a GPU expands together."""
        runtime = self.spec.runtime
        grouped = runtime.grouped_experts == "always" or (runtime.grouped_experts, runtime.offload) == ("auto", "none")
        quantized = self.spec.model.quantization != "none" or self.footprint.expanded
        return self.footprint.largest_group if grouped and quantized else 0

    def working_bytes(self, device: int, micro_batching: MicroBatching | None = None) -> float:
        """Returns what a device needs besides frozen weights, by default at the smallest micro-batching."""
        micro_batching = micro_batching or self.smallest
        footprint = self.footprint
        optimizer = self.spec.training.optimizer
        step = self._activations(device, micro_batching)
        # Sampling takes the room of the activations that are kept later, and at least one answer's.
        cache = footprint.sampling_cache * len(self.runs[device]) / len(self.sizes)
        step = replace(step, kept=max(step.kept, cache))
        # FSDP gathers the block in use and the next one.
        gathered = footprint.largest_block * self._is_sharded
        if self.hardware.gpu_memory is None:
            return step.peak + training_bytes(footprint, optimizer, self.spec.runtime.fused_adapters) + 2 * gathered
        run = self.runs[device]
        adapters = adapter_bytes(footprint, optimizer) * len(run) / len(self.sizes)
        # A step casts the linear layers' adapters once, unless it is tiled. A block that is not recomputed keeps the
        # 16-bit copies of the others.
        cast = 0 if micro_batching.tiled else footprint.linear_parameters
        kept_blocks = len(range(max(run.start, micro_batching.recomputed), run.stop))
        adapters += 2 * (cast * len(run) + (footprint.trainable_parameters - cast) * kept_blocks) / len(self.sizes)
        # A quantized matrix is expanded, and a checkpoint's own formats take a second copy for that. An offloaded one
        # is fetched while the one before it is still in use.
        matrices = 2 if self._may_offload or footprint.expanded else self.spec.model.quantization != "none"
        # A group of experts is expanded while about half of what its block takes is not there.
        expanding = max(step.in_block + matrices * footprint.largest_matrix, step.in_block / 2 + self._expanded_group)
        in_block = expanding + footprint.dora_copies * (not self.spec.runtime.fused_adapters) + 2 * gathered
        at_loss = step.at_loss + _LOSS_SLICE + gathered
        between_blocks = 3 * gathered  # A block is copied out of the buffer that it arrived in.
        lasting = adapters + footprint.weight_copies + _CUBLAS_WORKSPACES
        return lasting + step.kept + max(in_block, at_loss, between_blocks)

    def _stranded_bytes(self, device: int, micro_batching: MicroBatching) -> float:
        """Returns what the allocator may hold in vain, in free segments that small tensors keep from being released.

        The segments of a recomputed block are too small for the logits, and so are those of a shorter micro-batch's.
        Those of eager attention's scores are large, and the inputs that recomputed blocks keep are cut out of them.
        So are those of a group of experts, and those of a vision tower.
        """
        recomputed = self.footprint.block_count if micro_batching.recomputed else 0
        step = self._activations(device, replace(micro_batching, recomputed=recomputed))
        around_loss = min(step.in_block, step.at_loss) + step.at_loss / self.footprint.logit_copies
        if micro_batching.tiled:
            around_loss -= max(step.in_block - step.at_loss, 0)  # A long row's loss has this much room to spare.
        return max(around_loss, step.scores if recomputed else 0, step.tower) + self._expanded_group

    def _device_bytes(self, device: int, micro_batching: MicroBatching) -> float:
        return self.block_bytes(device) + self.other_bytes(device) + self.working_bytes(device, micro_batching)

    def peak_bytes(self, micro_batching: MicroBatching | None = None) -> float:
        """Returns the most that is allocated on the fullest device, by default at the smallest micro-batching."""
        return max(self._device_bytes(device, micro_batching or self.smallest) for device in range(len(self.runs)))

    def card_bytes(self, micro_batching: MicroBatching | None = None) -> int:
        """Returns the size of the smallest card that holds that peak and the reserves."""
        micro_batching = micro_batching or self.smallest
        return max(
            card_for(self._device_bytes(device, micro_batching), self._stranded_bytes(device, micro_batching))
            for device in range(len(self.runs))
        )

    def weight_room(self, device: int) -> float:
        """Returns the room for blocks on a device, which is negative if not even the rest of a step fits."""
        if self.hardware.gpu_memory is None:
            return self.host_room / self.processes - self.other_bytes(device)
        room = tensor_room(self.hardware.gpu_memory, self._stranded_bytes(device, self.smallest))
        spare = room - self.working_bytes(device)
        return min(spare, cap_of(self.spec.runtime.max_memory.gpu)) - self.other_bytes(device)

    @property
    def host_room(self) -> float:
        """Returns the host memory for the frozen weights of all of a node's processes."""
        on_gpu = self.hardware.gpu_memory is not None
        each = PROCESS_OVERHEAD["gpu"] if on_gpu else PROCESS_OVERHEAD["cpu"] + self.working_bytes(0)
        limit = self.spec.resources.memory
        if stated := self.spec.runtime.max_memory.cpu:
            # A stated cap is trusted, except above the pod's own limit.
            return min(cap_of(stated), cap_of(limit) - self.processes * each)
        room = _HOST_USABLE * self.hardware.host_memory - self.processes * each
        # Without a limit a pod sees all of its node's memory, of which it has requested only a part.
        return min(room, DISK_HOST_CACHE) if self.spec.runtime.offload == "disk" and not limit else room

    @property
    def fits(self) -> bool:
        """Says whether every device has room for the weights that stay on it, and for the smallest micro-batching."""
        return all(self.block_bytes(device) <= self.weight_room(device) for device in range(len(self.runs)))

    @property
    def fits_whole(self) -> bool:
        """Says whether it fits with nothing offloaded."""
        return self.fits and all(self.resident)
