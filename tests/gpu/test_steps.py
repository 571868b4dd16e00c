"""On one GPU, every way of computing a step gives the gradients and the updates of plain transformers and peft."""

import pytest
import torch

from tests.gpu.machines import ONE_GPU
from tests.gpu.reference import NO_ROUTING, assert_steps_agree, random_examples
from tests.support.marks import long

pytestmark = pytest.mark.gpu

BFLOAT16 = {"dtype": "bfloat16"}


def skip_without_flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or newer")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
def test_precisions(project, dtype, quantization):
    assert_steps_agree(project, model={"dtype": dtype, "quantization": quantization})


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text", "gpt2", "mixtral"])
def test_flash_attention(project, kind):
    """It runs in float16, whose tolerance is an eighth of bfloat16's."""
    skip_without_flash()
    base = project.models(kind, **NO_ROUTING.get(kind, {}))
    assert "using flash attention" in assert_steps_agree(project, base, model={"dtype": "float16"}).log


@pytest.mark.parametrize(("kind", "attention"), [("mistral", "sdpa"), ("mistral", "eager"), ("gemma3", "sdpa")])
def test_other_attention_in_16_bits(project, kind, attention):
    ran = assert_steps_agree(project, project.models(kind), model=BFLOAT16, runtime={"attention": attention})
    assert "using flash attention" not in ran.log


@pytest.mark.parametrize("kind", ["gemma2", long("mixtral"), "qwen3_moe", "gpt_oss", long("llama4")])
def test_soft_caps_sinks_and_routed_experts(project, kind):
    assert_steps_agree(project, project.models(kind))


@pytest.mark.parametrize("attention", ["flash", "sdpa"])
@pytest.mark.parametrize(
    ("kind", "size", "heads", "groups"),
    [long("llama", 64, 4, 1), long("mistral", 96, 2, 2), ("qwen2", 128, 7, 1), ("gemma", 256, 8, 1)],
)
def test_real_head_sizes(project, kind, size, heads, groups, attention):
    """The kernels differ by head size, and work on tiles of up to 128 tokens, which these examples exceed."""
    if attention == "flash":
        skip_without_flash()
    shape = {"head_dim": size, "num_attention_heads": heads, "num_key_value_heads": groups, "initializer_range": 0.05}
    if kind == "mistral":
        shape["sliding_window"] = 140
    examples = random_examples(300, 129, 2)
    base = project.models(kind, **shape)
    ran = assert_steps_agree(project, base, examples=examples, model=BFLOAT16, runtime={"attention": attention})
    assert ("using flash attention" in ran.log) == (attention == "flash")


def test_small_micro_batches_with_recomputed_layers(project):
    runtime = {"microBatchTokens": 80, "activationCheckpointing": "always"}
    ran = assert_steps_agree(project, model={"dtype": "float16", "quantization": "nf4"}, runtime=runtime)
    assert "micro-batches of up to 80 tokens" in ran.log


@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize(
    ("kind", "quantization"), [("llama", "none"), long("llama", "nf4"), long("llama4", "int8"), ("mixtral", "nf4")]
)
def test_offload(project, kind, quantization, offload):
    caps = {"gpu": "1Ki"} | ({"cpu": "1Ki"} if offload == "disk" else {})
    runtime = {"offload": offload, "maxMemory": caps}
    ran = assert_steps_agree(project, project.models(kind), model={"quantization": quantization}, runtime=runtime)
    assert f"on {offload}" in ran.log


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "pagedAdamw8bit"])
def test_each_optimizer_resumes_and_follows_the_cpu(project, on_cpu, optimizer):
    # At this rank the tensors are large enough for bitsandbytes to keep their state in 8 bits.
    spec = {"lora": {"rank": 64}, "training": {"optimizer": optimizer, "learningRate": 0.003, "scheduler": "constant"}}
    project.run(*ONE_GPU, code=75, pauseAtStep=2, **spec)
    resumed = project.run(*ONE_GPU, **spec)
    assert "training from step 3" in resumed.log
    unbroken = on_cpu(project.run_afresh, base=project.models(), **spec)
    assert resumed.series("loss") == pytest.approx(unbroken.series("loss"), abs=1e-3)
