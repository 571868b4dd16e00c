import json
import shutil

import pytest

from lorakeet import Reason
from lorakeet_trainer.export.formats import shards
from lorakeet_trainer.export.targets.record import RECORD
from lorakeet_trainer.storage.store import Store, StoreUnavailable
from tests.support.hub import files_of, hub
from tests.support.hub_uploads import READER, WRITER, Uploads
from tests.support.project import assert_merged


def to(uri, content="adapter"):
    return {"output": {"publish": [{"uri": str(uri), "content": content}]}}


def without(files, *names):
    return {name: content for name, content in files.items() if name not in (RECORD, *names)}


@pytest.fixture
def changes(monkeypatch):
    """Records each write and delete in a folder called `live`. The one numbered `fatal` fails."""

    class Changes(list):
        fatal = None

    seen = Changes()

    def spy(name):
        original = getattr(Store, name)

        def spying(store, path, *rest):
            if store.uri.endswith("/live") and not path.startswith("."):
                if len(seen) == seen.fatal:
                    raise StoreUnavailable("down")
                seen.append((name, path))
            return original(store, path, *rest)

        monkeypatch.setattr(Store, name, spying)

    spy("write")
    spy("delete")
    return seen


def test_the_configuration_goes_first_and_comes_last_and_a_repeat_writes_nothing(project, s3, changes):
    ran = project.run(**to(f"{s3}/live"))
    store = Store(f"{s3}/live", Reason.INVALID_SPEC)
    assert without({entry.path: store.read(entry.path) for entry in store.list()}) == files_of(ran.adapter)
    assert ran.status["exported"] == {"published": [f"{s3}/live"]}
    changes.clear()
    project.run(**to(f"{s3}/live"))
    assert changes == []
    project.run(lora={"rank": 2}, **to(f"{s3}/live"))
    visible = [change for change in changes if change[1] != RECORD]
    assert visible[0] == ("delete", "adapter_config.json") and visible[-1] == ("write", "adapter_config.json")
    assert ("write", "adapter_model.safetensors") in visible and ("write", "tokenizer.json") not in visible


def test_only_its_own_stale_files_are_removed(project, monkeypatch):
    foreign = {"README.md": b"our card", "LICENSE": b"terms", "model-notes.safetensors": b"x"}
    for name, content in foreign.items():
        live = project.write(f"live/{name}", content).parent
    project.run(**to(live))
    with monkeypatch.context() as patch:
        patch.setattr(shards, "MERGED_SHARD_BYTES", 70_000)
        project.run(**to(live, "merged"))
    assert (live / "model-00002.safetensors").exists() and not (live / "adapter_config.json").exists()
    ran = project.run(lora={"rank": 2}, **to(live, "merged"))
    assert without(files_of(live)) == files_of(ran.merged) | foreign
    assert_merged(live, project.models(), ran.adapter)


def test_a_failure_at_any_point_leaves_no_loadable_mixture_and_is_mended(project, changes):
    live = project.folder / "live"
    saved = project.folder / "saved"
    old = files_of(project.run(**to(live)).adapter)
    shutil.copytree(live, saved)
    changes.clear()
    new = files_of(project.run(**to(live, "merged")).merged)
    for fatal in range(len(changes)):
        shutil.rmtree(live)
        shutil.copytree(saved, live)
        changes.clear()
        changes.fatal = fatal
        project.run(code=1, **to(live, "merged"))
        left = without(files_of(live))
        assert left in (old, new) or not left.keys() & {"config.json", "adapter_config.json"}
        changes.fatal = None
        project.run(**to(live, ["adapter", "merged"][fatal % 2]))
        assert without(files_of(live)) == [old, new][fatal % 2]


def test_places_that_would_do_harm_are_refused(project):
    assert "names the base model" in project.refusal("InvalidSpec", **to(f"{project.models()}/", "merged"))
    assert "not a folder" in project.refusal("OutputNotWritable", **to("rows.jsonl/live"))
    live = project.write("live/adapter_config.json", "{}").parent
    assert "did not write" in project.refusal("OutputNotWritable", **to(live, "merged"))
    assert files_of(live) == {"adapter_config.json": b"{}"}


def test_the_hub_gets_a_private_repository_and_one_commit_for_each_change(project, monkeypatch):
    uploads = Uploads(repos := {})
    with hub(project.folder / "hub", repos, uploads=uploads):
        monkeypatch.setenv("HF_TOKEN", WRITER)
        first = project.run(**to("hf://org/bot"))
        project.run(**to("hf://org/bot"))
        second = project.run(**to("hf://org/bot", "merged"))
    (created,) = uploads.created
    assert created.get("visibility") == "private" or created["private"]
    assert [without(files, ".gitattributes") for files in uploads.commits] == [
        files_of(first.adapter),
        files_of(second.merged),
    ]
    assert json.loads(repos["org/bot"]["main"][RECORD])["runId"] == first.status["runId"]
    assert WRITER not in first.log + second.log and ".gitattributes" in repos["org/bot"]["main"]


@pytest.mark.parametrize("token", [READER, "hf_revoked", ""])
def test_a_token_that_cannot_publish_fails_the_check(project, token):
    with hub(project.folder / "hub", {}, uploads=Uploads({})), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", token)
        assert "HF_TOKEN" in project.check(code=2, **to("hf://org/bot")).ready["message"]
