"""DPO, KTO and GRPO on GPUs."""

import math

import pytest
import torch

from lorakeet_trainer.model.draws import Draws
from lorakeet_trainer.model.policy import Policy
from tests.gpu.machines import ONE_GPU, TWO_GPUS, needs_null_gpu, needs_two_gpus, other_machine
from tests.gpu.reference import NO_ROUTING, TOLERANCES, plain_model
from tests.support.manifests import merged
from tests.support.marks import long
from tests.support.methods import figures, recipe, record_gradients
from tests.support.project import mean_loss

pytestmark = pytest.mark.gpu

SHORT = {"training": {"maxSteps": 2, "batchSize": 3, "warmupSteps": 0}, "evaluation": None}
SETTINGS = {"dpo": {}, "kto": {}, "grpo": {"beta": 0.1, "maxNewTokens": 4, "temperature": 0.8}}
OFFLOAD = {"offload": "cpu", "maxMemory": {"gpu": "1Ki"}}
ON_TWO = [needs_two_gpus, pytest.mark.long]


def after_the_first_ties(ran):
    return {key: value for key, value in figures(ran).items() if key != (1, "rewardAccuracy")}


@pytest.mark.parametrize(
    ("method", "flags", "runtime"),
    [
        long("dpo", ONE_GPU, OFFLOAD),
        ("kto", ONE_GPU, {}),
        ("grpo", ONE_GPU, OFFLOAD),
        pytest.param("grpo", TWO_GPUS, {"strategy": "split"}, marks=ON_TWO),
        pytest.param("grpo", TWO_GPUS, {"strategy": "shard"}, marks=ON_TWO),
        pytest.param("dpo", TWO_GPUS, {"strategy": "split"}, marks=ON_TWO),
        pytest.param("kto", TWO_GPUS, {"strategy": "replicate"}, marks=ON_TWO),
    ],
)
def test_in_float32_the_figures_are_those_of_the_cpu(project, on_cpu, method, flags, runtime):
    spec = recipe(project, method, SETTINGS[method], **SHORT)
    plain_model(spec["base"], "float32", "none").save_pretrained(project.folder / "first")
    spec["lora"] = {"initFrom": {"uri": "first"}}
    expected = on_cpu(project.run, **spec, output={"uri": "cpu"})
    ran = project.run(*flags, **spec, runtime=runtime)
    assert "device: CPU" in expected.log and "device: CPU" not in ran.log
    assert after_the_first_ties(ran) == pytest.approx(after_the_first_ties(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("mistral", "bfloat16"), long("gpt_oss", "bfloat16"), long("gemma2", "float16")]
)
def test_in_16_bits_pairs_that_share_their_prompt_have_the_gradients_of_plain_peft(project, monkeypatch, kind, dtype):
    base = project.models(kind, **NO_ROUTING.get(kind, {}))
    spec = merged(
        recipe(project, "dpo", kind=kind, base=base, **SHORT), {"data": {"limit": 3}, "training": {"maxSteps": 1}}
    )
    model = plain_model(spec["base"], dtype, "none")
    model.save_pretrained(project.folder / "first")
    gradients = record_gradients(monkeypatch)
    ran = project.run(*ONE_GPU, **spec, model={"dtype": dtype}, lora={"initFrom": {"uri": "first"}})
    assert ran.series("loss") == pytest.approx([math.log(2)], abs=0.01)
    # At the reference, each pair's loss has the slope -beta / 2 in the margin.
    for pair in project.examples(**spec):
        for name, sign in (("chosen", 1), ("rejected", -1)):
            targets = sum(label >= 0 for label in pair[name]["labels"])
            (sign * 0.05 / 3 * targets * mean_loss(model, [pair[name]])).backward()
    expected = torch.cat([model.get_parameter(name).grad.flatten() for name in gradients[0]])
    found = torch.cat([gradient.flatten() for gradient in gradients[0].values()])
    found *= ran.series("gradNorm")[0] / found.norm()  # This takes float16's loss scale out.
    assert (found - expected).norm() < TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("kind", "quantization"), [("mistral", "nf4"), long("gpt_oss", "none"), long("mixtral", "nf4")]
)
def test_in_16_bits_the_sampler_agrees_with_the_trainer(project, monkeypatch, kind, quantization):
    drawn = []
    tokens = Draws.tokens

    def recording(draws, logits, answers):
        found = tokens(draws, logits, answers)
        drawn.append(logits.float().log_softmax(1).gather(1, found[:, None]).cpu())
        return found

    trained = []
    logprobs = Policy.logprobs
    monkeypatch.setattr(Draws, "tokens", recording)
    monkeypatch.setattr(Policy, "logprobs", lambda *given: trained.append(logprobs(*given)) or trained[-1])
    spec = recipe(project, "grpo", SETTINGS["grpo"] | {"maxNewTokens": 10}, kind, **SHORT)
    project.run(*ONE_GPU, code=75, pauseAtStep=1, **spec, model={"dtype": "bfloat16", "quantization": quantization})
    own = torch.cat([one.detach().cpu() for found in trained for one in found if one.requires_grad])
    torch.testing.assert_close(torch.cat(drawn).flatten().sort().values, own.sort().values, atol=0.1, rtol=0)


def test_a_group_that_runs_out_of_memory_is_sampled_and_trained_in_parts(project, monkeypatch):
    spec = recipe(project, "grpo", {"generations": 4, "maxNewTokens": 3}, **SHORT, data={"where": "scale", "limit": 1})
    whole = project.run_afresh(*ONE_GPU, **spec)
    for name in ("generate", "logprobs"):
        method = getattr(Policy, name)

        def cramped(policy, rows, *rest, method=method):
            if len(rows) > 1:
                torch.empty(1 << 50, device="cuda")
            return method(policy, rows, *rest)

        monkeypatch.setattr(Policy, name, cramped)
    ran = project.run_afresh(*ONE_GPU, **spec)
    assert "the GPU ran out of memory" in ran.log and figures(ran) == pytest.approx(figures(whole), abs=1e-4)


@needs_null_gpu
@pytest.mark.long
def test_blocks_compile_for_shared_prompts_and_for_the_reference(project):
    """This runs as `nullgpu shapes` does, and a fall-back to eager code would fail it."""
    spec = recipe(project, "dpo", **SHORT, model={"dtype": "bfloat16"}, runtime={"compile": "always"})
    cache = project.folder / "inductor"
    with other_machine(NULLGPU_VALUES="", NULLGPU_SHAPES="1", TORCHINDUCTOR_CACHE_DIR=str(cache)) as call:
        ran = call(project.run, *ONE_GPU, code=75, pauseAtStep=1, **spec)
    assert "compiling the blocks" in ran.log
    assert "index_select" in " ".join(path.stem for path in cache.rglob("*.cubin"))
