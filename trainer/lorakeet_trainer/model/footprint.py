"""Measures a model that has no weights yet."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from lorakeet.memory import MAX_LISTED_BLOCKS, Footprint
from lorakeet.recipe import Lora
from lorakeet_trainer.model.activations import activation_sizes
from lorakeet_trainer.model.layers.grouping import grouping_of
from lorakeet_trainer.model.layers.storable import PLAIN_LINEARS, is_fused_experts, is_transposed, matrices, storable
from lorakeet_trainer.model.lora import embedding_names, left_alone, trained_whole
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import blocks_of, first_layer_config, head_of, is_text, text_parameters
from lorakeet_trainer.model.vision_footprint import image_attention_bytes, image_sizes, tower_parameters
from lorakeet_trainer.model.weights.formats import stored_bytes
from lorakeet_trainer.storage.run_folder import Plan

_DORA_COPIES = 6  # For its norms, peft holds up to this many float32 copies of a matrix.


class _Stack(NamedTuple):
    """Matrices of one shape that can be quantized and offloaded."""

    parameters: int
    size: int
    """Their bytes as they are stored."""
    expanded_at_once: int
    """This many of the parameters are expanded at a time."""


def _stacks(config: RunConfig, item_size: int, quantization: str) -> list[list[_Stack]]:
    """Returns those of each block."""
    inputs = config.inputs
    stored = inputs.prequantization
    double = stored.double_quantization if stored else config.spec.model.double_quantization
    whole = left_alone(inputs.skeleton, config.lora)
    dense = set(config.selection.dense)

    def stacks_of(name: str, module: nn.Module) -> Iterator[_Stack]:
        fused = is_fused_experts(module)
        kind = stored.kind_of(name, fused) if stored else "none" if name in dense else quantization
        shapes = matrices(module)
        for count, rows, columns in shapes:
            size = stored_bytes(kind, rows, columns, double, item_size)
            at_once = rows * columns if fused else sum(map(math.prod, shapes))
            yield _Stack(count * rows * columns, count * size, at_once)

    return [
        [stack for item in storable(name, block, whole).items() for stack in stacks_of(*item)]
        for name, block in blocks_of(inputs.skeleton).items()
    ]


def largest_group(config: RunConfig) -> int:
    """Returns the most bytes of experts that a GPU would expand together. One with the grouped kernel takes most."""
    fused = filter(is_fused_experts, config.inputs.skeleton.modules())
    sizes = [(grouping_of(module, config.dtype, kernel=True).size, matrices(module)) for module in fused]
    groups = (size * rows * columns for size, shapes in sizes for _, rows, columns in shapes if size > 1)
    return config.dtype.itemsize * max(groups, default=0)


def block_sizes(config: RunConfig) -> list[int]:
    """Returns the bytes of each block's frozen weights, as they are stored."""
    return _block_sizes(config, config.dtype.itemsize, config.spec.model.quantization)


def _block_sizes(config: RunConfig, item_size: int, quantization: str) -> list[int]:
    blocks = zip(blocks_of(config.inputs.skeleton).values(), _stacks(config, item_size, quantization), strict=True)
    return [
        (_count(block) - sum(stack.parameters for stack in stacks)) * item_size + sum(stack.size for stack in stacks)
        for block, stacks in blocks
    ]


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _load_buffers(config: RunConfig) -> int:
    """Returns the most host memory that one tensor takes on its way from the files, which are only mapped."""
    skeleton = config.inputs.skeleton
    item_size = config.dtype.itemsize
    # Files hold most models' experts one by one. transformers stacks them, and then joins the gates to the rest.
    experts = [module for module in skeleton.modules() if is_fused_experts(module) and not is_transposed(module)]
    merged = max((2 * math.prod(matrices(module)[0]) for module in experts), default=0)
    sizes = {name: parameter.numel() for name, parameter in skeleton.named_parameters() if is_text(name)}
    if (stored := config.inputs.prequantization) and stored.kind_of("experts", True) != "none":
        merged = 0
        sizes = {name: size for name, size in sizes.items() if ".experts." not in name}
    if str(skeleton.config.dtype) == f"torch.{config.spec.model.dtype}":
        return item_size * merged
    # A tensor is copied if it has another type in the file, which with `auto` depends on the GPU.
    return item_size * max(merged, *sizes.values())


def _merge_buffers(config: RunConfig) -> int:
    """Returns what a merge holds of experts: two copies of their adapters, and of a fused tensor that it changes."""
    inputs = config.inputs
    fused = [module for module in inputs.skeleton.modules() if is_fused_experts(module)]
    changed = fused if config.selection.experts or inputs.prequantization else []
    adapters = 8 * config.plan.trainable_parameters if config.selection.experts else 0
    return adapters + 4 * max((math.prod(matrices(module)[0]) for module in changed), default=0)


def _weight_copies(skeleton: Any, lora: Lora, item_size: int, plan: Plan) -> int:
    """Returns what a pass holds in copies of whole weights."""
    copies = 0
    if plan.trained_rows:
        # peft copies the head to put those rows in it. The copy's gradient comes once the logits have been freed.
        vocabulary, hidden = head_of(skeleton).weight.shape
        copies = item_size * vocabulary * (hidden + max(hidden - plan.most_targets, 0))
    # The gradient of a module that is trained in full is made apart, and then added to the step's.
    return copies + 4 * max((_count(skeleton.get_submodule(name)) for name in trained_whole(skeleton, lora)), default=0)


def _linear_parameters(config: RunConfig) -> int:
    layers = map(config.inputs.skeleton.get_submodule, config.selection.adapted)
    return config.lora.rank * sum(sum(layer.weight.shape) for layer in layers if isinstance(layer, PLAIN_LINEARS))


def measure(config: RunConfig) -> Footprint:
    """Returns the footprint of a run whose weights and activations have the type `config.dtype`."""
    spec = config.spec
    skeleton = config.inputs.skeleton
    lora = config.lora
    plan = config.plan
    item_size = config.dtype.itemsize
    sizes = block_sizes(config)
    stacks = [stack for block in _stacks(config, item_size, spec.model.quantization) for stack in block]
    largest_matrix = item_size * max((stack.expanded_at_once for stack in stacks), default=0)
    in_blocks = _count(nn.ModuleList(blocks_of(skeleton).values()))
    in_16_bits = 2 * _count(skeleton)
    is_quantized = config.inputs.prequantization is not None
    _, head = embedding_names(skeleton)
    has_stored_weights = is_quantized or spec.model.quantization != "none"
    footprint = Footprint(
        block_count=len(sizes),
        block_weights=sum(sizes),
        largest_block=max(sizes),
        uneven_blocks=sizes if len(set(sizes)) > 1 and len(sizes) <= MAX_LISTED_BLOCKS else [],
        nf4_weights=0 if is_quantized else sum(_block_sizes(config, item_size, "nf4")),
        other_weights=(text_parameters(skeleton) + tower_parameters(config) - in_blocks) * item_size,
        download=in_16_bits - 2 * in_blocks + sum(_block_sizes(config, 2, "none")),
        expanded=in_16_bits if is_quantized else 0,
        merge_buffers=_merge_buffers(config),
        largest_matrix=largest_matrix,
        largest_group=largest_group(config),
        load_buffers=_load_buffers(config),
        trainable_parameters=plan.trainable_parameters,
        linear_parameters=_linear_parameters(config) if item_size < 4 else 0,
        trains_head=bool(plan.trained_rows) or head in {*trained_whole(skeleton, lora), *config.selection.adapted},
        weight_copies=_weight_copies(skeleton, lora, item_size, plan),
        dora_copies=_DORA_COPIES * 4 * largest_matrix // item_size if lora.dora else 0,
        **_data_sizes(config),
        **activation_sizes(skeleton, lora, config.selection, item_size, has_stored_weights, bool(plan.images)),
        **image_sizes(config),
    )
    footprint.block_activations += image_attention_bytes(config)
    footprint.tiled_block += image_attention_bytes(config)
    if spec.grpo:
        footprint.sampling_cache = math.ceil(cache_bytes(config, footprint) * footprint.longest_tokens)
    return footprint


def _data_sizes(config: RunConfig) -> dict[str, Any]:
    plan = config.plan
    data = plan.data
    rows = min(config.spec.training.batch_size, data.examples)
    # Under GRPO each sampled answer is an example, and an average one is taken to be half as long as it may be.
    grpo = config.spec.grpo
    copies = grpo.generations if grpo else 1
    sampled = min(grpo.max_new_tokens, config.longest_tokens - 1) if grpo else 0
    return {
        "longest_tokens": config.longest_tokens,
        "step_tokens": copies * (data.tokens * rows // data.examples + rows * sampled // 2),
        "step_examples": copies * rows,
        "largest_step_tokens": copies * (plan.largest_step_tokens + rows * sampled),
        "most_targets": plan.most_targets + sampled,
        "target_share": (data.target_tokens + data.examples * sampled) / (data.tokens + data.examples * sampled),
    }


def cache_bytes(config: RunConfig, footprint: Footprint) -> float:
    """Returns what all blocks keep of one token while generating."""
    text = first_layer_config(config.inputs.config)
    heads = (getattr(text, name, None) for name in ("num_key_value_heads", "num_attention_heads"))
    shared, whole = (count if isinstance(count, int) else 0 for count in heads)
    # Twice a block's input covers a head that is wider than usual.
    return 2 * footprint.block_count * footprint.block_input * min(2 * shared / whole if shared and whole else 1, 1)
