"""Each manifest in examples/recipes, with only its model, its data and its step count swapped."""

import json
from pathlib import Path

import datasets
import pytest
import yaml
from transformers import AutoTokenizer

from tests.support.hub import files_of, hub
from tests.support.models import rows
from tests.support.project import jsonl, load_adapted, mean_loss

RECIPES = Path(__file__).parents[2] / "examples/recipes"
STAND_INS = {"llama4-offload": "llama4", "gemma-multi-gpu": "gemma", "codellama-qlora": "llama"}
STAND_INS |= {"new-tokens": "llama", "llama2-int8": "llama"}


def write_data(project, base):
    pairs = [(row["prompt"], row["completion"]) for row in rows(8)]
    talks = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    project.write("conversations.json", json.dumps(talks))
    project.write("code.jsonl", jsonl(rows(8)))
    project.write("pairs.json", json.dumps({"training_pairs": [{"input": a, "output": b} for a, b in pairs]}))
    texts = datasets.Dataset.from_dict({"text": [f"<|user|>\n{a}\n<|assistant|>\n{b}" for a, b in pairs]})
    texts.save_to_disk(project.folder / "instructions")
    tokenized = datasets.Dataset.from_dict(dict(AutoTokenizer.from_pretrained(base)([a + b for a, b in pairs])))
    tokenized.train_test_split(2, seed=0).save_to_disk(project.folder / "tokenized")


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_it_trains_on_its_stand_in(project, path):
    base = project.models(STAND_INS[path.stem], chat=path.stem == "llama4-offload")
    write_data(project, base)
    job = yaml.safe_load(path.read_text().replace("s3://data/", "").replace("s3://adapters/", ""))
    del job["spec"]["training"]["epochs"]
    job["spec"]["training"]["maxSteps"] = 4
    manifest = project.write("recipe.yaml", yaml.safe_dump(job))
    with hub(project.folder / "hub", {job["spec"]["model"]["uri"].removeprefix("hf://"): {"main": files_of(base)}}):
        ran, previewed = project.cli("run", manifest, "--json"), project.cli("preview", manifest, "--json", "-n", 8)
    assert ran.code == 0, ran.log
    assert len(ran.series("loss")) == 4 and all(
        tensor.any() for name, tensor in ran.weights.items() if "lora_B" in name
    )
    examples, tokenizer = (
        [json.loads(line) for line in previewed.out.splitlines()],
        AutoTokenizer.from_pretrained(ran.adapter),
    )
    assert mean_loss(load_adapted(base, ran.adapter), examples).item() == pytest.approx(ran.series("loss")[-1], abs=0.3)
    assert all(example["input_ids"].count(tokenizer.bos_token_id) == 1 for example in examples)
    if path.stem in ("codellama-qlora", "new-tokens", "llama2-int8"):
        assert all(example["labels"].count(tokenizer.eos_token_id) == 1 for example in examples)
