"""Measures a model that has no weights yet."""

from typing import Any

from torch import nn

from lorakeet.job import Spec
from lorakeet.memory import MAX_LISTED_BLOCKS, Footprint
from lorakeet.recipe import Lora
from lorakeet_trainer.model.activations import activation_sizes, matrices
from lorakeet_trainer.model.layers.experts import is_fused_experts, is_transposed
from lorakeet_trainer.model.loading import storable
from lorakeet_trainer.model.lora import trained_whole
from lorakeet_trainer.model.skeleton import blocks_of, is_text, text_parameters
from lorakeet_trainer.model.weights.formats import stored_bytes
from lorakeet_trainer.storage.run_folder import Plan

_DORA_COPIES = 6  # For its norms, peft holds up to this many float32 copies of a matrix.


def _stored_matrices(skeleton: Any, lora: Lora) -> list[list[tuple[int, int, int]]]:
    """Returns, for each block, the frozen matrices that can be quantized and offloaded."""
    whole = trained_whole(skeleton, lora)
    return [
        [matrix for module in storable(name, block, whole).values() for matrix in matrices(module)]
        for name, block in blocks_of(skeleton).items()
    ]


def block_sizes(skeleton: Any, spec: Spec, lora: Lora, item_size: int) -> list[int]:
    """Returns the bytes of each block's frozen weights, as they are stored."""
    sizes = []
    for block, stored in zip(blocks_of(skeleton).values(), _stored_matrices(skeleton, lora), strict=True):
        plain = _count(block) - sum(n * a * b for n, a, b in stored)
        sizes.append(plain * item_size + sum(n * stored_bytes(a, b, spec.model, item_size) for n, a, b in stored))
    return sizes


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _load_buffers(skeleton: Any, spec: Spec, item_size: int) -> int:
    """Returns the most host memory that one tensor takes on its way from the files, which are only mapped."""
    # Files hold most models' experts one by one. transformers stacks them, and then joins the gates to the rest.
    experts = [module for module in skeleton.modules() if is_fused_experts(module) and not is_transposed(module)]
    merged = max((2 * module.gate_up_proj.numel() for module in experts), default=0)
    if str(skeleton.config.dtype) == f"torch.{spec.model.dtype}":
        return item_size * merged
    # A tensor is copied if it has another type in the file, which with `auto` depends on the GPU.
    converted = max(parameter.numel() for name, parameter in skeleton.named_parameters() if is_text(name))
    return item_size * max(merged, converted)


def _weight_copies(skeleton: Any, lora: Lora, item_size: int, plan: Plan) -> int:
    """Returns what a pass holds in copies of whole weights."""
    copies = 0
    if plan.trained_rows:
        # peft copies the head to put those rows in it. The copy's gradient comes once the logits have been freed.
        vocabulary, hidden = skeleton.get_output_embeddings().weight.shape
        copies = item_size * vocabulary * (hidden + max(hidden - plan.most_targets, 0))
    # The gradient of a module that is trained in full is made apart, and then added to the step's.
    return copies + 4 * max((_count(skeleton.get_submodule(name)) for name in trained_whole(skeleton, lora)), default=0)


def measure(skeleton: Any, spec: Spec, lora: Lora, item_size: int, plan: Plan) -> Footprint:
    """Returns the footprint of a run whose weights and activations have `item_size` bytes each."""
    data = plan.data
    sizes = block_sizes(skeleton, spec, lora, item_size)
    stored = [matrix for block in _stored_matrices(skeleton, lora) for matrix in block]
    largest_matrix = item_size * max((a * b for _, a, b in stored), default=0)
    bits = {"none": 8 * item_size, "int8": 8, "nf4": 4}[spec.model.quantization]
    in_nf4 = spec.model_copy(update={"model": spec.model.model_copy(update={"quantization": "nf4"})})
    step_examples = min(spec.training.batch_size, data.examples)
    return Footprint(
        block_count=len(sizes),
        block_weights=sum(sizes),
        largest_block=max(sizes),
        uneven_blocks=sizes if len(set(sizes)) > 1 and len(sizes) <= MAX_LISTED_BLOCKS else [],
        nf4_weights=sum(block_sizes(skeleton, in_nf4, lora, item_size)),
        block_scales=sum(n * (stored_bytes(a, b, spec.model, item_size) - a * b * bits // 8) for n, a, b in stored),
        other_weights=(text_parameters(skeleton) - _count(nn.ModuleList(blocks_of(skeleton).values()))) * item_size,
        download=2 * _count(skeleton),
        largest_matrix=largest_matrix,
        load_buffers=_load_buffers(skeleton, spec, item_size),
        trainable_parameters=plan.trainable_parameters,
        weight_copies=_weight_copies(skeleton, lora, item_size, plan),
        dora_copies=_DORA_COPIES * 4 * largest_matrix // item_size if lora.dora else 0,
        longest_tokens=plan.longest_tokens,
        step_tokens=data.tokens * step_examples // data.examples,
        step_examples=step_examples,
        largest_step_tokens=plan.largest_step_tokens,
        most_targets=plan.most_targets,
        target_share=data.target_tokens / data.tokens,
        **activation_sizes(skeleton, lora, item_size),
    )
