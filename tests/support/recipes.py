"""The manifests in examples/recipes, with data for them and a tiny model of each one's architecture."""

import json
from pathlib import Path

import datasets
import yaml
from transformers import AutoTokenizer

from tests.support.models import rows
from tests.support.project import jsonl

RECIPES = sorted((Path(__file__).parents[2] / "examples/recipes").glob("*.yaml"))
_ARCHITECTURES = {
    "codellama-qlora": "llama",
    "gemma-multi-gpu": "gemma",
    "llama2-int8": "llama",
    "llama4-offload": "llama4",
    "new-tokens": "llama",
}


def _write_data(project, base):
    pairs = [(row["prompt"], row["completion"]) for row in rows(8)]
    talks = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    project.write("conversations.json", json.dumps(talks))
    project.write("code.jsonl", jsonl(rows(8)))
    project.write("pairs.json", json.dumps({"training_pairs": [{"input": a, "output": b} for a, b in pairs]}))
    texts = datasets.Dataset.from_dict({"text": [f"<|user|>\n{a}\n<|assistant|>\n{b}" for a, b in pairs]})
    texts.save_to_disk(project.folder / "instructions")
    tokenized = datasets.Dataset.from_dict(dict(AutoTokenizer.from_pretrained(base)([a + b for a, b in pairs])))
    tokenized.train_test_split(2, seed=0).save_to_disk(project.folder / "tokenized")


def with_stand_ins(project, path):
    """Writes a recipe's data into the project. Returns its tiny model, and its job with local data and few steps."""
    base = project.models(_ARCHITECTURES[path.stem], chat=path.stem == "llama4-offload")
    _write_data(project, base)
    job = yaml.safe_load(path.read_text().replace("s3://data/", "").replace("s3://adapters/", ""))
    del job["spec"]["training"]["epochs"]
    job["spec"]["training"]["maxSteps"] = 4
    return base, job
