"""Small tasks for DPO, KTO and GRPO, and a look at what a run computes."""

import json
import random
import shutil

from lorakeet_trainer.scoring.generation import Generator
from lorakeet_trainer.train import loop
from tests.support.manifests import merged
from tests.support.models import sentence
from tests.support.project import jsonl

METHODS = ["dpo", "kto", "grpo"]
VOWELS = {
    "name": "vowels",
    "type": "python",
    "source": "def grade(answer, expected, row):\n    return sum(map(answer.count, 'aeiou')) * row['scale']",
}
HAS_E = {"name": "e", "type": "regex", "pattern": "e"}


def method_rows(method, count=13, seed=0):
    draw = random.Random(seed)

    def row(number):
        prompt = {"prompt": sentence(draw, 14)}
        if method == "dpo":
            return prompt | {"chosen": f"yes {sentence(draw, 8)}", "rejected": f"no {sentence(draw, 12)}"}
        if method == "kto":
            return prompt | {
                "completion": f"{['no', 'yes'][number % 2]} {sentence(draw, 8)}",
                "label": bool(number % 2),
            }
        return prompt | {"scale": number % 3}  # A third of the groups have no signal.

    return [row(number) for number in range(count)]


def stopping_soon(project, kind="llama", **changes):
    """Returns a model with many stop tokens, so that its sampled answers differ in length."""
    folder = project.folder / f"stopping-{kind}"
    if not folder.exists():
        shutil.copytree(project.models(kind, **changes), folder)
        settings = json.loads((folder / "generation_config.json").read_text())
        settings["eos_token_id"] += list(range(150, 190))
        (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def recipe(project, method, settings=None, kind="llama", **spec):
    """Writes the task's rows, and returns its spec. With 13 rows, each epoch ends in a step of one."""
    project.write("rows.jsonl", jsonl(method_rows(method)))
    project.write("held.jsonl", jsonl(method_rows(method, 4, seed=1)))
    sampling = {"rewards": [VOWELS], "generations": 3, "maxNewTokens": 10} if method == "grpo" else {}
    usual = {
        "method": {method: sampling | (settings or {})},
        "base": stopping_soon(project, kind) if method == "grpo" else project.models(kind),
        "training": {"maxSteps": 5, "batchSize": 4, "learningRate": 0.003},
        "evaluation": {"datasets": [{"uri": "held.jsonl"}], "everySteps": 3},
    }
    return merged(usual, spec)


def figures(ran):
    """Returns all of a run's figures that do not depend on the clock, by their step and name."""
    return {(row["step"], key): value for row in ran.metrics for key, value in row.items() if key != "seconds"}


def record_gradients(monkeypatch):
    """Returns a list that gets each step's gradients, by the names of peft's parameters."""
    steps = []
    update = loop.update

    def recording(adapter, *rest):
        steps.append({name: parameter.grad.cpu().clone() for name, parameter in adapter.parameters.items()})
        update(adapter, *rest)

    monkeypatch.setattr(loop, "update", recording)
    return steps


def record_samples(monkeypatch):
    """Returns a list that gets the prompts and the answers of each training step."""
    steps = []
    answers = Generator.answers

    def recording(generator, prompts, adapter, seeds=None):
        found = answers(generator, prompts, adapter, seeds)
        if seeds and seeds[0][1]:
            steps.append(([prompt.ids.tolist() for prompt in prompts], found))
        return found

    monkeypatch.setattr(Generator, "answers", recording)
    return steps
