"""DPO, KTO and GRPO on images, against their formulas over the model's own forward pass."""

import pytest
import torch

from lorakeet import method
from lorakeet.memory import MicroBatching
from lorakeet_trainer.objectives.dpo import Dpo
from lorakeet_trainer.objectives.kto import Kto
from lorakeet_trainer.train.rollouts import Rollouts
from tests.support.image_rows import (
    Row,
    answer_logprobs,
    labelled,
    processed,
    processor_of,
    said,
    saved,
    vision_model,
)
from tests.support.marks import long, long_except
from tests.support.methods import VOWELS, record_gradients
from tests.support.policies import assert_same_gradients, load, plain_peft
from tests.support.project import jsonl, load_adapted
from tests.support.vision_models import picture

# The first two prompts have the same tokens and other pictures, so they must not share their beginning.
PROMPTS = [
    Row([said("user", "red bird", 1)], [picture(0)]),
    Row([said("user", "red bird", 1)], [picture(1)]),
    Row([said("user", "no tree")], []),
    Row([said("user", "seed", 2)], [picture(2, (30, 90)), picture(0)]),
]


def with_answer(row, text):
    return Row([*row.messages, said("assistant", text)], row.pictures)


def write(project, columns):
    rows = [
        {"prompt": row.messages, "images": saved(project, row, str(at))} | columns(at) for at, row in enumerate(PROMPTS)
    ]
    project.write("rows.jsonl", jsonl(rows))


def gain(model, base, row):
    """Returns how much likelier the row's answer is with the adapter than without."""
    inputs = labelled(base, row)
    with torch.no_grad(), model.disable_adapter():
        reference = answer_logprobs(model, inputs).sum()
    return answer_logprobs(model, inputs).sum() - reference


@pytest.mark.parametrize("name", long_except(["gemma3", "qwen3_vl"], ["gemma3", "qwen3_vl", "llama4", "internvl"]))
@pytest.mark.parametrize("lora", [{}, long({"targetPattern": r".*(proj|fc\d)"})], ids=["frozen", "tower"])
def test_dpo(project, name, lora):
    base = vision_model(project, name)
    write(project, lambda _: {"chosen": "yes bird", "rejected": "no small seed"})
    loaded = load(project, base=base, method={"dpo": {"beta": 0.5}}, lora=lora)
    model = plain_peft(base, loaded.adapter)
    margins = [
        gain(model, base, with_answer(row, "yes bird")) - gain(model, base, with_answer(row, "no small seed"))
        for row in PROMPTS
    ]
    (loss := -torch.nn.functional.logsigmoid(0.5 * torch.stack(margins)).mean()).backward()
    for tokens in (4096, 1):
        loaded.fit.micro_batching = MicroBatching(tokens, 0)
        examples = [loaded.tokens[at] for at in range(len(PROMPTS))]
        metrics = loaded.engine.forward_backward(loaded.adapter, examples, Dpo(method.Dpo(beta=0.5)))
        assert metrics.loss == pytest.approx(loss.item(), rel=1e-4)
        assert_same_gradients(loaded.adapter, model)


def test_ktos_mismatched_answers_keep_their_prompts_images(project):
    base = vision_model(project, "qwen3_vl")
    answers = ["yes", "no bird", "small seed", "loud"]
    write(project, lambda at: {"completion": answers[at], "label": at % 2 == 0})
    loaded = load(project, base=base, method={"kto": {}})
    with torch.no_grad():
        for sign in (1, -1):  # The term is never below zero, so one of the two directions shows it.
            for name, parameter in loaded.adapter.parameters.items():
                parameter.mul_(sign if "lora_B" in name else 1)
            model = plain_peft(base, loaded.adapter)
            gains = [gain(model, base, with_answer(row, answers[at - 1])) for at, row in enumerate(PROMPTS)]
            if (expected := torch.stack(gains).mean().item()) > 0:
                break
    examples = [loaded.tokens[at] for at in range(len(PROMPTS))]
    metrics = loaded.engine.forward_backward(loaded.adapter, examples, Kto(method.Kto(), 512))
    assert metrics.others["kl"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", long_except(["qwen3_vl"], ["qwen3_vl", "gemma3", "llava_next"]))
def test_grpo_learns_from_samples_that_saw_the_images(project, monkeypatch, name):
    base = vision_model(project, name)
    write(project, lambda _: {"scale": 1})
    groups = []
    sampled = Rollouts.of
    monkeypatch.setattr(Rollouts, "of", lambda *given: groups.append((given[1], sampled(*given))) or groups[-1][1])
    gradients = record_gradients(monkeypatch)
    grpo = {"rewards": [VOWELS], "generations": 3, "maxNewTokens": 5, "beta": 0}
    training = {"maxSteps": 1, "batchSize": 4, "learningRate": 1e-12, "maxGradNorm": 0}
    ran = project.run(base=base, method={"grpo": grpo}, training=training)

    model = load_adapted(base, ran.adapter)
    total = count = 0
    for example, group in zip(*groups[0], strict=True):
        row = PROMPTS[example.origin.position]
        prompt = processed(processor_of(base), row.messages, row.pictures, prompt=True)
        rewards = torch.tensor(group.rewards)
        for sequence, advantage in zip(
            group.sequences, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
        ):
            answer = torch.from_numpy(sequence.targets)[None]
            tails = {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
            tails |= {key: torch.zeros_like(answer) for key in prompt if key.endswith("type_ids")}
            inputs = prompt | {key: torch.cat([prompt[key], tail], 1) for key, tail in tails.items()}
            inputs["labels"] = torch.cat([torch.full_like(prompt["input_ids"], -100), answer], 1)
            total -= advantage * answer_logprobs(model, inputs).sum()
            count += answer.numel()
    (total / count).backward()
    theirs = {key: one.grad for key, one in model.named_parameters() if "lora_B" in key}
    assert all((gradients[0][key] - one).norm() < 1e-3 * one.norm() for key, one in theirs.items())
    assert "<img" in (ran.adapter.parent / "report.html").read_text()
