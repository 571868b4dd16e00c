"""A step on images, against the model's own forward pass on its processor's output."""

import pytest
import torch

from lorakeet.memory import MicroBatching
from lorakeet_trainer.data.sequence import as_prompt
from lorakeet_trainer.model.generation import Sampling
from lorakeet_trainer.objectives.supervised import Supervised
from tests.support.image_rows import (
    Row,
    image_rows,
    labelled,
    processed,
    processor_of,
    reference_loss,
    vision_model,
    write_rows,
)
from tests.support.marks import long_except
from tests.support.models import load_plain
from tests.support.policies import load, plain_peft
from tests.support.vision_models import VISION_ARCHITECTURES, picture

NAMED = ["gemma3", "qwen3_vl", "llama4", "mistral3", "llava"]
TRAINABLE = [name for name in VISION_ARCHITECTURES if name != "mllama"]
CUTS = [MicroBatching(4096, 0), MicroBatching(1, 2), MicroBatching(150, 1, tiled=True)]
EVERYWHERE = {"targetPattern": r".*(proj|fc\d|qkv|linear(_\d)?|linear_fc\d)"}


def assert_step_agrees(project, name, **spec):
    base = vision_model(project, name)
    write_rows(project, rows := image_rows())
    loaded = load(project, base=base, **{"training": {"epochs": 2}} | spec)
    examples = [loaded.tokens[index] for index in range(len(rows))]
    expected = [labelled(base, row) for row in rows]
    for example, inputs in zip(examples, expected, strict=True):
        (sequence,) = example.sequences
        assert sequence.ids.tolist() == inputs["input_ids"][0].tolist()
        assert sequence.is_target.tolist() == (inputs["labels"][0] >= 0).tolist()
    reference = plain_peft(base, loaded.adapter)
    (loss := reference_loss(reference, expected)).backward()
    theirs = {name: one.grad for name, one in reference.named_parameters() if one.requires_grad}
    assert theirs.keys() == loaded.adapter.parameters.keys()
    for cut in CUTS:
        loaded.fit.micro_batching = cut
        metrics = loaded.engine.forward_backward(loaded.adapter, examples, Supervised())
        assert metrics.loss == pytest.approx(loss.item(), rel=1e-5), cut
        for name, parameter in loaded.adapter.parameters.items():
            # LLaVA takes its features from before the tower's last layer, which so gets no gradient.
            gradient = torch.zeros_like(parameter) if theirs[name] is None else theirs[name]
            assert (parameter.grad - gradient).norm() <= 1e-3 * gradient.norm() + 1e-7, (cut, name)
    return loaded, reference


@pytest.mark.parametrize("name", long_except([*NAMED, "internvl"], TRAINABLE))
def test_loss_gradients_and_answers_with_a_frozen_tower(project, name):
    loaded, reference = assert_step_agrees(project, name)
    assert not any("vis" in name for name in loaded.adapter.parameters)

    rows = image_rows()
    asked = [processed(processor_of(vision_model(project, name)), r.messages[:-1], r.pictures, True) for r in rows]
    placed = (loaded.tokens[index].sequences[0].images for index in range(len(rows)))
    prompts = [as_prompt(one["input_ids"][0].tolist(), images) for one, images in zip(asked, placed, strict=True)]
    answers = loaded.policy.generate(prompts, loaded.adapter, Sampling([1], 4))
    (text_alone,) = loaded.policy.generate(prompts[1:2], loaded.adapter, Sampling([1], 4))
    for inputs, answer in zip([*asked, asked[1]], [*answers, text_alone], strict=True):
        expected = reference.generate(**inputs, do_sample=False, max_new_tokens=4, eos_token_id=1)
        assert answer.ids.tolist() == expected[0].tolist()


@pytest.mark.parametrize("name", long_except(["qwen3_vl", "llava"], TRAINABLE))
def test_loss_and_gradients_with_adapters_in_the_tower_too(project, name):
    loaded, _ = assert_step_agrees(project, name, lora=EVERYWHERE)
    assert any("vis" in name and one.grad.any() for name, one in loaded.adapter.parameters.items())


@pytest.mark.parametrize("name", long_except(["gemma3"], ["gemma3", "gemma4", "qwen3_vl", "mistral3"]))
def test_with_padding_and_eager_attention(project, name):
    loaded, _ = assert_step_agrees(project, name, runtime={"attention": "eager"})
    assert not loaded.policy.attention.packed


@pytest.mark.parametrize(
    ("name", "lora", "parts"),
    [
        ("mistral3", {"targetModules": ["multi_modal_projector"]}, {"multi_modal_projector"}),
        ("llava", {"targetModules": ["q_proj", "fc1"]}, {"vision_tower", "language_model"}),
        ("gemma3", {"modulesToSave": ["multi_modal_projector"]}, {"multi_modal_projector", "language_model"}),
    ],
)
def test_a_name_that_the_language_model_lacks_reaches_the_tower(project, name, lora, parts):
    loaded, _ = assert_step_agrees(project, name, lora=lora)
    assert {name.split(".")[3] for name in loaded.adapter.parameters} == parts
    assert not any("vision" in name and "q_proj" in name for name in loaded.adapter.parameters)


@pytest.mark.parametrize(("lora", "epochs", "encodings"), [({}, 2, 6), (EVERYWHERE, 2, 12)])
def test_a_frozen_tower_encodes_each_image_once(project, lora, epochs, encodings):
    write_rows(project, rows := image_rows())
    loaded = load(project, base=vision_model(project, "qwen3_vl"), lora=lora, training={"epochs": epochs})
    calls = []
    loaded.policy.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    loaded.fit.micro_batching = CUTS[0]
    for _ in range(epochs):
        loaded.engine.forward_backward(loaded.adapter, [loaded.tokens[at] for at in range(len(rows))], Supervised())
    assert len(calls) == encodings


def test_an_image_of_a_single_token(project):
    base = vision_model(project, "mistral3")
    row = Row(image_rows([(2,)])[0].messages, [picture(0, (12, 12)), picture(1)])
    write_rows(project, [row])
    inputs = labelled(base, row)
    first = project.examples(base=base)[0]["images"][0]
    assert first["end"] - first["start"] == 2  # The second token ends the image.
    expected = reference_loss(load_plain(base), [inputs]).item()
    assert project.run(base=base, training={"maxSteps": 1}).series("loss") == pytest.approx([expected], rel=1e-5)
