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
# transformers' defaults for llama4 are Scout's. Maverick has more experts, in every second layer.
MAVERICK: dict[str, Any] = {
    "model_type": "llama4",
    "architectures": ["Llama4ForConditionalGeneration"],
    "text_config": {"num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False},
}
