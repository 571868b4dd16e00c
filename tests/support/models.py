"""Real architectures at a tiny size, with random weights and a tokenizer trained on the spot."""

import json
import random
import shutil
from functools import cache

import lorakeet_trainer.compat  # noqa: F401  (It comes first, to keep bitsandbytes off the network.)

# isort: split
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = [
    "red",
    "green",
    "blue",
    "bird",
    "seed",
    "tree",
    "sings",
    "flies",
    "eats",
    "small",
    "loud",
    "yes",
    "no",
    "Answer",
]
SHAPE = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
_LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 128, "attention_chunk_size": 8, "no_rope_layers": [1, 0]}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 10000.0}
# The windows are shorter than the test rows, so that losing one changes the result.
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {},
    "gemma": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"sliding_window": 6, "original_max_position_embeddings": 30, "rope_parameters": _LONGROPE},
    "gpt2": {"tie_word_embeddings": True, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "mixtral": {"num_local_experts": 4, "sliding_window": 6},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "granite": {"logits_scaling": 4.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 0,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma3": {"text": {"sliding_window": 6}, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "llama4": {
        "text": _LLAMA4,
        "vision_config": _VISION | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    },
}


def sentence(draw, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def rows(count=24, seed=0):
    """Ragged prompt and completion rows."""
    draw = random.Random(seed)
    return [{"prompt": sentence(draw, 14), "completion": sentence(draw, 12)} for _ in range(count)]


@cache
def _trained_tokenizer():
    backend = Tokenizer(BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), "\n\n"], trainer)
    return backend.to_str()


def make_tokenizer(template=CHATML, specials=("<|im_start|>", "<|im_end|>"), eos="</s>", bos=True):
    backend = Tokenizer.from_str(_trained_tokenizer())
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(list(specials))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
    )


def make_config(kind, **changes):
    options = ARCHITECTURES[kind] | changes
    if "text" in options:
        options = options | {"text_config": SHAPE | options["text"], "tie_word_embeddings": False}
        return transformers.AutoConfig.for_model(
            kind, **{key: value for key, value in options.items() if key != "text"}
        )
    return transformers.AutoConfig.for_model(kind, **SHAPE | options)


def auto_class(config):
    multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def load_plain(folder, **options):
    """As anyone would load it, with none of Lorakeet's code."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def with_own_code(model, folder, code):
    """A copy of the model whose classes are the OwnConfig and OwnModel of that code."""
    shutil.copytree(model, folder)
    (folder / "own.py").write_text(code)
    classes = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | classes))
    return folder


class Models:
    def __init__(self, root):
        self.root, self._made = root, {}

    def __call__(self, kind="llama", chat=True, stops_at_turn_end=True, **changes):
        key = json.dumps([kind, chat, stops_at_turn_end, changes])
        if key not in self._made:
            folder = self._made[key] = self.root / f"{kind}-{len(self._made)}"
            tokenizer, config = make_tokenizer(CHATML if chat else None), make_config(kind, **changes)
            torch.manual_seed(0)
            model = auto_class(config).from_config(config)
            if stops_at_turn_end:
                model.generation_config.eos_token_id = [1, tokenizer.convert_tokens_to_ids("<|im_end|>")]
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return self._made[key]
