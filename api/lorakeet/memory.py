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
PAGE_BYTES = 32 * 2**20  # Pinned host memory is taken in pages of this size.
SMALLEST_TILE = 1024  # With fewer tokens, a GPU's products would wait for the weights.
_MOST_TILES = 32
_HEAD_TILE_LOGITS = {True: 2**27, False: 2**23}  # The first is for a GPU, and the second for a CPU.
_TILE_QUERIES = 512  # A tile of attention has this many on a GPU.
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
    largest_group: Size = 0
    """The most experts that a GPU expands together, if they are quantized."""
    load_buffers: Size = 0
    """The host memory that loading takes for a moment, to assemble or convert the largest tensor."""
    trainable_parameters: Size
    """The number of values that are trained."""
    linear_parameters: Size = 0
    """How many of those are in the adapters of linear layers, and are cast to 16 bits."""
    weight_copies: Size = 0
    """The copies of whole weights that a pass makes for modules that are trained in full, and for new tokens."""
    dora_copies: Size = 0
    """The copies of a frozen matrix that peft's own DoRA makes for a moment."""
    block_activations: Size
    """What one block keeps of one token for the backward pass."""
    block_gradients: Size = 0
    """What one block's backward pass adds to that for a moment."""
    block_input: Size
    """What a block that is recomputed keeps of one token instead."""
    tiled_block: Size = 0
    """The most that a block holds of one token, besides one tile's work, when it is recomputed in tiles."""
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
    largest_tile: Size = 0
    """The most that a tile of attention takes for a moment, if a soft cap or sinks put tiles in the place of sdpa."""
    tile_scores: Size = 0
    """What such a tile takes for one pair of tokens."""
    tiles_only: bool = False
    """Whether the model takes those tiles even if the spec allows flash attention."""
    logits: Size
    """The logits of one target."""
    vocabulary: Size = 0
    """The number of those logits, if the head can be computed in tiles."""
    trains_head: bool = False
    """Whether any of the head is trained, so that computing it in tiles takes a second product."""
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
    sampling_cache: Size = 0
    """The keys and values of the longest answer that GRPO samples, with its prompt."""
    image_work: Size | None = None
    """What the vision tower takes for a moment, for the largest image. All of these are unset without images."""
    image_token_work: Size | None = None
    """What it takes instead for each token of a micro-batch, if the images go through it together."""
    image_activations: Size | None = None
    """What the tower keeps for the backward pass, with the images' features, for each token of a micro-batch."""
    image_tokens: Size | None = None
    """The number of tokens in the largest image, if a smaller one would have fewer."""
    image_files: Size | None = None
    """The images' files, which are stored with the tokens."""
    image_cache: Size | None = None
    """The images' features that a node keeps on its disk."""

    def block_sizes(self) -> list[int]:
        """Returns the frozen weights of each block, taken to be alike where they are not listed."""
        return self.uneven_blocks or [-(-self.block_weights // self.block_count)] * self.block_count


@dataclass(frozen=True)
class MicroBatching:
    """How a step is computed, which never changes its result."""

    tokens: int  # A micro-batch has at most this many.
    recomputed: int  # This many blocks, from the first, run again in the backward pass.
    tiled: bool = False  # Norms, MLPs and attention are computed in parts.
    offloaded: int = 0  # This many of the recomputed blocks keep their input in host memory.

    def __str__(self) -> str:
        parts = [f"micro-batches of up to {self.tokens} tokens", f"{self.recomputed} layers recomputed"]
        parts += ["in tiles"] * self.tiled
        return ", ".join(parts + [f"the inputs of {self.offloaded} in host memory"] * bool(self.offloaded))


Cut = MicroBatching  # This is its released name.


def tile_tokens(tokens: float) -> int:
    """Returns how many of a row's tokens a tiled norm or MLP takes at a time."""
    return SMALLEST_TILE * max(math.ceil(tokens / _MOST_TILES / SMALLEST_TILE), 1)


def head_tile(vocabulary: int, on_gpu: bool) -> int:
    """Returns how many targets go through the head at a time, which is a power of two."""
    return 2 ** max(round(math.log2(_HEAD_TILE_LOGITS[on_gpu] / vocabulary)), 0)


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
    tower: float = 0  # A vision tower takes this for a moment, which is allowed for above too.

    @property
    def peak(self) -> float:
        return self.kept + max(self.in_block, self.at_loss)


def activation_bytes(
    footprint: Footprint, cut: MicroBatching, attention: str = "auto", most_logits: float = math.inf
) -> float:
    """Returns the most that a micro-batch's activations take on a device that runs the whole model."""
    return activations(footprint, cut, attention, range(footprint.block_count), True, 1, most_logits=most_logits).peak


def activations(
    footprint: Footprint,
    cut: MicroBatching,
    attention: str,
    blocks: range,
    head: bool,
    ranks: int,
    compiled: bool = False,
    most_logits: float = math.inf,
) -> Activations:
    """Returns the activations on a device that runs `blocks`, and maybe the head, for one of `ranks` ranks.

    The head takes `most_logits` targets at a time.
    """
    tokens = micro_batch_tokens(footprint, cut.tokens, ranks)
    in_tiles = footprint.largest_tile > 0 and attention != "eager" and (footprint.tiles_only or attention == "sdpa")
    without_flash = footprint.without_flash * (attention in ("sdpa", "eager") and not in_tiles)
    whole: float = footprint.block_activations + without_flash
    gradients: float = footprint.block_gradients or footprint.block_activations
    if is_tiled := cut.tiled and footprint.tiled_block and tokens > SMALLEST_TILE:
        gradients = (whole + gradients) * tile_tokens(tokens) / tokens
        # sdpa takes a few heads at a time, and keeps no repeated keys.
        whole = footprint.tiled_block + without_flash * (attention == "eager")
        compiled = False
    scores = 0
    if attention == "eager" or footprint.eager_only:
        # When the backward pass comes to the scores, it has freed all but about a quarter of the rest.
        gradients = max(gradients, footprint.score_gradients * footprint.longest_tokens - 0.75 * whole)
        scores = footprint.attention_scores * footprint.longest_tokens
        whole += scores
    elif in_tiles:
        pairs = min(tokens, _TILE_QUERIES) * min(tokens, footprint.longest_tokens + _TILE_QUERIES)
        # When the backward pass comes to attention, it has freed the MLP's half, unless that was in tiles too.
        freed = 0 if is_tiled else 0.5 * whole
        gradients = max(gradients, min(footprint.tile_scores * pairs, footprint.largest_tile) / tokens - freed)
    else:
        whole += footprint.attention_mask * footprint.longest_tokens
    recomputed = len(range(blocks.start, min(blocks.stop, cut.recomputed)))
    # The backward pass of a block is counted as if it were not compiled, and so is the least that a GPU needs.
    kept = (len(blocks) - recomputed) * (whole - compiled * footprint.saved_by_compiling)
    kept += (recomputed - len(range(blocks.start, min(blocks.stop, cut.offloaded)))) * footprint.block_input
    if not (is_tiled and blocks):
        kept += footprint.block_input  # The last norm keeps its input.
    elif cut.offloaded < blocks.stop <= cut.recomputed:
        kept -= footprint.block_input  # That of the block in hand is part of `tiled_block`.
    targets = _targets(footprint, tokens)
    # A tiled head holds its input for each target, and the gradient of that.
    at_loss = min(targets, most_logits) * footprint.logit_copies * footprint.logits
    at_loss += 2 * targets * footprint.block_input * (targets > most_logits)
    in_block = tokens * (gradients + whole * (recomputed == len(blocks))) if blocks else 0
    tower: float = 0
    if head and footprint.image_activations:
        # The tower runs before the blocks have kept anything, and its backward pass after they have let go of it.
        tower = footprint.image_work or tokens * (footprint.image_token_work or 0)
        in_block = max(in_block, tower - tokens * kept)
        kept += footprint.image_activations
    return Activations(
        kept=tokens * kept,
        in_block=in_block,
        at_loss=at_loss if head else 0,
        scores=tokens * scores if blocks else 0,
        tower=tower,
    )


def adapter_bytes(footprint: Footprint, optimizer: str) -> int:
    """Returns the float32 weights and gradients of what is trained, and the optimizer's two moments."""
    return footprint.trainable_parameters * (16 if optimizer == "adamw" else 10)


def training_bytes(footprint: Footprint, optimizer: str, fused_adapters: bool = True) -> float:
    """Returns what training takes on a CPU besides weights and activations, where products may go through float32."""
    copies = 2 * footprint.largest_matrix + footprint.weight_copies + footprint.dora_copies * (not fused_adapters)
    return adapter_bytes(footprint, optimizer) + copies
