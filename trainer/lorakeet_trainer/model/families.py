"""The one table of what differs between model families and cannot be read from a model itself."""

from dataclasses import dataclass
from typing import Any, Literal

import transformers
from packaging.version import Version


@dataclass(frozen=True)
class Family:
    gated_mlp: str | None = None
    """The class whose forward is exactly `down(act(gate(x)) * up(x))`."""
    input_weighted_experts: str | None = None
    """The class of fused experts whose inputs, and not outputs, are scaled by the router."""
    one_type_module: str | None = None
    """The class whose arguments and output must all have one type, which autocast would not give them."""
    token_types: tuple[str, ...] = ()
    """The inputs by which it must be told that each token is text, with a zero."""
    takes_padding: bool = True
    """Padding after a row leaves its results alone. Where it does not, each example has a pass of its own."""
    takes_left_padding: bool = True
    """Padding before a long prompt leaves its answer alone. A short prompt is tried out, and cannot show that."""
    generates_as_trained: bool = True
    """Its `generate` has the probabilities of its forward pass. GRPO needs that, to learn from its own samples."""
    tiles_head: bool = True
    """It does no more to its logits than a known scale and cap. The trainer finds that out, and the plan asks here."""
    encodes_apart: bool = False
    """An image's features do not depend on the other images, and its forward takes them for any number of rows."""
    within_images: Literal["all", "sliding"] | None = None
    """In these layers, the tokens of an image also see its later ones."""
    masks_patches: bool = False
    """Its tower attends through a mask over all pairs of patches."""
    refusal: str | None = None
    """Why it cannot be trained to predict the next token."""
    refused_with: str | None = None
    """The setting that the refusal depends on, if it does."""


# The keys are transformers' `model_type`.
FAMILIES = {
    "chameleon": Family(tiles_head=False),
    "cpmant": Family(refusal="each token sees those after it"),
    "dbrx": Family(one_type_module="DbrxExperts"),
    "diffusion_gemma": Family(refusal="it writes by diffusion"),
    "doge": Family(refusal="its choice of experts depends on later tokens", refused_with="is_moe"),
    "gemma": Family(gated_mlp="GemmaMLP"),
    "gemma2": Family(gated_mlp="Gemma2MLP"),
    "gemma3": Family(encodes_apart=True, within_images="all"),
    "gemma3_text": Family(gated_mlp="Gemma3MLP"),
    "gemma4": Family(encodes_apart=True, within_images="sliding", masks_patches=True),
    "kolibri1_1": Family(takes_padding=False),
    "llama": Family(gated_mlp="LlamaMLP"),
    "llama4_text": Family(input_weighted_experts="Llama4TextExperts"),
    "minimax_m3_vl": Family(takes_left_padding=False),
    "minimax_m3_vl_text": Family(takes_left_padding=False),
    "mistral": Family(gated_mlp="MistralMLP"),
    "mistral3": Family(encodes_apart=True, masks_patches=True),
    "molmo2": Family(token_types=("mm_token_type_ids",)),
    "prophetnet": Family(refusal="its predictions depend on how many tokens follow"),
    "qwen2": Family(gated_mlp="Qwen2MLP"),
    "qwen3": Family(gated_mlp="Qwen3MLP"),
    "reformer": Family(refusal="it trains only on rows whose length is a multiple of its chunks"),
    "xlnet": Family(refusal="each token sees those after it"),
    "xmod": Family(one_type_module="XmodAdapter", generates_as_trained=False),
}
# transformers' `generate` numbers RoBERTa's positions otherwise than its forward pass does, and gives XLM a mask token.
_MASKED = "camembert data2vec-text roberta roberta-prelayernorm xlm xlm-roberta xlm-roberta-xl"
FAMILIES |= dict.fromkeys(_MASKED.split(), Family(generates_as_trained=False))
_APART = "idefics3 llama4 llava qwen2_vl qwen2_5_vl qwen3_5 qwen3_vl qwen3_vl_moe"
FAMILIES |= dict.fromkeys(_APART.split(), Family(encodes_apart=True))
# The attention of these says all that it needs in its arguments, so sequences can lie end to end with no mask.
# `make test-models` compares each with its own plain forward, and fails for one that passes and is not listed.
_PACKING = """
afmoe apertus apertus1p5 apertus1p5_text arcee aria aria_text axk1 aya_vision beam bert bert-generation biogpt bitnet
chameleon codegen cohere cohere2 cohere2_moe cohere2_vision cohere_compass cohere_compass_text cosmos3_edge
cosmos3_omni ctrl cwm dbrx deepseek_v2 deepseek_v3 deepseek_vl diffllama dory dots1 electra emu3 ergo ernie ernie4_5
ernie4_5_moe ernie4_5_vl_moe exaone exaone4 exaone4_5 exaone_moe fast_vlm flex_olmo flint fuyu gemma gemma2 gemma3
gemma3_text gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm46v glm4_moe
glm4_moe_lite glm4v glm4v_moe glm_ocr glmga got_ocr2 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite4_vision
granite_docling granite_swa granitemoe granitemoe_swa granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe
hunyuan_vl hy_v3 hyperclovax hyperclovax_vision_v2 idefics2 idefics3 internlm3 internvl iquestcoder jais2 janus jetmoe
kimi_k25 kolibri1 laguna lighton_ocr llama llava llava_next llava_next_video llava_onevision llava_onevision1_5
longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral ministral3 mistral mistral3 mistral4
mixtral mllama modernbert-decoder molmo2 molmo3 moshi moss_transcribe_diarize muse_glimmer muse_spark nanochat olmo
olmo2 olmo3 olmoe opt ovis2 ovis2_5 paddleocr_vl param2moe perception_lm persimmon phi phi3 phi4_multimodal
pp_chart2table qianfan_ocr qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_vl qwen3 qwen3_moe qwen3_omni_moe_thinker
qwen3_vl qwen3_vl_moe roc_bert sarvam_mla sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm solar_open starcoder2
step3p7 vaultgemma video_llama_3 video_llava vipllava whisper youtu
"""
PACKABLE = set(_PACKING.split())
if Version(transformers.__version__) < Version("5.27"):
    PACKABLE -= {"gptj", "moshi"}  # In 5.17 they keep a forward's arguments from their attention, and in 5.27 not.
ONE_TYPE_MODULES = {family.one_type_module for family in FAMILIES.values()} - {None}
GATED_MLPS = {family.gated_mlp for family in FAMILIES.values()} - {None}
INPUT_WEIGHTED_EXPERTS = {family.input_weighted_experts for family in FAMILIES.values()} - {None}


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, Family())


def is_listed_as_packing(config: Any) -> bool:
    """Says whether a model is listed as one that packs, and its language model too where that is a family itself."""
    text = config.get_text_config()
    is_family = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return config.model_type in PACKABLE and (text.model_type in PACKABLE or not is_family)


def encodes_images_apart(model: Any) -> bool:
    return family_of(model.config).encodes_apart and is_library_code(model)


def within_images(config: Any) -> str | None:
    """Returns the layers in which an image's tokens see each other. Only some of Gemma 4's sizes have any."""
    layers = family_of(config).within_images
    is_off = layers == "sliding" and config.get_text_config().use_bidirectional_attention != "vision"
    return None if is_off else layers


def is_library_code(module: Any) -> bool:
    """Says whether a module's class is transformers' own. The table says nothing of a model's own code."""
    return type(module).__module__.startswith("transformers.models.")
