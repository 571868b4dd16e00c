"""Versioned folders, and two jobs that publish to one place."""

import json
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hack.control_plane import eventually
from lorakeet import Reason
from lorakeet.manifest import load_manifest
from lorakeet_trainer.export.stage import export
from lorakeet_trainer.export.targets.record import RECORD
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.storage import lock
from lorakeet_trainer.storage.lock import LOCK, Lock, LockLost, locked
from lorakeet_trainer.storage.store import Store, StoreUnavailable
from tests.support.hub import files_of, hub
from tests.support.hub_uploads import WRITER, Uploads


def to(uri, **settings):
    return {"output": {"publish": [{"uri": str(uri)} | settings]}}


def served(folder):
    return {name: content for name, content in files_of(folder).items() if name != RECORD}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}


def test_each_run_gets_a_folder_that_never_changes(project):
    live = project.folder / "live"
    first = project.run(**to(live, versioned=True))
    version = live / first.status["runId"]
    assert first.status["exported"] == {"published": [str(version)]} and served(version) == files_of(first.adapter)
    written = stamps(version)
    second = project.run(lora={"rank": 2}, **to(live, versioned=True))
    assert served(live / second.status["runId"]) == files_of(second.adapter)

    (first.adapter / "README.md").write_text("Edited.")
    assert project.run(**to(live, versioned=True)).status["exported"] == first.status["exported"]
    refused = project.run(code=2, **to(live, versioned=True, content="merged", overwrite=True))
    assert "a version never changes" in refused.ready["message"]
    shutil.rmtree(first.adapter.parent)
    assert "VersionExists" in [
        warning["reason"] for warning in project.check(**to(live, versioned=True)).status["warnings"]
    ]
    assert stamps(version) == written

    (live / second.status["runId"] / "tokenizer.json").unlink()
    damaged = project.run(code=2, lora={"rank": 2}, **to(live, versioned=True))
    assert "(tokenizer.json)" in damaged.ready["message"]
    assert "run's own folder" in project.refusal("InvalidSpec", **to("out/", versioned=True))


def test_a_version_that_is_cut_short_is_finished_and_once_loadable_is_left_alone(project, monkeypatch):
    live = project.folder / "live"
    original = Store.write

    def run_until(fails):
        def write(store, path, content):
            if store.local and store.local.parent == live and fails(path, store.local):
                raise StoreUnavailable("down")
            original(store, path, content)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "write", write)
            return live / project.run(code=1, **to(live, versioned=True)).status["runId"]

    version = run_until(lambda path, _: path == "tokenizer.json")
    assert not (version / "adapter_config.json").exists()
    run_until(lambda path, folder: path == RECORD and (folder / "adapter_config.json").exists())
    loadable = {path: stamp for path, stamp in stamps(version).items() if path not in (version, version / RECORD)}
    ran = project.run(**to(live, versioned=True))
    assert loadable.items() <= stamps(version).items() and served(version) == files_of(ran.adapter)
    assert json.loads((version / RECORD).read_text())["runId"] == version.name


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)


class Rivals:
    """Two finished runs. The first one's export stands still inside one write, until `go` is set."""

    def __init__(self, project, monkeypatch, uri, stalls=lambda path, _: path.endswith(".safetensors")):
        self.runs = [project.run(lora={"rank": rank}, output={"uri": f"out-{rank}"}) for rank in (2, 4)]
        self.reporters = [Reporter(), Reporter()]
        self.stands, self.go = threading.Event(), threading.Event()
        self._project, self._uri = project, uri
        original = Store.write

        def write(store, path, content):
            if stalls(path, content) and not self.stands.is_set():
                self.stands.set()
                assert self.go.wait(60)
            original(store, path, content)

        monkeypatch.setattr(Store, "write", write)

    def start(self, pool, index):
        ran = self.runs[index]
        output = to(self._uri)["output"] | {"uri": str(ran.adapter.parent.parent)}
        spec = load_manifest(self._project.manifest(output=output)).spec
        scratch = self._project.folder / f"scratch-{index}"
        return pool.submit(export, spec, ran.status["runId"], self.reporters[index], scratch)

    def held(self):
        store = Store(self._uri, Reason.INVALID_SPEC)
        return {entry.path: store.read(entry.path) for entry in store.list() if entry.path != RECORD}


@pytest.mark.parametrize("where", ["folder", "s3"])
@pytest.mark.slow
def test_the_second_publisher_waits_for_as_long_as_the_first_lives(project, monkeypatch, quick_beats, request, where):
    rivals = Rivals(project, monkeypatch, request.getfixturevalue("s3") if where == "s3" else f"{project.folder}/live")
    with ThreadPoolExecutor() as pool:
        first = rivals.start(pool, 0)
        assert rivals.stands.wait(60)
        second = rivals.start(pool, 1)
        eventually(lambda: "waiting for another job" in (rivals.reporters[1].report.activity or ""))
        time.sleep(2)  # This is longer than a silent claim lasts.
        assert not second.done() and "adapter_config.json" not in rivals.held()
        rivals.go.set()
        first.result(), second.result()
    assert rivals.held() == files_of(rivals.runs[1].adapter)


@pytest.mark.slow
def test_a_publisher_that_was_taken_for_dead_leaves_no_loadable_mixture(project, monkeypatch, quick_beats):
    monkeypatch.setattr(Lock, "beat_until", lambda *_: None)
    rivals = Rivals(project, monkeypatch, f"{project.folder}/live")
    with ThreadPoolExecutor() as pool:
        first = rivals.start(pool, 0)
        assert rivals.stands.wait(60)
        rivals.start(pool, 1).result()
        assert rivals.held() == files_of(rivals.runs[1].adapter)
        rivals.go.set()
        with pytest.raises(LockLost):
            first.result()
        assert "adapter_config.json" not in rivals.held()
        rivals.start(pool, 0).result()
    assert rivals.held() == files_of(rivals.runs[0].adapter)


@pytest.mark.slow
def test_a_record_that_lands_late_holds_up_neither_job(project, monkeypatch, quick_beats):
    monkeypatch.setattr(Lock, "beat_until", lambda *_: None)
    live = project.write("live/LICENSE", "terms").parent
    rivals = Rivals(project, monkeypatch, str(live), lambda path, content: path == RECORD and b"job-" in content)
    with ThreadPoolExecutor() as pool:
        first = rivals.start(pool, 0)
        assert rivals.stands.wait(60)
        rivals.start(pool, 1).result()
        rivals.go.set()
        with pytest.raises(LockLost):
            first.result()
        assert rivals.held() == files_of(rivals.runs[1].adapter) | {"LICENSE": b"terms"}
        rivals.start(pool, 0).result()
    assert rivals.held() == files_of(rivals.runs[0].adapter) | {"LICENSE": b"terms"}


def test_the_claim_of_a_killed_attempt_does_not_hold_up_the_next_one(tmp_path):
    Lock(Store(str(tmp_path), Reason.INVALID_SPEC), "same").acquire(pytest.fail)
    with locked(str(tmp_path), None, "same", pytest.fail):
        assert (tmp_path / f"{LOCK}2").exists()
    assert not list(tmp_path.iterdir())


def test_no_two_writers_ever_hold_one_folder(tmp_path, quick_beats, monkeypatch):
    draw, inside, overlaps = random.Random(0), [], []
    Path(tmp_path, f"{LOCK}1").write_text("dead ")

    def slowed(original):
        return lambda *arguments: time.sleep(draw.choice([0, 0, 0, 0.01])) or original(*arguments)

    for name in ("create", "list", "read", "delete"):
        monkeypatch.setattr(Store, name, slowed(getattr(Store, name)))

    def write(number):
        with locked(str(tmp_path), None, f"work-{number}", lambda _: None):
            inside.append(number)
            time.sleep(0.005)
            overlaps.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(24)))
    assert overlaps == [1] * 24


def test_a_hub_repository_that_changes_meanwhile_gets_no_commit(project, monkeypatch):
    uploads = Uploads(repos := {})

    def intrude(request):
        if "/preupload/" in request.path and "other.txt" not in repos["org/bot"]["main"]:
            repos["org/bot"]["main"] = repos["org/bot"]["main"] | {"other.txt": b""}

    with hub(project.folder / "hub", repos, uploads=uploads, fault=intrude):
        monkeypatch.setenv("HF_TOKEN", WRITER)
        assert "got another commit" in project.run(code=1, **to("hf://org/bot")).ready["message"]
        assert not uploads.commits
        project.run(**to("hf://org/bot"))
    assert len(uploads.commits) == 1
