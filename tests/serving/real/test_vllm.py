"""vLLM's code, started as the model card says, against transformers and peft."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from lorakeet_trainer.results.serving_command import BASE, MERGED
from tests.serving.card import words
from tests.serving.real.engine import configure, parse, started
from tests.support.hub import commit_of, files_of, hub
from tests.support.models import ARCHITECTURES, CHATML, load_plain
from tests.support.project import load_adapted
from tests.support.quantized import in_bitsandbytes

TOKENS = list(range(260, 280))
STEPS = {"maxSteps": 3}
CHAT = [{"role": "user", "content": "red bird"}]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def tiny(project, kind="llama", **changes):
    """Returns a tiny model with heads of 32, the narrowest that vLLM's attention lists for a CPU."""
    if kind == "phi3":
        changes["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
    if kind != "gemma3":
        return project.models(kind, head_dim=32, **changes)
    folder = shutil.copytree(project.models(kind, text={"sliding_window": 6, "head_dim": 32}), project.folder / kind)
    # vLLM knows the tower's tensors by the names in Google's releases, which transformers 5 no longer writes.
    tensors = load_file(path := folder / "model.safetensors")
    save_file({key.replace("vision_tower.", "vision_tower.vision_model."): one for key, one in tensors.items()}, path)
    return folder


@torch.no_grad()
def assert_as_in_peft(command, model):
    with started(command) as engine:
        adapted, plain = engine.logits(TOKENS, "job", None)
    expected = model.eval()(input_ids=torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(adapted, expected, atol=1e-4, rtol=0)
    assert (plain - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        *((kind, {}) for kind in ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "gemma3", "granite")),
        ("phi3", {"targetModules": ["o_proj", "gate_up_proj", "down_proj"]}),
        ("llama", {"rsLora": True}),
        *(("llama", {"rank": rank}) for rank in (1, 3, 257, 512)),
        ("llama", {"targetModules": ["k_proj", "up_proj"]}),
        ("llama", {"targetModules": ["embed_tokens"]}),
        ("llama", {"targetModules": ["lm_head"]}),
        ("gemma", {"targetModules": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_vllm_gives_pefts_logits_for_what_the_check_does_not_warn_of(project, kind, lora):
    base = tiny(project, kind)
    ran = project.run(base=base, lora=lora, training=STEPS)
    assert "vLLM cannot" not in ran.log
    assert_as_in_peft(words(ran), load_adapted(base, ran.adapter))


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"rope_scaling": YARN}),
        ("gemma3_text", {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 4.0}}}),
        ("gemma3", {"text_config": {"sliding_window": 3}}),
    ],
)
def test_the_command_carries_the_overrides(project, kind, overrides):
    ran = project.run(base=tiny(project, kind), model={"configOverrides": overrides}, training=STEPS)
    assert_as_in_peft(command := words(ran), model := ran.load_as_the_model_card_says())
    del command[1:3]
    with pytest.raises(AssertionError, match="not close"):
        assert_as_in_peft(command, model)


def test_vllm_leaves_out_an_adapter_of_the_head_without_its_option(project):
    ran = project.run(base=tiny(project), lora={"targetModules": ["lm_head"]}, training=STEPS)
    with started(word for word in words(ran) if word != "--enable-lora-embedding-modules") as engine:
        assert torch.equal(*engine.logits(TOKENS, "job", None))


def test_vllm_leaves_out_phi_3s_qkv_proj_so_the_card_names_the_merged_model(project):
    ran = project.run(base=(base := tiny(project, "phi3")), lora={"targetModules": ["qkv_proj"]}, training=STEPS)
    assert "vLLM cannot load an adapter with a fused qkv_proj" in ran.log and words(ran)[0] == MERGED
    with started([base, "--enable-lora", f"--lora-modules=job={ran.adapter}"]) as engine:
        assert torch.equal(*engine.logits(TOKENS, "job", None))


@pytest.mark.parametrize("is_fused", [False, True])
def test_vllm_refuses_llama_4s_experts_so_the_card_names_the_merged_model(project, is_fused):
    ran = project.run(base=(base := project.models("llama4")), lora={"experts": True}, training=STEPS)
    assert words(ran)[0] == MERGED
    with (
        started([base, "--enable-lora", "--enable-mixed-moe-lora-format"]) as engine,
        pytest.raises((ValueError, RuntimeError), match="must match the size" if is_fused else "fused 3D MoE weights"),
    ):
        engine.add("job", str(ran.adapter), is_fused)


def test_the_command_asks_for_the_commit_that_was_trained_on(project):
    branches = {"main": files_of(tiny(project, rms_norm_eps=0.5)), "old": files_of(tiny(project))}
    with hub(project.folder / "cache", {"org/model": branches}):
        ran = project.run(base="hf://org/model", model={"revision": "old"}, training=STEPS)
    arguments = parse(words(ran))
    assert (arguments.model, arguments.revision) == ("org/model", commit_of(branches["old"]))


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("rs_lora", [False, True])
def test_vllm_holds_the_experts_that_peft_merges(project, monkeypatch, kind, rs_lora):
    monkeypatch.setitem(ARCHITECTURES, "granitemoe", {"num_local_experts": 4})
    base = tiny(project, kind, hidden_size=128, intermediate_size=96)
    ran = project.run(base=base, lora={"experts": True, "rsLora": rs_lora}, training=STEPS)
    load_adapted(base, ran.adapter).merge_and_unload().save_pretrained(merged := project.folder / "by-peft")
    found = []
    for command in (words(ran), [merged, "--enable-lora"], [base, "--enable-lora"]):
        with started(command) as engine:
            found.append(engine.expert_weights())
    assert len(found[0]) == 4
    for adapted, expected, plain in zip(*found, strict=True):
        torch.testing.assert_close(adapted, expected, atol=1e-6, rtol=0)
        assert (plain - expected).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("spec", "refusal"),
    [
        ({"tokenizer": {"addTokens": ["red bird"]}}, "trainable_tokens_delta is unsupported"),
        ({"tokenizer": {"eosToken": "<stop>"}, "data": {"chat": "never"}}, "trainable_tokens_delta is unsupported"),
        ({"lora": {"modulesToSave": ["lm_head"]}}, "Unsupported modules_to_save"),
        ({"lora": {"dora": True}}, "does not yet support DoRA"),
        ({"lora": {"rank": 513}}, "greater than max_lora_rank"),
    ],
    ids=str,
)
def test_vllm_refuses_what_the_check_warns_of_and_takes_the_merged_model(project, spec, refusal):
    spec = spec | {"base": tiny(project), "training": STEPS}
    ran = project.run(**spec)
    assert "vLLM cannot load" in ran.log
    command = [spec["base"], "--enable-lora", "--max-lora-rank=512", "--enable-lora-embedding-modules"]
    with pytest.raises(ValueError, match=refusal), started([*command, f"--lora-modules=job={ran.adapter}"]):
        pass

    merged = project.run(**spec, output={"merge": True}).merged
    with started(word.replace(MERGED, str(merged)) for word in words(ran)) as engine, torch.no_grad():
        expected = load_plain(merged)(input_ids=torch.tensor([TOKENS])).logits
        torch.testing.assert_close(engine.logits(TOKENS, None), expected, atol=1e-4, rtol=0)
        assert_chats_as_trained(engine, ran)


def test_vllm_takes_no_higher_rank_and_not_every_architecture(project):
    with pytest.raises(SystemExit):
        parse([tiny(project), "--enable-lora", "--max-lora-rank=1024"])
    with pytest.raises(ValueError, match="LoRA is not supported for GPT2LMHeadModel"):
        configure(parse(words(project.run(base=project.models("gpt2"), training=STEPS))))


def test_a_base_in_bitsandbytes_is_replaced_by_its_original(project):
    folder = in_bitsandbytes(original := tiny(project), project.folder / "nf4", "nf4")
    ran = project.run(base=folder, training=STEPS)
    with pytest.raises(ValueError, match="bitsandbytes"):
        configure(parse([folder]))
    assert_as_in_peft([word.replace(BASE, str(original)) for word in words(ran)], load_adapted(original, ran.adapter))


def assert_chats_as_trained(engine, ran, **variables):
    tokenizer = AutoTokenizer.from_pretrained(ran.adapter)
    tokens, stops = engine.prompt(CHAT, **variables)
    assert tokens == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **variables)["input_ids"]
    assert stops == set(json.loads((ran.adapter / "generation_config.json").read_text())["eos_token_id"])


@pytest.mark.parametrize("change", ["chatTemplate", "chatTemplateArgs", "chatTemplateFrom", "eosToken"])
def test_the_command_gives_the_trained_prompt_and_stop_tokens(project, change):
    base = shutil.copytree(tiny(project), project.folder / "base")
    (base / "chat_template.jinja").write_text("{{ mood }}" + CHATML.replace("<|im_end|>", "{{ eos_token }}"))
    other = project.write("other/chat_template.jinja", "blue" + CHATML).parent
    project.write("other/additional_chat_templates/tool_use.jinja", "green" + CHATML)
    values = {"chatTemplate": "small" + CHATML, "chatTemplateArgs": {"mood": "loud"}, "eosToken": "<|im_end|>"}
    ran = project.run(base=base, tokenizer={change: values.get(change, {"uri": str(other)})}, training=STEPS)
    with started(words(ran)) as engine:
        assert_chats_as_trained(engine, ran)
        assert_chats_as_trained(engine, ran, tools=[{"type": "function", "function": {"name": "sing"}}])
    with started([base]) as engine, pytest.raises(AssertionError):
        assert_chats_as_trained(engine, ran)
