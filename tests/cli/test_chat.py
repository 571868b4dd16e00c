import io
import os
import signal

import pytest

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
