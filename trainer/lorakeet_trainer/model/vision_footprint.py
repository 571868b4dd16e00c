"""Counts the memory and the disk that images take, from the shapes of a vision tower's layers."""

import math
from typing import Any, NamedTuple

import PIL.Image
from torch import Tensor, nn

from lorakeet_trainer.model.families import encodes_images_apart, family_of, within_images
from lorakeet_trainer.model.lora import trained_whole
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import first_layer_config, is_text
from lorakeet_trainer.model.towers import is_vision, tower_blocks
from lorakeet_trainer.storage.run_folder import ImageSizes

_MOST_CACHED = 16 * 2**30
_FILE_OVERHEAD = 4096  # A file of features has its own header.
_SMALL_IMAGE = (64, 48)
_TOLD_THE_SIZE = ("idefics3", "smolvlm")  # Their processors enlarge every image, but not past `images.maxPixels`.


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


class _Tower(NamedTuple):
    """What a tower takes for one patch, in values of the model's type."""

    kept: float
    """This waits for the backward pass."""
    forward: float
    backward: float
    """This and `forward` come on top of what is kept, each for a moment."""


def _tower(config: RunConfig) -> _Tower:
    skeleton = config.inputs.skeleton
    blocks = list(tower_blocks(skeleton).values())
    shapes = [layer.weight.shape for block in blocks[:1] for layer in block.modules() if isinstance(layer, nn.Linear)]
    hidden = min((inputs for _, inputs in shapes), default=0)
    inner = max((inputs for _, inputs in shapes), default=0)
    # An MLP holds two tensors of its inner width at once, or three if it is gated.
    wide = inner * (1 + sum(outputs == inner for outputs, _ in shapes))
    # Qwen's towers, which have one layer for queries, keys and values, rotate those in float32.
    rotates = any(outputs == 3 * hidden for outputs, _ in shapes)
    pixels = _patch_values(skeleton)
    inputs = hidden * len(blocks)
    forward = pixels + wide + hidden * (6 + 10 * rotates)
    if not adapts_vision(config):
        # LLaVA and its kin keep the layers' outputs, to take an earlier one than the last.
        return _Tower(0, forward + inputs * (getattr(skeleton.config, "vision_feature_layer", -1) != -1), 0)
    outside = pixels + hidden * (4 + 10 * rotates)
    block = sum(map(sum, shapes)) + hidden * (3 + 4 * rotates)
    if config.spec.runtime.activation_checkpointing == "never":
        return _Tower(outside + len(blocks) * block, wide, wide)
    gradients = inner * (2.5 if wide > 2 * inner else 1)
    return _Tower(outside + inputs, forward, block + gradients)


def image_sizes(config: RunConfig) -> dict[str, Any]:
    """Returns the fields of a `Footprint` that are about images."""
    if not (images := config.plan.images):
        return {}
    skeleton = config.inputs.skeleton
    item_size = config.dtype.itemsize
    tower = _tower(config)
    patches = images.most_values / _patch_values(skeleton)
    for_token = images.share * item_size * images.values_per_token / _patch_values(skeleton)
    work = max(tower.forward + patches * family_of(skeleton.config).masks_patches, tower.backward)
    is_apart = encodes_images_apart(skeleton)
    return {
        "image_work": math.ceil(item_size * patches * work) if is_apart else None,
        "image_token_work": None if is_apart else math.ceil(for_token * work),
        "image_activations": math.ceil(for_token * tower.kept) + 2 * _feature_bytes(config),
        "image_tokens": images.most_values // max(images.values_per_token, 1) if _can_shrink(config, images) else None,
        "image_files": images.stored,
        "image_cache": cached_bytes(config),
    }


def _can_shrink(config: RunConfig, images: ImageSizes) -> bool:
    """Says whether `images.maxPixels` could make the largest image smaller. Many processors give all one size."""
    small = config.inputs.vocabulary.processor.process([[PIL.Image.new("RGB", _SMALL_IMAGE)]])
    values = max((one.numel() for one in small.tensors.values() if isinstance(one, Tensor)), default=math.inf)
    return values < images.most_values or config.inputs.skeleton.config.model_type in _TOLD_THE_SIZE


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
