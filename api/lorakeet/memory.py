"""The memory that a training step takes, as arithmetic on a few sizes that the check reads from the configuration.

It is here, and not in the trainer, so that the operator can redo it when `resources` or `runtime` change.
"""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from lorakeet.base import Model

Size = Annotated[int, Field(ge=0, le=2**53)]

MERGED_SHARD_BYTES = 2 * 2**30
MAX_LISTED_BLOCKS = 128  # More would crowd a pod's termination message.
_ABOVE_AVERAGE = 1.2  # A step's tokens, or a micro-batch's share of targets, may exceed the average by this factor.


class Footprint(Model):
    """The sizes of a model and its data that decide how much memory training takes. Most are in bytes.

    A field with a default may be missing from an older check's report, and is then unknown.
    """

    block_count: Annotated[int, Field(ge=1, le=10_000)]
    """The number of decoder blocks."""
    block_weights: Size
    """All blocks' frozen weights, as stored."""
    largest_block: Size
    """The frozen weights of the largest block."""
    uneven_blocks: list[Size] = Field(default=[], max_length=MAX_LISTED_BLOCKS)
    """The frozen weights of each block, where they differ."""
    nf4_weights: Size = 0
    """What `blockWeights` would be in nf4."""
    block_scales: Size = 0
    """The part of `blockWeights` that is quantization scales, which are never sharded or written to disk."""
    other_weights: Size
    """The embeddings, the head and the like, which are never quantized, offloaded or sharded."""
    download: Size = 0
    """The weight files, taken to be 16-bit where they are not quantized."""
    expanded: Size = 0
    """What the files would take in 16 bits, if they are quantized."""
    merge_buffers: Size = 0
    """The host memory that a merge takes for experts: their adapters, and the largest tensor that holds many."""
    largest_matrix: Size
    """The largest frozen matrix, which is expanded for a moment when it is quantized or offloaded."""
    load_buffers: Size = 0
    """The host memory that loading takes for a moment, to assemble or convert the largest tensor."""
    trainable_parameters: Size
    """The number of values that are trained."""
    weight_copies: Size = 0
    """The copies of whole weights that a pass makes for modules that are trained in full, and for new tokens."""
    dora_copies: Size = 0
    """The copies of a frozen matrix that DoRA makes for a moment."""
    block_activations: Size
    """What one block keeps of one token for the backward pass."""
    block_gradients: Size = 0
    """What one block's backward pass adds to that for a moment."""
    block_input: Size
    """What a block that is recomputed keeps of one token instead."""
    saved_by_compiling: Size = 0
    """How much less one block keeps of one token when its element-wise work is compiled."""
    without_flash: Size = 0
    """What one block keeps of one token besides, if the spec turns flash attention down."""
    attention_mask: Size = 0
    """What one block keeps of one pair of tokens, if the model attends through a mask."""
    attention_scores: Size = 0
    """What one block's eager attention keeps of one pair of tokens."""
    score_gradients: Size = 0
    """What its backward pass adds to that for a moment."""
    eager_only: bool = False
    """Whether the model takes eager attention whatever the spec asks for."""
    logits: Size
    """The logits of one target."""
    logit_copies: Annotated[int, Field(ge=1, le=8)] = 2
    """How many tensors of that size the loss holds at once."""
    longest_tokens: Size
    """The number of tokens in the longest example."""
    step_tokens: Size
    """The number of tokens in an average step."""
    step_examples: Size = 0
    """The number of examples in a step."""
    largest_step_tokens: Size = 0
    """The number of tokens in a step of the longest examples."""
    target_share: Annotated[float, Field(ge=0, le=1)]
    """The share of all tokens that are targets."""
    most_targets: Size = 0
    """The largest number of targets in an example."""

    def block_sizes(self) -> list[int]:
        """Returns the frozen weights of each block, taken to be alike where they are not listed."""
        return self.uneven_blocks or [-(-self.block_weights // self.block_count)] * self.block_count


@dataclass(frozen=True)
class MicroBatching:
    """How a step is computed, which never changes its result."""

    tokens: int  # A micro-batch has at most this many.
    recomputed: int  # This many blocks, from the first, run again in the backward pass.


Cut = MicroBatching  # This is its released name.


def micro_batch_tokens(footprint: Footprint, budget: int, ranks: int = 1) -> float:
    """Returns the most tokens that a micro-batch can have, which may be fewer than its budget or more."""
    longest = max(footprint.longest_tokens, 1)
    if not footprint.step_examples:
        return max(min(budget, footprint.step_tokens * _ABOVE_AVERAGE / ranks), longest)
    if footprint.step_tokens >= footprint.step_examples * longest:
        budget -= budget % longest  # All examples have one length, and none is ever split.
    step = footprint.largest_step_tokens or math.inf
    # The ranks' shares of a step differ by at most one example.
    share = min(math.ceil(footprint.step_examples / ranks) * longest, (step + (ranks - 1) * longest) / ranks)
    return max(min(budget, share), longest)


def _targets(footprint: Footprint, tokens: float) -> float:
    """Returns how many targets to allow for in a micro-batch, which may hold the example that has the most."""
    share = min(footprint.target_share * _ABOVE_AVERAGE, 1)
    return max(tokens * share, footprint.most_targets + (tokens - footprint.longest_tokens) * share)


@dataclass(frozen=True)
class Activations:
    """What a micro-batch takes on a device. It peaks at the loss, or in the backward pass of the last block."""

    kept: float
    in_block: float  # This and `at_loss` come on top of what is kept, each at its moment.
    at_loss: float
    scores: float = 0  # One block's eager attention keeps this, which is part of the above.

    @property
    def peak(self) -> float:
        return self.kept + max(self.in_block, self.at_loss)


def activation_bytes(footprint: Footprint, cut: MicroBatching, attention: str = "auto") -> float:
    """Returns the most that a micro-batch's activations take on a device that runs the whole model."""
    return activations(footprint, cut, attention, range(footprint.block_count), head=True, ranks=1).peak


def activations(
    footprint: Footprint,
    cut: MicroBatching,
    attention: str,
    blocks: range,
    head: bool,
    ranks: int,
    compiled: bool = False,
) -> Activations:
    """Returns the activations on a device that runs `blocks`, and maybe the head, for one of `ranks` ranks."""
    tokens = micro_batch_tokens(footprint, cut.tokens, ranks)
    whole = footprint.block_activations + footprint.without_flash * (attention in ("sdpa", "eager"))
    gradients: float = footprint.block_gradients or footprint.block_activations
    scores = 0
    if attention == "eager" or footprint.eager_only:
        # When the backward pass comes to the scores, it has freed all but about a quarter of the rest.
        gradients = max(gradients, footprint.score_gradients * footprint.longest_tokens - 0.75 * whole)
        scores = footprint.attention_scores * footprint.longest_tokens
        whole += scores
    else:
        whole += footprint.attention_mask * footprint.longest_tokens
    recomputed = len(range(blocks.start, min(blocks.stop, cut.recomputed)))
    # The backward pass of a block is counted as if it were not compiled, and so is the least that a GPU needs.
    kept = (len(blocks) - recomputed) * (whole - compiled * footprint.saved_by_compiling)
    kept += recomputed * footprint.block_input
    return Activations(
        kept=tokens * (kept + footprint.block_input),
        in_block=tokens * (gradients + whole * (recomputed == len(blocks))) if blocks else 0,
        at_loss=_targets(footprint, tokens) * footprint.logit_copies * footprint.logits if head else 0,
        scores=tokens * scores if blocks else 0,
    )


def adapter_bytes(footprint: Footprint, optimizer: str) -> int:
    """Returns the float32 weights and gradients of what is trained, and the optimizer's two moments."""
    return footprint.trainable_parameters * (16 if optimizer == "adamw" else 10)


def training_bytes(footprint: Footprint, optimizer: str) -> float:
    """Returns what training takes on a CPU besides weights and activations, where products may go through float32."""
    copies = 2 * footprint.largest_matrix + footprint.weight_copies + footprint.dora_copies
    return adapter_bytes(footprint, optimizer) + copies
