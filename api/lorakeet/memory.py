"""How much memory a training step takes: arithmetic on a few sizes that the check reads from the configuration.

It is here, and not in the trainer, so that the operator can redo it when `resources` or `runtime` change.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from lorakeet.base import Model

Size = Annotated[int, Field(ge=0, le=2**53)]

MERGED_SHARD_BYTES = 2 * 2**30


class Footprint(Model):
    """In bytes, unless the name says otherwise."""

    block_count: Annotated[int, Field(ge=1, le=10_000)]
    block_weights: Size
    """All decoder blocks' frozen weights, as stored."""
    largest_block: Size
    other_weights: Size
    """Embeddings, head and the like, which are never quantized, offloaded or sharded."""
    download: Size = 0
    """The weight files, taken to be 16-bit."""
    largest_matrix: Size
    """Expanded for a moment when it is quantized or offloaded."""
    trainable_parameters: Size
    block_activations: Size
    """What one block keeps of one token for the backward pass."""
    block_input: Size
    """What a block that is recomputed keeps instead."""
    logits: Size
    """Of one target."""
    longest_tokens: Size
    step_tokens: Size
    """In an average step."""
    target_share: Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class MicroBatching:
    """How a step is computed, which never changes its result."""

    tokens: int  # in a micro-batch
    recomputed: int  # blocks


Cut = MicroBatching  # its released name


def activation_bytes(footprint: Footprint, cut: MicroBatching) -> float:
    tokens = max(min(cut.tokens, footprint.step_tokens * 1.2), footprint.longest_tokens)
    kept = (
        footprint.block_count - cut.recomputed
    ) * footprint.block_activations + cut.recomputed * footprint.block_input
    # The peak is at the logits or, with many blocks recomputed, inside the backward pass of one.
    logits = 2 * footprint.logits * min(1.0, footprint.target_share * 1.2)
    return tokens * (kept + max(logits, 2 * footprint.block_activations))


def training_bytes(footprint: Footprint, optimizer: str) -> float:
    """Float32 weights and gradients of what is trained, AdamW's two moments, and room to expand a frozen matrix."""
    return footprint.trainable_parameters * (16 if optimizer == "adamw" else 10) + 2 * footprint.largest_matrix
