"""Builds the model that trains: placed, quantized, adapted and, if need be, sharded."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lorakeet.base import as_quantity, quantity_value
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.placement import ADVICE, Hardware, Placement, place
from lorakeet.recipe import Lora
from lorakeet_trainer.model.cpu.malloc import keep_freed_memory
from lorakeet_trainer.model.footprint import block_sizes, measure
from lorakeet_trainer.model.forward import Forward
from lorakeet_trainer.model.init_from import EarlierAdapter
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.layers.attention import choose_attention
from lorakeet_trainer.model.layers.compiled import compile_blocks, is_worthwhile
from lorakeet_trainer.model.layers.linear import fuse_linears
from lorakeet_trainer.model.loading import Loader
from lorakeet_trainer.model.lora import attach_adapters, grow_embeddings, trainable, trained_whole
from lorakeet_trainer.model.skeleton import blocks_of, is_text
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.storage.run_folder import Plan
from lorakeet_trainer.train.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    spec: Spec
    inputs: Inputs
    plan: Plan
    earlier: EarlierAdapter | None
    dtype: torch.dtype

    @property
    def lora(self) -> Lora:
        return self.earlier.lora if self.earlier else self.spec.lora


def choose_placement(blueprint: Blueprint, world: World) -> Placement:
    """Every rank plans for the smallest machine, so that all come to the same answer."""
    spec, plan, size = blueprint.spec, blueprint.plan, blueprint.dtype.itemsize
    gpu = world.least(torch.cuda.mem_get_info(world.device)[0]) if world.device.type == "cuda" else None
    # A container sees its node's memory, which is not all its own.
    host = quantity_value(spec.resources.memory) if spec.resources.memory else psutil.virtual_memory().available
    hardware = Hardware(world.nodes, world.local_size, gpu, world.least(host))
    skeleton, lora = blueprint.inputs.skeleton, blueprint.lora
    footprint = measure(skeleton, spec, lora, size, plan.trainable_parameters, plan.data, plan.longest_tokens)
    sizes = block_sizes(skeleton, spec, lora, size)
    placement = place(spec, footprint, sizes, hardware)
    log.info("strategy %s: %s", placement.strategy, placement.why)
    totals: Counter[str] = Counter()
    for block_size, (device, home) in zip(sizes, placement.blocks, strict=True):
        totals[f"device {device}" if home == "device" else home] += block_size
    log.info("device map of the frozen layers: %s", ", ".join(f"{as_quantity(n)} on {at}" for at, n in totals.items()))
    return placement


def assemble(blueprint: Blueprint, placement: Placement, world: World, scratch: Path, reporter: Reporter) -> Forward:
    try:
        return _assemble(blueprint, placement, world, scratch, reporter)
    except torch.OutOfMemoryError:
        raise Failure(Reason.OUT_OF_MEMORY, f"the model's weights do not fit on the GPU; {ADVICE}") from None


def _assemble(blueprint: Blueprint, placement: Placement, world: World, scratch: Path, reporter: Reporter) -> Forward:
    spec, inputs, lora, rows = blueprint.spec, blueprint.inputs, blueprint.lora, blueprint.plan.trained_rows
    devices = [world.device]
    if placement.strategy == "split" and world.device.type == "cuda":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    attention = choose_attention(spec.runtime.attention, inputs.skeleton, world.device, blueprint.dtype)
    log.info("using %s", attention)
    whole = trained_whole(inputs.skeleton, lora)
    loader = Loader(spec.model, inputs.skeleton, placement, devices, whole, scratch, reporter.beat)
    base = loader.load(inputs.source.folder, inputs.config, blueprint.dtype, attention.implementation)
    blocks = [base.get_submodule(name) for name in blocks_of(inputs.skeleton)]
    grow_embeddings(base, inputs.vocabulary.size, rows)

    # DoRA starts from the weights' norms. Otherwise peft needs only shapes, and would expand each matrix to get them.
    if lora.dora:
        loader.install(base)
    torch.manual_seed(spec.training.seed)
    model = attach_adapters(base, lora, list(rows))
    loader.install(model)
    if blueprint.earlier:
        blueprint.earlier.load_into(model)
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            module.cast_input_dtype_enabled = False  # autocast casts the small adapter, instead of the large input
    fuse_linears(model, blueprint.dtype)
    if placement.strategy == "shard":
        _shard(model, blocks, world)

    count = sum(parameter.numel() for parameter in trainable(model).values())
    total = sum(parameter.numel() for name, parameter in inputs.skeleton.named_parameters() if is_text(name))
    log.info("%s", f"trainable parameters: {count:,}, which is {count / total:.2%} of the model's {total:,}")
    data, mode = blueprint.plan.data, spec.runtime.compile
    tokens = Schedule(spec.training, data.examples).epochs * data.tokens / world.size
    wanted = mode == "always" or (mode == "auto" and is_worthwhile(world.device, total, tokens))
    compiled = wanted and compile_blocks(blocks, world.device, blueprint.dtype)
    if world.device.type == "cpu":
        keep_freed_memory()
    return Forward(model, blocks, attention, world.device, blueprint.dtype, compiled)


def _shard(model: Any, blocks: list[torch.nn.Module], world: World) -> None:
    """Only the blocks' frozen weights. Adapters stay whole on every rank, and train as they do without FSDP."""
    mesh = init_device_mesh(world.device.type, (world.size,))
    adapters = set(trainable(model).values())
    for parameter in adapters:
        parameter.data = parameter.data.to(world.device)
    for block in blocks:
        fully_shard(block, mesh=mesh, ignored_params=adapters, reshard_after_forward=True)
    # A root that owns nothing, so that FSDP sees the order of the blocks and fetches the next one ahead.
    inside = {parameter for block in blocks for parameter in block.parameters()}
    fully_shard(model, mesh=mesh, ignored_params=(set(model.parameters()) - inside) | adapters)
    frozen = [parameter for block in blocks for parameter in block.parameters() if not parameter.requires_grad]
    held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() * p.itemsize for p in frozen)
    whole = sum(parameter.numel() * parameter.itemsize for parameter in frozen)
    log.info("this rank holds %.0f%% of the blocks' frozen weights", 100 * held / whole)
