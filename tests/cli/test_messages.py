"""A mistake in a manifest is refused with its fix, and following the fix works."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet import Failure, load_manifest
from lorakeet.reports import Report, Task
from lorakeet.uris import hub_hint
from lorakeet_trainer import pod
from tests.support.hub import files_of, hub
from tests.support.models import rows
from tests.support.project import jsonl
from tests.support.simulation import Simulation

MANIFEST = """apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata: {name: job}
spec:
  model: {uri: "hf://a/b"}
  output: {uri: out}
  training:
    batchSize: 8
  datasets:
  - uri: rows.jsonl
    where: score > 3
    template:
      completion: answer
      prompt: question
"""
LAUGHS = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(40)) + "]"
MERGES = "[&a0 {x: 1}, " + ", ".join(f"&a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(40)) + "]"


@pytest.fixture(autouse=True)
def no_web(monkeypatch):
    """The Hub's real addresses stand in these tests, and nothing may be asked of them."""
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib.request._opener", None)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """`load(field, value)` reads the manifest with the field's value typed as given."""
    path = tmp_path_factory.mktemp("manifests") / "job.yaml"

    def load(field, value):
        path.write_text(re.sub(f"{field}: .*", lambda _: f"{field}: {value}", MANIFEST), encoding="utf-8")
        return load_manifest(path).spec

    return load


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("!!int eight", "line 8: .*not a whole number; correct it"),
        ("!!int ''", "line 8: .*not a whole number"),
        ("0x_", "line 8: .*not a whole number"),
        ("!!float eight", "line 8: .*not a number"),
        ("!!bool eight", "line 8: .*not true or false"),
        ("!!map [8]", "line 8: .*expected a mapping"),
        ("!!set 8", "line 8: .*expected a mapping"),
        ("!!timestamp [8]", "line 8: .*expected a scalar"),
        ("!Ref size", "line 8: .*is a tag.*remove it"),
        ("!!python/name:int", "line 8: .*is a tag.*remove it"),
        ("2024-13-45", "batchSize: .*valid integer"),
        ("&a [*a]", "line 8: .*alias of itself"),
        ('"\\UFFFFFFFF"', "escape that is no character"),
        ('"\\ud800"', "line 8: .*write the character itself"),
        ("8\x1b", r"control character U\+001B; remove it"),
        pytest.param("9" * 5000, "line 8: .*too long", id="long"),
        pytest.param("0x" + "f" * 5000, "line 8: .*too long", id="long hexadecimal"),
        pytest.param("[" * 120 + "]" * 120, "line 8: .*nested too deeply", id="deep"),
        pytest.param(LAUGHS, "line 8: .*aliases written out", id="aliases"),
        pytest.param(MERGES, "line 8: .*aliases written out", id="merges"),
    ],
)
def test_what_yaml_cannot_build_is_refused_by_its_line(load, value, message):
    with pytest.raises(Failure, match=message):
        load("batchSize", value)


def test_tags_and_aliases_that_make_sense_are_read(load):
    assert load("batchSize", "!!int '4'").training.batch_size == 4
    assert load("batchSize", "&n 4\n    <<: {maxSteps: *n}").training.max_steps == 4
    assert load("prompt", "=").datasets[0].template.prompt == "="
    assert load("prompt", "a\n  pod: {affinity: {a: !!binary /0E=}}").dump()["pod"]["affinity"] == {"a": "\ufffdA"}


TAGS = "int float bool null str binary timestamp seq map set omap pairs merge value"
PIECES = [*(f"!!{tag} " for tag in TAGS.split()), *"[]{},:?'\"-.8a", ": ", "&a ", "*a ", "<<", "\n", "0x", "1e999"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), min_size=3, max_size=3))
def test_no_value_gives_a_traceback(load, values):
    for value in values:
        try:
            assert load("prompt", value).dump()
        except Failure as failure:
            assert failure.exit_code == 2


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", "{{ question }}"),
        ("prompt", "{{ question }} in French"),
        ("prompt", "{% if a %}{{ a }}{% endif %}"),
        ("prompt", "Question: {{ question }}"),
        ("prompt", '{{ row["a b"] | trim }}'),
        ("prompt", "{{ a }}, {{ b }}"),
        ("prompt", "[INST] {{ question }}"),
        ("where", '"bird" in text'),
        ("where", '[a, b] != ["", ""]'),
        ("where", 'label == "a: b"'),
    ],
)
def test_an_unquoted_template_is_told_to_quote_and_both_ways_work(load, field, value):
    with pytest.raises(Failure, match=r"line 1\d: .*(template's|`where`).*in single quotes, or .* below `\|-`"):
        load(field, value)
    for mended in (f"'{value}'", f"|-\n        {value}"):
        dataset = load(field, mended).datasets[0]
        assert (dataset.where if field == "where" else dataset.template.prompt) == value


def test_relatives_of_an_unquoted_template(load):
    with pytest.raises(Failure, match=re.escape("without {{ }} around it")):
        load("where", "{{ score > 3 }}")
    with pytest.raises(Failure, match=r"template.prompt: .*put it in quotes"):
        load("prompt", "{question}")


@pytest.mark.parametrize(
    ("uri", "fix"),
    [
        ("Qwen/Qwen2.5-0.5B", ["uri: hf://Qwen/Qwen2.5-0.5B"]),
        ("huggingface.co/Qwen/Qwen3-8B", ["uri: hf://Qwen/Qwen3-8B"]),
        ("https://huggingface.co/Qwen/Qwen3-8B/tree/main?library=peft", ["uri: hf://Qwen/Qwen3-8B"]),
        ("https://hf.co/datasets/org/set/viewer/default/train", ["uri: hf://org/set"]),
        ("https://huggingface.co/datasets/org/set/blob/v1/a%20b.csv", ["uri: hf://org/set/a b.csv", "revision: v1"]),
        ("https://huggingface.co/datasets/org/set/resolve/main/a.csv", []),
        ("data/train.jsonl", []),
        ("./org/model", []),
        ("hf://org/model", []),
    ],
)
def test_what_looks_like_the_hub(uri, fix):
    assert re.findall("`(.*?)`", hub_hint(uri)) == fix


def suggested(message):
    return re.search("write `uri: (.*?)`", message)[1]


def test_a_hub_name_is_told_its_uri_and_that_works(project, tmp_path):
    repositories = {
        "org/base": {"main": files_of(project.models())},
        "org/adapter": {"main": files_of(project.run(training={"maxSteps": 2}).adapter)},
        "org/set": {"main": {"train.jsonl": jsonl(rows(2)).encode()}},
    }
    cases = [
        ("ModelNotFound", "org/base", lambda uri: {"base": uri}),
        ("ModelNotFound", "org/adapter", lambda uri: {"lora": {"initFrom": {"uri": uri}, "rank": None, "alpha": None}}),
        ("InvalidDataset", "org/set", lambda uri: {"data": {"uri": uri}}),
        ("InvalidSpec", "https://huggingface.co/org/base", lambda uri: {"base": uri}),
        ("InvalidDataset", "https://huggingface.co/datasets/org/set", lambda uri: {"data": {"uri": uri}}),
    ]
    with hub(tmp_path / "hub", repositories):
        for reason, uri, spec in cases:
            assert project.check(**spec(suggested(project.refusal(reason, **spec(uri))))).ready["reason"] == "Checked"
    begun = project.cli("init", project.models(), "org/set", "--file", project.folder / "new.yaml")
    assert suggested(begun.log) == "hf://org/set"
    project.write("org/base/notes.txt", "")
    assert "hf://" not in project.refusal("ModelNotFound", base="org/base")


def test_a_hub_name_in_a_cluster_is_told_its_uri_and_that_works():
    world = Simulation()
    world.edit(model={"uri": "Qwen/Qwen3-8B"})
    world.edit(model={"uri": suggested(world.advance().message)})
    assert world.advance().reason == "Checking" and world.resource["spec"]["model"]["uri"] == "hf://Qwen/Qwen3-8B"


@pytest.mark.slow
def test_a_hub_page_in_a_pod_is_told_its_uri(project, tmp_path):
    spec = {"data": {"uri": "https://huggingface.co/datasets/org/set"}, "output": {"uri": str(tmp_path / "out")}}
    (scratch := tmp_path / "scratch").mkdir()
    assert pod.run("check", Task(job=load_manifest(project.manifest(**spec))), scratch, tmp_path / "ended") == 2
    assert suggested(Report.parse((tmp_path / "ended").read_text()).message) == "hf://org/set"
