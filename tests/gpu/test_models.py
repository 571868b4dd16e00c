"""Adapters on experts, quantized checkpoints and unusual layers, on one GPU against plain transformers on the CPU."""

import copy

import pytest
import torch

from hack.nullgpu import driver
from lorakeet_trainer.model.weights.formats import DenseWeight, Destination, share_allocations
from tests.gpu.machines import ONE_GPU, other_machine
from tests.models.examine import compare, load, token_rows, train
from tests.models.tiny import save_tiny_model
from tests.support.project import jsonl
from tests.support.quantized import in_fp8, in_mxfp4, in_nf4_by_expert, load_expanded

pytestmark = pytest.mark.gpu

OFFLOADED = {"offload": "cpu", "maxMemory": {"gpu": "1Ki"}}


@pytest.fixture(autouse=True)
def tokens(project):
    project.write("rows.jsonl", jsonl(token_rows()))


@pytest.mark.parametrize(("stored", "runtime"), [("mxfp4", {}), ("fp8", OFFLOADED), ("nf4", {})])
def test_experts_on_a_quantized_checkpoint(project, stored, runtime):
    base = project.models("gpt_oss") if stored == "mxfp4" else project.models("qwen3_moe", moe_intermediate_size=96)
    if stored == "nf4":
        folder, dense = in_nf4_by_expert(base, project.folder / "base")
        expanded = load("qwen3_moe", dense)
    else:
        expanded = load_expanded(folder := (in_mxfp4 if stored == "mxfp4" else in_fp8)(base, project.folder / "base"))
    # It is copied, because the trainer drops the pages that this process has mapped from the model's files.
    expanded = copy.deepcopy(expanded)
    compare(train(project, folder, *ONE_GPU, lora={"experts": True}, runtime=runtime), expanded)


def test_small_matrices_leave_no_gaps_in_the_allocator():
    """These are the sizes of gpt-oss's experts in MXFP4, which one by one leave a sixth of their segments empty."""
    gpu = Destination(torch.uint8, torch.device("cuda", 0))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(0)
    sources = [torch.full((1, 8_812_801), value, dtype=torch.uint8) for value in range(33)]
    matrices = [DenseWeight(one.shape, gpu, one) for one in sources]
    share_allocations(matrices)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(0) - before < 1.06 * sum(one.nbytes for one in sources)
    assert all(torch.equal(matrix.expand().cpu(), one) for matrix, one in zip(matrices, sources, strict=True))


@pytest.mark.skipif(not driver.is_loaded(), reason="only the null GPU can stand for another card")
def test_small_floats_expand_on_a_t4_in_float16(project):
    bases = [in_mxfp4(project.models("gpt_oss"), project.folder / "a"), in_fp8(project.models(), project.folder / "b")]
    with other_machine(NULLGPU_SM="75", NULLGPU_COUNT="1") as on_t4:
        for base in bases:
            spec = {"base": base, "training": {"maxSteps": 1}}
            half = on_t4(project.run, model={"dtype": "auto"}, **spec)
            assert "in float16" in half.log
            assert half.series("loss") == pytest.approx(project.run(*ONE_GPU, **spec).series("loss"), rel=0.01)


@pytest.mark.parametrize("kind", ["gemma3n", "dbrx"])
def test_layers_of_other_modalities_and_experts_with_their_own_code(project, kind):
    base = save_tiny_model(kind, project.folder / kind)
    compare(train(project, base, *ONE_GPU, runtime=OFFLOADED), copy.deepcopy(load(kind, base)))


def test_flash_attention_takes_values_that_are_narrower_than_the_keys(project):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or newer")
    spec = {
        "base": save_tiny_model("minicpm3", project.folder / "minicpm3"),
        "training": {"maxSteps": 2, "learningRate": 0.001},
    }
    flash, plain = (project.run(*ONE_GPU, model={"dtype": dtype}, **spec) for dtype in ("float16", "float32"))
    assert "using flash attention" in flash.log
    for key in ("loss", "gradNorm"):
        assert flash.series(key) == pytest.approx(plain.series(key), rel=0.01)
