"""What the rules in tiny.py cannot know about single architectures."""

HIDDEN = 64
VOCABULARY = 400
FIRST_PLACEHOLDER = 370
WINDOW = 6

_SLIDING, _FULL, _LINEAR, _INDEXED = "sliding_attention", "full_attention", "linear_attention", "indexed_attention"
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def _rope(**others):
    return {"rope_type": "default", "rope_theta": 10000.0, **others}


_MROPE = {"rope_parameters": _rope(mrope_section=[2, 2, 4])}
_GEMMA4 = {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_GEMMA4_MOE = {"num_experts": 4, "moe_intermediate_size": 96, "intermediate_size": 160}
_GEMMA4_ASSISTANT = _layers(_SLIDING, _FULL) | {"num_kv_shared_layers": 2}
_NO_PER_LAYER_INPUT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_CENTROIDS = {"num_centroids": 8, "centroid_intermediate_top_k": 2}
_SHARED_KV = _layers(_SLIDING, _FULL, _SLIDING, _FULL) | {"num_kv_shared_layers": 2}
_QWEN4_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_QWEN4_NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 128, "heads_per_ngram": 2, "split_ngram_parts": 2}
_MUSICGEN = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
# Zamba's hybrid layers share their attention weights, so it takes two of them to show that.
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": [_LINEAR, "hybrid", "hybrid"], "num_key_value_heads": 4}
_ZAMBA |= {"attention_hidden_size": 2 * HIDDEN, "attention_head_dim": 32}

# The default configuration is made with these arguments before it is shrunk, where it lacks a part or does not build.
STARTING_POINTS = {
    "diffusion_gemma": {"text_config": {}, "vision_config": {"model_type": "gemma4_vision"}},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_assistant": {"text_config": _NO_PER_LAYER_INPUT},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified_assistant": {"text_config": {}},
    "granite4_vision": {"text_config": {"model_type": "granite4_vision_text"}},
    "musicgen": _MUSICGEN,
    "musicgen_melody": _MUSICGEN,
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": {"model_type": "bert"}},
}

# These replace what the rules give. A key is the model_type of a configuration or of a part of one, and a dictionary
# under the name of a part changes that part alone.
EXCEPTIONS = {
    "apertus1p5": {
        "image_token_offset": VOCABULARY - 16,
        "audio_token_offset": VOCABULARY - 8,
        "vision_config": {"codebook_size": 8},
        "audio_config": {"codebook_size": 8, "upsampling_ratios": [2, 2]},
        "text_config": {"output_vocab_size": VOCABULARY - 16},
    },
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"encoder_hash_byte_group_vocab": 64, "local_attention_window_len": WINDOW},
    "chameleon": {"vocabulary_map": {"<image>": FIRST_PLACEHOLDER, "IMGIMGAZ": VOCABULARY - 1}},
    "cohere": {"use_qk_norm": True},
    "cohere2_moe": _DENSE_THEN_SPARSE
    | _layers(_FULL, _SLIDING)
    | {"num_shared_experts": 1, "prefix_dense_intermediate_size": 160},
    "cohere_compass_text": {"rope_parameters": {_SLIDING: _rope(mrope_section=[2, 2, 4]), _FULL: None}},
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": _DENSE_THEN_SPARSE,
    "deepseek_v4": _layers(_SLIDING, "compressed_sparse_attention", "heavily_compressed_attention")
    | {"mlp_layer_types": ["hash_moe", "moe", "moe"], "num_key_value_heads": 1, "index_topk": 3}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}}
    | {"partial_rotary_factor": 0.5, "rope_parameters": None},
    "diffusion_gemma_text": _GEMMA4 | _GEMMA4_MOE,
    "dory": _layers(_SLIDING, _SLIDING, _FULL, _FULL)
    | {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4},
    "dots3_note_text": _layers(_INDEXED, _INDEXED, _SLIDING)
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "head_dim": 24}
    | {"per_layer_config": {2: {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 40}}},
    "emu3": {"vocabulary_map": {"<image>": FIRST_PLACEHOLDER, "<|extra_200|>": FIRST_PLACEHOLDER + 1}},
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [96, 48]},
    "fast_vlm": {"vision_config": {"architecture": "fastvit_t8", "hidden_size": 768}},
    "florence_vision": {"num_heads": (2, 2, 2, 2), "num_groups": (2, 2, 2, 2), "mlp_ratio": 1.0},
    "gemma3n_audio": {"vocab_offset": VOCABULARY - 15, "vocab_size": 15},
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "intermediate_size": 160},
    "gemma3n_vision": {"vocab_offset": FIRST_PLACEHOLDER, "vocab_size": 15, "model_args": {"channel_multiplier": 0.1}},
    "gemma4_assistant": _CENTROIDS
    | {"text_config": _GEMMA4_ASSISTANT | {"enable_moe_block": False, "use_double_wide_mlp": False}},
    "gemma4_text": _GEMMA4 | _GEMMA4_MOE | _SHARED_KV | {"enable_moe_block": True, "use_double_wide_mlp": True},
    "gemma4_unified_assistant": _CENTROIDS | {"text_config": _GEMMA4_ASSISTANT},
    "gemma4_unified_text": _GEMMA4,
    "gemma4_unified_vision": {"patch_size": 4},
    "glm4_moe": {"use_qk_norm": True},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    # Its Q-Former has one head for every 64 channels of the tower, and the text layers must outweigh four of them.
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
        "downsample_rate": "1/2",
        "vision_config": {"hidden_size": 64},
        "text_config": {"intermediate_size": 640},
    },
    "granitemoe_swa": {"shared_intermediate_size": 96},
    "granitemoehybrid": _layers(_LINEAR, _FULL),
    "granitemoeshared": {"shared_intermediate_size": 96},
    "hrm_text": {"num_layers_per_stack": 2},
    "hunyuan_v1_moe": {"moe_topk": 2},
    "hunyuan_vl_text": _MROPE,
    "inkling2_loop_text": _layers("hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid")
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": _layers("hybrid_sliding", "hybrid", "hybrid_sliding") | {"n_layers_per_attn_res_block": 2},
    "inkling_audio": {"n_mel_bins": 4, "mel_vocab_size": 16},
    "inkling_text": _DENSE_THEN_SPARSE,
    # With fewer layers than the patch has scales, this tower needs SciPy.
    "inkling_vision": {"patch_size": 2, "num_channels": 1, "n_layers": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "kolibri1_1": _layers(_SLIDING, _INDEXED, _INDEXED, _INDEXED)
    | {"index_layers": [1, 3], "kv_source_layers": [0, 1, 1, 3], "mlp_only_layers": [0], "index_pool_size": 16}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1, "index_num_heads": 2},
    "laguna": _layers(_FULL, _SLIDING) | {"num_attention_heads_per_layer": [4, 6]},
    "lfm2": _layers("conv", _FULL) | {"full_attn_idxs": None},
    "lfm2_moe": _layers("conv", _FULL, "conv"),
    "llama4_text": {"moe_layers": [1]},
    "longcat_flash": {"zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": _DENSE_THEN_SPARSE
    | {"layer_types": None, "index_n_heads": 2, "sparse_attention_config": {"sparse_attention_freq": [0, 1]}},
    "mistral4": {
        "rope_parameters": _rope(
            rope_type="yarn", factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.1
        )
    },
    "mistral_large4_text": {"indexer_types": ["full", "shared", "full"], "kv_source_layers": [0, 0, 2]},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "molmo3": {"point_query_dims": [16, 16, 16], "subpatch_hidden_size": 32, "patch_position_embedding_size": 16},
    "muse_spark_audio": {"patch_sizes": (16,), "hidden_sizes": (32,), "depths": (1,)},
    "nemotron_h": {"moe_latent_size": 40},
    "paddleocr_vl_text": _MROPE,
    "perception_lm": {
        "vision_config": {
            "architecture": "vit_pe_core_large_patch14_336",
            "model_args": {"embed_dim": 32, "depth": 1, "num_heads": 2, "img_size": [56, 56]},
        }
    },
    "pp_formulanet": {"vision_config": {f"post_conv_{stage}_channels": 32 for stage in ("in", "mid", "out")}},
    "qwen4_exp_text": _QWEN4_INDEXER | _QWEN4_NGRAMS,
    "qwen4_moe_text": _QWEN4_NGRAMS,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    # In training, axial positions accept one length of row only, and shorter chunks accept only their multiples.
    "reformer": {"axial_pos_embds": False, "hash_seed": 0, "num_buckets": 4},
    "smolvlm": {"pad_token_id": 2},
    "step3p5": {
        "rope_parameters": {_SLIDING: _rope(), _FULL: _rope(partial_rotary_factor=0.5)},
        "num_sliding_attention_heads": 6,
    },
    "udop": {"decoder_start_token_id": 0},
    "vision-encoder-decoder": {"encoder": {"num_hidden_layers": 1, "image_size": 64}},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"use_shared_attention_adapter": True, "use_mem_rope": True},
    "zaya": _layers("hybrid_sliding", "hybrid"),
    # Their code reads this token, which only the published configurations have.
    "qwen2_5_omni_thinker": {"vision_start_token_id": VOCABULARY - 1},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCABULARY - 1},
    "unlimited_ocr_text": {"num_key_value_heads": 4},  # Its eager attention takes no grouped heads.
}
