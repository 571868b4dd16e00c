"""The loop against transformers.Trainer, and against itself however a step is divided."""

import peft
import pytest
import torch
import transformers

from lorakeet.recipe import Training
from lorakeet_trainer.train.schedule import Schedule
from tests.support.models import load_plain, rows
from tests.support.project import jsonl, load_adapted, mean_loss


def trainer_history(project, examples, training, **arguments):
    """transformers.Trainer on the same padded batches, from the same first adapter."""
    schedule = Schedule(Training.model_validate(training), len(examples))
    batches = [[examples[index] for index in schedule.examples_of(step)] for step in range(1, schedule.total + 1)]
    base = load_plain(project.models())
    torch.manual_seed(42)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )

    def pad(items):
        (batch,) = (batches[item["step"]] for item in items)
        width = max(len(example["labels"]) for example in batch)
        batch = [example | {"attention_mask": [1] * len(example["labels"])} for example in batch]
        fills = {"input_ids": 0, "labels": -100, "attention_mask": 0}
        return {key: torch.tensor([(e[key] + [fill] * width)[:width] for e in batch]) for key, fill in fills.items()}

    settings = transformers.TrainingArguments(
        output_dir=project.folder / "reference",
        per_device_train_batch_size=1,
        max_steps=schedule.total,
        learning_rate=training["learningRate"],
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        **arguments,
    )
    steps = [{"step": step} for step in range(len(batches))]
    trainer = transformers.Trainer(model, settings, data_collator=pad, train_dataset=steps)
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row], model


@pytest.mark.parametrize(
    ("training", "arguments"),
    [
        ({}, {"lr_scheduler_type": "cosine", "warmup_steps": 0.03}),
        (
            {"scheduler": "linear", "warmupSteps": 3, "weightDecay": 0.5, "maxGradNorm": 0.3},
            {"lr_scheduler_type": "linear", "warmup_steps": 3, "weight_decay": 0.5, "max_grad_norm": 0.3},
        ),
        (
            {"scheduler": "constant", "warmupRatio": 0.25, "maxGradNorm": 0},
            {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 0.25, "max_grad_norm": 1e9},
        ),
    ],
)
def test_ten_steps_agree_with_transformers_trainer(project, training, arguments):
    training = {"maxSteps": 10, "batchSize": 7, "learningRate": 0.003} | training  # crosses partial batches
    ran, examples = project.run(training=training), project.examples()
    history, reference = trainer_history(project, examples, training, **arguments)
    assert len(history) == len(ran.metrics) == 10
    for ours, theirs in (("loss", "loss"), ("gradNorm", "grad_norm"), ("learningRate", "learning_rate")):
        assert ran.series(ours) == pytest.approx([row[theirs] for row in history], abs=1e-9 if "Rate" in ours else 1e-4)
    shipped = load_adapted(project.models(), ran.adapter)
    assert mean_loss(shipped, examples).item() == pytest.approx(mean_loss(reference, examples).item(), abs=1e-4)


@pytest.mark.parametrize(
    "runtime",
    [
        {"microBatchTokens": 1},
        {"microBatchTokens": 100},
        {"activationCheckpointing": "always"},
        {"attention": "eager", "microBatchTokens": 150},
        {"attention": "flash"},
    ],
)
def test_the_cut_does_not_change_the_result(project, runtime):
    training = {"maxSteps": 10, "learningRate": 0.003}
    whole = project.run_afresh(training=training, runtime={"microBatchTokens": 100_000})
    divided = project.run_afresh(training=training, runtime=runtime)
    assert divided.status["runId"] == whole.status["runId"]
    for key in ("loss", "gradNorm", "tokens"):
        assert divided.series(key) == pytest.approx(whole.series(key), abs=1e-4)


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_quantized_results_do_not_depend_on_the_micro_batch(project, quantization):
    one, all_ = (
        project.run_afresh(model={"quantization": quantization}, runtime={"microBatchTokens": n}) for n in (1, 9999)
    )
    assert one.series("gradNorm") == pytest.approx(all_.series("gradNorm"), abs=1e-4)


def test_a_step_is_divided_by_its_targets_and_not_a_mean_of_means(project):
    short, long = {"input_ids": [0, 5], "labels": [-100, 5]}, {"input_ids": list(range(100, 200))}
    project.write("rows.jsonl", jsonl([short, long]))
    model, examples = load_plain(project.models()), project.examples()
    each = [mean_loss(model, [example]).item() for example in examples]
    (loss,) = project.run(runtime={"microBatchTokens": 1}).series("loss")
    assert loss == pytest.approx((each[0] + 99 * each[1]) / 100, abs=1e-5)
    assert abs(loss - sum(each) / 2) > 0.01


def test_an_epoch_sees_every_token_once_and_epochs_may_be_fractional(project):
    project.write("rows.jsonl", jsonl(rows(20)))
    ran = project.run(training={"epochs": 1.5})
    assert ran.series("step") == [1, 2, 3, 4, 5, 6]
    assert (
        sum(ran.series("tokens")[:4])
        == ran.status["data"]["tokens"]
        == sum(len(e["labels"]) for e in project.examples())
    )
