"""`resources.gpuMemory` and `gpus: auto` on the command line, with a model that has Llama-3-8B's sizes."""

import pytest

import lorakeet_trainer.local
from benchmarks.plan_weights import write_sparse_model
from benchmarks.shapes import LLAMA3_8B
from tests.support.project import jsonl


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return {"base": write_sparse_model(tmp_path_factory.mktemp("large"), LLAMA3_8B), "model": {"dtype": "auto"}}


@pytest.fixture
def machine(project, monkeypatch):
    """Returns a function that gives this machine GPUs, and returns a list of the GPU counts that training is given."""
    project.write("rows.jsonl", jsonl([{"input_ids": [5] * 2048}]))

    def with_gpus(count):
        given = []
        monkeypatch.setattr(lorakeet_trainer.local, "usable_gpus", lambda: count)
        monkeypatch.setattr(lorakeet_trainer.local, "train_job", lambda job, *_: given.append(job.spec.resources.gpus))
        return given

    return with_gpus


def test_check_prints_the_plan_and_keeps_the_run_id(project, machine, large):
    planned = project.cli("check", project.manifest(**large, resources={"gpus": "auto", "gpuMemory": "16Gi"}))
    assert "Plan:   2 GPUs of 16Gi, strategy shard" in planned.out
    assert project.check(**large).status["runId"] in planned.out


def test_a_job_that_cannot_fit_is_refused_before_its_tokens_are_stored(project, machine, large):
    trained = machine(1)
    spec = large | {"resources": {"gpuMemory": "16Gi"}}
    assert "set model.quantization to nf4" in project.refusal("InvalidSpec", **spec)
    assert "does not fit on 1 GPU of 16Gi" in project.run(code=2, **spec).ready["message"]
    assert not trained and not list(project.folder.glob("out/*/tokens"))


@pytest.mark.parametrize(
    ("resources", "flags", "gpus"),
    [
        ({"gpus": "auto", "gpuMemory": "16Gi"}, (), 2),
        ({"gpus": "auto", "gpuMemory": "80Gi"}, (), 1),
        ({"gpus": "auto", "gpuMemory": "80Gi"}, ("--processes", 3), 3),
        ({"gpus": 1, "gpuMemory": "16Gi"}, (), 4),
    ],
)
def test_run_takes_the_fewest_gpus_only_when_asked_to(project, machine, large, resources, flags, gpus):
    trained = machine(4)
    project.run(*flags, code=75, resources=resources, **large)
    assert trained == [gpus]


def test_run_refuses_a_job_that_needs_more_gpus_than_the_machine_has(project, machine, large):
    trained = machine(1)
    ran = project.run(code=2, resources={"gpus": "auto", "gpuMemory": "16Gi"}, **large)
    assert "needs 2 GPUs of 16Gi, and this machine has 1" in ran.ready["message"] and not trained


def test_on_a_machine_with_no_gpu_the_card_means_nothing(project):
    assert project.run(resources={"gpus": "auto", "gpuMemory": "1Mi"}).adapter.is_dir()
