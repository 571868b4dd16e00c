"""What happens when float16 overflows, in the backward pass or in the forward pass."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.gpu.machines import ONE_GPU
from tests.gpu.reference import assert_steps_agree, read_checkpoint

pytestmark = pytest.mark.gpu


def scaled_model(project, modules, factor):
    """Returns a copy of the usual model, in which the weights of these modules are multiplied by a factor."""
    base = shutil.copytree(project.models(), project.folder / "scaled")
    weights = {
        name: tensor * factor if name.split(".")[-2] in modules else tensor.clone()
        for name, tensor in load_file(project.models() / "model.safetensors").items()
    }
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    return base


def test_a_step_whose_gradients_overflow_is_redone_at_a_lower_scale(project):
    """The residual stream is faint, so the norms make its gradients large. Each of few targets also weighs much."""
    base = scaled_model(project, ("embed_tokens", "o_proj", "down_proj"), 1 / 32)
    examples = [{"input_ids": [0, 40 + row, 50 + row, 60 + row]} for row in range(3)]
    ran = assert_steps_agree(project, base, examples=examples, model={"dtype": "float16"})
    assert 1 < read_checkpoint(project, ran, 1).state["lossScale"] < 2**16


def test_activations_that_overflow_end_the_run_with_advice_that_works(project):
    base = scaled_model(project, ("up_proj", "down_proj"), 1000)
    failed = project.run(*ONE_GPU, code=1, base=base, model={"dtype": "float16"})
    assert failed.ready["reason"] == "Diverged" and "set model.dtype to bfloat16" in failed.ready["message"]
    project.run(*ONE_GPU, base=base, model={"dtype": "bfloat16"})
