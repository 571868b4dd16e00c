"""Every file in a folder is read, named or refused, and Lorakeet's own are never data."""

import json
import logging
import random
import resource
import signal
from contextlib import contextmanager

import datasets
import pyarrow
import pytest

from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.encode import Tokens
from lorakeet_trainer.data.image_pack import ImagePack
from lorakeet_trainer.data.token_files import TokenWriter
from lorakeet_trainer.storage.store import Store
from tests.support.hub import hub
from tests.support.project import jsonl
from tests.support.reading import read, refusal, write


def named(*names):
    """Files whose one row is their own name."""
    rows = {name: jsonl([{"text": name}]).encode() for name in names}
    return {n: pyarrow.compress(row, "zstd", asbytes=True) if n.endswith(".zst") else row for n, row in rows.items()}


def card(*configs):
    return {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}


def test_every_data_file_is_read_and_a_dead_link_is_an_error(tmp_path):
    names = ["faq.jsonl", "license.jsonl", "more.jsonl.zst"]
    write(tmp_path, named(*names))
    (tmp_path / "gone.jsonl").symlink_to("nowhere")
    for uri in (tmp_path, tmp_path / "*.jsonl", tmp_path / "gone.jsonl"):
        assert "gone.jsonl is a link to nowhere, which does not exist" in refusal(uri)
    (tmp_path / "gone.jsonl").rename(tmp_path / "unmounted")
    assert read(tmp_path).texts == names and "1 (unmounted)" in read(tmp_path).warnings["FileIgnored"]


@pytest.mark.parametrize(
    ("data", "beside"),
    [
        ("a.jsonl", "a.jsonl.zst"),
        ("a.jsonl", "test.jsonl.zst"),
        ("a.jsonl", "raw.csv.zst"),
        ("a.jsonl", "notes.md"),
        ("a.jsonl", "source.xlsx"),
        ("a.jsonl", "more.jsonl.bak"),
        ("a.json", "license.json"),
        ("a.json", "config.json"),
        ("train.jsonl", "license.jsonl"),
    ],
)
def test_a_file_that_may_not_be_data_is_named_and_a_glob_settles_it(tmp_path, data, beside):
    found = read(write(tmp_path, named(data, beside)))
    assert found.texts == [data] and f"1 ({beside})" in found.warnings["FileIgnored"]
    assert not read(tmp_path / f"[{data[0]}]{data[1:]}").warnings


def test_usual_companions_and_other_splits_are_only_logged(tmp_path, caplog):
    others = ["README.md", "LICENSE", "license.txt", ".gitattributes", "__pycache__/a.jsonl", "_SUCCESS", "test.jsonl"]
    with caplog.at_level(logging.INFO, "lorakeet_trainer"):
        found = read(write(tmp_path, named("train.jsonl", *others)))
    assert found.texts == ["train.jsonl"] and not found.warnings
    assert all(name in caplog.text for name in others)


def test_one_warning_counts_all_files_and_the_log_has_every_name(tmp_path, caplog):
    archives = [f"archive-{number}.zip" for number in range(300)]
    with caplog.at_level(logging.INFO, "lorakeet_trainer"):
        warning = read(write(tmp_path, named("a.jsonl", "z.md", *archives))).warnings["FileIgnored"]
    shown = warning.count(".zip") + 1
    assert "301 (z.md, archive-0.zip" in warning and f"and {301 - shown} more" in warning and len(warning) > 970
    assert all(name in caplog.text for name in archives)


def test_a_glob_names_what_it_nearly_matches(tmp_path):
    write(tmp_path, named("a.jsonl", "B.JSONL", "c.jsonl.zst", "d.jsonl/part", "README.md"))
    write(tmp_path, {"e.csv": "text\ne.csv\n"})
    found = read(tmp_path / "*.jsonl")
    assert found.texts == ["a.jsonl"] and "3 (B.JSONL, c.jsonl.zst, d.jsonl/part)" in found.warnings["FileIgnored"]
    assert read(tmp_path / "*").texts == ["B.JSONL", "a.jsonl", "c.jsonl.zst", "e.csv"]


def test_columns_in_the_names_of_folders_are_named(tmp_path):
    write(tmp_path, named("split=train/label=ham/a.jsonl", "split=train/label=spam/a.jsonl"))
    assert "1 (label)" in read(tmp_path).warnings["PartitionIgnored"]
    assert len((found := read(tmp_path / "**/*.jsonl")).rows) == 2 and not found.warnings


def test_a_folder_of_documents(tmp_path):
    pages = {"dev/setup.md": "# Set-up\n\nOne.\n", "license.md": "MIT", "testing.md": "\ufeffa\r\nb", "README.md": "hi"}
    found = read(write(tmp_path, pages))
    assert found.texts == ["# Set-up\n\nOne.\n", "a\nb"] and "1 (license.md)" in found.warnings["FileIgnored"]
    assert len(read(tmp_path / "**/*.md").rows) == 4
    write(tmp_path, {"z.txt": "c\n\nd\n"})
    assert read(tmp_path).texts == ["c", "d"] and "testing.md" in read(tmp_path).warnings["FileIgnored"]
    assert read(tmp_path, format="document").texts == ["# Set-up\n\nOne.\n", "a\nb", "c\n\nd\n"]
    write(tmp_path / "split", {"train/a.md": "a", "test/b.md": "b"})
    assert read(tmp_path / "split").texts == ["a"] and read(tmp_path / "split", split="test").texts == ["b"]
    write(tmp_path, {"wide.md": "hello".encode("utf-16-le")})
    assert "save the file as UTF-8" in refusal(tmp_path / "wide.md")


def test_a_job_that_writes_into_its_data_folder_is_reused(project):
    project.write("data/rows.jsonl", (project.folder / "rows.jsonl").read_bytes())
    output = {"uri": "data/out", "publish": [{"uri": "data/served"}, {"uri": "data"}]}
    spec = {"data": {"uri": "data"}, "training": {"maxSteps": 1}}
    first = project.run(**spec, output=output)
    assert project.check(**spec, output=output).status["adapter"] == first.status["adapter"]
    # Another job, with an output of its own, reads the same folder.
    for uri in ("data", "data/**/*.json*"):
        found = read(project.folder / uri)
        assert found.rows == read(project.folder / "rows.jsonl").rows and not found.warnings


def test_the_users_files_in_an_output_folder(tmp_path):
    write(tmp_path, named("a.jsonl", "out/old.jsonl", "out/latest.json", "out/job-0123abcd/tokens/plan.json"))
    write(tmp_path, {"lorakeet-published.json": "[]"})
    output = {"uri": str(tmp_path / "out")}
    found = read(tmp_path, output)
    assert found.texts == ["a.jsonl"] and "1 (out/old.jsonl)" in found.warnings["FileIgnored"]
    assert read(tmp_path / "out", output).texts == read(tmp_path / "o*/*", output).texts == ["out/old.jsonl"]


@pytest.mark.slow
def test_an_object_store_is_accounted_for_in_the_same_way(s3):
    files = named("a.jsonl", "b.jsonl.zst", "c.bin", "out/x.jsonl", "other/job-0123abcd/attempts/1")
    for name, content in (files | named("other/job-0123abcd/metrics.jsonl")).items():
        Store(s3, Reason.INVALID_DATASET).write(name, content)
    found = read(s3, {"uri": f"{s3}/out/"})
    assert found.texts == ["a.jsonl", "b.jsonl.zst"] and "2 (out/x.jsonl, c.bin)" in found.warnings["FileIgnored"]


SHARD = "data/{}-00000-of-00001.jsonl".format


# These are the files, in order, that version 0.1.0 read. A change would give such a job a new run.
@pytest.mark.parametrize(
    ("names", "split", "others"),
    [
        (["B.jsonl", "a-b.jsonl", "a/b.jsonl", "constraint.jsonl"], None, []),
        (["Train.jsonl"], None, ["Test.jsonl"]),
        (["split=train/a.jsonl"], None, ["split=test/a.jsonl"]),
        (["train/a.jsonl", "train_more.jsonl", "training 2.jsonl"], None, ["test.jsonl"]),
        (["test.jsonl"], "test", ["train/a.jsonl"]),
        ([SHARD("train"), "train.jsonl"], None, [SHARD("test")]),
        ([SHARD("dev")], "validation", [SHARD("train")]),
        (["dev.jsonl"], "dev", ["train.jsonl", "valid.jsonl"]),
        (["hard_1.jsonl"], "hard", ["train.jsonl"]),
        ([SHARD("part")], None, []),
    ],
)
def test_layouts_that_the_library_would_cut_short_or_mix(tmp_path, names, split, others):
    found = read(write(tmp_path, named(*names, *others)), split=split)
    assert found.texts == names and not found.warnings


def test_splits_with_a_common_word_are_joined_with_a_warning(tmp_path):
    found = read(write(tmp_path, named(SHARD("train"), SHARD("train_sft"))))
    assert len(found.rows) == 2 and "train, train_sft are all read" in found.warnings["SplitsJoined"]
    assert read(tmp_path, split="train_sft").texts == [SHARD("train_sft")]


@pytest.mark.parametrize(
    ("files", "subset", "ignored"),
    [
        (named(SHARD("train"), SHARD("test"), SHARD("unsupervised"), SHARD("train_eval")), None, None),
        (named("z.jsonl", "a.jsonl", "b.jsonl") | card({"config_name": "x", "data_files": ["z*", "a*"]}), None, "b."),
        (named("d/a.jsonl", "d/config.json") | card({"config_name": "x", "data_files": "d/*"}), None, "d/config.json"),
        (named("d/a.jsonl", "d/a.log") | card({"config_name": "x", "data_files": "./d/**"}), "x", "d/a.log"),
        (named(".d/a.jsonl") | card({"config_name": "x", "data_files": ".d/a.jsonl"}), None, None),
        (
            named("a/1.jsonl", "b/1.jsonl", "c/1.jsonl")
            | card({"config_name": "a", "data_dir": "a"}, {"config_name": "default", "data_files": "b/*"}),
            "a",
            "1 (c/1.jsonl)",
        ),
        (
            named("a.jsonl", "b.jsonl") | {".huggingface.yaml": b"configs: [{config_name: x, data_files: b.jsonl}]"},
            None,
            "1 (a.jsonl)",
        ),
        (
            {"a.json": b'{"rows": [{"text": "a"}]}'}
            | card({"config_name": "x", "data_files": "a.json", "field": "rows"}),
            None,
            None,
        ),
        ({"a.txt": b"a\nb"} | card({"config_name": "x", "data_files": "a.txt", "sample_by": "document"}), None, None),
    ],
)
def test_the_rows_are_those_of_load_dataset(tmp_path, files, subset, ignored):
    folder = write(tmp_path / "set", files)
    expected = datasets.load_dataset(str(folder), subset, split="train", cache_dir=tmp_path / "cache")
    with hub(tmp_path / "hub", {"org/set": {"main": files}}):
        for found in (read(folder, subset=subset), read("hf://org/set", subset=subset)):
            assert found.texts == list(expected["text"])
            assert ignored in found.warnings["FileIgnored"] if ignored else not found.warnings


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"data_files": ["a.jsonl", "lost.jsonl"]}, "lists lost.jsonl, which matches no file"),
        ({"data_files": "../outside.jsonl"}, "matches no file"),
        ({"data_files": "{outside}"}, "matches no file"),
        ({"data_files": "*::file://{outside}"}, "matches no file"),
        ({"data_files": [{"split": "train"}]}, "are not valid"),
        ({"data_files": 3}, "are not valid"),
    ],
)
def test_a_card_that_names_what_the_folder_lacks(tmp_path, config, cause):
    outside = write(tmp_path, named("outside.jsonl")) / "outside.jsonl"
    config = json.loads(json.dumps(config).replace("{outside}", str(outside)))
    folder = write(tmp_path / "set", named("a.jsonl") | card(config))
    assert cause in refusal(folder) and read(folder / "*.jsonl").texts == ["a.jsonl"]


def test_a_cards_setting_that_is_not_applied_is_named(tmp_path):
    write(tmp_path, {"a.csv": "text\na\n"} | card({"data_files": "a.csv", "skiprows": 2}))
    assert "sets skiprows" in read(tmp_path).warnings["CardSettingIgnored"]


def test_an_added_file_is_used_named_or_refused(tmp_path):
    valid = [
        named("a.jsonl", "sub/b.jsonl"),
        named("train.jsonl", "test.jsonl"),
        named("train/a.jsonl", "test/a.jsonl"),
        named(SHARD("train"), SHARD("test")),
        named("d/a.jsonl") | card({"config_name": "x", "data_files": "d/*.json*"}),
        {"a.md": b"a"},
    ]
    folders = ["", "", "d/", "data/", "train/", "new é/"]
    stems = ["more", "MORE", "license", "config", "train_2", "state", "latest", "instruction", "x [1]", "metadata"]
    endings = [".jsonl", ".jsonl", ".json", ".jsonl.zst", ".jsonl.bak", ".csv", ".md", ".zip", ".eval", "#1"]
    draw = random.Random(0).choice
    outcomes = set()
    for case in range(100):
        name = draw(folders) + draw(stems) + draw(endings)
        folder = write(tmp_path / str(case), draw(valid) | named(name))
        try:
            found = read(folder)
        except Failure as failure:
            assert any(cause in failure.message for cause in (name, "several formats", "named by split"))
            outcomes.add("refused")
            continue
        used = any(json.dumps(name)[1:-1] in text or text == name for text in found.texts)
        assert used or name in found.warnings.get("FileIgnored", "") or name.endswith("license.md"), name
        outcomes.add("used" if used else "named")
    assert outcomes == {"used", "named", "refused"}


@contextmanager
def files_of_at_most(size):
    """The system refuses a write past this size as it does on a full disk, after taking the part that fits."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("tokens", [300, 30_000])
def test_tokens_that_do_not_fit_on_the_scratch_disk(tmp_path, tokens):
    writer = TokenWriter(tmp_path, "train", ImagePack(tmp_path))
    writer.add(Tokens([1] * tokens, bytearray([1]) * tokens))
    with pytest.raises(Failure, match=r"scratch disk is full.*TMPDIR"), files_of_at_most(4 * tokens - 4):
        writer.flush()


def test_a_download_that_does_not_fit_on_the_scratch_disk(tmp_path, s3):
    content = jsonl([{"text": "a"}] * 100_000).encode()
    Store(s3, Reason.INVALID_DATASET).write("a.jsonl", content)
    with hub(tmp_path, {"org/set": {"main": {"a.jsonl": content}}}):
        for uri in (s3, "hf://org/set"):
            with pytest.raises(Failure, match="scratch disk is full"), files_of_at_most(len(content) - 14):
                read(f"{uri}/a.jsonl")
