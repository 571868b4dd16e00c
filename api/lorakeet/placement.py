"""Decides where the weights go and how a step is cut, from the spec, the model's footprint and the memory at hand."""

import math
from dataclasses import dataclass
from typing import Literal

from lorakeet.base import as_quantity, quantity_value
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.memory import Footprint, MicroBatching, activation_bytes, training_bytes

GIB = 2**30
Strategy = Literal["replicate", "split", "shard"]
Place = Literal["device", "cpu", "disk"]

GPU_OVERHEAD = 1 * GIB  # the CUDA context, library workspaces and NCCL's buffers
GPU_USABLE = 0.92  # the rest goes to the allocator's fragmentation
PROCESS_OVERHEAD = {"cpu": 0.7 * GIB, "gpu": 3 * GIB}  # Python with torch and transformers loaded
# Past these, a larger micro-batch no longer makes the matrix products faster.
FULL_SPEED_TOKENS = {"cpu": 1024, "gpu": 8192}
CPU_ACTIVATION_ROOM = 4 * GIB
DISK_HOST_CACHE = 32 * GIB  # how much host memory `offload: disk` fills, where nothing says how much there is


@dataclass(frozen=True)
class Hardware:
    nodes: int
    devices: int  # GPUs, or CPU processes, on each node
    gpu_memory: float | None  # None on the CPU
    host_memory: float


@dataclass(frozen=True)
class Placement:
    strategy: Strategy
    why: str
    blocks: list[tuple[int, Place]]  # for each, the device that computes it and where its weights wait
    micro_batching: MicroBatching

    @property
    def cut(self) -> MicroBatching:
        """The released name of `micro_batching`."""
        return self.micro_batching


def _cap(quantity: str | None) -> float:
    return math.inf if quantity is None else quantity_value(quantity)


def _smallest_cut(spec: Spec, footprint: Footprint) -> MicroBatching:
    recomputed = 0 if spec.runtime.activation_checkpointing == "never" else footprint.block_count
    return MicroBatching(spec.runtime.micro_batch_tokens or footprint.longest_tokens, recomputed)


def choose_cut(spec: Spec, footprint: Footprint, room: float, kind: str) -> MicroBatching:
    """The fastest cut that fits. Recomputing costs more than a smaller micro-batch, down to a quarter of full speed."""
    full, runtime = FULL_SPEED_TOKENS[kind], spec.runtime
    sizes = [runtime.micro_batch_tokens] if runtime.micro_batch_tokens else [full, full // 2, full // 4]
    fixed = {"never": [0], "always": [footprint.block_count]}
    counts = fixed.get(runtime.activation_checkpointing, range(footprint.block_count + 1))
    cuts = (MicroBatching(tokens, count) for count in counts for tokens in sizes)
    return next((cut for cut in cuts if activation_bytes(footprint, cut) <= room), _smallest_cut(spec, footprint))


def _working_bytes(spec: Spec, footprint: Footprint) -> float:
    """The least that a device needs besides the frozen weights."""
    return training_bytes(footprint, spec.training.optimizer) + activation_bytes(
        footprint, _smallest_cut(spec, footprint)
    )


def _sharded_bytes(footprint: Footprint, ranks: int) -> float:
    """A rank's share, and whole copies of the block in use and the next one."""
    return footprint.block_weights / ranks + (2 * footprint.largest_block if ranks > 1 else 0)


def _host_cap(spec: Spec, footprint: Footprint, hardware: Hardware) -> float:
    """For the frozen weights of all of a node's processes."""
    if spec.runtime.max_memory.cpu:
        return _cap(spec.runtime.max_memory.cpu)
    each = PROCESS_OVERHEAD["gpu"] if hardware.gpu_memory else PROCESS_OVERHEAD["cpu"] + _working_bytes(spec, footprint)
    return 0.8 * hardware.host_memory - hardware.devices * each


def place(spec: Spec, footprint: Footprint, block_sizes: list[int], hardware: Hardware) -> Placement:
    runtime, ranks = spec.runtime, hardware.nodes * hardware.devices
    host = _host_cap(spec, footprint, hardware)
    if hardware.gpu_memory:
        usable = hardware.gpu_memory * GPU_USABLE - GPU_OVERHEAD
        room = min(usable - _working_bytes(spec, footprint), _cap(runtime.max_memory.gpu))
    else:
        room = host / (1 if runtime.strategy == "split" else hardware.devices)
    room -= footprint.other_weights
    strategy, why = _choose_strategy(spec, footprint, hardware, room)

    if strategy == "shard":
        blocks: list[tuple[int, Place]] = [(0, "device")] * len(block_sizes)
        resident = _sharded_bytes(footprint, ranks)
    else:
        devices = hardware.devices if strategy == "split" and hardware.gpu_memory else 1
        spare_host = host / (1 if strategy == "split" else hardware.devices) if hardware.gpu_memory else 0
        blocks = _fill(spec, block_sizes, footprint.other_weights, devices, room, spare_host)
        on_first = [size for size, block in zip(block_sizes, blocks, strict=True) if block == (0, "device")]
        resident = sum(on_first)
    stated_cap = runtime.max_memory.gpu if hardware.gpu_memory else runtime.max_memory.cpu
    if stated_cap and runtime.offload == "none" and resident and resident + footprint.other_weights > _cap(stated_cap):
        raise Failure(Reason.INVALID_SPEC, f"the weights do not fit in runtime.maxMemory ({stated_cap}); {ADVICE}")
    if not hardware.gpu_memory:
        return Placement(strategy, why, blocks, choose_cut(spec, footprint, CPU_ACTIVATION_ROOM, "cpu"))
    spare = usable - resident - footprint.other_weights - training_bytes(footprint, spec.training.optimizer)
    return Placement(strategy, why, blocks, choose_cut(spec, footprint, spare, "gpu"))


ADVICE = "set model.quantization to nf4, use more GPUs, or set runtime.offload"


def _choose_strategy(spec: Spec, footprint: Footprint, hardware: Hardware, room: float) -> tuple[Strategy, str]:
    ranks = hardware.nodes * hardware.devices
    if spec.runtime.strategy != "auto":
        return ("replicate" if ranks == 1 else spec.runtime.strategy), "as the spec asks"
    if ranks == 1:
        return "replicate", "there is one device"
    need = (
        f"its blocks take {as_quantity(footprint.block_weights)} and a device has room for {as_quantity(max(room, 0))}"
    )
    if footprint.block_weights <= room:
        return "replicate", f"the model fits on each device: {need}"
    if _sharded_bytes(footprint, ranks) <= room:
        return "shard", f"the model fits only when shared out: {need}"
    if spec.runtime.offload != "none":
        return "split", f"the model does not fit even when shared out, so some layers are offloaded: {need}"
    return ("split" if hardware.nodes == 1 and hardware.gpu_memory else "shard"), f"nothing else comes closer: {need}"


def _fill(spec: Spec, sizes: list[int], other: int, devices: int, room: float, host: float) -> list[tuple[int, Place]]:
    """Consecutive blocks on each device, in equal shares. The first device also holds the embeddings and the head."""
    share, before = (sum(sizes) + other) / devices, float(other)
    rooms = [room, *[room + other] * (devices - 1)]
    blocks: list[tuple[int, Place]] = []
    for size in sizes:
        device = min(int((before + size / 2) / share), devices - 1)
        before += size
        # Without offload, let the allocator decide: the estimate may be too careful.
        if size <= rooms[device] or spec.runtime.offload == "none":
            rooms[device] -= size
            blocks.append((device, "device"))
        elif size <= host or spec.runtime.offload == "cpu":
            host -= size
            blocks.append((device, "cpu"))
        else:
            blocks.append((device, "disk"))
    if spec.runtime.max_memory.cpu and host < 0:
        message = "the offloaded weights do not fit in runtime.maxMemory.cpu; raise it, or set runtime.offload to disk"
        raise Failure(Reason.INVALID_SPEC, message)
    return blocks


def estimate(spec: Spec, footprint: Footprint) -> tuple[float, float]:
    """The least GPU memory for each GPU, and the host memory for each pod. `auto` is counted as `replicate`."""
    runtime, gpus = spec.runtime, spec.resources.gpus
    devices = max(gpus, 1)
    processes = 1 if runtime.strategy == "split" else devices
    blocks = float(footprint.block_weights)
    if runtime.strategy == "shard":
        blocks = _sharded_bytes(footprint, spec.resources.nodes * devices)
    elif runtime.strategy == "split":
        blocks /= devices
    disk_cache = _cap(runtime.max_memory.cpu) if runtime.max_memory.cpu else DISK_HOST_CACHE
    # A checkpoint is copied to host memory before it is written.
    snapshot = 12 * footprint.trainable_parameters
    if not gpus:
        weights = footprint.other_weights + blocks
        if runtime.offload == "disk":
            weights = max(min(weights, disk_cache), footprint.other_weights)
        step = activation_bytes(footprint, choose_cut(spec, footprint, CPU_ACTIVATION_ROOM, "cpu"))
        return 0, PROCESS_OVERHEAD["cpu"] + weights + training_bytes(footprint, spec.training.optimizer) + max(
            step, snapshot
        )
    waiting = 0.0
    if runtime.offload != "none":
        capped = max(_cap(runtime.max_memory.gpu) - footprint.other_weights, 0) if runtime.max_memory.gpu else 0
        waiting, blocks = max(blocks - capped, 0) * devices, min(blocks, capped)
        waiting = min(waiting, disk_cache) if runtime.offload == "disk" else waiting
    elif runtime.strategy == "shard" and spec.model.quantization != "none":
        waiting = footprint.block_weights * devices  # each rank quantizes everything before it keeps its share
    gpu = (footprint.other_weights + blocks + _working_bytes(spec, footprint) + GPU_OVERHEAD) / GPU_USABLE
    return gpu, processes * (PROCESS_OVERHEAD["gpu"] + 4 * footprint.largest_matrix) + waiting + snapshot
