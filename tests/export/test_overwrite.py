"""Publishing replaces only what Lorakeet wrote, unless `overwrite` allows more, and never a file of an input."""

import shutil

import pytest

from lorakeet import Reason
from lorakeet_trainer import check as check_stage
from lorakeet_trainer.export.targets import record
from lorakeet_trainer.storage.store import Store
from tests.support.hub import files_of, hub
from tests.support.hub_uploads import WRITER, Uploads
from tests.support.models import CHATML, make_tokenizer
from tests.support.project import assert_merged

WEIGHTS = "adapter_model.safetensors"


def to(uri, content="adapter", **options):
    return {"output": {"publish": [{"uri": str(uri), "content": content, **options}]}}


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow), "hub"])
def target(request, project, monkeypatch):
    """Yields a target's URI, a function that puts a file there, and one that returns all of its files."""
    if request.param == "hub":
        repos = {"org/bot": {"main": {}}}
        with hub(project.folder / "hub", repos, uploads=Uploads(repos)):
            monkeypatch.setenv("HF_TOKEN", WRITER)
            yield (
                "hf://org/bot",
                lambda name, content: repos["org/bot"]["main"].update({name: content}),
                lambda: dict(repos["org/bot"]["main"]),
            )
    else:
        root = request.getfixturevalue("s3") if request.param == "s3" else project.folder
        store = Store(f"{root}/live", Reason.INVALID_SPEC)
        yield store.uri, store.write, lambda: {entry.path: store.read(entry.path) for entry in store.list()}


def test_a_foreign_file_is_refused_in_the_check_and_at_the_write_until_overwrite(project, target, monkeypatch):
    uri, put, files = target
    base = shutil.copytree(project.models(), project.folder / "base")
    make_tokenizer({"default": CHATML, "tool_use": CHATML}).save_pretrained(base)
    theirs = {WEIGHTS: b"theirs", "additional_chat_templates/tool_use.jinja": b"theirs", "LICENSE": b"terms"}
    for name, content in theirs.items():
        put(name, content)
    message = project.refusal("OutputNotWritable", base=base, **to(uri))
    assert WEIGHTS in message and "tool_use" in message and "LICENSE" not in message and "overwrite: true" in message
    with monkeypatch.context() as patch:
        patch.setattr(check_stage, "check_publishing", lambda *_: None)  # The files come after the check.
        assert project.run(code=2, base=base, **to(uri)).ready["message"] == message
    assert files() == theirs
    ran = project.run(base=base, **to(uri, overwrite=True))
    assert files()[WEIGHTS] == (ran.adapter / WEIGHTS).read_bytes() and files()["LICENSE"] == b"terms"
    project.run(lora={"rank": 2}, **to(uri))
    assert "additional_chat_templates/tool_use.jinja" not in files()


@pytest.mark.parametrize("target", ["folder", pytest.param("hub", marks=pytest.mark.slow)], indirect=True)
def test_a_published_file_that_somebody_replaced_is_no_longer_lorakeets(project, target, monkeypatch):
    uri, put, files = target
    project.run(**to(uri))
    put("README.md", b"our card")
    put(WEIGHTS, same_size := files()[WEIGHTS][:-4] + b"ours")
    assert WEIGHTS in project.refusal("OutputNotWritable", **to(uri))
    monkeypatch.setattr(record, "_QUICK_BYTES", 0)  # A large file is read only before it is replaced or removed.
    assert WEIGHTS in project.run(code=2, training={"seed": 1}, **to(uri)).ready["message"]
    project.run(**to(uri, "merged"))
    assert "adapter_config.json" not in files() and (files()[WEIGHTS], files()["README.md"]) == (same_size, b"our card")


def test_overwrite_replaces_another_model_that_loaders_would_take_instead(project):
    live = shutil.copytree(project.models("qwen3"), project.folder / "live")
    project.write("live/adapter_config.json", "{}")
    assert "config.json" in project.refusal("OutputNotWritable", **to(live, "merged"))
    assert_merged(live, project.models(), project.run(**to(live, "merged", overwrite=True)).adapter)


@pytest.mark.parametrize("link", ["folder", "file", "from the base", "templates"])
def test_the_base_model_is_not_replaced_through_a_link(project, link):
    base = shutil.copytree(project.models(), project.folder / "base")
    make_tokenizer({"default": CHATML, "tool_use": CHATML}).save_pretrained(base)
    live = project.folder / "live"
    if link == "folder":
        live.symlink_to(base)
    else:
        live.mkdir()
        name = "additional_chat_templates" if link == "templates" else "model.safetensors"
        if link == "from the base":
            (base / name).rename(live / name)
            (base / name).symlink_to(live / name)
        else:
            (live / name).symlink_to(base / name)
    before = {path: path.read_bytes() for path in base.rglob("*.*")}
    ran = project.run(code=2, base=base, **to(live, "merged", overwrite=True))
    assert ran.ready["reason"] == "InvalidSpec" and "publish elsewhere" in ran.ready["message"]
    assert {path: path.read_bytes() for path in base.rglob("*.*")} == before and "step 1/" not in ran.log


def test_the_starting_adapter_the_data_and_the_run_itself_are_not_replaced(project):
    first = project.run(**to("live"))
    shutil.copytree(first.adapter, project.folder / "theirs")
    theirs = to("theirs", overwrite=True) | {"lora": {"initFrom": {"uri": "./theirs/"}}}
    assert "lora.initFrom" in project.refusal("InvalidSpec", **theirs)
    assert "the run's own" in project.refusal("InvalidSpec", **to(first.adapter, overwrite=True))
    project.write("data/config.json", (project.folder / "rows.jsonl").read_text())
    spec = to("data", "merged", overwrite=True) | {"data": {"uri": "data/config.json"}}
    assert "a file of the input" in project.refusal("InvalidSpec", **spec)


def test_a_job_may_continue_from_the_adapter_that_it_published(project):
    first = project.run(**to("live"))
    second = project.run(lora={"initFrom": {"uri": "./live/"}}, **to("live"))
    assert "running this job again trains again" in second.log
    assert files_of(project.folder / "live")[WEIGHTS] == files_of(second.adapter)[WEIGHTS]
    assert files_of(first.adapter)[WEIGHTS] != files_of(second.adapter)[WEIGHTS]


def test_the_cached_copy_of_a_hub_model_is_not_replaced(project):
    with hub(project.folder / "hub", {"org/tiny": {"main": files_of(project.models())}}):
        project.check(base="hf://org/tiny")
        (cached,) = project.folder.glob("hub/*/snapshots/*")
        assert "is cached" in project.refusal("InvalidSpec", base="hf://org/tiny", **to(cached, overwrite=True))


def test_one_place_cannot_take_both_contents(project):
    (project.folder / "link").symlink_to("live")
    targets = [{"uri": "live"}, {"uri": "link", "content": "merged"}]
    assert "one place twice" in project.refusal("InvalidSpec", output={"publish": targets})


def test_the_output_does_not_replace_a_latest_json_of_somebody_elses(project):
    data = project.write("out/latest.json", (project.folder / "rows.jsonl").read_text())
    ran = project.run(code=2, data={"uri": "out/latest.json"})
    assert "is not Lorakeet's" in ran.ready["message"] and data.read_text().startswith('{"prompt"')
    assert project.run(data={"uri": "out/latest.json"}, output={"uri": "other"}).ready["reason"] == "Trained"
