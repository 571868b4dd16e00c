import errno
import gzip
import os
import shutil
import tempfile
from datetime import timedelta
from functools import partial

import datasets
import huggingface_hub
import pytest

from hack.control_plane import write_credentials
from lorakeet import Reason
from lorakeet.data import Dataset
from lorakeet_trainer.data import sources
from lorakeet_trainer.storage.hub_data import HubData
from lorakeet_trainer.storage.store import Store, StoreUnavailable
from tests.support.hub import hub
from tests.support.pictures import asking, parse, png
from tests.support.project import jsonl
from tests.support.servers import forward, web_server


def named(*names):
    """Files whose one row is their own name."""
    return {name: jsonl([{"text": name}]).encode() for name in names}


def read(project, **data):
    return [text.removeprefix("<s>⟦").removesuffix("</s>⟧") for text in project.texts(data=data)]


@pytest.fixture(params=["path", "s3"])
def folder(request, project):
    """Stores files, and returns the URI of their folder."""
    uri = request.getfixturevalue("s3") if request.param == "s3" else str(project.folder / "my data é")

    def store(files):
        for name, content in files.items():
            Store(uri, Reason.INVALID_DATASET).write(name, content)
        return uri

    return store


def test_files_folders_and_globs(project, folder):
    uri = folder(
        named("a.jsonl", "b [1] 5%.jsonl", "sub/c.jsonl", ".hidden.jsonl")
        | {"README.md": b"---\nconfigs: 3\n---\ncaf\xe9"}
    )
    assert read(project, uri=f"{uri}/b [1] 5%.jsonl") == ["b [1] 5%.jsonl"]
    assert read(project, uri=uri) == read(project, uri=f"{uri}/") == ["a.jsonl", "b [1] 5%.jsonl", "sub/c.jsonl"]
    assert read(project, uri=f"{uri}/*.jsonl") == ["a.jsonl", "b [1] 5%.jsonl"]
    assert read(project, uri=f"{uri}/**/[ac].jsonl") == ["a.jsonl", "sub/c.jsonl"]
    assert read(project, uri=uri, subset="sub") == ["sub/c.jsonl"]
    assert read(project, uri=uri, limit=1) == ["a.jsonl"]
    assert "no file matches" in project.refusal("InvalidDataset", data={"uri": f"{uri}/*.csv"})
    assert "no file or folder at" in project.refusal("InvalidDataset", data={"uri": f"{uri}/A.jsonl"})
    assert "remove them here" in project.refusal("InvalidDataset", data={"uri": f"{uri}/a.jsonl", "split": "test"})


def test_images_in_a_bucket(s3, s3_server, monkeypatch):
    inside = ["../pics/a [1] 5%.png", "..\\pics\\a [1] 5%.png", f"{s3}/pics/a [1] 5%.png"]
    rows = jsonl(asking(*inside, "2.png", "../../../1.png", "/1.png", "s3://test-other/1.png"))
    store = Store(s3, Reason.INVALID_DATASET)
    store.write("data/rows.jsonl", rows.encode())
    store.write("pics/a [1] 5%.png", png(1))
    shown = parse(f"{s3}/data").shown
    assert shown[:3] == ["[1]q|a"] * 3 and "'2.png': there is no such image" in shown[3]
    assert all("is outside s3://test;" in row for row in shown[4:])
    with web_server(lambda asked: (503, {}, b"") if ".png" in asked.path else forward(asked, s3_server)) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        monkeypatch.setattr(sources, "Store", partial(Store, patience=timedelta(seconds=0.2)))
        with pytest.raises(StoreUnavailable):
            parse(f"{s3}/data", onInvalid="skip")


def test_save_to_disk(project, folder):
    splits = {name: datasets.Dataset.from_dict({"text": [f"{name} 1", f"{name} 2"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(saved := project.folder / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(saved).map(lambda row: {"text": "cached"})  # leaves cache files beside the data
    uri = folder({str(path.relative_to(saved)): path for path in saved.rglob("*") if path.is_file()})
    assert read(project, uri=uri) == ["train 1", "train 2"]
    assert read(project, uri=uri, split="test") == read(project, uri=f"{uri}/test") == ["test 1", "test 2"]
    assert "one of: train, test" in project.refusal("InvalidDataset", data={"uri": uri, "split": "dev"})


CARD = b"""---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: "x/a-*"}
  - {split: test, path: [x/b.jsonl]}
- config_name: more
  data_dir: y
---
"""


@pytest.mark.parametrize(
    ("files", "subset"),
    [
        (named("train.jsonl", "test.jsonl"), None),
        (
            named(
                "data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"
            ),
            None,
        ),
        (named("train/latest.jsonl", "test/a.jsonl", "dev/a.jsonl"), None),
        (named("x/a-1.jsonl", "x/a-2.jsonl", "x/b.jsonl", "y/train.jsonl", "y/test.jsonl") | {"README.md": CARD}, None),
        (named("x/a-1.jsonl", "x/b.jsonl", "y/train.jsonl", "y/test.jsonl") | {"README.md": CARD}, "more"),
    ],
)
def test_splits_are_those_that_the_datasets_library_finds(project, tmp_path, files, subset):
    for name, content in files.items():
        project.write(f"set/{name}", content)
    expected = datasets.load_dataset(str(project.folder / "set"), subset, cache_dir=tmp_path / "cache")
    with hub(tmp_path / "hub", {"org/set": {"main": files}}):
        for uri in ("set", "hf://org/set", "hf://datasets/org/set"):
            assert read(project, uri=uri, subset=subset) == list(expected["train"]["text"])
            assert read(project, uri=uri, subset=subset, split="test") == list(expected["test"]["text"])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train.jsonl", "extra.jsonl"], "extra.jsonl is not in exactly one"),
        (["test.jsonl"], "no split 'train'"),
        (["a.jsonl", "a.csv"], "several formats"),
    ],
)
def test_an_ambiguous_folder_is_refused(project, names, cause):
    for name, content in named(*names).items():
        project.write(f"set/{name}", content)
    assert cause in project.refusal("InvalidDataset", data={"uri": "set"})


def test_hub_revisions_and_paths(project, tmp_path):
    with hub(tmp_path / "hub", {"org/set": {"main": named("a.jsonl", "d/b.jsonl"), "v1": named("old.jsonl")}}):
        assert read(project, uri="hf://org/set", revision="v1") == ["old.jsonl"]
        for path in ("d", "d/b.jsonl", "d/*.jsonl"):
            assert read(project, uri=f"hf://org/set/{path}") == ["d/b.jsonl"]
        assert "the Hub has no hf://org/typo" in project.refusal("InvalidDataset", data={"uri": "hf://org/typo"})


def test_https_with_a_presigned_query_that_is_never_shown_or_stored(project, tmp_path, monkeypatch):
    write_credentials(tmp_path, "127.0.0.1", 0)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.crt"))
    monkeypatch.setattr("urllib.request._opener", None)
    pages = {
        "/a.jsonl.gz?sig=hush": (200, {}, gzip.compress(named("a")["a"])),
        "/page.csv": (200, {"Content-Type": "text/html"}, b"<html>"),
    }
    with web_server(lambda request: pages.get(request.path, (403, {}, b"")), tmp_path) as address:
        ran = project.run(data={"uri": f"{address}/a.jsonl.gz?sig=hush"})
        stored = b"".join(path.read_bytes() for path in (project.folder / "out").rglob("*") if path.is_file())
        assert ran.status["data"]["examples"] == 1 and "hush" not in ran.log and b"hush" not in stored
        assert "expired" in (message := project.refusal("AccessDenied", data={"uri": f"{address}/b.csv?sig=hush"}))
        assert "hush" not in message
        assert "is a web page" in project.refusal("InvalidDataset", data={"uri": f"{address}/page.csv"})


def test_several_data_sets_keep_their_own_settings(project):
    project.write("a.txt", "red\nblue\n")
    project.write("b.csv", "q,a\nseed, tree\n")
    both = [
        {"uri": "a.txt", "limit": 1},
        {"uri": "b.csv", "columns": {"prompt": "q", "completion": "a"}, "chat": "never"},
    ]
    assert project.texts(datasets=both) == ["<s>⟦red</s>⟧", "<s>seed⟦ tree</s>⟧"]


SPLITS = {
    "README.md": CARD,
    "x/a-1.jsonl": jsonl([{"text": "red seed"}] * 3).encode(),
    "x/a-2.jsonl": jsonl([{"text": "blue tree"}] * 3).encode(),
} | named("x/b.jsonl", "y/train.jsonl")


@pytest.mark.parametrize("revision", [None, "v1"])
@pytest.mark.parametrize("filler", ["lorakeet", "hf download"])
def test_a_cached_data_set_gives_the_same_run_offline(project, tmp_path, monkeypatch, filler, revision):
    data, asked = {"uri": "hf://org/set", "revision": revision}, []
    with hub(tmp_path / "hub", {"org/set": {revision or "main": SPLITS}}, fault=asked.append):
        run_id = project.check(data=data).status["runId"]
        if filler == "hf download":
            shutil.rmtree(tmp_path / "hub")
            huggingface_hub.snapshot_download("org/set", repo_type="dataset", revision=revision)
        assert not huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        asked.clear()
        assert project.check(data=data).status["runId"] == run_id and not asked
        assert "--repo-type dataset" in project.refusal("InvalidDataset", data=data | {"revision": "v2"})
        next(tmp_path.glob("hub/*/snapshots/*/x/a-2.jsonl")).unlink()
        assert "x/a-2.jsonl of hf://org/set is not at hand" in project.refusal("InvalidDataset", data=data)


def test_a_cache_without_a_listing_is_read_offline_with_a_warning(tmp_path, monkeypatch, caplog):
    with hub(tmp_path / "hub", {"org/set": {"main": SPLITS}}):
        huggingface_hub.hf_hub_download("org/set", "x/b.jsonl", repo_type="dataset")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert HubData(Dataset(uri="hf://org/set"), "org/set").files == ["x/b.jsonl"]
    assert "taken to be all" in caplog.text


@pytest.mark.parametrize("cache", ["on the scratch volume", "read-only", "no folder"])
def test_a_data_set_does_without_a_cache_that_cannot_keep_it(tmp_path, monkeypatch, cache):
    def refuse(path, *arguments, makedirs=os.makedirs, **options):
        if "datasets--" in str(path):
            raise OSError(errno.EROFS, "Read-only file system")
        makedirs(path, *arguments, **options)

    if cache == "read-only":  # Root may write to any folder, whatever its mode.
        monkeypatch.setattr(os, "makedirs", refuse)
    elif cache == "no folder":
        (tmp_path / "huggingface").touch()
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with hub(tmp_path / "huggingface/hub", {"org/set": {"main": SPLITS}}):
        path = HubData(Dataset(uri="hf://org/set"), "org/set").fetch("x/b.jsonl", tmp_path / "scratch")
    assert list(tmp_path.rglob("b.jsonl")) == [path] == [tmp_path / "scratch/x/b.jsonl"]
