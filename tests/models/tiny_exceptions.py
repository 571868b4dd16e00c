"""What the rules in tiny.py cannot know about single architectures."""

HIDDEN = 64
VOCABULARY = 400
FIRST_PLACEHOLDER = 370
WINDOW = 6

_SLIDING, _FULL, _LINEAR, _INDEXED = "sliding_attention", "full_attention", "linear_attention", "indexed_attention"
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def _mrope(*section, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section), **others}}


_GEMMA4 = {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_GEMMA4_MOE = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
_SHARED_KV = _layers(_SLIDING, _FULL, _SLIDING, _FULL) | {"num_kv_shared_layers": 2}
_QWEN4_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_QWEN4_NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 128, "heads_per_ngram": 2, "split_ngram_parts": 2}

# The default configuration is made with these arguments before it is shrunk, where it lacks a part or does not build.
STARTING_POINTS = {
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
}

# These replace what the rules give. A key is the model_type of a configuration or of a part of one, and a dictionary
# under the name of a part changes that part alone.
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere2_moe": _DENSE_THEN_SPARSE | {"num_shared_experts": 1, "prefix_dense_intermediate_size": 160},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}}
    | {"partial_rotary_factor": 0.5, "rope_parameters": None, "num_key_value_heads": 1, "index_topk": 3},
    "diffusion_gemma_text": _GEMMA4 | _GEMMA4_MOE,
    "doge": {"is_moe": True},
    "dory": _layers(_SLIDING, _SLIDING, _FULL, _FULL)
    | {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "intermediate_size": 160},
    "gemma4_text": _GEMMA4 | _GEMMA4_MOE | _SHARED_KV | {"enable_moe_block": True, "use_double_wide_mlp": True},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoe_swa": {"shared_intermediate_size": 96},
    "granitemoehybrid": _layers(_LINEAR, _FULL),
    "granitemoeshared": {"shared_intermediate_size": 96},
    "hrm_text": {"num_layers_per_stack": 2},
    "inkling2_loop_text": _layers("hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid")
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": _layers("hybrid_sliding", "hybrid", "hybrid_sliding") | {"n_layers_per_attn_res_block": 2},
    "inkling_text": _DENSE_THEN_SPARSE,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "kolibri1_1": _layers(_SLIDING, _INDEXED, _INDEXED, _INDEXED)
    | {"index_layers": [1, 3], "kv_source_layers": [0, 1, 1, 3], "mlp_only_layers": [0], "index_pool_size": 16}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "laguna": _layers(_FULL, _SLIDING) | {"num_attention_heads_per_layer": [4, 6]},
    "lfm2": _layers("conv", _FULL) | {"full_attn_idxs": None},
    "lfm2_moe": _layers("conv", _FULL, "conv"),
    "longcat_flash": {"zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mistral_large4": {"kv_source_layers": None},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "qwen4_exp_text": _QWEN4_INDEXER | _QWEN4_NGRAMS,
    "qwen4_moe_text": _QWEN4_NGRAMS,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}
