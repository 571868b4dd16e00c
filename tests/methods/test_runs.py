"""What a method's run reports and stores, and how it goes with the other features."""

import html
import json
import math
import re

import pytest
import torch

from lorakeet_trainer.conversation import Conversation
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.objectives.kto import Kto
from tests.support.manifests import merged
from tests.support.marks import long
from tests.support.methods import HAS_E, METHODS, VOWELS, method_rows, recipe, record_samples
from tests.support.models import load_plain, make_tokenizer
from tests.support.project import assert_merged, jsonl, load_adapted, mean_loss
from tests.support.scoring import EXACT, plain_answers, predictions

ASKED = "<s><|im_start|>user\nblue<|im_end|>\n<|im_start|>assistant\n"
LEARNING = {"maxSteps": 12, "learningRate": 0.01}


def reasons(ran):
    return {warning["reason"] for warning in ran.status.get("warnings", ())}


@torch.no_grad()
def logprob(model, example):
    return -mean_loss(model, [example]).item() * sum(label >= 0 for label in example["labels"])


def test_dpos_evaluation_is_that_of_plain_peft_and_is_reported(project):
    spec = recipe(project, "dpo", training=LEARNING, output={"merge": True}, lora={"dropout": 0.5})
    ran = project.run(**spec)
    adapted = load_adapted(spec["base"], ran.adapter).eval()
    base = load_plain(spec["base"])
    margins = torch.tensor(
        [
            0.1
            * sum(
                sign * (logprob(adapted, pair[name]) - logprob(base, pair[name]))
                for name, sign in (("chosen", 1), ("rejected", -1))
            )
            for pair in project.examples(**spec, data={"uri": "held.jsonl"})
        ]
    )
    last = ran.metrics[-1]
    assert last["evalLoss"] == pytest.approx(-margins.sigmoid().log().mean().item(), abs=1e-4)
    assert last["evalRewardMargin"] == pytest.approx(margins.mean().item(), abs=1e-4)
    assert last["evalRewardAccuracy"] == (margins > 0).float().mean() > 0.5
    assert ran.series("loss")[0] == pytest.approx(math.log(2), abs=1e-5) and "DropoutIgnored" in reasons(ran)
    assert ran.status["progress"]["rewardAccuracy"] == last["rewardAccuracy"]
    assert "Held-out preference accuracy" in (ran.adapter.parent / "report.html").read_text()
    assert_merged(ran.merged, spec["base"], ran.adapter)
    assert project.cli("chat", project.folder / "job.yaml", "-p", "red", "--max-tokens", 2).code == 0


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (
            "llama",
            {"model": {"quantization": "nf4"}, "lora": {"dora": True}, "tokenizer": {"addTokens": ["bird seed"]}},
        ),
        long("gpt2", {"model": {"dtype": "float16"}, "lora": {"modulesToSave": ["lm_head"]}}),
        long("qwen3_moe", {"model": {"quantization": "int8"}, "lora": {"experts": True}}),
        long("jamba", {}),
        long("phi3", {}),
    ],
)
@pytest.mark.parametrize("method", METHODS)
def test_the_reference_stays_the_untrained_model_with_every_kind_of_adapter(
    project, monkeypatch, method, kind, changes
):
    """Whenever the reference is used, it is also given one fixed sequence."""
    seen = {}
    logprobs = Policy.logprobs

    def recording(policy, sequences, adapter):
        if adapter is None:
            seen.setdefault("probe", sequences[:1])
            seen.setdefault("found", []).append(logprobs(policy, seen["probe"], None)[0].detach())
        return logprobs(policy, sequences, adapter)

    monkeypatch.setattr(Policy, "logprobs", recording)
    ran = project.run(**recipe(project, method, {"beta": 0.1}, kind, **changes))
    assert len(seen["found"]) > 3 and all(torch.equal(one, seen["found"][0]) for one in seen["found"])
    first = {"dpo": ("loss", math.log(2)), "kto": ("loss", 0.5), "grpo": ("kl", 0)}[method]
    assert ran.series(first[0])[0] == pytest.approx(first[1], abs=2e-3)
    assert abs(ran.series(first[0])[-1] - first[1]) > max(1e-3, 5 * abs(ran.series(first[0])[0] - first[1]))


@pytest.mark.slow
def test_grpo_learns_and_its_report_shows_the_answers_as_text(project, monkeypatch):
    samples = record_samples(monkeypatch)
    rewards = [VOWELS, HAS_E | {"weight": 0}]
    training = {"maxSteps": 20, "batchSize": 8, "learningRate": 0.03}
    spec = recipe(project, "grpo", {"rewards": rewards, "generations": 12}, training=training)
    project.write("rows.jsonl", jsonl(row | {"prompt": f"<script>{row['prompt']}"} for row in method_rows("grpo")))
    ran = project.run(**merged(spec, {"evaluation": {"keepBest": True, "everySteps": 10}}))
    held_out = ran.series("evalReward")
    assert held_out[-1] > 1.5 * held_out[0] and ran.series("evalLoss") == [-reward for reward in held_out]
    assert ran.series("rewards/vowels") == ran.series("reward") and len(ran.series("rewards/e")) == 20
    assert ran.status["progress"]["reward"] == round(ran.series("reward")[-1], 4)
    stops = json.loads((ran.adapter / "generation_config.json").read_text())["eos_token_id"]
    cut_off = [sum(answer[-1] not in stops for answer in answers) / len(answers) for _, answers in samples]
    assert ran.series("cutOff") == pytest.approx(cut_off)
    rollouts = json.loads((ran.adapter.parent / "run.json").read_text())["rollouts"]
    assert [one["step"] for one in rollouts] == [1, *range(2, 21, 2)]
    page = (ran.adapter.parent / "report.html").read_text()
    assert "<script" not in page and "Reward: vowels" in page
    shown = list(map(html.unescape, re.findall(r"<pre>\n(.*?)</pre>", page, re.DOTALL)))
    assert rollouts[-1]["prompt"] in shown and rollouts[-1]["bestReward"] >= rollouts[-1]["worstReward"]


@pytest.mark.slow
def test_samples_follow_from_the_seed_the_step_and_the_row(project, monkeypatch):
    samples = record_samples(monkeypatch)
    spec = recipe(project, "grpo", training={"batchSize": 13, "maxSteps": 2})
    for training in ({}, {"batchSize": 5}, {"seed": 1}):
        project.run_afresh(**merged(spec, {"training": training}))
    whole, second, fewer, _, reseeded, _ = (
        {(tuple(p), at % 3): a for at, (p, a) in enumerate(zip(*step, strict=True))} for step in samples
    )
    assert len(fewer) == 15 and fewer.items() <= whole.items()
    # The first step has a rate of zero, so the second samples from the same adapter.
    for other in (second, reseeded):
        assert other.keys() == whole.keys() and sum(other[key] == whole[key] for key in whole) < 3


def test_grpo_says_when_it_has_no_signal_or_its_answers_are_cut_off(project):
    never = {"name": "never", "type": "regex", "pattern": "parrot"}
    spec = recipe(project, "grpo", {"rewards": [never], "maxNewTokens": 2}, training={"maxSteps": 3})
    ran = project.run(code=2, **spec)
    assert {"NoRewardSignal", "SamplesCutOff"} <= reasons(ran) and "ever differed in reward" in ran.ready["message"]
    healthy = project.run(**recipe(project, "grpo", {"maxNewTokens": 30}, training={"maxSteps": 3}))
    assert not {"NoRewardSignal", "SamplesCutOff"} & reasons(healthy)


@pytest.mark.parametrize("method", METHODS)
def test_scoring_expects_the_good_answers(project, method):
    spec = recipe(project, method, scoring={"graders": [HAS_E if method == "grpo" else EXACT], "maxNewTokens": 4})
    ran = project.run(**spec | {"base": project.models()})
    found = predictions(ran.adapter.parent)
    rows = [row for row in method_rows(method, 4, seed=1) if row.get("label", True)]
    assert [one["expected"] for one in found] == [row.get("chosen") or row.get("completion") for row in rows]
    assert [one["answer"] for one in found] == plain_answers(
        project.models(), ran.adapter, [r["prompt"] for r in rows], 4
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", long("kto"), "grpo"])
def test_the_winner_of_a_sweep_over_beta_is_the_plain_run_of_its_value(project, method):
    spec = recipe(project, method, training={"maxSteps": 6}, scoring={"graders": [HAS_E], "maxNewTokens": 3})
    swept = project.run_afresh(**spec, sweep={"beta": [0.05, 0.5], "metric": "e"})
    assert len({trial["runId"] for trial in swept.status["trials"]}) == 2
    (won,) = (trial for trial in swept.status["trials"] if trial["state"] == "Won")
    listed = project.cli("runs", project.folder / "job.yaml")
    assert "beta" in listed.out and "0.05" in listed.out, listed.out
    plain = project.run_afresh(**merged(spec, {"method": {method: won["values"]}}))
    assert (plain.status["runId"], plain.status["adapter"]["sha256"]) == (
        won["runId"],
        swept.status["adapter"]["sha256"],
    )


@pytest.mark.slow
def test_a_tracker_gets_the_methods_figures(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rewards = [VOWELS | {"name": "manyVowels"}]
    ran = project.run(**recipe(project, "grpo", {"rewards": rewards}, tracking={"tensorboard": {}, "logEverySteps": 1}))
    events = EventAccumulator(str(ran.adapter.parent / "tensorboard")).Reload()
    names = {
        "train/rewards/manyVowels": "reward",
        "train/no_signal": "noSignal",
        "eval/answer_tokens": "evalAnswerTokens",
    }
    for name, key in names.items():
        assert [event.value for event in events.Scalars(name)] == pytest.approx(ran.series(key))


def test_ktos_evaluation_does_not_take_a_prompts_own_answer_for_a_mismatched_one(project, monkeypatch):
    pairs = []
    mismatched = Kto._mismatched
    monkeypatch.setattr(Kto, "_mismatched", lambda kto, *rows: pairs.append(rows) or mismatched(kto, *rows))
    spec = recipe(project, "kto", training={"maxSteps": 1})
    project.write("held.jsonl", jsonl(method_rows("dpo", 20)))
    project.run(**spec)
    assert sum(len({row.ids[~row.is_target].tobytes() for row in rows}) == 1 for rows in pairs[:40]) < 5


@pytest.mark.parametrize(
    ("row", "asked", "prompt"),
    [
        ({"question": "red", "chosen": "yes", "rejected": "no"}, ["--row", '{"question": "blue"}'], ASKED),
        (
            {"prompt": "red", "chosen": "yes", "rejected": "no"},
            ["--row", '{"prompt": "blue", "chosen": "a", "rejected": "b"}'],
            ASKED,
        ),
        ({"chosen": "red bird yes", "rejected": "red bird no"}, ["-p", "blue"], "<s>blue"),
    ],
)
def test_chat_asks_in_the_form_that_the_pairs_had(project, monkeypatch, row, asked, prompt):
    project.write("rows.jsonl", jsonl([row]))
    project.run(method={"dpo": {}})
    found = []
    own = Conversation._prompt
    monkeypatch.setattr(Conversation, "_prompt", lambda *given: found.append(own(*given)) or found[-1])
    ran = project.cli("chat", project.folder / "job.yaml", *asked, "--max-tokens", 1)
    assert ran.code == 0 and make_tokenizer().decode(found[0].ids) == prompt, ran.log
