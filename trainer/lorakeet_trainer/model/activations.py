"""Counts what autograd keeps of a token in a model's blocks, from the shapes of their layers.

The counts follow the usual decoder block: norms, attention and an MLP or experts. `benchmarks/plan.py` checks them.
"""

from typing import Any

from torch import nn

from lorakeet.recipe import Lora
from lorakeet_trainer.model.families import GATED_MLPS
from lorakeet_trainer.model.layers.attention import can_pack, needs_eager_attention
from lorakeet_trainer.model.layers.storable import PLAIN_LINEARS, is_fused_experts, matrices, storable
from lorakeet_trainer.model.skeleton import blocks_of, first_layer_config
from lorakeet_trainer.storage.run_folder import Selection

_FLOAT32 = 4
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "attn.c_proj", "attn.dense", "attention.dense")
_MLP_OUTPUTS = ("down_proj", "mlp.c_proj")
_FUSED_PROJECTIONS = ("qkv_proj", "c_attn", "query_key_value")


def activation_sizes(skeleton: Any, lora: Lora, selection: Selection, item_size: int) -> dict[str, Any]:
    """Returns the fields of a `Footprint` that are about activations."""
    config = first_layer_config(skeleton.config)
    vocabulary, hidden = skeleton.get_input_embeddings().weight.shape
    blocks = blocks_of(skeleton)
    targets = {*selection.adapted, *(name.rpartition(".")[0] for name in selection.experts)}
    counter = _BlockCounter(config, hidden, item_size, lora, targets)
    kept = sum(counter.kept(name, block) for name, block in blocks.items()) // len(blocks)

    heads = getattr(config, "num_attention_heads", 0)
    head_size = _head_size(config, hidden)
    # Only flash attention takes grouped heads. For the others, keys and values are repeated for each query head.
    repeated = 2 * (heads - (getattr(config, "num_key_value_heads", None) or heads)) * head_size * item_size
    packs = can_pack(skeleton)
    without_flash = repeated + packs * heads * head_size * item_size  # Packed sdpa also joins its outputs.
    takes_flash = packs and item_size < _FLOAT32

    # Eager attention keeps the softmax, its copy in the model's type, and the tanh of a soft cap. Models with
    # attention sinks take the softmax in their own type. Its backward pass holds four tensors like the softmax.
    softcap = bool(getattr(config, "attn_logit_softcapping", None))
    has_sinks = any(hasattr(module, "sinks") for module in skeleton.modules())
    softmax = item_size if has_sinks else _FLOAT32
    copy = item_size if softmax != item_size else 0
    return {
        "block_activations": kept if takes_flash else kept + without_flash,
        "block_gradients": max(counter.gradients(name, block) for name, block in blocks.items()),
        "block_input": hidden * item_size,
        "saved_by_compiling": sum(map(counter.saved_by_compiling, blocks.values())) // len(blocks),
        "without_flash": without_flash if takes_flash else 0,
        "attention_mask": 0 if packs else item_size,
        "attention_scores": heads * (softmax + copy + softcap * item_size),
        "score_gradients": heads * (3 * softmax - copy),
        "eager_only": needs_eager_attention(config) or not getattr(skeleton, "_supports_sdpa", True),
        "logits": vocabulary * item_size,
        # The loss holds the logits and their gradient, and a soft cap keeps its tanh.
        "logit_copies": 3 if getattr(config, "final_logit_softcapping", None) else 2,
    }


def _head_size(config: Any, hidden: int) -> int:
    return getattr(config, "head_dim", None) or hidden // (getattr(config, "num_attention_heads", None) or 1)


class _BlockCounter:
    """Counts the bytes that one token takes in a block."""

    def __init__(self, config: Any, hidden: int, item_size: int, lora: Lora, targets: set[str]) -> None:
        self._config = config
        self._hidden = hidden
        self._item_size = item_size
        self._lora = lora
        self._targets = targets
        self._chosen = getattr(config, "num_experts_per_tok", None) or 1

    def kept(self, name: str, block: nn.Module) -> int:
        """Returns what the block keeps for its backward pass."""
        total = sum(self._norm(inner, module) for inner, module in block.named_modules())
        adapted_inputs = {}
        for inner, module in storable(name, block, set()).items():
            if not isinstance(module, PLAIN_LINEARS):
                total += self._experts(module, inner in self._targets)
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
                widths.append(self._chosen * max(2 * inputs, 3 * outputs))
            elif self._narrows(inner, outputs, inputs):
                widths.append(2 * inputs)
        return self._item_size * (max(widths) + 2 * self._hidden)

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
        return self._item_size * (self._lora.rank + 2 * outputs * self._lora.dora) + dropout_mask

    def _last_matrix(self, module: Any) -> tuple[int, int]:
        """Returns the outputs and the inputs of a layer, or of one expert's down projection."""
        _, outputs, inputs = matrices(module)[-1]
        if not isinstance(module, PLAIN_LINEARS) and not is_fused_experts(module):
            return self._hidden, self._hidden  # These run again in the backward pass if they are stored.
        return outputs, inputs

    def _experts(self, module: Any, adapted: bool) -> int:
        """Returns the gates, the activations and two copies of the output, for each expert that a token chooses."""
        outputs, inputs = self._last_matrix(module)
        # A gate that is clamped keeps twice as many tensors.
        inner = 6 if hasattr(module, "limit") else 3
        # Adapters keep the inputs of both products.
        adapters = outputs + inputs + 2 * self._lora.rank if adapted else 0
        return self._item_size * self._chosen * (inner * inputs + 2 * outputs + adapters)
