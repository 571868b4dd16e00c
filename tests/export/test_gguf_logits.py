"""These tests compare what the real llama.cpp computes from a GGUF file with what peft makes of the adapter."""

import random

import gguf
import pytest
import torch
from transformers import AutoTokenizer

from lorakeet_trainer.compat import peft
from lorakeet_trainer.export.formats.gguf import layout
from tests.support.gguf_models import enlivened
from tests.support.gguf_servers import gguf_of, llama_server, slow_or_long
from tests.support.marks import long_except
from tests.support.models import load_plain, rows
from tests.support.project import jsonl, load_adapted
from tests.support.quantized import in_bitsandbytes, in_fp8, load_expanded

SHORT = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
LLAMA3 = SHORT | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SHORT | {"rope_type": "yarn", "factor": 16.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0], "long_factor": [2.0, 3.0, 5.0, 8.0, 13.0, 21.0]}
PHI_3 = {"sliding_window": None, "original_max_position_embeddings": 256, "max_position_embeddings": 4096}
PHI_3 |= {"rope_parameters": LONGROPE}
GEMMA_3 = {"num_hidden_layers": 6, "layer_types": None, "sliding_window": 6, "query_pre_attn_scalar": 8}
GEMMA_3 |= {"final_logit_softcapping": 4.0}
GEMMA_3["rope_parameters"] = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 50}}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama with yarn": ("llama", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "llama with linear rope": ("llama", {"rope_parameters": LINEAR, "rms_norm_eps": 0.01}),
    "llama with dynamic rope": ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}),
    "mistral": ("mistral", {"sliding_window": 64, "head_dim": 8}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "gemma2": ("gemma2", {"tie_word_embeddings": True, "query_pre_attn_scalar": 64}),
    "gemma2 of 46 layers": (
        "gemma2",
        {"tie_word_embeddings": True, "num_hidden_layers": 46, "head_dim": 32, "query_pre_attn_scalar": 16},
    ),
    "gemma3": ("gemma3_text", GEMMA_3),
    "multimodal gemma3": ("gemma3", {"text": GEMMA_3}),
    "phi3": ("phi3", PHI_3),
    "phi3 without scaling": ("phi3", PHI_3 | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
}
USUAL = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "multimodal gemma3", "phi3"]
TRAINING = {"maxSteps": 2, "learningRate": 0.03}
TOKENS = {"addTokens": ["<role>"], "padToken": "[PAD]", "eosToken": "<stop>"}
ROUNDING = {"f16": 0.005, "q8_0": 0.04, "q4_0": 0.35}


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    """Each matrix has several slices, and a last one that is short."""
    monkeypatch.setattr(layout, "SLICE_VALUES", 64 * 50)


def model_of(project, name):
    kind, changes = MODELS[name]
    return enlivened(project.models(kind, **changes), project.folder / "base")


def exported(project, base, quantization="f16", **spec):
    return project.run(base=base, **{"training": TRAINING, "output": {"gguf": {"quantization": quantization}}} | spec)


def assert_same_logits(ran, adapted, allowed=ROUNDING["f16"], lengths=(3, 40), flags=()):
    """Compares the logits, less their mean, after random tokens that start with the newest ones."""
    known = len(AutoTokenizer.from_pretrained(ran.adapter))
    size = adapted.get_input_embeddings().weight.shape[0]
    ids = [known - 3, known - 2, known - 1, *random.Random(0).choices(range(known), k=max(lengths))]

    def centred(logits):
        return torch.stack([row[:known] - row[:known].mean() for row in logits])

    def reference():
        with torch.no_grad():
            return centred(adapted.eval()(input_ids=torch.tensor([ids[:length]])).logits[0, -1] for length in lengths)

    with llama_server(gguf_of(ran), *flags) as server:
        ours = centred(server.logprobs(ids[:length], size) for length in lengths)
    theirs = reference()
    with adapted.disable_adapter():
        untrained = reference()
    error, change = ((logits - theirs).norm(dim=-1) / theirs.norm(dim=-1) for logits in (ours, untrained))
    assert error.max() < allowed and error.max() < change.max() / 2, (error, change)


@pytest.mark.parametrize("name", long_except(USUAL, MODELS))
def test_each_architecture_gives_the_adapters_logits(project, name):
    ran = exported(project, base := model_of(project, name))
    assert_same_logits(ran, load_adapted(base, ran.adapter))


@pytest.mark.parametrize("quantization", ["q8_0", "q4_0"])
def test_each_quantization_gives_them_too_and_keeps_uneven_rows_in_16_bits(project, quantization):
    base = enlivened(project.models(intermediate_size=100), project.folder / "base")
    ran = exported(project, base, quantization, lora={"alpha": 64})
    assert_same_logits(ran, load_adapted(base, ran.adapter), ROUNDING[quantization])
    types = {tensor.name: tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(gguf_of(ran)).tensors}
    names = ["blk.1.ffn_up", "blk.1.ffn_down", "blk.1.ffn_norm", "token_embd", "output"]
    assert [types[f"{name}.weight"] for name in names] == [quantization, "f16", "f32", "q8_0", "q8_0"]


@pytest.mark.long
def test_a_context_that_is_overridden_gets_longropes_long_factors(project):
    ran = exported(project, base := model_of(project, "phi3"))
    flags = ["--override-kv", "phi3.context_length=int:4096"]
    assert_same_logits(ran, load_adapted(base, ran.adapter), lengths=(300,), flags=flags)


ADAPTERS = {
    "dora": {"dora": True, "rsLora": True, "targetModules": ["embed_tokens", "q_proj", "down_proj"]},
    "on the head": {"targetModules": ["lm_head"]},
    "whole modules": {"modulesToSave": ["norm", "lm_head"]},
}


@pytest.mark.parametrize("name", slow_or_long(["dora"], ADAPTERS))
def test_each_kind_of_adapter_is_folded_into_a_model_with_tied_embeddings(project, name):
    ran = exported(project, base := project.models(tie_word_embeddings=True), lora=ADAPTERS[name])
    assert_same_logits(ran, load_adapted(base, ran.adapter))


@pytest.mark.parametrize("case", long_except(["untied and grown"], ["untied and grown", "tied and grown", "padded"]))
def test_added_tokens_have_their_trained_rows(project, case):
    known = len(AutoTokenizer.from_pretrained(project.models()))
    shape = {"tie_word_embeddings": case.startswith("tied"), "vocab_size": known + 40 * (case == "padded")}
    base = project.models(chat=False, **shape)
    project.write("rows.jsonl", jsonl({"prompt": r["prompt"] + "<role>", "completion": "red bird"} for r in rows(6)))
    ran = exported(project, base, tokenizer=TOKENS | {"addTokens": [*(f"<{n}>" for n in range(30)), "<role>"]})
    assert_same_logits(ran, load_adapted(base, ran.adapter))


@pytest.mark.long
def test_config_overrides_are_in_the_file(project):
    ran = exported(project, base := project.models(), model={"configOverrides": {"rope_parameters": LINEAR}})
    assert_same_logits(ran, load_adapted(base, ran.adapter, rope_parameters=LINEAR))


@pytest.mark.parametrize("kind", slow_or_long(["fp8"], ["fp8", "nf4", "int8"]))
def test_a_base_that_is_quantized_or_sharded_is_expanded(project, kind):
    folder = project.folder / "quantized"
    base = (
        in_fp8(project.models(), folder, shards=3) if kind == "fp8" else in_bitsandbytes(project.models(), folder, kind)
    )
    ran = exported(project, base)
    plain = load_plain(project.models())
    plain.load_state_dict(load_expanded(base).state_dict())
    assert_same_logits(ran, peft.PeftModel.from_pretrained(plain, ran.adapter))


def test_a_bfloat16_base_is_not_rounded_to_its_own_type_again(project):
    base = enlivened(project.models("qwen3"), project.folder / "base")
    load_plain(base, dtype=torch.bfloat16).save_pretrained(base)
    ran = exported(project, base, tokenizer={"addTokens": ["red bird"]})
    theirs = load_adapted(base, ran.adapter).merge_and_unload().state_dict()
    ours = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(gguf_of(ran)).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    assert len(ours) == len(theirs)
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours[names.get_name(name, [".weight"])].float(), tensor, rtol=2**-11, atol=1e-6)
