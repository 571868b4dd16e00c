"""Every text-generating architecture of transformers, shrunk from its default configuration by rules on key names."""

import copy
import dataclasses
import re

import lorakeet_trainer.compat  # noqa: F401  (It comes first, to keep bitsandbytes off the network.)

# isort: split
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from lorakeet_trainer.model.absent_towers import leave_out_timm_towers
from tests.models.tiny_exceptions import EXCEPTIONS, FIRST_PLACEHOLDER, HIDDEN, STARTING_POINTS, VOCABULARY, WINDOW
from tests.support.models import make_tokenizer

_POSITIONS = 512
# In each table of rules, the first pattern that matches a whole key gives that key its size.
_WIDTH = "hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_dim"
_HEADS = r"(\w+_)?attention_heads|num_heads|n_heads?"
_HEAD_WIDTH = "(swa_|global_)?head_dim|d_head|dim_head|d_kv|kv_channels|attention_head_size"
_MLP_WIDTH = r"\w*intermediate_size(_mlp)?|\w*ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size"
_DEPTH = "num_hidden_layers|n_layers?|num_layers|layers|depth|num_blocks|(num_)?(en|de)coder_layers"
_SHARED_RULES = {
    "(out|text|projection|projector|decoder)_hidden_size|output_dim|projection_(dim|intermediate_size)": HIDDEN,
    "(moe_num_|num_local_|num_|n_routed_)experts": 4,
    "encoder_hidden_size|vision_hidden_size|adapter_(in_dim|input_size)": 32,
    "vocab_size(_per_layer_input)?|(decoder|unpadded|shape|pronunciation)_vocab_size": VOCABULARY,
    "adapter_out_dim|hidden_size_global|backbone_hidden_size|alignment_intermediate_size": HIDDEN,
}
_TEXT_RULES = _SHARED_RULES | {
    f"{_WIDTH}|word_embed_proj_dim|attention_hidden_size|lru_width|ple_embed_dim": HIDDEN,
    _HEADS: 4,
    "(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads": 2,
    _HEAD_WIDTH: 16,
    r"moe_\w*intermediate_size|expert_ffn_hidden_size|shared\w*_intermediate_size|share_expert_dim": 96,
    _MLP_WIDTH: 160,
    _DEPTH: 2,
    "max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": _POSITIONS,
    "(input_|output_)?embedding_size|(shape|pronunciation)_embed_dim|q_lora_rank|moe_hidden_size": 48,
    "kv_lora_rank|o_lora_rank": 24,
    "qk_nope_head_dim|v_head_dim|linear_(key_|value_)?head_dim|index(er)?_head_dim": 16,
    "qk_rope_head_dim|rotary_dim": 8,
    "linear_num_key_heads|o_groups": 2,
    # An indexer sums a ReLU of each head. With few heads many scores are zero, and ties are broken by the row's length.
    "index(er)?_(n|num)_heads": 24,
    "linear_num_(value_)?heads": 4,
    "index_topk|indexer_budget|keep_window_size": 8,
    "index_kpool|index_compression|indexer_compress_ratio|index_topk_blocks": 2,
    "index_block_size|block_size": 4,
    "(mamba_)?chunk_size": 8,
    "mamba_d_state|(ssm_)?state_size|time_step_rank|mamba_dt_rank": 8,
    "mamba_(n|num)_heads": 8,
    "mamba_(d_head|head_dim|headdim)": 16,
    "mamba_d_ssm": 2 * HIDDEN,
    "n_groups": 2,
    "n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|num_dense_blocks": 1,
    "hidden_size_per_layer_input|router_hidden_size|d_rel|rel_extent|query_pre_attn_scalar": 16,
    r"hc_lowrank|\w+_rank": 8,
}
_TOWER_RULES = _SHARED_RULES | {
    f"{_WIDTH}|patch_embed_hidden_size|output_channels|base_channels|latent_channels|codebook_dim": 32,
    f"{_HEADS}|num_key_value_heads|resampler_n_heads": 2,
    f"{_HEAD_WIDTH}|resampler_head_dim": 16,
    f"{_MLP_WIDTH}|projector_(in|out)put_dim|vision_output_dim|projection_hidden_dim": 48,
    f"{_DEPTH}|num_global_layers|num_res_blocks|conf_num_hidden_layers|num_lstm_layers|resampler_depth": 1,
    "codebook_size|num_embeddings|position_embedding_size|downsample_hidden_size": 16,
    "ext_pw_out_channel|depthwise_separable_out_channel|nemo_conv_channels|mm_embed_dim|output_proj_dims": 32,
    "num_filters": 4,
}
# These are set even where the default is None or 0, which switches them off or leaves them to be derived.
_ALWAYS = {
    "sliding_window(_size)?|attention_(chunk|window)_size|window_size": WINDOW,
    "use_sliding_window": True,
    "max_window_layers|first_k_dense_replace|n_shared_experts": 1,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_CHOSEN_EXPERTS = "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
_NOISE = r".*(dropout|pdrop|layerdrop|drop_path|jitter|drop_rate|router_noise).*"
_INITIAL_SCALE = "initializer_range|init_std"
_PLACEHOLDER = r"(\w+_token)_(id|index)|(\w+_(start|end|patch|newline|res|loc|subpatch|mask))_id"
_ORDINARY_TOKENS = {"bos": 0, "decoder_start": 0, "cls": 0, "eos": 1, "forced_eos": 1, "sep": 1, "eod": 1, "pad": 2}
_TOWER = "vision|visual|audio|vq|perceiver|qformer|protein|adapter|sam_|sound|speech"
# These list the numbers of some layers, where other lists have one entry for every layer.
_LAYER_NUMBERS = "mlp_only_layers|moe_layers|cross_attention_layers|hybrid_layer_ids|rope_scaling_layers"
_TOWER_LAYER_NUMBERS = r"\w+_indexes|intermediate_layers_indices|vision_feature_layer"
_TOWER_STAGE_WIDTHS = "downsample_channels|hidden_sizes|embed_dim|subsampling_conv_channels|sscp_conv_channel_size"


def architectures():
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def model_class(kind):
    multimodal = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def tiny_config(kind):
    default = transformers.AutoConfig.for_model(kind, **copy.deepcopy(STARTING_POINTS.get(kind, {})))
    causal = kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    changes = {"is_decoder": True} if causal and hasattr(default, "is_decoder") else {}
    return _shrink(default, changes, tower=False, placeholders={})


def tiny_model(kind):
    config = tiny_config(kind)
    leave_out_timm_towers(config)  # timm is not installed.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _build(kind, config)
        _wake(model)
    return model


def _build(kind, config):
    """Deterministic mode fills torch.empty with NaN, which shows what the model leaves uninitialised."""
    strict, lenient = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return model_class(kind).from_config(config, dtype=torch.float32)
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=lenient)


@torch.no_grad()
def _wake(model):
    """Gives random values to the parameters that are all zeros or uninitialised, so that no layer starts dead."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.isnan().any() or not parameter.any()):
            parameter.normal_(std=0.1)


def _shrink(default, changes, tower, placeholders):
    """Builds a configuration of the same class from the default's fields, so that what it derives is derived anew."""
    stored = {field.name: default.attribute_map.get(field.name, field.name) for field in dataclasses.fields(default)}
    values = {key: vars(default)[name] for key, name in stored.items() if name in vars(default)}
    parts = {key: value for key, value in vars(default).items() if isinstance(value, transformers.PreTrainedConfig)}
    values = copy.deepcopy({key: value for key, value in values.items() if key not in parts})
    changes = copy.deepcopy(EXCEPTIONS.get(default.model_type, {}) | changes)

    small = {key: _shrink_value(key, value, tower, placeholders) for key, value in values.items()}
    small |= _tower_shape(values) if tower else _layer_plan(values)
    if not tower:
        _fit_together(small)
        _fit_rope(small, multimodal="mrope_section" in (getattr(default, "ignore_keys_at_rope_validation", None) or ()))
    for key, part in parts.items():
        saved = _shrink(part, changes.pop(key, {}), tower or bool(re.search(_TOWER, key)), placeholders).to_dict()
        # Some classes read their parts only from dictionaries, and some of those refuse keys that they do not know.
        small[key] = {
            name: value for name, value in saved.items() if name not in ("_name_or_path", "output_attentions")
        }
    return type(default)(**small | changes)


def _look_up(rules, key):
    return next((size for pattern, size in rules.items() if re.fullmatch(pattern, key)), None)


def _shrink_value(key, value, tower, placeholders):
    if re.fullmatch(_NOISE, key) and type(value) in (int, float):
        return type(value)(0)
    if re.fullmatch(_INITIAL_SCALE, key):
        return 0.1
    if not tower and (size := _look_up(_ALWAYS, key)) is not None:
        return size
    if value is not None and (token := key.removesuffix("_token_id")) in _ORDINARY_TOKENS:
        return _ORDINARY_TOKENS[token]
    if re.fullmatch(_CHOSEN_EXPERTS, key) and value is None:
        return 2
    if type(value) is not int or value == 0:
        return value
    if match := re.fullmatch(_PLACEHOLDER, key):
        return placeholders.setdefault(match[1] or match[3], FIRST_PLACEHOLDER + len(placeholders))
    if re.fullmatch(_CHOSEN_EXPERTS, key):
        return min(value, 2)
    return _look_up(_TOWER_RULES if tower else _TEXT_RULES, key) or value


def _depth(values):
    """The key that counts the layers, and the lists that have an entry for each layer."""
    key = next((key for key in values if re.fullmatch(_DEPTH, key) and type(values[key]) is int), None)
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    return key, {name: value for name, value in lists.items() if key and len(value) == values[key]}


def _tower_shape(values):
    """A tower has one layer or one narrow block in each stage, and a picture is four patches wide."""
    shape = {key: value[:1] for key, value in _depth(values)[1].items()}
    shape |= {
        key: type(value)([0]) for key, value in values.items() if value and re.fullmatch(_TOWER_LAYER_NUMBERS, key)
    }
    for key, value in values.items():
        if isinstance(value, list | tuple) and (size := _look_up({"depths": 1, _TOWER_STAGE_WIDTHS: 32}, key)):
            shape[key] = type(value)([size] * len(value))
    if values.get("channel_multiplier"):
        shape["channel_multiplier"] = values["channel_multiplier"][:1]
    if type(values.get("image_size")) is type(values.get("patch_size")) is int:
        shape["image_size"] = 4 * values["patch_size"]
    return shape


def _layer_plan(values):
    """Keeps the first layer of each kind, where two layers are of one kind if every per-layer list agrees on them."""
    key, lists = _depth(values)
    numbered = {name: value for name, value in values.items() if value and re.fullmatch(_LAYER_NUMBERS, name)}
    lists = {name: value for name, value in lists.items() if name not in numbered and name != "kv_source_layers"}
    if not key or not (lists or numbered):
        return {}
    firsts = {}
    for layer in range(values[key]):
        kind = [value[layer] for value in lists.values()] + [layer in value for value in numbered.values()]
        firsts.setdefault(repr(kind), layer)
    kept = list(firsts.values()) if len(firsts) > 1 else [0, 1]
    plan = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    plan |= {name: [new for new, old in enumerate(kept) if old in value] for name, value in numbered.items()}
    return plan | {key: len(kept)}


def _fit_together(small):
    """Settles the values that depend on other values."""
    if "sliding_window" in small and set(small.get("layer_types") or ()) in ({"full_attention"}, {"sliding_attention"}):
        small["layer_types"] = ["sliding_attention"] + ["full_attention"] * (len(small["layer_types"]) - 1)
    if small.get("kv_lora_rank"):
        # Latent attention expands to one key and one value for each head, and rotates only a part of each.
        small["num_key_value_heads"] = small["num_attention_heads"]
        derived = {"head_dim": small["qk_rope_head_dim"]}
        derived["qk_head_dim"] = small["qk_rope_head_dim"] + small["qk_nope_head_dim"]
        small |= {key: value for key, value in derived.items() if key in small}
    if any(re.fullmatch(_CHOSEN_EXPERTS, key) for key in small) and "intermediate_size" in small:
        small["intermediate_size"] = 160 if "moe_intermediate_size" in small else 96
    if "kv_source_layers" in small:
        small["kv_source_layers"] = list(range(small["num_hidden_layers"]))


def _fit_rope(small, multimodal):
    """Keeps the ratio of long-context scaling, and shares a head's rotated pairs among time, height and width."""
    rope = small.get("rope_parameters") or {}
    for one in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        if "original_max_position_embeddings" in one:
            one["original_max_position_embeddings"] = max(1, int(_POSITIONS / one.get("factor", 1)))
        if one and (multimodal or "mrope_section" in one):
            pairs = int(small.get("head_dim", 16) * one.get("partial_rotary_factor", 1)) // 2
            share = max(1, pairs // 3)
            one["mrope_section"] = [share, share, pairs - 2 * share]


def save_tiny_model(kind, folder):
    """Writes the model and a tokenizer, and returns their folder."""
    # ShieldGemma 2 cannot read back the names that it writes by default.
    tiny_model(kind).save_pretrained(folder, save_original_format=kind != "shieldgemma2")
    make_tokenizer(None).save_pretrained(folder)
    return folder
