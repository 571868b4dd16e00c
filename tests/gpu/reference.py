"""Compares a job's first steps with plain transformers and peft, on the CPU in float32."""

import copy
import json
import re
from dataclasses import dataclass

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from tests.gpu.machines import ONE_GPU
from tests.support.image_rows import Row, labelled, reference_loss, write_rows
from tests.support.manifests import merged
from tests.support.models import load_plain, rows
from tests.support.project import jsonl, mean_loss

# These bound the error of one tensor's gradient, relative to its norm. A 16-bit type gets eight times its epsilon.
TOLERANCES = {"float32": 1e-4, "float16": 8 * 2**-10, "bfloat16": 8 * 2**-7}
# Where a token goes to every expert, rounding cannot send it to another.
NO_ROUTING = {"gpt_oss": {"num_experts_per_tok": 4}, "mixtral": {"num_experts_per_tok": 4}}
STEPS = 2  # The second step shows what the first one has left behind.
LANGUAGE = r"(?!.*(vision|visual|modal|head)).*"  # These are the layers that get an adapter unless a test says others.
_RATE = 0.001
_DECAY = 0.1
_BETA1 = 0.9
_EXAMPLES = 6


@dataclass(frozen=True)
class Checkpoint:
    """A stored checkpoint. Its tensors have the names of peft's parameters."""

    state: dict
    metrics: list
    weights: dict
    first_moments: dict


def read_checkpoint(project, ran, step):
    (folder,) = project.folder.glob(f"*/{ran.status['runId']}/checkpoints/step-{step}-*")
    tensors = load_file(folder / "state.safetensors")
    names = [key.removeprefix("adapter/") for key in tensors if key.startswith("adapter/")]
    return Checkpoint(
        state=json.loads((folder / "checkpoint.json").read_text())["state"],
        metrics=[json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()],
        weights={name: tensors[f"adapter/{name}"] for name in names},
        first_moments={name: tensors[f"optimizer/{name}/exp_avg"] for name in names},
    )


def random_examples(*lengths):
    draw = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(2, 256, [length], generator=draw).tolist()} for length in lengths]


def round_trip(matrix, quantization):
    """Returns what is left of an (outputs, inputs) matrix after bitsandbytes has quantized it on the GPU."""
    matrix = matrix.cuda().contiguous()
    if quantization == "nf4":
        return bnb.dequantize_4bit(*bnb.quantize_4bit(matrix, compress_statistics=True, quant_type="nf4")).cpu()
    levels, maxima, _ = bnb.int8_vectorwise_quant(matrix.half())
    return levels.cpu() * maxima.cpu().float()[:, None] / 127


def _block_matrices(model):
    """Yields a view, as (outputs, inputs), of each matrix that `model.quantization` covers."""
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            for experts in module.parameters():
                yield from experts.data.mT if "Llama4" in type(module).__name__ else experts.data
        elif isinstance(module, Conv1D):
            yield module.weight.data.T
        elif type(module) is torch.nn.Linear and ".layers." in name and "vision" not in name:
            yield module.weight.data


def plain_model(base, dtype, quantization, adapted=LANGUAGE):
    """Returns the model with an adapter whose A and B are both random, so that both have a gradient."""
    # It is copied, because the trainer drops the pages that this process has mapped from the model's files.
    model = copy.deepcopy(load_plain(base))
    for matrix in _block_matrices(model) if quantization != "none" else ():
        matrix.copy_(round_trip(matrix.to(getattr(torch, dtype)), quantization))
    targets = [
        name
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and re.fullmatch(adapted, name)
    ]
    transposed = isinstance(model.get_submodule(targets[0]), Conv1D)
    torch.manual_seed(1)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, fan_in_fan_out=transposed)
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def _assert_close(what, ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    errors = {name: ((ours[name] - theirs[name]).norm() / theirs[name].norm()).item() for name in theirs}
    print(f"{what}: the largest error is {max(errors.values()):.2g}, of {tolerance:.2g} allowed")
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"{what} is wrong in {len(wrong)} of {len(errors)} tensors: {wrong}"


class _AdamW:
    """torch's AdamW on the CPU, which turns each step's gradients into that step's update."""

    def __init__(self, weights):
        self._weights = {name: tensor.clone() for name, tensor in weights.items()}
        self._optimizer = torch.optim.AdamW(self._weights.values(), lr=_RATE, weight_decay=_DECAY)

    def update(self, gradients):
        before = {name: tensor.clone() for name, tensor in self._weights.items()}
        for name, tensor in self._weights.items():
            tensor.grad = gradients[name]
        self._optimizer.step()
        return {name: tensor - before[name] for name, tensor in self._weights.items()}


def assert_steps_agree(project, base=None, flags=ONE_GPU, examples=None, adapted=LANGUAGE, **spec):
    """Trains for two steps, and checks each step's loss, and each adapter's gradient and update. Returns the run.

    Every step takes all of the examples. The trainer's gradients are read from the first moments of its optimizer. The
    reference starts each step from the trainer's weights, so that rounding does not add up. Examples with images
    are `Row`s, of which the reference takes what the model's own processor makes.
    """
    base = base or project.models()
    settings = {"dtype": "float32", "quantization": "none"} | spec.get("model", {})
    tolerance = TOLERANCES[settings["dtype"]]
    model = plain_model(base, **settings, adapted=adapted)
    model.save_pretrained(project.folder / "first")
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    examples = examples or rows(_EXAMPLES)
    if has_images := isinstance(examples[0], Row):
        write_rows(project, examples)
    else:
        project.write("rows.jsonl", jsonl(examples))
    training = {"batchSize": len(examples), "maxSteps": STEPS + 1, "scheduler": "constant", "warmupSteps": 0}
    usual = {
        "lora": {"initFrom": {"uri": "first"}},
        "training": training | {"learningRate": _RATE, "weightDecay": _DECAY, "maxGradNorm": 1},
        "checkpoint": {"everySteps": 1, "keep": STEPS},
        "pauseAtStep": STEPS,
    }
    spec = merged(usual, spec)
    ran = project.run(*flags, code=75, base=base, **spec)
    assert "device: CPU" not in ran.log
    encoded = [labelled(base, row) for row in examples] if has_images else project.examples(base=base, **spec)

    weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    moments = dict.fromkeys(parameters, 0)
    clear = dict.fromkeys(parameters, True)
    on_our_gradients = _AdamW(weights)
    on_their_gradients = _AdamW(weights)
    for step in range(1, STEPS + 1):
        model.load_state_dict(weights, strict=False)
        model.zero_grad()
        loss = (reference_loss if has_images else mean_loss)(model, encoded)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 1)
        theirs = {name: parameter.grad for name, parameter in parameters.items()}

        saved = read_checkpoint(project, ran, step)
        ours = {name: (moment - _BETA1 * moments[name]) / (1 - _BETA1) for name, moment in saved.first_moments.items()}
        _assert_close(f"the gradient of step {step}", ours, theirs, tolerance)
        assert saved.metrics[-1]["loss"] == pytest.approx(loss.item(), rel=tolerance / 10)
        assert saved.metrics[-1]["gradNorm"] == pytest.approx(norm.item(), rel=tolerance / 2)

        update = {name: saved.weights[name] - weights[name] for name in parameters}
        _assert_close(f"AdamW's step {step}", update, on_our_gradients.update(ours), TOLERANCES["float32"])
        # Adam takes a whole step along the sign of a gradient, which rounding decides where the gradient is small.
        clear = {name: clear[name] & (theirs[name].abs() > theirs[name].abs().mean()) for name in parameters}
        expected = on_their_gradients.update(theirs)
        compared = ({name: tensors[name][clear[name]] for name in parameters} for tensors in (update, expected))
        _assert_close(f"the update of step {step}", *compared, tolerance)
        weights = saved.weights
        moments = saved.first_moments
    return ran
