"""Model shapes, as their published configurations give them, for benchmarks that run offline on random weights."""

from typing import Any

_LLAMA: dict[str, Any] = {"model_type": "llama", "max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 1}
SMOLLM2_135M = _LLAMA | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
TINYLLAMA_1B = _LLAMA | {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
LLAMA3_8B = _LLAMA | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA3_1B = LLAMA3_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
LLAMA3_70B = LLAMA3_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN3_8B = LLAMA3_8B | {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "max_position_embeddings": 40960,
}
# transformers' defaults for these types are the shapes of Gemma-2-2B, Phi-3-mini, Mixtral-8x7B and gpt-oss-120b.
GEMMA2_2B: dict[str, Any] = {"model_type": "gemma2"}
PHI3_4B: dict[str, Any] = {"model_type": "phi3"}
MIXTRAL_47B: dict[str, Any] = {"model_type": "mixtral"}
GPT_OSS_21B: dict[str, Any] = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
GEMMA2_9B = GEMMA2_2B | {
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_hidden_layers": 42,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
GEMMA2_27B = GEMMA2_2B | {
    "hidden_size": 4608,
    "intermediate_size": 36864,
    "num_hidden_layers": 46,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
}
GEMMA3_4B: dict[str, Any] = {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "sliding_window": 1024,
}
OLMOE_7B: dict[str, Any] = {"model_type": "olmoe", "intermediate_size": 1024}
QWEN3_MOE_30B: dict[str, Any] = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
# transformers' defaults for llama4 are Scout's. Maverick has more experts, in every second layer.
MAVERICK: dict[str, Any] = {
    "model_type": "llama4",
    "architectures": ["Llama4ForConditionalGeneration"],
    "text_config": {"num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False},
}
SMOLVLM_256M: dict[str, Any] = {
    "model_type": "idefics3",
    "scale_factor": 4,
    "text_config": SMOLLM2_135M | {"vocab_size": 49280, "tie_word_embeddings": False},
    "vision_config": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    },
}
IDEFICS3_8B: dict[str, Any] = {
    "model_type": "idefics3",
    "scale_factor": 2,
    "text_config": LLAMA3_8B | {"vocab_size": 128259},
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 364,
        "patch_size": 14,
    },
}
