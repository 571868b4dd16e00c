import io
import json
import os
import signal

import pytest
import torch
from transformers import AutoTokenizer

from lorakeet import Failure, load_manifest
from lorakeet.data import Dataset
from lorakeet_cli.paths import with_absolute_paths
from lorakeet_trainer.conversation import Conversation, find_run, read_question
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.typed_row import read_typed_row
from tests.support.models import load_plain
from tests.support.project import jsonl

ANSWERS = {"red": "bird sings", "green tree": "small seed", "loud": "no"}
TRAINING = {"training": {"maxSteps": 60, "learningRate": 0.02}, "lora": {"rank": 8}}


def turns(*texts):
    return {"messages": [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]}


def chat(project, monkeypatch, *lines):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    ran = project.cli("chat", project.folder / "job.yaml", "--max-tokens", 8)
    assert ran.code == 0, ran.log
    return [line.strip() for line in ran.out.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("templated", "row", "spec"),
    [
        (True, lambda a, b: {"prompt": a, "completion": b}, {}),
        (False, lambda a, b: {"prompt": a, "completion": b}, {"tokenizer": {"eosToken": "<stop>"}}),
        (False, lambda a, b: {"instruction": a, "output": b}, {}),
        (False, lambda a, b: {"text": f"{a}\nAnswer: {b}"}, {"data": {"responseMarker": "\nAnswer:"}}),
    ],
    ids=["chat template", "plain with a new stop", "instruction", "marked text"],
)
def test_a_prompt_is_asked_in_the_form_that_was_trained(project, monkeypatch, templated, row, spec):
    project.write("rows.jsonl", jsonl(row(*pair) for pair in ANSWERS.items()))
    project.run(base=project.models(chat=templated), **spec, **TRAINING)
    assert chat(project, monkeypatch, "\n/new\n\n".join(ANSWERS)) == list(ANSWERS.values())


def test_it_remembers_the_conversation_until_told_to_forget(project, monkeypatch):
    project.write("rows.jsonl", jsonl([turns("red", "bird", "loud", "yes"), turns("loud", "no")]))
    project.run(**TRAINING)
    project.manifest(lora={"rank": 2})  # an edit that has not been run
    assert chat(project, monkeypatch, "red", "loud", "/new", "loud") == ["bird", "yes", "no"]
    assert project.cli("chat", project.folder / "job.yaml", "-p", "loud").out == "no\n"


def test_it_shows_the_template_that_prompts_must_follow(project):
    template = {"prompt": "Colour: {{ prompt }}", "completion": "{{ completion }}"}
    for data, shown in (({}, False), ({"template": template}, True)):
        project.run(data=data)
        ran = project.cli("chat", project.folder / "job.yaml", "-p", "red", "--max-tokens", 1)
        assert ran.code == 0 and ("template 'Colour: {{ prompt }}'" in ran.log) == shown


def test_errors_name_their_fix(project):
    def refusal(*flags):
        ran = project.cli("chat", project.folder / "job.yaml", "-p", "red " * 600, *flags)
        assert ran.code == 2 and "Traceback" not in ran.log
        return ran.log

    project.manifest()
    assert "run it first" in refusal()
    project.run()
    assert "no finished run at" in refusal("--run", "job-00000000") and "shorten it" in refusal()


def test_it_says_when_the_manifest_describes_another_run(project):
    def warning(folder=project.folder):
        ran = project.cli("chat", folder / "job.yaml", "-p", "red", "--max-tokens", 1)
        assert ran.code == 0
        return "".join(line for line in ran.log.splitlines() if "describes another run" in line)

    run_id = project.run().status["runId"]
    project.manifest(lora={"dropout": 0}, runtime={"microBatchTokens": 99})  # Neither changes the recipe.
    assert not warning()
    project.manifest(lora={"rank": 2}, data={"limit": 3})
    assert run_id in (said := warning()) and "datasets[0].limit is 3 and was unset, lora.rank is 2 and was 4" in said

    project.manifest()
    (moved := project.folder / "moved").mkdir()
    for name in ("job.yaml", "rows.jsonl", "out"):
        (project.folder / name).rename(moved / name)
    assert not warning(moved)
    os.utime(moved / "rows.jsonl", (2**32, 2**32))
    assert "rows.jsonl was written after the run" in warning(moved)


def test_at_a_terminal_ctrl_c_ends_an_answer_and_sigterm_ends_the_chat(project, monkeypatch):
    project.run(training={"maxSteps": 2})
    stops = [signal.SIGINT, signal.SIGTERM, signal.SIGINT]
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n" * 3))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("lorakeet_cli.chat.Conversation.answer", lambda *_: signal.raise_signal(stops.pop(0)))
    assert project.cli("chat", project.folder / "job.yaml").code == 75 and len(stops) == 1


@pytest.mark.slow
def test_the_base_answers_as_the_plain_model_does_from_its_own_history(project, monkeypatch):
    project.write("rows.jsonl", jsonl([turns("red", "bird", "loud", "yes"), turns("loud", "no")]))
    project.run(tokenizer={"addTokens": ["<new>"]}, **TRAINING)
    asked = []
    own = Conversation._prompt
    monkeypatch.setattr(Conversation, "_prompt", lambda *given: asked.append(own(*given).ids) or own(*given))
    monkeypatch.setattr("lorakeet_cli.chat.printable", str)
    monkeypatch.setattr("sys.stdin", io.StringIO("red\nloud\n/new\nred\n"))
    ran = project.cli("chat", project.folder / "job.yaml", "--base", "--max-tokens", 4)
    answers = [part.split("\n--- base\n") for part in ran.out.split("--- adapter\n")[1:]]
    assert [adapter.strip() for adapter, _ in answers] == ["bird", "yes", "bird"] and answers[2] == answers[0]

    tokenizer = AutoTokenizer.from_pretrained(project.models())
    model = load_plain(project.models())
    said = []
    assert len(asked) == 6
    for text, (_, shown), sent in zip(("red", "loud"), answers, asked[1::2], strict=False):
        ids = tokenizer.apply_chat_template(turns(*said, text)["messages"], add_generation_prompt=True)["input_ids"]
        output = model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)
        said += [text, tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)]
        assert sent == ids and shown == f"{said[-1]}\n"


QA = {"Q": "red", "n": 1.5, "a": "bird"}
PAIR = {"system": "Be {{ n }}", "prompt": "Colour: {{ q }}", "completion": "{{ a }}"}
TEXT = {"text": "Q: {{ q }}{% if n %} {{ n }}{% endif %}\nA:{{ a | upper }}."}


@pytest.mark.parametrize(
    ("data", "row", "answer"),
    [
        ({"template": PAIR}, QA, "a"),
        ({"template": PAIR, "chat": "never"}, QA, "a"),
        ({"template": TEXT, "responseMarker": "\nA:"}, QA, "a"),
        ({"columns": {"prompt": "q", "completion": "a", "system": "n"}}, QA, "a"),
        ({"chat": "never"}, {"instruction": "red", "context": "tree", "response": "bird"}, "response"),
        ({}, turns("red", "bird", "loud", "yes") | {"system": "small"}, None),
    ],
    ids=["template", "plain template", "text template", "columns", "instruction", "conversation"],
)
def test_a_row_is_asked_with_the_tokens_that_it_was_trained_with(project, data, row, answer):
    project.write("rows.jsonl", jsonl([row]))
    [example] = project.examples(data=data | {"trainOn": "lastResponse"})
    trained = example["input_ids"][: [label >= 0 for label in example["labels"]].index(True)]
    project.run(data=data, training={"maxSteps": 2})
    job = with_absolute_paths(load_manifest(project.folder / "job.yaml"), project.folder)
    run, result = find_run(job, None)
    conversation = Conversation(job, run, result, None, project.folder / "scratch")
    without = {name: value for name, value in row.items() if name != answer}
    others = (
        [without, without | {answer: None}, without | {answer: ""}] if answer else [row | turns("red", "bird", "loud")]
    )
    for typed in (row, *others):
        assert conversation.prompt_ids(read_question(result, typed, None, "--row")) == trained
    with pytest.raises(Failure, match=r"^--row: .*'stray'"):
        read_question(result, {"stray": "red"}, None, "--row")


def test_a_text_template_is_cut_only_where_its_answer_starts():
    def text(source, row, **data):
        return read_typed_row(
            Dataset.model_validate({"uri": "x", "template": {"text": source}} | data), row, print
        ).text

    assert text("{{ q }} is {{ a.text }}.", {"q": "red"}) == "red is"
    assert text("{{ q }} is\n{%- if a %} so{% endif %}", {"q": "red"}) == "red is"
    for source, data in (
        ("Say {{ b }} {{ a }}", {}),
        ("{{ q }} {{ b }} {{ n }} {{ a }}", {}),
        ("{{ q }} A: so. {{ b }} A: {{ a }}", {"responseMarker": "A:"}),
    ):
        with pytest.raises(BadRow, match="'b' is undefined"):
            text(source, {"q": "red", "n": 1}, **data)


@pytest.mark.slow
def test_a_row_on_the_command_line(project):
    project.write("rows.jsonl", jsonl({"q": q, "a": a} for q, a in ANSWERS.items()))
    project.write("more.jsonl", jsonl([{"prompt": "seed", "completion": "tree"}]))
    template = {"prompt": "Colour: {{ q }}", "completion": "{{ a }}"}
    project.run(datasets=[{"uri": "rows.jsonl", "template": template}, {"uri": "more.jsonl"}], **TRAINING)

    def ask(row):
        return project.cli("chat", project.folder / "job.yaml", "--row", row, "--max-tokens", 8)

    for row, answer in [*(({"q": q}, a) for q, a in ANSWERS.items()), ({"prompt": "seed"}, "tree")]:
        ran = ask(json.dumps(row))
        assert ran.out.strip() == answer and "write your prompts" not in ran.log
    assert "'inptu'" in ask('{"prompt": "seed", "inptu": "small"}').log
    wrong = {"{q: red}": "not valid JSON", "": "not valid JSON", "[1]": "not an object", '{"z": 1}': "'q' is undefined"}
    for row, cause in wrong.items():
        ran = ask(row)
        assert ran.code == 2 and cause in ran.log and "--row: " in ran.log and "Loading" not in ran.log


def test_a_run_that_was_not_published_and_a_sweeps_values(project):
    run_id = project.run(evaluation={"fraction": 0.25}).status["runId"]
    scoring = {"graders": [{"name": "a", "type": "exactMatch"}], "gate": [{"grader": "a", "atLeast": 1}]}
    gated = project.manifest(evaluation={"fraction": 0.5}, scoring=scoring)
    assert "find it with `lorakeet runs`" in project.cli("chat", gated, "-p", "red", "--max-tokens", 1).log
    (project.folder / "out/latest.json").unlink()
    ran = project.cli("chat", project.folder / "job.yaml", "-p", "red")
    assert ran.code == 2 and "`lorakeet runs`" in ran.log and "--run" in ran.log

    def log(ranks):
        sweep = {"rank": ranks, "learningRate": [1, 0.01]}
        file = project.manifest(
            evaluation={"fraction": 0.25}, sweep=sweep, lora={"rank": 9}, training={"learningRate": 2}
        )
        ran = project.cli("chat", file, "--r", run_id, "-p", "red", "--max-tokens", 1)
        assert ran.code == 0
        return ran.log

    assert "warning" not in log([2, 4])
    assert "describes another run: lora.rank is 2 and was 4\n" in log([2, 8])


@pytest.mark.parametrize("content", ["{", "[]", '{"version": 3}'])
def test_a_latest_json_of_another_kind_is_named(project, content):
    project.write("out/latest.json", content)
    ran = project.cli("chat", project.manifest(), "-p", "red")
    assert ran.code == 2 and "latest.json names no run" in ran.log


def test_an_empty_prompt_does_not_wait_for_standard_input(project):
    ran = project.cli("chat", project.manifest(), "-p", "")
    assert ran.code == 2 and "--prompt is empty" in ran.log
