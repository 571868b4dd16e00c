"""The jobs whose plans `benchmarks.plan` checks. Unless it says otherwise, a job has rank 16 on all linear layers."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

from benchmarks import shapes
from benchmarks.methods import method_of
from lorakeet.base import Json


@dataclass(frozen=True)
class Case:
    """A job, and the cards that it is tried on besides one of its `estimate.gpuMemory`."""

    name: str
    shape: Json
    spec: Json = field(default_factory=dict)
    cards: tuple[str, ...] = ()
    gpus: int = 1
    rows: tuple[tuple[int, int], ...] = ((0, 2048),) * 2
    """The tokens in the prompt and in the answer of each example, of which there is a copy for each GPU."""
    batches: int = 1
    """The number of steps that the examples are spread over."""
    as_published: bool = False
    """Whether the files hold each expert apart. Loading then copies every weight, so the case should be small."""
    stored: str | None = None
    """The format of the files' matrices, fp8 or mxfp4, if they are quantized."""
    most_gib: float = math.inf
    """What the job may allocate on the card of its estimate."""
    images: tuple[tuple[int, int], ...] = ()
    """The width and the height of each of an example's images. With any, `rows` counts words."""

    @property
    def steps(self) -> int:
        """The number of steps to measure. The first has no optimizer state beside its activations."""
        return self.batches + 1


def _runtime(**fields: object) -> Json:
    return {"runtime": fields}


def _drawn(count: int, most: int) -> tuple[tuple[int, int], ...]:
    """Returns examples of many lengths, whose tensors leave gaps of many sizes in the allocator."""
    draw = random.Random(0)
    lengths = [draw.randint(16, most) for _ in range(count)]
    answers = [draw.randint(1, length - 1) for length in lengths]
    return tuple((length - answer, answer) for length, answer in zip(lengths, answers, strict=True))


_NF4: Json = {"model": {"quantization": "nf4"}}
_INT8: Json = {"model": {"quantization": "int8"}}
_EXPERTS: Json = {"lora": {"rank": 8, "experts": True}, "training": {"optimizer": "adamw8bit"}}
_LEAN = _runtime(tiling="always", activationCheckpointing="always", activationOffload="always")
_SHORT = ((0, 1024),)
_LONG = ((0, 4096),)
_RAGGED = ((100, 1900), (1500, 100), (900, 100), (700, 60), (500, 40), (300, 100), (200, 30), (100, 20))

# These see images. transformers' defaults are the towers of Qwen3-VL 8B, Mistral Small 3.1, LLaVA 1.5 and InternVL3.
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_GEMMA3_VL_4B: Json = {
    "model_type": "gemma3",
    "text_config": shapes.GEMMA3_4B,
    "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
}
_QWEN3_VL_8B: Json = {
    "model_type": "qwen3_vl",
    "text_config": {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    "vision_config": {"out_hidden_size": 4096},
}
_MISTRAL3_24B: Json = {"model_type": "mistral3", "vision_config": None, "tie_word_embeddings": False}
_LLAVA_7B: Json = {
    "model_type": "llava",
    "text_config": {"model_type": "llama", "max_position_embeddings": 8192},
    "vision_config": None,
}
_QWEN2_1B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}
_INTERNVL_2B: Json = {
    "model_type": "internvl",
    "text_config": _QWEN2_1B | {"model_type": "qwen2", "num_key_value_heads": 2},
    "vision_config": None,
}
_CAPTIONS = ((10, 30),) * 2
_PAGE = ((1540, 1540),)
_PHOTO = ((1024, 768),)


def _seeing(name: str, shape: Json, images: tuple[tuple[int, int], ...], tower: str = "", **options: Any) -> Case:
    """Returns a job in nf4, where images are a larger part of the peak. The module `tower` gets adapters too."""
    spec = _NF4 | ({"lora": {"targetModules": ["all-linear", tower]}} if tower else {})
    name = f"{name}, nf4, images{', adapted tower' * bool(tower)}"
    return Case(name, shape, spec, rows=_CAPTIONS, images=images, **options)


CASES = [
    Case("Llama 1B", shapes.LLAMA3_1B, cards=("16Gi",)),
    Case("Llama 1B, nf4", shapes.LLAMA3_1B, _NF4, ("8Gi",)),
    Case("Llama 1B, ragged", shapes.LLAMA3_1B, cards=("24Gi",), rows=_RAGGED),
    Case("Llama 1B, 12 ragged steps", shapes.LLAMA3_1B, rows=_drawn(48, 2048), batches=12),
    Case("Llama 1B, float32", shapes.LLAMA3_1B, {"model": {"dtype": "float32"}}, ("24Gi",)),
    Case("Llama 1B, DoRA", shapes.LLAMA3_1B, {"lora": {"dora": True}}, ("24Gi",)),
    Case("Llama 1B, trained head", shapes.LLAMA3_1B, {"lora": {"modulesToSave": ["lm_head"]}}, ("24Gi",)),
    Case("Llama 1B, new tokens", shapes.LLAMA3_1B, {"tokenizer": {"addTokens": ["<tool>"]}}, ("24Gi",)),
    Case("Llama 1B, eager", shapes.LLAMA3_1B, _runtime(attention="eager"), ("24Gi",)),
    Case("Llama 1B, DPO", shapes.LLAMA3_1B, {"method": {"dpo": {}}}, ("24Gi",), rows=((64, 1984),) * 2),
    Case(
        "Llama 1B, DPO, shared prompts", shapes.LLAMA3_1B, {"method": {"dpo": {}}}, ("24Gi",), rows=((600, 1448),) * 2
    ),
    Case("Llama 1B, GRPO", shapes.LLAMA3_1B, {"method": method_of("grpo", 240)}, ("24Gi",), rows=((16, 240),) * 4),
    Case("Phi-3 4B, qkv_proj only", shapes.PHI3_4B, {"lora": {"targetModules": ["qkv_proj"]}}, ("24Gi",)),
    Case("Gemma 3 4B", shapes.GEMMA3_4B, cards=("40Gi",)),
    Case("Llama 8B", shapes.LLAMA3_8B, cards=("24Gi", "80Gi"), rows=_LONG * 2),
    Case("Llama 8B, nf4", shapes.LLAMA3_8B, _NF4, ("24Gi",)),
    Case("Llama 8B, int8, dropout", shapes.LLAMA3_8B, _INT8 | {"lora": {"rank": 64, "dropout": 0.1}}, ("40Gi",)),
    Case("Llama 8B, compiled", shapes.LLAMA3_8B, _runtime(compile="always"), ("80Gi",), rows=_LONG * 2),
    Case("Llama 8B, sdpa", shapes.LLAMA3_8B, _runtime(attention="sdpa"), ("48Gi",)),
    Case("Qwen 3 8B, nf4, 16k tokens", shapes.QWEN3_8B, _NF4, ("48Gi",), rows=((15360, 1024),)),
    Case("Qwen 3 8B, nf4, 32k tokens, tiled", shapes.QWEN3_8B, _NF4 | _LEAN, rows=((0, 32768),)),
    Case("Llama 1B, 12 ragged steps, tiled", shapes.LLAMA3_1B, _LEAN, rows=_drawn(24, 8192), batches=12),
    Case("Gemma 2 2B, tiled", shapes.GEMMA2_2B, _LEAN, rows=((0, 8192),)),
    Case("OLMoE 7B, nf4, tiled", shapes.OLMOE_7B, _NF4 | _LEAN, rows=_LONG),
    Case("Gemma 2 2B, compiled", shapes.GEMMA2_2B, _runtime(compile="always"), ("24Gi",)),
    Case("Llama 70B", shapes.LLAMA3_70B),
    Case("Llama 70B, nf4", shapes.LLAMA3_70B, _NF4, ("80Gi",)),
    Case("Gemma 2 2B", shapes.GEMMA2_2B, cards=("24Gi",)),
    Case("Gemma 2 2B, 12 ragged steps", shapes.GEMMA2_2B, rows=_drawn(36, 4096), batches=12),
    Case("Gemma 2 9B", shapes.GEMMA2_9B, cards=("80Gi",), rows=_LONG),
    Case("Gemma 2 27B, nf4", shapes.GEMMA2_27B, _NF4, ("48Gi",), rows=_LONG),
    Case("Llama 70B, nf4, eager", shapes.LLAMA3_70B, _NF4 | _runtime(attention="eager"), rows=_LONG),
    Case("OLMoE 7B", shapes.OLMOE_7B, cards=("40Gi",)),
    Case("OLMoE 7B, nf4", shapes.OLMOE_7B, _NF4, ("16Gi",)),
    Case("gpt-oss 21B", shapes.GPT_OSS_21B, cards=("80Gi",)),
    Case("Qwen 3 MoE 30B", shapes.QWEN3_MOE_30B, cards=("80Gi",)),
    Case(
        "gpt-oss 21B in MXFP4, experts",
        shapes.GPT_OSS_21B,
        _EXPERTS,
        ("80Gi",),
        rows=_SHORT,
        stored="mxfp4",
        most_gib=16,
    ),
    Case("Qwen 3 MoE 30B, nf4, experts", shapes.QWEN3_MOE_30B, _NF4 | _EXPERTS, ("80Gi",), rows=_SHORT, most_gib=21),
    Case("Qwen 3 8B in FP8", shapes.QWEN3_8B, cards=("24Gi",), stored="fp8"),
    Case("Mixtral 47B", shapes.MIXTRAL_47B),
    Case("Mixtral 47B, nf4", shapes.MIXTRAL_47B, _NF4, ("48Gi",)),
    Case("Mixtral, 2 blocks as published", shapes.MIXTRAL_47B | {"num_hidden_layers": 2}, _NF4, as_published=True),
    Case("Llama 8B, replicate on 4", shapes.LLAMA3_8B, _runtime(strategy="replicate"), ("48Gi",), gpus=4),
    Case("Llama 8B, split over 2", shapes.LLAMA3_8B, _runtime(strategy="split"), ("24Gi",), gpus=2),
    Case("Llama 70B, nf4, split over 4", shapes.LLAMA3_70B, _NF4 | _runtime(strategy="split"), gpus=4),
    Case("Llama 70B, shard over 8", shapes.LLAMA3_70B, _runtime(strategy="shard"), ("80Gi",), gpus=8),
    Case("Llama 70B, nf4, shard over 8", shapes.LLAMA3_70B, _NF4 | _runtime(strategy="shard"), gpus=8),
    Case("Llama 8B, nf4, offload to cpu", shapes.LLAMA3_8B, _NF4 | _runtime(offload="cpu"), ("8Gi",)),
    Case("Llama 1B, offload to disk", shapes.LLAMA3_1B, _runtime(offload="disk", maxMemory={"cpu": "512Mi"})),
    Case("Llama 70B, nf4, offload to disk", shapes.LLAMA3_70B, _NF4 | _runtime(offload="disk")),
    _seeing("Gemma 3 4B", _GEMMA3_VL_4B, _PHOTO),
    _seeing("Gemma 3 4B", _GEMMA3_VL_4B, _PHOTO * 4, "vision_tower"),
    _seeing("Qwen3-VL 8B", _QWEN3_VL_8B, _PAGE),
    _seeing("Mistral Small 3", _MISTRAL3_24B, _PAGE),
    _seeing("LLaVA 1.5 7B", _LLAVA_7B, _PHOTO * 2, "vision_tower"),
    _seeing("InternVL3 2B", _INTERNVL_2B, _PHOTO),
    _seeing("InternVL3 2B", _INTERNVL_2B, _PHOTO, "vision_tower"),
]
