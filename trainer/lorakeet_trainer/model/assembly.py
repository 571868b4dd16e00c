"""Builds the policy that a run trains: placed, quantized, compiled and, if need be, sharded."""

import logging
from pathlib import Path
from typing import Any

from lorakeet.placement import Placement
from lorakeet_trainer.device import Device, device_of_rank
from lorakeet_trainer.model.families import encodes_images_apart
from lorakeet_trainer.model.feature_cache import FeatureCache
from lorakeet_trainer.model.layers.attention import choose_attention
from lorakeet_trainer.model.layers.blocks import Recomputable
from lorakeet_trainer.model.layers.compiled import compile_modules, find_compiler
from lorakeet_trainer.model.layers.mixins import mix_in
from lorakeet_trainer.model.layers.tiles import Tiled, token_wise
from lorakeet_trainer.model.loading import Loader
from lorakeet_trainer.model.lora import grow_embeddings
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import blocks_of
from lorakeet_trainer.model.towers import is_vision, suit_to_single_images, tower_blocks, use_own_attention
from lorakeet_trainer.model.vision import Vision
from lorakeet_trainer.model.vision_footprint import adapts_vision, cached_bytes
from lorakeet_trainer.model.weights.sharding import Shares
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World

log = logging.getLogger(__name__)


def devices_of(placement: Placement, world: World) -> list[Device]:
    """Returns the devices that this process computes on, in the order in which the placement numbers them."""
    if placement.strategy != "split":
        return [world.device]
    return [device_of_rank(index) for index in range(max(index for index, _ in placement.blocks) + 1)]


def load_policy(
    config: RunConfig, placement: Placement, compiled: bool, world: World, scratch: Path, reporter: Reporter
) -> Policy:
    """Returns the base model with no adapter yet. Its adapters may train whole only what `config.lora` does."""
    spec = config.spec
    inputs = config.inputs
    device = world.device
    attention = choose_attention(
        spec.runtime.attention,
        inputs.skeleton,
        config.longest_tokens,
        device,
        config.dtype,
        reporter.notify,
        inputs.has_images,
    )
    log.info("using %s", attention)

    devices = devices_of(placement, world)
    shares = Shares(world.rank, world.size, device.torch_device) if placement.strategy == "shard" else None
    loader = Loader(config, placement, devices, shares, scratch, reporter.beat, reporter.notify)
    model = loader.load(attention.implementation)
    grow_embeddings(model, inputs.vocabulary.size, config.plan.trained_rows)

    blocks = [model.get_submodule(name) for name in blocks_of(inputs.skeleton)]
    of_images = {module for name, module in model.named_modules() if is_vision(name)}
    parts = [part for part in token_wise(model, attention.packed) if not (inputs.has_images and part in of_images)]
    if compiler := find_compiler(device, config.dtype, reporter.notify) if compiled else None:
        compile_modules(parts + (blocks if attention.packed else []), compiler)
        log.info("compiling the %s and the loss", "blocks" if attention.packed else "norms, the MLPs")
    for part in parts:
        mix_in(part, Tiled)
    for block in blocks:
        mix_in(block, Recomputable)
    vision = _vision_of(model, config, world) if inputs.has_images else None
    if shares:
        shares.shard(model, blocks)
    return Policy(model, config, placement, attention, device, compiler, vision)


def _vision_of(model: Any, config: RunConfig, world: World) -> Vision:
    use_own_attention(model)
    if encodes_images_apart(model):
        suit_to_single_images(model)
    if adapts_vision(config) and config.spec.runtime.activation_checkpointing != "never":
        # An image has many patches for each of its tokens, so a tower would keep far more than the blocks do.
        for block in tower_blocks(model).values():
            mix_in(block, Recomputable)
            vars(block)["recomputed"] = True
    cache = FeatureCache(config.inputs.scratch / "features", cached_bytes(config) / world.local_size)
    return Vision(model, config.inputs.vocabulary.processor, cache, world.device, config.dtype)
