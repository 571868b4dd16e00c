"""These tests load merged models with plain transformers, and compare them with what peft makes of the adapter."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lorakeet_trainer.export.formats import shards
from tests.support.hub import files_of, hub
from tests.support.models import ARCHITECTURES, load_plain, rows
from tests.support.project import assert_merged, jsonl, load_adapted

MERGE = {"output": {"merge": True}}
TOKENS = {"addTokens": ["<role>"], "padToken": "[PAD]", "eosToken": "<stop>"}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_keeps_its_names_and_gets_the_adapters_logits(project, kind):
    ran = project.run(base=(base := project.models(kind)), **MERGE)
    assert_merged(ran.merged, base, ran.adapter)
    assert load_file(ran.merged / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("llama", {"rsLora": True}),
        ("llama", {"dora": True}),
        ("gpt2", {"dora": True}),
        ("llama", {"modulesToSave": ["norm", "lm_head"]}),
        ("llama", {"targetModules": ["embed_tokens", "lm_head", "q_proj"]}),
    ],
    ids=str,
)
def test_each_weight_is_pefts_rounded_once(project, kind, lora):
    ran = project.run(base=(base := project.models(kind)), lora=lora, **MERGE)
    theirs = load_adapted(base, ran.adapter).merge_and_unload().state_dict()
    for name, ours in assert_merged(ran.merged, base, ran.adapter).state_dict().items():
        torch.testing.assert_close(ours, theirs[name], rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(("spare", "whole"), [(0, []), (40, []), (0, ["lm_head"])], ids=["grown", "padded", "head"])
def test_added_tokens_are_in_the_embeddings_the_tokenizer_and_the_stops(project, tied, spare, whole):
    known = len(AutoTokenizer.from_pretrained(project.models()))
    base = project.models(chat=False, tie_word_embeddings=tied, vocab_size=known + spare)
    project.write("rows.jsonl", jsonl({"prompt": r["prompt"] + "<role>", "completion": "red bird"} for r in rows(6)))
    spec = {"tokenizer": TOKENS, "lora": {"modulesToSave": whole}, "training": {"maxSteps": 40, "learningRate": 0.02}}
    ran = project.run(base=base, **spec, **MERGE)
    model = assert_merged(ran.merged, base, ran.adapter)
    tokenizer = AutoTokenizer.from_pretrained(ran.merged)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    prompt = tokenizer(rows(6)[0]["prompt"] + "<role>", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=9)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "red bird<stop>"


@pytest.mark.parametrize("kind", ["gpt2", "gemma3"])
def test_added_tokens_on_other_embeddings(project, kind):
    base = project.models(kind, chat=False)
    ran = project.run(base=base, tokenizer={"addTokens": [f"<{n}>" for n in range(100)], "eosToken": "<stop>"}, **MERGE)
    assert assert_merged(ran.merged, base, ran.adapter).get_input_embeddings().num_embeddings > 384


@pytest.mark.parametrize("end", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_matrices_unties_them(project, end):
    base = project.models(tie_word_embeddings=True)
    ran = project.run(base=base, lora={"targetModules": [end]}, training={"maxSteps": 12}, **MERGE)
    model = assert_merged(ran.merged, base, ran.adapter)
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


def test_qlora_is_merged_into_the_unquantized_weights(project):
    ran = project.run(model={"quantization": "nf4"}, **MERGE)
    assert_merged(ran.merged, project.models(), ran.adapter)
    assert "quantization_config" not in (ran.merged / "config.json").read_text()


def test_a_sharded_model_from_the_hub_goes_through_one_shard_at_a_time(project, monkeypatch):
    shutil.copytree(project.models(), base := project.folder / "sharded", ignore=lambda *_: ["model.safetensors"])
    load_plain(project.models(), dtype=torch.float16).save_pretrained(base, max_shard_size="60KB")
    monkeypatch.setattr(shards, "MERGED_SHARD_BYTES", 70_000)
    monkeypatch.setattr("tempfile.tempdir", str(scratch := project.write("scratch/keep", "").parent))
    on_disk = []
    save = shards.safetensors.torch.save_file

    def counting(*arguments):
        save(*arguments)
        on_disk.append(len(list(scratch.rglob("model-*.safetensors"))))

    repos = {"org/model": {"main": files_of(base)}}
    spec = {"base": "hf://org/model"}
    with hub(project.folder / "hub", repos):
        project.run(**spec)
    repos["org/model"] = {"main": {"config.json": b"{}"}, "old": files_of(base)}
    monkeypatch.setattr(shards.safetensors.torch, "save_file", counting)
    with hub(project.folder / "another pod", repos):
        ran = project.run(**spec, model={"revision": "old"}, **MERGE)
    assert_merged(ran.merged, base, ran.adapter)
    assert len(on_disk) > 2 and max(on_disk) == 2  # one of the base, and one being written
    index = json.loads((ran.merged / "model.safetensors.index.json").read_text())
    tensors = {
        name: t for file in set(index["weight_map"].values()) for name, t in load_file(ran.merged / file).items()
    }
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float16}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())


def test_merge_is_added_to_a_finished_run_done_once_and_mended(project):
    trained = project.run()
    ran = project.run(**MERGE)
    assert ran.status["adapter"] == trained.status["adapter"] and "step 1/" not in ran.log
    assert "merging" in ran.log and "merging" not in project.run(**MERGE).log
    (ran.merged / "model.safetensors").write_bytes(b"cut short")
    assert_merged(project.run(**MERGE).merged, project.models(), ran.adapter)


def test_a_damaged_adapter_is_not_merged(project):
    weights = project.run().adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert "is damaged" in project.run(code=2, **MERGE).ready["message"]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"lora": {"dora": True}}, "DoRA"),
        ({"lora": {"modulesToSave": ["lm_head"]}}, "modulesToSave"),
        ({"tokenizer": {"eosToken": "<stop>"}, "data": {"chat": "never"}}, "new tokens"),
    ],
)
def test_the_check_warns_of_what_vllm_cannot_load_unmerged(project, spec, cause):
    assert cause in project.check(**spec).log.partition("vLLM cannot load")[2]
    assert "vLLM" not in project.check(**spec, **MERGE).log + project.check().log
