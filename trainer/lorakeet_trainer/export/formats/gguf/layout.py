"""This module gives each of a model's parameters its name, shape and form in the file."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lorakeet_trainer.export.formats.gguf.architecture import Architecture
from lorakeet_trainer.export.formats.gguf.refusal import refusal
from lorakeet_trainer.model.skeleton import head_of, name_of

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
SLICE_VALUES = 2**22  # A matrix is folded and written about this many values at a time.
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "gate_up_proj": "ffn_up",
    "down_proj": "ffn_down",
}
_GEMMA_MODULES = _MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclass(frozen=True)
class Place:
    """A place is a tensor of the file, and says how a parameter becomes it."""

    name: str
    shape: tuple[int, ...]
    interleaved_head: int | None = None
    """The two halves of each head of this many rows are interleaved."""
    offset: float = 0
    scale: float = 1

    @property
    def height(self) -> int:
        """Returns the number of rows in a slice, which never divides a head that is interleaved."""
        if len(self.shape) == 1:
            return self.shape[0]
        unit = self.interleaved_head or 1
        return unit * max(1, SLICE_VALUES // (unit * self.shape[1]))

    def converted(self, rows: Tensor) -> Tensor:
        if self.interleaved_head:
            rows = rows.unflatten(0, (-1, 2, self.interleaved_head // 2)).transpose(1, 2).flatten(0, 2)
        return (rows + self.offset) * self.scale if (self.offset, self.scale) != (0, 1) else rows


def layout_of(skeleton: Any, architecture: Architecture, rows: int, unties: bool) -> dict[str, Place]:
    """Returns the place of each parameter of the language model, by the parameter's name.

    `rows` is the size of the vocabulary. With `unties`, the adapter changes only one of two tied matrices.
    """
    family = architecture.family
    decoder = skeleton.get_decoder()
    prefix = name_of(skeleton, decoder)
    names = _GEMMA_MODULES if family.is_gemma else _MODULES
    # A norm would undo a scale that came before it.
    scaled = "q_norm" if hasattr(decoder.layers[0].self_attn, "q_norm") else "q_proj"
    layout = {}
    for path, parameter in decoder.named_parameters():
        *outer, module, kind = path.split(".")
        if module not in names or (kind != "weight" and module not in family.biases):
            raise refusal(f"the model has {path}, which llama.cpp's {family.architecture} has no place for")
        name = f"blk.{outer[1]}.{names[module]}.{kind}" if outer else f"{names[module]}.{kind}"
        layout[f"{prefix}.{path}"] = Place(
            name,
            (rows, parameter.shape[1]) if name == EMBEDDING else tuple(parameter.shape),
            architecture.head_size if family.interleaves and module in ("q_proj", "k_proj") else None,
            offset=1 if family.is_gemma and module.endswith("norm") else 0,  # Gemma's norms add one to their weights.
            scale=architecture.query_scale if family.is_gemma and module == scaled else 1,
        )
    head = head_of(skeleton)
    if unties or head.weight is not skeleton.get_input_embeddings().weight:
        if not family.has_own_head:
            cause = f"llama.cpp's {family.architecture} takes the embeddings for its head, and here the two differ"
            fix = "put no adapter on embed_tokens or lm_head, or remove `gguf`"
            raise refusal(cause, fix) if unties else refusal(cause)
        layout[f"{name_of(skeleton, head)}.weight"] = Place(HEAD, (rows, head.weight.shape[1]))
    return layout
