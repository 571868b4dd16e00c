"""Counts the memory and the disk that images take, from the shapes of a vision tower's layers."""

import math
from typing import Any

from torch import nn

from lorakeet_trainer.model.families import encodes_images_apart, family_of, within_images
from lorakeet_trainer.model.lora import trained_whole
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import first_layer_config, is_text
from lorakeet_trainer.model.towers import is_vision, tower_blocks

_MOST_CACHED = 16 * 2**30
_FILE_OVERHEAD = 4096  # A file of features has its own header.


def tower_parameters(config: RunConfig) -> int:
    """Returns the parameters that are loaded for images, besides those that text loads too."""
    named = config.inputs.skeleton.named_parameters() if config.plan.images else ()
    return sum(parameter.numel() for name, parameter in named if is_vision(name) and not is_text(name))


def adapts_vision(config: RunConfig) -> bool:
    return any(map(is_vision, [*config.selection.adapted, *trained_whole(config.inputs.skeleton, config.lora)]))


def _feature_bytes(config: RunConfig) -> int:
    """Returns what a tower gives for one token. Qwen3-VL's also adds to the output of the first blocks."""
    skeleton = config.inputs.skeleton
    deep = getattr(getattr(skeleton.config, "vision_config", None), "deepstack_visual_indexes", ())
    return (1 + len(deep)) * skeleton.get_input_embeddings().weight.shape[1] * config.dtype.itemsize


def cached_bytes(config: RunConfig) -> int:
    """Returns the disk that a node gives to the features of images that will be met again."""
    spec = config.spec
    data = config.plan.data
    if not (images := config.plan.images) or not encodes_images_apart(config.inputs.skeleton) or adapts_vision(config):
        return 0
    training = spec.training
    epochs = training.max_steps * training.batch_size / data.examples if training.max_steps else training.epochs
    # The held-out images come first, in the evaluation before training.
    held_out = (data.eval_examples or 0) / (data.examples + (data.eval_examples or 0))
    share = 1 if epochs > 1 or images.repeats or spec.method or spec.sweep else held_out
    return int(
        min(share * (images.tokens * _feature_bytes(config) + (data.images or 0) * _FILE_OVERHEAD), _MOST_CACHED)
    )


def image_sizes(config: RunConfig) -> dict[str, Any]:
    """Returns the fields of a `Footprint` that are about images."""
    if not (images := config.plan.images):
        return {}
    skeleton = config.inputs.skeleton
    item_size = config.dtype.itemsize
    blocks = list(tower_blocks(skeleton).values())
    widths = [layer.weight.shape for block in blocks[:1] for layer in block.modules() if isinstance(layer, nn.Linear)]
    hidden = min((inputs for _, inputs in widths), default=0)
    widest = max((outputs for outputs, _ in widths), default=0)
    patch = _patch_values(skeleton)
    # These are the bytes for each patch. LLaVA and its kin keep every layer's output, to choose from.
    inputs = item_size * hidden * len(blocks)
    forward = item_size * (3 * widest + 6 * hidden + 2 * patch)
    whole_block = item_size * (sum(outputs + 2 * inputs for outputs, inputs in widths) + 4 * hidden)
    work = forward + inputs * hasattr(skeleton.config, "vision_feature_layer")
    kept = 0
    if adapts_vision(config):
        is_recomputed = config.spec.runtime.activation_checkpointing != "never"
        kept = item_size * (4 * hidden + 2 * patch) + (inputs if is_recomputed else len(blocks) * whole_block)
        work = whole_block + forward
    patches = images.most_values / patch
    mask = item_size * patches**2 * family_of(skeleton.config).masks_patches
    if not encodes_images_apart(skeleton):
        kept += work  # A micro-batch's images go through the tower together.
    return {
        "image_work": math.ceil(work * patches + mask),
        "image_activations": math.ceil(kept * images.values_per_token / patch + 2 * _feature_bytes(config)),
        "image_disk": images.stored + cached_bytes(config),
    }


def _patch_values(skeleton: Any) -> int:
    """Returns the numbers in one patch, which is what the tower's first layer takes at a time."""
    layers = (one for name, one in skeleton.named_modules() if is_vision(name) and "patch" in name)
    first = next((one for one in layers if isinstance(one, nn.Linear | nn.Conv2d | nn.Conv3d)), None)
    return 3 * 14 * 14 if first is None else first.weight[0].numel()


def image_attention_bytes(config: RunConfig) -> int:
    """Returns what a block keeps of a token for its second attention, where an image's tokens see each other."""
    skeleton = config.inputs.skeleton
    if not (config.plan.images and within_images(skeleton.config)):
        return 0
    text = first_layer_config(skeleton.config)
    # These are a query, a key and a value for each head, an output, and the copy that it goes into.
    return 5 * text.num_attention_heads * text.head_dim * config.dtype.itemsize
