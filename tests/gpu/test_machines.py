"""What `lorakeet run` makes of the card and the driver that it finds."""

import os

import pytest
import torch

from tests.gpu.machines import ONE_GPU, needs_null_gpu, other_machine
from tests.gpu.reference import assert_steps_agree

pytestmark = pytest.mark.gpu

ONE_STEP = {"training": {"maxSteps": 1}}


def test_a_healthy_gpu_is_used_whatever_resources_says(project):
    assert torch.cuda.get_device_name() in project.run(*ONE_GPU, resources={"gpus": 0}, **ONE_STEP).log


def test_cudnn_attention_is_off_in_training_and_in_chat(project):
    project.run(*ONE_GPU, model={"dtype": "auto"}, runtime={"attention": "sdpa"}, **ONE_STEP)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert project.cli("chat", project.folder / "job.yaml", "-p", "red", "--max-tokens", 2).code == 0
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_nccl_is_told_to_raise(project, monkeypatch):
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    project.run(*ONE_GPU, **ONE_STEP)
    assert os.environ["TORCH_NCCL_BLOCKING_WAIT"] == "1"


@needs_null_gpu
@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"NULLGPU_DRIVER": "12040"}, ["driver", "CUDA 12.4", "580"]),
        ({"NULLGPU_SM": "70"}, ["Null GPU", "compute capability 7.0"]),
    ],
    ids=["an old driver", "a V100"],
)
def test_an_unusable_gpu_is_an_error_unless_the_job_wants_none(project, variables, named):
    job = {"base": project.models(), **ONE_STEP}
    with other_machine(**variables) as call:
        refused = call(project.run, code=2, **job)
        trained = call(project.run, resources={"gpus": 0}, **job)
    assert "Traceback" not in refused.log
    for words in (*named, "set resources.gpus to 0"):
        assert words in refused.ready["message"]
    assert "device: CPU" in trained.log


@needs_null_gpu
def test_a_t4_trains_in_float16_without_flash_attention(project):
    base = project.models("mistral")
    with other_machine(NULLGPU_SM="75") as call:
        chosen = call(project.run_afresh, *ONE_GPU, base=base, model={"dtype": "auto"}, **ONE_STEP)
        compared = call(assert_steps_agree, project, base, model={"dtype": "float16"})
    assert "loading the model in float16" in chosen.log
    assert "using flash attention" not in compared.log
