"""Where a job's chat template comes from, and that the adapter ships the one that was trained with."""

import json
import shutil

import pytest
import yaml
from transformers import AutoTokenizer

from lorakeet.manifest import parse_job
from lorakeet_trainer.conversation import Conversation, find_run
from lorakeet_trainer.train import setup
from tests.support.hub import files_of, hub
from tests.support.models import CHATML
from tests.support.project import jsonl
from tests.support.templates import TOOL, source_of, talk, tool_talk

PAIR = jsonl([{"prompt": "red", "completion": "bird"}])
WRAPPED = "<s><|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n⟦bird<|im_end|>⟧\n"
MOODY = "\n  {% if mood is defined %}{{ mood }}{% endif %}" + CHATML
ONE_STEP = {"maxSteps": 1}


def copy_of(project, model, **files):
    folder = shutil.copytree(model, project.folder / "base")
    for name, content in files.items():
        project.write(f"base/{name}", content)
    return folder


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_and_shipped(project, name):
    project.write("rows.jsonl", PAIR)
    base = copy_of(project, project.models(chat=False), **{name: json.dumps({"chat_template": CHATML})})
    assert project.texts(base=base) == [WRAPPED]
    assert AutoTokenizer.from_pretrained(project.run(base=base).adapter).chat_template == CHATML
    project.write(f"base/{name}", "{")
    assert "is damaged" in project.refusal("ModelNotFound", base=base)
    assert project.texts(base=base, tokenizer={"chatTemplate": CHATML}) == [WRAPPED]


def test_named_templates_come_from_the_hub_and_each_row_gets_its_own(project):
    # Like Hermes's, this one cannot be rendered without tools.
    tool_use = "{% for tool in tools %}{% endfor %}" + source_of("qwen2_5")
    files = files_of(project.models(max_position_embeddings=2048)) | {
        "additional_chat_templates/tool_use.jinja": tool_use.encode()
    }
    rows = [{"messages": talk("red", "bird")}, {"messages": tool_talk({"city": "Oban"}), "tools": [TOOL]}]
    project.write("rows.jsonl", jsonl(rows))
    with hub(project.folder / "cache", {"acme/bird": {"main": files}}):
        examples = project.examples(base="hf://acme/bird")
        ran = project.run(base="hf://acme/bird", training=ONE_STEP)
    shipped = AutoTokenizer.from_pretrained(ran.adapter)
    assert shipped.chat_template == {"default": CHATML, "tool_use": tool_use} and "warning" not in ran.log
    for row, example in zip(rows, examples, strict=True):
        assert example["input_ids"] == shipped.apply_chat_template(row["messages"], row.get("tools"))["input_ids"]


def test_named_templates_without_a_default_are_refused(project):
    base = copy_of(project, project.models(chat=False), **{"additional_chat_templates/rag.jinja": CHATML})
    assert "are rag, and none is the default" in project.refusal("InvalidDataset", base=base)
    project.check(base=base, tokenizer={"chatTemplate": CHATML})


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": CHATML},
        {"tokenizer_config.json": json.dumps({"chat_template": [{"name": "default", "template": CHATML}]})},
    ],
    ids=["a file", "a list in the config"],
)
def test_another_models_template_needs_no_weights(project, files):
    project.write("rows.jsonl", PAIR)
    with hub(project.folder / "cache", {"acme/chat": {"v2": {name: text.encode() for name, text in files.items()}}}):
        tokenizer = {"chatTemplateFrom": {"uri": "hf://acme/chat", "revision": "v2"}}
        assert project.texts(base=project.models(chat=False), tokenizer=tokenizer) == [WRAPPED]


def test_the_run_id_covers_the_borrowed_text_and_not_its_place(project):
    def run_id(folder, text):
        project.write(f"{folder}/chat_template.jinja", text)
        return project.check(tokenizer={"chatTemplateFrom": {"uri": folder}}).status["runId"]

    assert run_id("here", CHATML) == run_id("there", CHATML) != run_id("here", CHATML + "{# The same tokens. #}")
    project.write("empty/config.json", "{}")
    assert "has no chat template" in project.refusal("ModelNotFound", tokenizer={"chatTemplateFrom": {"uri": "empty"}})


def test_training_and_chat_use_the_text_that_the_check_saw(project, monkeypatch):
    project.write("rows.jsonl", PAIR)
    source = project.write("other/chat_template.jinja", MOODY)
    open_inputs = setup.open_inputs
    monkeypatch.setattr(setup, "open_inputs", lambda *given: shutil.rmtree(source.parent) or open_inputs(*given))
    mood = 'it\'s "é" {{ x }}\\n\n'
    tokenizer = {"chatTemplateFrom": {"uri": "other"}, "chatTemplateArgs": {"mood": mood}}
    spec = {"tokenizer": tokenizer, "output": {"uri": str(project.folder / "out"), "merge": True}}
    (example,) = project.examples(**spec)
    ran = project.run(**spec)
    assert not source.exists()

    for folder in (ran.adapter, ran.merged):
        shipped = AutoTokenizer.from_pretrained(folder)
        assert shipped.apply_chat_template(talk("red", "bird"))["input_ids"] == example["input_ids"]
        assert mood in shipped.decode(example["input_ids"])
        told = shipped.apply_chat_template(talk("red"), tokenize=False, mood="calm")
        assert told == shipped.apply_chat_template(talk("red"), chat_template=MOODY, tokenize=False, mood="calm")
    prompt = shipped.apply_chat_template(talk("red"), add_generation_prompt=True)["input_ids"]
    assert asked(project, "red") == prompt


def asked(project, text):
    job = parse_job(yaml.safe_load((project.folder / "job.yaml").read_text()))
    return Conversation(job, *find_run(job, None), None, project.folder / "scratch").prompt_ids(text)


def test_chat_asks_a_reasoning_model_as_it_was_trained(project):
    project.write("rows.jsonl", jsonl([{"prompt": "red", "completion": "<think>\nloud</think>bird"}]))
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "\n{% endif", "\n<think>\n{% endif"
    )
    spec = {"tokenizer": {"chatTemplate": template}, "output": {"uri": str(project.folder / "out")}}
    (example,) = project.examples(**spec)
    project.run(**spec)
    start = next(at for at, label in enumerate(example["labels"]) if label != -100)
    assert asked(project, "red") == example["input_ids"][:start]
    assert project.texts(**spec)[0].endswith("<think>\n⟦loud</think>bird<|im_end|>⟧\n")


def test_arguments_are_named_where_no_template_is_applied(project):
    log = project.check(base=project.models(chat=False), tokenizer={"chatTemplateArgs": {"mood": "calm"}}).log
    assert "'mood' has no effect, as no chat template is applied" in log


@pytest.mark.parametrize(
    ("body", "cause"), [("", "runs for more than"), ("{{ 'x' * 9999 }}", "makes more than")], ids=["time", "output"]
)
def test_a_template_without_end_is_stopped(project, monkeypatch, body, cause):
    if not body:
        monkeypatch.setattr("lorakeet_trainer.data.sandbox.MAX_SECONDS", 0.05)
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}" + body + "{% endfor %}{% endfor %}"
    message = project.refusal("InvalidSpec", tokenizer={"chatTemplate": loops + CHATML}, data={"onInvalid": "skip"})
    assert f"the chat template {cause}" in message


def test_an_argument_named_uri_is_not_taken_for_a_path(project):
    project.write("rows.jsonl", PAIR)
    tokenizer = {"chatTemplate": "{{ uri }}" + CHATML, "chatTemplateArgs": {"uri": "seed"}}
    assert project.texts(tokenizer=tokenizer) == ["seed" + WRAPPED]
