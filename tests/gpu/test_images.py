"""Training on images on GPUs, against the model's own forward pass on its processor's output."""

import json
import shutil
from functools import partial

import pytest
import torch

from lorakeet_trainer.device import Gpu
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.towers import is_vision
from lorakeet_trainer.process.redaction import printable
from tests.gpu.machines import ONE_GPU, TWO_GPUS, needs_null_gpu, needs_real_gpu, needs_two_gpus, other_machine
from tests.gpu.reference import LANGUAGE, assert_steps_agree
from tests.support.image_rows import greedy, image_rows, processor_of, vision_model, write_rows
from tests.support.marks import long, long_except
from tests.support.project import load_adapted

pytestmark = pytest.mark.gpu

NAMED = ["gemma3", "qwen3_vl", "llama4", "mistral3", "llava"]
BFLOAT16 = {"dtype": "bfloat16"}
NF4 = {"quantization": "nf4"}
# LLaVA takes its features from before the tower's last layer, so only the first is sure to have a gradient.
TOWER = r".*(vision|visual).*\.0\..*|.*(projector|merger).*"
EVERYWHERE = f"{LANGUAGE}|{TOWER}"
OFFLOAD = {"offload": "cpu", "maxMemory": {"gpu": "1Ki"}}
COMPILED = {"compile": "always", "microBatchTokens": 150}


def model_of(project, name):
    """Llama 4 is made to send each token to every expert, so that rounding cannot send it to another."""
    if name != "llama4":
        return vision_model(project, name)
    folder = shutil.copytree(vision_model(project, name), project.folder / name)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["num_experts_per_tok"] = config["text_config"]["num_local_experts"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_agrees(project, name, flags=ONE_GPU, examples=None, **spec):
    return assert_steps_agree(project, model_of(project, name), flags, examples or image_rows(), **spec)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("gemma3", BFLOAT16),
        ("qwen3_vl", BFLOAT16 | NF4),
        ("llama4", BFLOAT16),
        ("mistral3", {"dtype": "float16"} | NF4),
        ("llava", BFLOAT16),
        long("gemma3", {"dtype": "float16"} | NF4),
        long("qwen3_vl", {"dtype": "float16"}),
        long("mistral3", BFLOAT16),
        long("internvl", BFLOAT16),
    ],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else value,
)
def test_steps_agree_with_a_frozen_tower(project, name, model):
    """The second step takes the features that the first one has kept."""
    ran = assert_agrees(project, name, model=model)
    packs = name not in ("llama4", "internvl")
    assert ("flash attention without padding" in ran.log) == (packs and torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.parametrize("name", long_except([], NAMED))
def test_steps_agree_with_adapters_in_the_tower(project, name):
    assert_agrees(project, name, adapted=EVERYWHERE, model=BFLOAT16)


@pytest.mark.parametrize(
    ("name", "adapted"), [long("gemma3", EVERYWHERE), long("qwen3_vl", LANGUAGE)], ids=["adapted", "frozen"]
)
def test_small_micro_batches_with_recomputation(project, name, adapted):
    runtime = {"microBatchTokens": 64, "activationCheckpointing": "always", "activationOffload": "always"}
    assert "2 layers recomputed" in assert_agrees(project, name, adapted=adapted, runtime=runtime).log


@pytest.mark.long
def test_offload(project):
    assert "on cpu" in assert_agrees(project, "qwen3_vl", adapted=EVERYWHERE, model=NF4, runtime=OFFLOAD).log


@needs_two_gpus
@pytest.mark.parametrize("name", long_except([], ["gemma3", "qwen3_vl"]))
def test_split(project, name):
    ran = assert_agrees(project, name, TWO_GPUS, adapted=EVERYWHERE, model=BFLOAT16, runtime={"strategy": "split"})
    assert "on device 1" in ran.log


@needs_two_gpus
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "strategy", "adapted"),
    [
        pytest.param("gemma3", "replicate", LANGUAGE, id="replicate"),
        pytest.param("llava", "replicate", TOWER, id="replicate, only the tower"),
        pytest.param("mistral3", "shard", LANGUAGE, id="shard"),
        pytest.param("qwen3_vl", "shard", TOWER, id="shard, only the tower"),
    ],
)
def test_two_ranks_of_which_one_has_no_image(project, name, strategy, adapted):
    """Each rank gets one of the two rows."""
    ran = assert_agrees(
        project, name, TWO_GPUS, image_rows([(2,), (0,)]), adapted=adapted, runtime={"strategy": strategy}
    )
    assert f"strategy {strategy}" in ran.log


@needs_real_gpu
@pytest.mark.parametrize("name", long_except([], ["gemma3", "qwen3_vl"]))
def test_compiled_steps_agree(project, name):
    assert "compiling the blocks" in assert_agrees(project, name, model=BFLOAT16, runtime=COMPILED).log


def graphs_by_pass(project, **spec):
    """Runs a job, and returns its log with the number of images in each pass and of the graphs built by its end."""
    passes = []
    logprobs = Policy.logprobs

    def counted(policy, sequences, adapter):
        found = logprobs(policy, sequences, adapter)
        passes.append(
            (sum(len(one.images) for one in sequences), torch._dynamo.utils.counters["stats"]["unique_graphs"])
        )
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Policy, "logprobs", counted)
        return project.run(*ONE_GPU, code=75, **spec).log, passes


@needs_null_gpu
@pytest.mark.parametrize("name", long_except([], ["gemma3", "qwen3_vl"]))
def test_passes_with_any_number_of_images_share_their_graphs(project, name):
    """This runs as `nullgpu shapes` does, since torch compiles nothing under the mode that gives all numbers."""
    write_rows(project, image_rows([(count % 6,) for count in range(12)]))
    spec = {"model": BFLOAT16, "runtime": COMPILED, "training": {"batchSize": 1, "epochs": 2}, "pauseAtStep": 12}
    mode = {"NULLGPU_VALUES": "", "NULLGPU_SHAPES": "1", "NULLGPU_INTEGERS": "1"}
    with other_machine(**mode, TORCHINDUCTOR_CACHE_DIR=str(project.folder / "inductor")) as call:
        log, passes = call(graphs_by_pass, project, base=vision_model(project, name), **spec)
    print(f"images in each pass, and graphs so far: {passes}")
    assert "compiling the blocks" in log and {images for images, _ in passes} == set(range(6))
    # Only the first pass with images and the first without any may build graphs.
    assert passes[0][1] and len({graphs for _, graphs in passes}) <= 2


@pytest.mark.parametrize("name", long_except([], ["gemma3", "qwen3_vl", "llama4", "mistral3"]))
def test_scoring_and_chat_answer_as_plain_peft_does(project, monkeypatch, name):
    base = vision_model(project, name)
    write_rows(project, image_rows())
    write_rows(project, held := image_rows([(1,), (0,), (1, 1)], seed=1), "held")
    spec = {"scoring": {"maxNewTokens": 3}, "evaluation": {"datasets": [{"uri": "held.jsonl"}]}}
    ran = project.run(*ONE_GPU, base=base, training={"maxSteps": 2}, **spec)
    model = load_adapted(base, ran.adapter).eval()
    expected = [greedy(model, processor_of(base), row.messages[:-1], row.pictures, 3) for row in held]
    predictions = map(json.loads, (ran.adapter.parent / "predictions.jsonl").read_text().splitlines())
    assert [one["answer"] for one in predictions] == expected

    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    asked = ["-p", held[0].messages[0]["content"][1]["text"], "--image", project.folder / "pictures/held-0-0.png"]
    chat = partial(project.cli, "chat", project.folder / "job.yaml", "--max-tokens", 3, *asked)
    assert (in_16_bits := chat()).code == 0, in_16_bits.log
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocations
    # A random model's likeliest tokens lie so close together that 16 bits may choose another.
    monkeypatch.setattr(Gpu, "choose_dtype", lambda *_: torch.float32)
    assert chat().out == printable(expected[0]) + "\n"


@pytest.mark.long
@pytest.mark.parametrize("adapted", [LANGUAGE, EVERYWHERE], ids=["frozen", "adapted"])
def test_a_step_that_runs_out_of_memory_in_the_tower_is_redone_in_smaller_parts(project, adapted):
    """The tower has encoded some of the micro-batch's images by then."""
    encoded = []

    def cramped(module, _):
        if type(module).__name__ == "Qwen3VLVisionPatchEmbed" and module.proj.weight.is_cuda:
            encoded.append(1)
            if len(encoded) == 3:
                torch.empty(1 << 50, device="cuda")

    with torch.nn.modules.module.register_module_forward_pre_hook(cramped):
        assert "the GPU ran out of memory" in assert_agrees(project, "qwen3_vl", adapted=adapted).log


@pytest.mark.parametrize("has_images", [False, long(True)])
def test_the_tower_is_on_the_gpu_only_in_a_run_with_images(project, monkeypatch, has_images):
    places = {}
    logprobs = Policy.logprobs

    def watched(policy, *arguments):
        for name, module in policy.model.named_modules():
            held = vars(module) | module._parameters | module._buffers
            places.update({f"{name}.{key}": one.is_cuda for key, one in held.items() if isinstance(one, torch.Tensor)})
        return logprobs(policy, *arguments)

    monkeypatch.setattr(Policy, "logprobs", watched)
    write_rows(project, image_rows([(int(has_images),)]))
    project.run(*ONE_GPU, code=75, base=vision_model(project, "llama4"), training={"maxSteps": 2}, pauseAtStep=1)
    # A linear layer's handle is meant to stay on the host.
    found = {(is_vision(name), is_cuda) for name, is_cuda in places.items() if not name.endswith(".handle")}
    assert found == {(False, True), (True, has_images)}
