"""What only a GPU can show: `make test-gpu`. The reference is float32 with the model's eager attention."""

import pytest
import torch

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]


def agree(project, base=None, model=None, lora=None, flags=(), tolerance=0.05, **runtime):
    quantization = {"quantization": (model or {}).get("quantization", "none")}
    shared = {"base": base, "lora": lora or {}, "training": {"maxSteps": 6, "learningRate": 0.001}}
    plain = project.run_afresh("--processes", 1, model=quantization, runtime={"attention": "eager"}, **shared)
    fast = project.run_afresh(*(flags or ("--processes", 1)), model=model or {}, runtime=runtime, **shared)
    assert "device: CPU" not in plain.log
    for key in ("loss", "gradNorm"):
        assert fast.series(key) == pytest.approx(plain.series(key), rel=tolerance)
    return fast


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
def test_precisions(project, dtype, quantization):
    agree(project, model={"dtype": dtype, "quantization": quantization})


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text", "gpt2", "mixtral"])
@pytest.mark.parametrize("attention", ["flash", "sdpa", "eager"])
def test_attention_paths(project, kind, attention):
    if attention == "flash" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or newer")
    ran = agree(project, project.models(kind), {"dtype": "bfloat16"}, attention=attention)
    assert ("using flash attention" in ran.log) == (attention == "flash")


@pytest.mark.parametrize("kind", ["llama", "llama4"])
@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_offload(project, kind, quantization, offload):
    caps = {"gpu": "1Ki"} | ({"cpu": "1Ki"} if offload == "disk" else {})
    ran = agree(
        project, project.models(kind), {"quantization": quantization}, tolerance=2e-3, offload=offload, maxMemory=caps
    )
    assert f"on {offload}" in ran.log


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_compiled(project, kind):
    assert "compiled the norms" in agree(project, project.models(kind), {"dtype": "bfloat16"}, compile="always").log


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "pagedAdamw8bit"])
def test_optimizers_resume(project, optimizer):
    spec = {"lora": {"rank": 64}, "training": {"optimizer": optimizer, "learningRate": 0.001}}
    project.run("--processes", 1, code=75, pauseAtStep=2, **spec)
    resumed, unbroken = project.run("--processes", 1, **spec), project.run_afresh("--processes", 1, **spec)
    assert resumed.series("loss") == pytest.approx(unbroken.series("loss"), abs=1e-3)


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("strategy", ["replicate", "shard", "split"])
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_two_gpus(project, strategy, quantization):
    agree(project, model={"quantization": quantization}, flags=("--processes", 2), tolerance=2e-3, strategy=strategy)
