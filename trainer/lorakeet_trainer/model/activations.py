"""Counts what autograd keeps of a token in a model's blocks, from the shapes of their layers.

The counts follow the usual decoder block: norms, attention and an MLP or experts. `benchmarks/plan.py` checks them.
"""

from typing import Any

from torch import nn

from lorakeet.recipe import Lora
from lorakeet_trainer.model.families import GATED_MLPS, family_of, is_library_code
from lorakeet_trainer.model.layers.attention import can_pack, caps_scores, has_sinks, needs_eager_attention
from lorakeet_trainer.model.layers.storable import PLAIN_LINEARS, is_fused_experts, matrices, storable
from lorakeet_trainer.model.layers.tiled_attention import GPU_TILE
from lorakeet_trainer.model.layers.tiled_head import Finish
from lorakeet_trainer.model.layers.tiles import token_wise
from lorakeet_trainer.model.skeleton import blocks_of, first_layer_config, name_of
from lorakeet_trainer.storage.run_folder import Selection

_FLOAT32 = 4
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "attn.c_proj", "attn.dense", "attention.dense")
_MLP_OUTPUTS = ("down_proj", "mlp.c_proj")
_FUSED_PROJECTIONS = ("qkv_proj", "c_attn", "query_key_value")


def activation_sizes(
    skeleton: Any, lora: Lora, selection: Selection, item_size: int, quantized: bool, has_images: bool
) -> dict[str, Any]:
    """Returns the fields of a `Footprint` that are about activations."""
    config = first_layer_config(skeleton.config)
    vocabulary, hidden = skeleton.get_input_embeddings().weight.shape
    blocks = blocks_of(skeleton)
    targets = {*selection.adapted, *(name.rpartition(".")[0] for name in selection.experts)}
    counter = _BlockCounter(config, hidden, item_size, lora, targets, quantized)
    kept = sum(counter.kept(name, block) for name, block in blocks.items()) // len(blocks)

    heads = getattr(config, "num_attention_heads", 0)
    head_size = _head_size(config, hidden)
    # Only flash attention takes grouped heads. For the others, keys and values are repeated for each query head.
    repeated = 2 * (heads - (getattr(config, "num_key_value_heads", None) or heads)) * head_size * item_size
    packs = can_pack(skeleton, has_images)
    tiled = max(counter.tiled(name, block, packs) for name, block in blocks.items())
    softcap = caps_scores(config)
    sinks = has_sinks(skeleton)
    in_tiles = packs and (softcap or sinks)
    # Packed sdpa also joins its outputs. Tiles keep what flash attention does.
    without_flash = repeated + (packs and not in_tiles) * heads * head_size * item_size
    takes_flash = packs and item_size < _FLOAT32
    is_lean = takes_flash or in_tiles
    # A tile holds four tensors of scores in the model's type, or two in float32 if that type is narrower.
    tile_score = 4 * item_size

    # Eager attention keeps the softmax, its copy in the model's type, and the tanh of a soft cap. Models with
    # attention sinks take the softmax in their own type. Its backward pass holds four tensors like the softmax.
    softmax = item_size if sinks else _FLOAT32
    copy = item_size if softmax != item_size else 0
    return {
        "block_activations": kept if is_lean else kept + without_flash,
        "block_gradients": max(counter.gradients(name, block) for name, block in blocks.items()),
        "block_input": hidden * item_size,
        "tiled_block": tiled + without_flash * (not packs),
        "saved_by_compiling": sum(map(counter.saved_by_compiling, blocks.values())) // len(blocks),
        "without_flash": without_flash if is_lean else 0,
        "attention_mask": 0 if packs else item_size,
        "attention_scores": heads * (softmax + copy + softcap * item_size),
        "score_gradients": heads * (3 * softmax - copy),
        "eager_only": not packs and (needs_eager_attention(config) or not getattr(skeleton, "_supports_sdpa", True)),
        "largest_tile": in_tiles * tile_score * GPU_TILE.scores,
        "tile_scores": in_tiles * tile_score * heads,
        "tiles_only": in_tiles and (softcap or not takes_flash),
        "logits": vocabulary * item_size,
        "vocabulary": vocabulary if family_of(skeleton.config).tiles_head and is_library_code(skeleton) else 0,
        # The loss holds the logits and their gradient, and a soft cap keeps its tanh.
        "logit_copies": 3 if Finish.stated_in(config).cap else 2,
    }


def _head_size(config: Any, hidden: int) -> int:
    return getattr(config, "head_dim", None) or hidden // (getattr(config, "num_attention_heads", None) or 1)


class _BlockCounter:
    """Counts the bytes that one token takes in a block."""

    def __init__(
        self, config: Any, hidden: int, item_size: int, lora: Lora, targets: set[str], quantized: bool
    ) -> None:
        self._quantized = quantized
        self._config = config
        self._hidden = hidden
        self._item_size = item_size
        self._lora = lora
        self._targets = targets
        self._chosen = getattr(config, "num_experts_per_tok", None) or 1

    def kept(self, name: str, block: nn.Module) -> int:
        """Returns what the block keeps for its backward pass."""
        total = sum(self._norm(inner, module) for inner, module in block.named_modules(prefix=name))
        adapted_inputs = {}
        for inner, module in storable(name, block, set()).items():
            if not isinstance(module, PLAIN_LINEARS):
                total += self._experts(inner, module)
                continue
            ((_, outputs, inputs),) = matrices(module)
            total += self._linear(inner, outputs, inputs)
            if inner in self._targets:
                total += self._adapter(outputs, inputs)
                # An adapter keeps its input. Siblings share theirs, and attention keeps its own output anyway.
                if not inner.endswith(_ATTENTION_OUTPUTS):
                    adapted_inputs[inner.rpartition(".")[0], inputs] = inputs
        return total + self._item_size * sum(adapted_inputs.values())

    def gradients(self, name: str, block: nn.Module) -> int:
        """Returns the most that the backward pass holds besides, which is in the MLP or in the experts."""
        widths = [self._hidden]
        for inner, module in storable(name, block, set()).items():
            outputs, inputs = self._last_matrix(module)
            if not isinstance(module, PLAIN_LINEARS):
                widths.append(self._chosen * max(2 * inputs, (1 + self._output_copies(inner, module)) * outputs))
            elif self._narrows(inner, outputs, inputs):
                widths.append(2 * inputs)
        return self._item_size * (max(widths) + 2 * self._hidden)

    def tiled(self, name: str, block: nn.Module, packs: bool) -> int:
        """Returns the most that the block holds when its norms and MLPs keep only their inputs."""
        total = self.kept(name, block)
        for module in token_wise(block, packs):
            inner = f"{name}.{name_of(block, module)}"
            width = self._norm(inner, module) // _FLOAT32 or self._hidden
            total += self._item_size * width - self.kept(inner, module)
        # The tiles' gradients are joined, and the gradient of the block's output is held throughout.
        return total + self._item_size * 2 * self._hidden

    def saved_by_compiling(self, block: nn.Module) -> int:
        """Returns how much less the block keeps when compiled: no activation, and its norms' inputs as they are."""
        total = 0
        for name, module in block.named_modules():
            if type(module).__name__.endswith("RMSNorm"):
                total += self._norm(name, module) * (_FLOAT32 - self._item_size) // _FLOAT32
            elif type(module).__name__ in GATED_MLPS:
                total += self._item_size * matrices(module.down_proj)[0][2]
        return total

    def _norm(self, name: str, module: Any) -> int:
        """Returns the float32 copy of its input that a norm keeps, and 0 for any other module."""
        if not type(module).__name__.endswith("Norm") or getattr(module, "weight", None) is None:
            return 0
        width = module.weight.numel()
        if width == _head_size(self._config, self._hidden) and name.endswith(("q_norm", "k_norm")):
            groups = getattr(self._config, "num_key_value_heads", None) if name.endswith("k_norm") else None
            width *= groups or self._config.num_attention_heads
        return _FLOAT32 * width

    def _narrows(self, name: str, outputs: int, inputs: int) -> bool:
        return name.endswith(_ATTENTION_OUTPUTS + _MLP_OUTPUTS) or outputs == self._hidden < inputs

    def _linear(self, name: str, outputs: int, inputs: int) -> int:
        """Returns what the operations around a frozen linear layer keep. The layer itself keeps nothing."""
        if self._narrows(name, outputs, inputs):
            return self._item_size * inputs  # This is attention's output, or the MLP's activation.
        # The values are a view of a fused projection's output, so all of it stays beside the rotated copies.
        return self._item_size * outputs * (2 if name.endswith(_FUSED_PROJECTIONS) else 1)

    def _adapter(self, outputs: int, inputs: int) -> int:
        dropout_mask = inputs if self._lora.dropout else 0
        return self._item_size * (self._lora.rank + outputs * self._lora.dora) + dropout_mask

    def _last_matrix(self, module: Any) -> tuple[int, int]:
        """Returns the outputs and the inputs of a layer, or of one expert's down projection."""
        _, outputs, inputs = matrices(module)[-1]
        if not isinstance(module, PLAIN_LINEARS) and not is_fused_experts(module):
            return self._hidden, self._hidden  # These run again in the backward pass if they are stored.
        return outputs, inputs

    def _output_copies(self, name: str, module: Any) -> int:
        """Returns how many copies of their output experts keep. transformers' own code keeps two."""
        return 1 if is_fused_experts(module) and (self._quantized or name in self._targets) else 2

    def _experts(self, name: str, module: Any) -> int:
        """Returns the gates, the activations and the output, for each expert that a token chooses."""
        outputs, inputs = self._last_matrix(module)
        # A gate that is clamped keeps twice as many tensors.
        inner = 6 if hasattr(module, "limit") else 3
        # Adapters keep the inputs of both products.
        adapters = outputs + inputs + 2 * self._lora.rank if name in self._targets else 0
        copies = self._output_copies(name, module)
        return self._item_size * self._chosen * (inner * inputs + copies * outputs + adapters)
