import csv
import io
import shutil

import pytest

from lorakeet import load_manifest
from lorakeet_trainer.scoring.graders import Case, grade
from tests.support.hub import files_of, hub
from tests.support.image_rows import vision_model
from tests.support.models import CHATML, rows
from tests.support.pictures import noise, saved
from tests.support.project import jsonl
from tests.support.servers import web_server

PAIRS = [(row["prompt"], row["completion"]) for row in rows(12)]


def table(header, lines=PAIRS, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *lines])
    return text.getvalue()


@pytest.fixture(autouse=True)
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)


def trained(project, file="job.yaml"):
    return project.cli("preview", file, "--json", "-n", 99).out


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (table(["Question", "Answer"]), []),
        ("\ufeff" + table(["ID", "Frage", "Antwort"], [(n, *pair) for n, pair in enumerate(PAIRS)], delimiter=";"), []),
        (table(["reply", "text"], [pair[::-1] for pair in PAIRS]), []),
        ("Support questions, March\n\n" + table(["question", "answer"]) + ",\n", []),
        ("Export,2026-03-01\n" + table(["question", "answer"]), []),
        ("Stand,März\n" + table(["", "Frage", "Antwort"], [(n, *pair) for n, pair in enumerate(PAIRS)]), []),
        (table(["b", "a"], [pair[::-1] for pair in PAIRS]), ["--prompt", "a", "--completion", "b"]),
    ],
    ids=["question", "german", "text and reply", "title", "title in two cells", "narrow title", "named"],
)
def test_a_csv_as_people_save_it_trains_what_a_clean_one_does(project, content, flags):
    project.write("clean.csv", table(["prompt", "completion"]))
    project.write("My FAQ (v2).csv", content)
    assert project.cli("init", project.models(), "clean.csv", "-f", "clean.yaml").code == 0
    ran = project.cli("init", project.models(), "My FAQ (v2).csv", *flags)
    assert ran.code == 0 and "for 12 examples" in ran.out, ran.log
    assert trained(project) == trained(project, "clean.yaml") != ""
    assert load_manifest(project.folder / "job.yaml").metadata.name == "my-faq-v2"


@pytest.mark.slow
def test_a_hub_name_and_a_manifest_in_another_folder(project):
    project.write("jobs/keep", "")
    with hub(project.folder / "hub", {"org/model": {"main": files_of(project.models())}}):
        assert project.cli("init", "org/model", "rows.jsonl", "-f", "jobs/a.yaml", "--output", "runs").code == 0
        assert project.cli("run", "jobs/a.yaml", "--json").adapter.parents[1] == project.folder / "runs"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv"], "absent.csv"),
        (["rows.jsonl", "-f", "rows.jsonl"], "exists already"),
        (["rows.jsonl", "--name", "My Job"], "lower-case"),
        (["rows.jsonl", "--prompt", "typo", "--completion", "completion"], "'typo'"),
    ],
)
def test_an_error_writes_nothing(project, arguments, cause):
    before, ran = files_of(project.folder), project.cli("init", project.models(), *arguments)
    assert ran.code == 2 and cause in ran.log and "Traceback" not in ran.log and files_of(project.folder) == before


CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("answers", "grader"),
    [
        (["yes", "card not arrived"], "exactMatch"),
        (["1,200", "Two and two.\n#### 4"], "number"),
        (["12"] * 11 + ["none"], "exactMatch"),
        (["1,2", "3"], "exactMatch"),
        (["007", "12"], "exactMatch"),
        (["犬", "今日は天気がとても良いので散歩に行きます。"], "rougeL"),
        (['{"a": 1}', "[1, 2]"], "json"),
        (['<think>red 2</think> {"a": 1}', "[1]"], "json"),
        (["yes", "the small bird sings loud"], "rougeL"),
        (["yes", CALL], "toolCall"),
        ([None], None),
    ],
)
def test_the_grader_suits_the_answers(project, answers, grader):
    def row(answer):
        turn = answer if isinstance(answer, dict) else {"role": "assistant", "content": answer}
        return {"messages": [{"role": "user", "content": "red"}, turn]} if answer else {"text": "red bird"}

    base = shutil.copytree(project.models(), project.folder / "base")
    calls = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    (base / "chat_template.jinja").write_text(CHATML.replace("{{ m.content }}", calls))
    project.write("rows.jsonl", jsonl(map(row, (answers * 12)[:12])))
    assert project.cli("init", base, "rows.jsonl").code == 0
    scoring = load_manifest(project.folder / "job.yaml").spec.scoring
    assert (scoring and scoring.graders[0].type) == grader
    checked = project.cli("check", "job.yaml", "--json")
    assert checked.code == 0 and "GraderMisfit" not in checked.out and "AnswersCutOff" not in checked.out


def test_names_that_look_like_something_else_stay_names(project):
    project.write("~rows/1e3.jsonl", jsonl(rows()))
    assert project.cli("init", project.models(), project.folder / "~rows/1e3.jsonl", "-f", "a.yaml").code == 0
    assert 'name: "1e3"' in (project.folder / "a.yaml").read_text()
    (project.folder / "jobs").mkdir()
    assert project.cli("init", project.models(), "jobs/../~rows/1e3.jsonl").code == 0
    assert load_manifest(project.folder / "job.yaml").spec.datasets[0].uri == "./~rows/1e3.jsonl"


def test_the_grader_reads_neither_reasoning_nor_a_turn_that_is_not_trained(project):
    expected = "<think>Is it\nred?</think>\nyes"
    asked = {"role": "user", "content": "red"}
    untrained = {"role": "assistant", "content": "the small bird sings loud", "weight": 0}
    turns = [asked, {"role": "assistant", "content": expected}, asked, untrained]
    project.write("rows.jsonl", jsonl([{"messages": turns}] * 12))
    assert project.cli("init", project.models(), "rows.jsonl").code == 0
    [grader] = load_manifest(project.folder / "job.yaml").spec.scoring.graders
    answers = ["<think>Surely.</think> yes", "yes", "<think>Is it\nred?</think>\nno"]
    assert grader.type == "exactMatch"
    assert grade(grader, [Case("red", answer, expected, {}) for answer in answers]) == [1, 1, 0]


def test_an_image_folder_is_trained_on_only_by_a_model_that_sees(project):
    for number in range(12):
        project.write(f"birds/{number}.png", saved(noise(32, 32, number)))
    project.write("birds/metadata.csv", table(["file_name", "text"], [(f"{n}.png", "red") for n in range(12)]))
    ran = project.cli("init", vision_model(project, "llava"), "birds")
    assert ran.code == 0 and 'the images from "file_name"' in ran.out and "warning" not in ran.log, ran.log
    assert project.cli("check", "job.yaml", "--json").status["data"]["images"] == 12
    assert project.cli("init", project.models(), "birds", "-f", "text.yaml").code == 0
    assert not load_manifest(project.folder / "text.yaml").spec.datasets[0].columns.images


def test_images_are_downloaded_only_with_the_flag(project):
    with web_server(lambda _: (200, {}, saved(noise(32, 32, 0)))) as address:
        project.write("web.jsonl", jsonl(row | {"image": f"{address}/a.png"} for row in rows(12)))
        refused = project.cli("init", vision_model(project, "llava"), "web.jsonl")
        assert refused.code == 2 and "images.fetch" in refused.log
        assert project.cli("init", vision_model(project, "llava"), "web.jsonl", "--download-images").code == 0
    assert load_manifest(project.folder / "job.yaml").spec.datasets[0].images.fetch
