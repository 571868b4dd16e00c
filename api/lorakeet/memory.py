"""The memory that a training step takes, as arithmetic on a few sizes that the check reads from the configuration.

It is here, and not in the trainer, so that the operator can redo it when `resources` or `runtime` change.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from lorakeet.base import Model

Size = Annotated[int, Field(ge=0, le=2**53)]

MERGED_SHARD_BYTES = 2 * 2**30
MAX_LISTED_BLOCKS = 128  # more would crowd a pod's termination message
_ABOVE_AVERAGE = 1.2  # how far a step's tokens, or a micro-batch's share of targets, may exceed the average


class Footprint(Model):
    """The sizes of a model and its data that decide how much memory training takes. Most are in bytes."""

    block_count: Annotated[int, Field(ge=1, le=10_000)]
    """The number of decoder blocks."""
    block_weights: Size
    """All blocks' frozen weights, as stored."""
    largest_block: Size
    """The frozen weights of the largest block."""
    uneven_blocks: list[Size] = Field(default=[], max_length=MAX_LISTED_BLOCKS)
    """The frozen weights of each block, where they differ."""
    nf4_weights: Size = 0
    """What `blockWeights` would be in nf4, or 0 if that is unknown."""
    other_weights: Size
    """The embeddings, the head and the like, which are never quantized, offloaded or sharded."""
    download: Size = 0
    """The weight files, taken to be 16-bit."""
    largest_matrix: Size
    """The largest frozen matrix, which is expanded for a moment when it is quantized or offloaded."""
    trainable_parameters: Size
    """The number of values that are trained."""
    block_activations: Size
    """What one block keeps of one token for the backward pass."""
    block_input: Size
    """What a block that is recomputed keeps of one token instead."""
    attention_scores: Size = 0
    """What one block's eager attention keeps of one pair of tokens."""
    eager_only: bool = False
    """Whether the model takes eager attention whatever the spec asks for."""
    logits: Size
    """The logits of one target."""
    longest_tokens: Size
    """The number of tokens in the longest example."""
    step_tokens: Size
    """The number of tokens in an average step."""
    target_share: Annotated[float, Field(ge=0, le=1)]
    """The share of all tokens that are targets."""

    def block_sizes(self) -> list[int]:
        """Returns the frozen weights of each block, taken to be alike where they are not listed."""
        return self.uneven_blocks or [-(-self.block_weights // self.block_count)] * self.block_count


@dataclass(frozen=True)
class MicroBatching:
    """How a step is computed, which never changes its result."""

    tokens: int  # the most in a micro-batch
    recomputed: int  # the number of blocks, from the first, that run again in the backward pass


Cut = MicroBatching  # its released name


def activation_bytes(
    footprint: Footprint, cut: MicroBatching, *, eager: bool = False, blocks: range | None = None, head: bool = True
) -> float:
    """Returns the most that a micro-batch's activations take on a device that runs `blocks`, and maybe the head."""
    blocks = range(footprint.block_count) if blocks is None else blocks
    tokens = max(min(cut.tokens, footprint.step_tokens * _ABOVE_AVERAGE), footprint.longest_tokens)
    scores = footprint.attention_scores * footprint.longest_tokens if eager or footprint.eager_only else 0
    whole = footprint.block_activations + scores
    recomputed = len(range(blocks.start, min(blocks.stop, cut.recomputed)))
    kept = (len(blocks) - recomputed) * whole + recomputed * footprint.block_input
    # The peak is at the logits or, with many blocks recomputed, inside the backward pass of one.
    logits = 2 * footprint.logits * min(1.0, footprint.target_share * _ABOVE_AVERAGE) if head else 0
    return tokens * (kept + max(logits, 2 * whole))


def training_bytes(footprint: Footprint, optimizer: str, share: float = 1) -> float:
    """Returns the float32 weights, gradients and moments of a share of what is trained, and room to expand a matrix."""
    return share * footprint.trainable_parameters * (16 if optimizer == "adamw" else 10) + 2 * footprint.largest_matrix
