"""Whole runs on images, with the other features, and what they ship."""

import base64
import io
import json
import re
import shutil
import textwrap

import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file

from lorakeet_trainer.device import Cpu
from lorakeet_trainer.process.redaction import printable
from lorakeet_trainer.train import setup, stage
from tests.support.image_rows import (
    greedy,
    image_rows,
    labelled,
    processed,
    reference_loss,
    said,
    vision_model,
    write_rows,
)
from tests.support.marks import long, long_except
from tests.support.models import load_plain
from tests.support.project import load_adapted
from tests.support.quantized import in_bitsandbytes, load_expanded

pytestmark = pytest.mark.slow

HELD_OUT = {"evaluation": {"datasets": [{"uri": "held.jsonl"}]}}
TOWER = {"targetModules": ["all-linear", "vision_tower", "multi_modal_projector"]}


@pytest.fixture(autouse=True)
def held(project):
    write_rows(project, image_rows())
    write_rows(project, rows := image_rows([(1,), (0,), (1, 1)], seed=1), "held")
    return rows


@pytest.fixture(autouse=True)
def chat_in_float32(monkeypatch):
    """A chat takes the machine's fastest type, whose rounding would change a random model's answers."""
    monkeypatch.setattr(Cpu, "_fastest_dtype", lambda _: torch.float32)


def as_the_card_says(ran):
    code = textwrap.dedent((ran.adapter / "README.md").read_text().split("## Use\n")[1].partition("## ")[0])
    exec(code.replace("path/to/this/folder", str(ran.adapter)), names := {})
    return names["model"], names["processor"]


def thumbnails(ran):
    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', (ran.adapter.parent / "report.html").read_text())
    return [PIL.Image.open(io.BytesIO(base64.b64decode(one))).size for one in found]


@pytest.mark.parametrize(
    "name", long_except(["qwen2_5_vl"], ["qwen2_5_vl", "gemma3", "qwen3_vl", "llama4", "mistral3", "llava", "internvl"])
)
def test_scoring_and_chat_answer_as_plain_peft_does_with_the_shipped_processor(project, held, name):
    spec = {"base": vision_model(project, name), "scoring": {"maxNewTokens": 4}, "training": {"maxSteps": 3}} | HELD_OUT
    ran = project.run(**spec)
    model, processor = as_the_card_says(ran)
    predictions = list(map(json.loads, (ran.adapter.parent / "predictions.jsonl").read_text().splitlines()))
    for row, prediction in zip(held, predictions, strict=True):
        assert prediction["answer"] == greedy(model, processor, row.messages[:-1], row.pictures, 4)
        with model.disable_adapter():
            assert prediction["base"] == greedy(model, processor, row.messages[:-1], row.pictures, 4)
        assert prediction["prompt"].count("<image>") == len(prediction.get("images", [])) == len(row.pictures)
    assert thumbnails(ran) == [one.size for row in held for one in row.pictures]

    words = held[0].messages[0]["content"][1]["text"]
    file = project.folder / "pictures/held-0-0.png"
    for asked in (["-p", words, "--image", file], ["--row", json.dumps({"prompt": words, "image": str(file)})]):
        chat = project.cli("chat", project.folder / "job.yaml", "--max-tokens", 4, *asked)
        assert chat.out == printable(predictions[0]["answer"]) + "\n", chat.log

    # A finished run has no tokens any more, and answers again from the images that the check keeps for scoring.
    again = project.run(**spec | {"scoring": {"maxNewTokens": 2}})
    first = json.loads((again.adapter.parent / "predictions.jsonl").read_text().splitlines()[0])
    assert "is reused" in again.log
    assert first["answer"] == greedy(model, processor, held[0].messages[:-1], held[0].pictures, 2)


def test_chat_keeps_an_image_through_a_conversation_and_names_a_bad_file(project, held, monkeypatch):
    ran = project.run(base=vision_model(project, "qwen3_vl"), training={"maxSteps": 1}, **HELD_OUT)
    assert thumbnails(ran) == [one.size for row in held for one in row.pictures]
    model, processor = as_the_card_says(ran)
    messages = [said("user", "red", 1)]
    first = greedy(model, processor, messages, held[0].pictures, 3)
    second = greedy(model, processor, [*messages, said("assistant", first), said("user", "blue")], held[0].pictures, 3)
    monkeypatch.setattr("sys.stdin", io.StringIO("red\nblue\n/new\nred"))
    chat = ["chat", project.folder / "job.yaml", "--max-tokens", 3, "--image"]
    answers = project.cli(*chat, project.folder / "pictures/held-0-0.png").out
    assert answers == "".join(f"{printable(one)}\n" for one in (first, second, first))
    for file, cause in (("none.png", "No such file"), ("job.yaml", "no format that is read")):
        refused = project.cli(*chat, project.folder / file, "-p", "red")
        assert refused.code == 2 and file in refused.log and cause in refused.log


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("llava", {"lora": TOWER}),
        ("idefics3", {"data": {"images": {"maxPixels": 1024}}, "tokenizer": {"addTokens": ["bird seed"]}}),
        long("gemma3", {"lora": {"targetModules": ["vision_tower"], "modulesToSave": ["multi_modal_projector"]}}),
        long("qwen3_vl", {"lora": {"targetModules": ["all-linear", "visual"]}}),
        long("llama4", {"lora": {"targetModules": ["all-linear", "vision_model", "multi_modal_projector"]}}),
        long("mistral3", {"lora": TOWER | {"dora": True}}),
    ],
)
def test_the_merged_model_sees_as_the_adapter_does(project, held, name, spec):
    base = vision_model(project, name)
    ran = project.run(base=base, training={"maxSteps": 4}, output={"merge": True}, **spec)
    own, shipped = (transformers.AutoProcessor.from_pretrained(folder) for folder in (ran.adapter, ran.merged))
    row = image_rows()[0]
    inputs = processed(shipped, row.messages, row.pictures)
    assert all(map(torch.equal, inputs.values(), processed(own, row.messages, row.pictures).values()))
    assert inputs["input_ids"][0].tolist() == project.examples(base=base, **spec)[0]["input_ids"]
    adapted = load_adapted(base, ran.adapter).eval()
    assert sum(bool(one.any()) for key, one in adapted.named_parameters() if "lora_B" in key) == sum(
        bool(one.any()) for key, one in ran.weights.items() if "lora_B" in key
    )
    known = len(own.tokenizer)
    with torch.no_grad():
        merged, theirs = (one(**inputs).logits[..., :known] for one in (load_plain(ran.merged), adapted))
        with adapted.disable_adapter():
            untrained = adapted(**inputs).logits[..., :known]
    assert (merged - theirs).norm(dim=-1).median() < 0.1 * (untrained - theirs).norm(dim=-1).median()


def test_a_resumed_run_is_the_run_that_never_stopped_and_needs_no_source(project, monkeypatch):
    spec = {"base": vision_model(project, "gemma3"), "training": {"maxSteps": 5, "batchSize": 4}, **HELD_OUT}
    whole = project.run_afresh(**spec)
    project.run(code=75, pauseAtStep=2, **spec)
    resume = setup.resume
    monkeypatch.setattr(stage, "resume", lambda *given: shutil.rmtree(project.folder / "pictures") or resume(*given))
    resumed = project.run(**spec)
    assert not (project.folder / "pictures").exists()
    assert resumed.series("loss") == whole.series("loss")
    assert all(map(torch.equal, resumed.weights.values(), whole.weights.values()))


def test_an_adapter_in_the_tower_is_continued_on_images_and_refused_on_text(project):
    base = vision_model(project, "llava")
    first = project.run_afresh(base=base, lora=TOWER, training={"maxSteps": 2}).adapter
    spec = {"base": base, "lora": {"initFrom": {"uri": str(first)}}, "training": {"maxSteps": 1}}
    expected = reference_loss(load_adapted(base, first), [labelled(base, row) for row in image_rows()])
    assert project.run(**spec).series("loss") == pytest.approx([expected.item()], rel=1e-5)
    write_rows(project, image_rows([(0,)]))
    assert "lora.initFrom" in project.refusal("InvalidSpec", **spec)


def test_a_checkpoint_whose_tower_is_quantized_too(project):
    base = in_bitsandbytes(vision_model(project, "llava"), project.folder / "nf4", "nf4")
    assert any("vision" in key and key.endswith("absmax") for key in load_file(base / "model.safetensors"))
    expected = reference_loss(load_expanded(base), [labelled(base, row) for row in image_rows()])
    assert project.run(base=base, training={"maxSteps": 1}).series("loss") == pytest.approx([expected.item()], rel=1e-4)


@pytest.mark.parametrize(
    ("strategy", "name", "lora"),
    [
        ("shard", "llava", {"targetModules": ["vision_tower"]}),
        long("replicate", "qwen3_vl", {}),
        long("shard", "internvl", TOWER),
    ],
)
def test_two_ranks_give_the_losses_of_one_when_one_has_no_image(project, strategy, name, lora):
    write_rows(project, image_rows([(1,), (0,), (0,), (0,), (2,)]))
    training = {"epochs": 2, "batchSize": 2}
    spec = {"base": vision_model(project, name), "lora": lora, "training": training, "scoring": {"maxNewTokens": 2}}
    one = project.run_afresh(**spec, **HELD_OUT)
    two = project.run_afresh("--processes", 2, runtime={"strategy": strategy}, **spec, **HELD_OUT)
    for key in ("loss", "gradNorm", "evalLoss"):
        assert two.series(key) == pytest.approx(one.series(key), abs=1e-4)
    assert len({(ran.adapter.parent / "predictions.jsonl").read_text() for ran in (one, two)}) == 1


@pytest.mark.long
def test_a_sweep_scores_its_trials_on_the_images(project, held):
    scoring = {"maxNewTokens": 3, "graders": [{"name": "e", "type": "regex", "pattern": "e"}]}
    spec = {"sweep": {"learningRate": [0.001, 0.01]}, "training": {"maxSteps": 3, "learningRate": None}}
    ran = project.run(base=vision_model(project, "mistral3"), scoring=scoring, **spec, **HELD_OUT)
    first = json.loads((ran.adapter.parent / "predictions.jsonl").read_text().splitlines()[0])
    assert first["answer"] == greedy(*as_the_card_says(ran), held[0].messages[:-1], held[0].pictures, 3)
    assert thumbnails(ran)
