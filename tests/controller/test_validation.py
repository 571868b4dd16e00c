"""The API server, the Python models and the editor's schema agree on what is a valid manifest."""

import json

import jsonschema
import pytest

from lorakeet import Failure
from lorakeet.manifest import parse_job
from tests.support.kube import ROOT, Refused
from tests.support.manifests import manifest

SCHEMA = json.loads((ROOT / "crds/finetunejob.schema.json").read_text())


def data(**fields):
    return {"datasets": [{"uri": "s3://a/b"} | fields]}


EXACT = {"name": "exact", "type": "exactMatch"}
JUDGE = {"url": "http://judge:8000/v1", "model": "m", "prompt": "{{ answer }}"}


def scored(**fields):
    return {"evaluation": {"fraction": 0.1}, "scoring": fields}


DPO = {"method": {"dpo": {}}}
KTO = {"method": {"kto": {}}}


def grpo(**fields):
    return {"method": {"grpo": {"rewards": [EXACT]} | fields}}


def published(**fields):
    return {"output": {"publish": [fields]}}


def swept(**fields):
    return {"evaluation": {"fraction": 0.1}, "sweep": fields}


@pytest.mark.parametrize(
    ("spec", "word"),
    [
        ({"name": "x" * 64}, "63"),
        ({"lora": {"rank": 0}}, "rank"),
        ({"lora": {"rank": "many"}}, "rank"),
        ({"lora": {"rank": True}}, "rank"),
        ({"lora": {"dropout": 1}}, "dropout"),
        ({"lora": {"targetModules": []}}, "targetModules"),
        ({"lora": {"initFrom": {"uri": "s3://a/b", "revision": "main"}}}, "revision needs"),
        ({"model": {"quantization": "NF4"}}, "nf4"),
        ({"model": {"uri": "ftp://a/b"}}, "uri"),
        ({"output": {"uri": "hf://a/b"}}, "uri"),
        ({"output": {"publish": [{"uri": "s3://a/b"}, {"uri": "s3://a/b", "content": "merged"}]}}, "of its own"),
        ({"output": {"uri": "oci://images.example/bot"}}, "uri"),
        ({"output": {"keepRuns": 0}}, "keepRuns"),
        ({"output": {"gguf": {"quantization": "q4_k_m"}}}, "q4_0"),
        (published(uri="oci://images.example"), "registry/repository"),
        (published(uri="oci://images.example/Bot"), "lower case"),
        (published(uri=f"oci://images.example/bot@sha256:{'0' * 64}"), "no digest"),
        (published(uri="oci://me:password@images.example/bot"), "uri"),
        (published(uri="oci://images.example/bot", path="/models/../etc"), "path"),
        (published(uri="oci://images.example/bot", path="models"), "path"),
        (published(uri=f"oci://images.example/bot:{'a' * 56}", versioned=True), "55 characters"),
        (published(uri="s3://a/b", path="/data"), "need an oci"),
        (published(uri="s3://a/b", plainHttp=True), "need an oci"),
        (published(uri="hf://a/b", versioned=True), "serve a revision"),
        ({"output": {"secretRef": {}}}, "name"),
        ({"tracking": {"mlflow": {"trackingUri": "https://me:password@example.com"}}}, "no credentials"),
        ({"output": None}, "output"),
        ({"datasets": []}, "datasets"),
        (data(uri="https://me:password@example.com/a.csv"), "uri"),
        (data(template={"text": "{{ a }}"}, columns={"text": "a"}), "template or columns"),
        (data(template={"prompt": "{{ a }}"}), "prompt and completion"),
        (data(columns={"text": "a", "prompt": "b"}), "one shape"),
        (data(weight=0), "weight"),
        (data(where=""), "where"),
        ({"tokenizer": {"chatTemplate": "a", "chatTemplateFrom": {"uri": "hf://a/b"}}}, "not both"),
        ({"training": {"epochs": 1, "maxSteps": 5}}, "epochs or maxSteps"),
        ({"training": {"warmupRatio": 0.1, "warmupSteps": 0}}, "warmupRatio or warmupSteps"),
        ({"training": {"learningRate": 0}}, "learningRate"),
        ({"evaluation": {"fraction": 0.1} | data()}, "fraction or datasets"),
        ({"evaluation": {"keepBest": True}}, "need fraction"),
        ({"resources": {"memory": "16GB"}}, "memory"),
        ({"resources": {"gpus": -1}}, "gpus"),
        ({"resources": {"gpus": 65}}, "gpus"),
        ({"resources": {"gpus": "many", "gpuMemory": "80Gi"}}, "gpus"),
        ({"resources": {"gpus": "auto"}}, "needs gpuMemory"),
        ({"resources": {"gpuMemory": "80GB"}}, "gpuMemory"),
        ({"runtime": {"strategy": "shard", "offload": "cpu"}}, "cannot offload"),
        ({"pod": {"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}}, "exactly one|hostPath"),
        ({"pod": {"initContainers": [{"name": "a", "image": "b", "securityContext": {"runAsUser": 0}}]}}, "runAsUser"),
        ({"resources": {"claims": [{"name": "gpus"}]}}, "needs resourceClaimTemplateName"),
        ({"resources": {"limits": {"cpu": "half"}}}, "cpu"),
        ({"resources": {"cpu": -0.5}}, "cpu"),
        ({"scoring": {}}, "held out"),
        ({"sweep": {"rank": [8]}}, "held out"),
        (scored(graders=[EXACT, EXACT]), "of its own"),
        (scored(graders=[EXACT | {"name": "evalLoss"}]), "of its own"),
        (scored(graders=[EXACT | {"name": "<b>"}]), "name"),
        (scored(graders=[EXACT | {"type": "regex"}]), "regex needs pattern"),
        (scored(graders=[EXACT | {"source": "x"}]), "python needs source"),
        (scored(graders=[EXACT | {"type": "judge", "judge": JUDGE | {"url": "https://me:word@a/v1"}}]), "judge.url"),
        (scored(gate=[{"grader": "exact", "atLeast": 1}]), "one of graders"),
        (scored(graders=[EXACT], gate=[{"grader": "exact"}]), "atLeast, over"),
        (scored(graders=[EXACT], gate=[{"grader": "exact", "atLeast": 1, "by": 1}]), "by needs over"),
        (swept(), "needs values"),
        (swept(rank=list(range(1, 14)), alpha=[1, 2, 3, 4, 5]), "at most 64"),
        (swept(rank=[0]), "rank"),
        (swept(rank=[8], metric="exact"), "sweep.metric"),
        (swept(seed=[1, 2]), "needs evaluation.datasets"),
        (swept(epochs=[1, 2]) | {"training": {"maxSteps": 5}}, "not both"),
        (swept(alpha=[1]) | {"lora": {"initFrom": {"uri": "s3://a/b"}}}, "initFrom fixes"),
        (swept(rank=[8]) | {"pauseAtStep": 3}, "pauseAtStep"),
        ({"method": {}}, "exactly one of dpo"),
        ({"method": {"dpo": {}, "kto": {}}}, "exactly one of dpo"),
        ({"method": "dpo"}, "method"),
        ({"method": {"dpo": {"beta": 0}}}, "beta"),
        ({"method": {"grpo": {}}}, "rewards"),
        (grpo(generations=1), "generations"),
        (grpo(rewards=[EXACT, EXACT]), "of its own"),
        (grpo(rewards=[EXACT | {"weight": 0}]), "other than 0"),
        (grpo(rewards=[EXACT | {"type": "regex"}]), "regex needs pattern"),
        (grpo() | data(trainOn="all"), "whole answers"),
        (DPO | {"evaluation": data(onTooLong="split")}, "whole answers"),
        (data(columns={"chosen": "a"}), "needs `method: {dpo"),
        (DPO | data(columns={"desirable": "a"}), "needs `method: {kto"),
        (DPO | data(columns={"completion": "a"}), "two answers"),
        (DPO | data(template={"prompt": "{{ a }}"}), "two answers"),
        (DPO | data(template={"prompt": "{{ a }}", "chosen": "{{ b }}"}), "together"),
        (KTO | data(template={"prompt": "{{ a }}"}), "prompt and completion"),
        (KTO | {"training": {"batchSize": 1}}, "2 or more"),
        (KTO | swept(batchSize=[1, 2]), "2 or more"),
        (DPO | swept(beta=[0.1, 0.2]), "do not compare"),
        (scored(graders=[EXACT]) | swept(beta=[0.1], metric="exact"), "needs a method"),
        (DPO | scored(graders=[EXACT]) | swept(beta=[0, 0.1], metric="exact"), "above 0"),
        ({"pod": {"volumes": [{"name": "v"}]}}, "exactly one"),
        ({"pod": {"securityContext": {"runAsUser": 0}}}, "runAsUser"),
    ],
)
def test_a_bad_manifest_is_refused_by_the_server_and_by_python(api_server, spec, word):
    with pytest.raises(Refused, match=word):
        api_server.apply(manifest(**spec), "--dry-run=server")
    with pytest.raises(Failure, match=word):
        parse_job(manifest(**spec))


def test_the_server_keeps_template_arguments_of_any_shape(api_server):
    tokenizer = {"chatTemplateArgs": {"enable_thinking": False, "persona": {"names": ["a"], "age": 1.5}}}
    stored = api_server.apply(manifest(tokenizer=tokenizer, **data(weight=0.5)), "--dry-run=server")
    assert stored["spec"]["tokenizer"] == tokenizer and stored["spec"]["datasets"][0]["weight"] == 0.5


def test_the_server_and_python_take_the_largest_sweep_with_a_gate(api_server):
    graders = [EXACT, {"name": "judged", "type": "judge", "judge": JUDGE}]
    spec = scored(graders=graders, gate=[{"grader": "exact", "atLeast": 0, "over": "published", "by": -0.01}])
    spec |= {"evaluation": data(), "sweep": {"seed": list(range(8)), "epochs": [0.5, *range(1, 8)], "metric": "judged"}}
    stored = api_server.apply(manifest(**spec), "--dry-run=server")
    assert len(parse_job(stored).spec.sweep.trials()) == 64


@pytest.mark.parametrize(
    "spec",
    [
        DPO | data(template={"prompt": "{{ a }}", "chosen": "{{ b }}", "rejected": "{{ c }}"}),
        KTO | data(columns={"desirable": "a"}) | swept(batchSize=[2, 4]) | {"training": {"batchSize": 1}},
        grpo(rewards=[EXACT | {"weight": -1}])
        | data(template={"prompt": "{{ a }}"})
        | scored(graders=[EXACT])
        | swept(beta=[0, 0.1], metric="exact"),
    ],
)
def test_the_server_and_python_take_each_method_whose_rate_is_resolved_and_never_stored(api_server, spec):
    stored = api_server.apply(manifest(**spec), "--dry-run=server")
    assert stored["spec"] == manifest(**spec)["spec"] and parse_job(stored).spec.training.learning_rate == 1e-5


def test_the_editor_schema_refuses_a_misspelt_field():
    with pytest.raises(jsonschema.ValidationError, match="ranc"):
        jsonschema.validate(manifest(lora={"ranc": 1}), SCHEMA)
