"""Measures a model that has no weights yet."""

from typing import Any

from torch import nn

from lorakeet.job import Spec
from lorakeet.memory import MAX_LISTED_BLOCKS, Footprint
from lorakeet.recipe import Lora
from lorakeet.status import DataCounts
from lorakeet_trainer.model.layers.experts import EXPERT_TENSORS, is_fused_experts, is_transposed
from lorakeet_trainer.model.loading import storable
from lorakeet_trainer.model.lora import target_names, trained_whole
from lorakeet_trainer.model.skeleton import blocks_of, is_text
from lorakeet_trainer.model.weights.formats import stored_bytes


def _matrices(module: Any) -> list[tuple[int, int, int]]:
    """Count, outputs and inputs."""
    if is_fused_experts(module):
        shapes = [getattr(module, name).shape for name in EXPERT_TENSORS]
        return [(n, b, a) if is_transposed(module) else (n, a, b) for n, a, b in shapes]
    a, b = module.weight.shape
    return [(1, a, b) if isinstance(module, nn.Linear) else (1, b, a)]


def block_sizes(skeleton: Any, spec: Spec, lora: Lora, item_size: int) -> list[int]:
    whole, sizes = trained_whole(skeleton, lora), []
    for name, block in blocks_of(skeleton).items():
        matrices = [matrix for module in storable(name, block, whole).values() for matrix in _matrices(module)]
        plain = sum(parameter.numel() for parameter in block.parameters()) - sum(n * a * b for n, a, b in matrices)
        sizes.append(plain * item_size + sum(n * stored_bytes(a, b, spec.model, item_size) for n, a, b in matrices))
    return sizes


def measure(
    skeleton: Any, spec: Spec, lora: Lora, item_size: int, trainable: int, data: DataCounts, longest: int
) -> Footprint:
    config, blocks = skeleton.config.get_text_config(), blocks_of(skeleton)
    sizes = block_sizes(skeleton, spec, lora, item_size)
    vocabulary, hidden = skeleton.get_input_embeddings().weight.shape
    modules = {name: m for block, layer in blocks.items() for name, m in storable(block, layer, set()).items()}
    text = sum(parameter.numel() for name, parameter in skeleton.named_parameters() if is_text(name))
    in_blocks = sum(parameter.numel() for block in blocks.values() for parameter in block.parameters())

    # For the backward pass, a projection that widens keeps about its output (queries, keys, values, gates), and one
    # that narrows back to the hidden size keeps about twice its input. Each of two norms keeps a float32 copy.
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    targets, kept = target_names(skeleton, lora), 0.0
    for name, module in modules.items():
        for count, outputs, inputs in _matrices(module):
            narrows = name.endswith(("o_proj", "out_proj", "down_proj", "c_proj")) or (outputs == hidden < inputs)
            kept += item_size * (2 * inputs if narrows else outputs) * (chosen if count > 1 else 1)
            if name in targets:
                kept += item_size * (
                    lora.rank + (inputs / item_size if lora.dropout else 0) + (2 * outputs if lora.dora else 0)
                )
    in_nf4 = spec.model_copy(update={"model": spec.model.model_copy(update={"quantization": "nf4"})})
    return Footprint(
        uneven_blocks=sizes if len(set(sizes)) > 1 and len(sizes) <= MAX_LISTED_BLOCKS else [],
        nf4_weights=sum(block_sizes(skeleton, in_nf4, lora, item_size)),
        attention_scores=getattr(config, "num_attention_heads", 0) * (4 + item_size),
        eager_only=bool(getattr(config, "attn_logit_softcapping", None)),
        block_count=len(blocks),
        block_weights=sum(sizes),
        largest_block=max(sizes),
        other_weights=(text - in_blocks) * item_size,
        download=2 * sum(parameter.numel() for parameter in skeleton.parameters()),
        largest_matrix=item_size * max((a * b for m in modules.values() for _, a, b in _matrices(m)), default=0),
        trainable_parameters=trainable,
        block_activations=int(kept / len(blocks)) + 2 * hidden * (4 + item_size),
        block_input=hidden * item_size,
        logits=vocabulary * item_size,
        longest_tokens=longest,
        step_tokens=data.tokens * min(spec.training.batch_size, data.examples) // data.examples,
        target_share=data.target_tokens / data.tokens,
    )
