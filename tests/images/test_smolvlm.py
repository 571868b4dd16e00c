"""A real vision model learns examples/images.yaml, whose answers only the pictures tell."""

import json
import random
import runpy
import textwrap
from pathlib import Path
from statistics import fmean

import PIL.Image
import pytest
import yaml

from tests.support.image_rows import greedy, said
from tests.support.project import jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"


def read_rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.slow
def test_it_learns_from_the_pictures_and_answers_alike_in_plain_peft(project):
    script = project.write("data/draw_shapes.py", (EXAMPLES / "data/draw_shapes.py").read_text())
    runpy.run_path(str(script), run_name="__main__")
    folder = project.folder / "data/shapes"
    trained, held = (read_rows(folder / f"{name}.jsonl") for name in ("train", "held-out"))
    assert len({row["prompt"] for row in trained + held}) == 1
    assert len({(folder / row["image"]).read_bytes() for row in trained + held}) == len(trained + held)

    # The same run also answers the held-out rows with their images shuffled. That lowers the mean, so there is no gate.
    others = random.Random(0).sample(held, len(held))
    shuffled = [row | {"image": other["image"]} for row, other in zip(held, others, strict=True)]
    project.write("data/shapes/shuffled.jsonl", jsonl(shuffled))
    job = yaml.safe_load((EXAMPLES / "images.yaml").read_text())
    datasets = job["spec"]["evaluation"]["datasets"]
    datasets.append(datasets[0] | {"uri": "data/shapes/shuffled.jsonl"})
    (gate,) = job["spec"]["scoring"].pop("gate")
    ran = project.cli("run", project.write("images.yaml", yaml.safe_dump(job)), "--json")
    assert ran.code == 0, ran.log

    predictions = read_rows(ran.adapter.parent / "predictions.jsonl")
    assert [one["expected"].strip() for one in predictions] == [row["completion"] for row in held + shuffled]
    own, mixed = predictions[: len(held)], predictions[len(held) :]
    base = fmean(one["baseScores"]["accuracy"] for one in own)
    learnt, fallen = (fmean(one["scores"]["accuracy"] for one in some) for some in (own, mixed))
    print(f"accuracy: {base:.2f} for the base, {learnt:.2f} for the adapter, and {fallen:.2f} with shuffled images")
    # A guess among the three words is right one time in three.
    assert base <= 1 / 3 and learnt >= gate["atLeast"] and fallen <= 0.5

    code = textwrap.dedent((ran.adapter / "README.md").read_text().split("## Use\n")[1].partition("## ")[0])
    exec(code.replace("path/to/this/folder", str(ran.adapter)), names := {})
    model, processor = names["model"].float(), names["processor"]  # Many CPUs only emulate the base's bfloat16.
    assert processor.image_processor.size["longest_edge"] == 512
    for row, prediction in zip(held, own, strict=True):
        asked, pictures = [said("user", row["prompt"], 1)], [PIL.Image.open(folder / row["image"])]
        assert greedy(model, processor, asked, pictures, job["spec"]["scoring"]["maxNewTokens"]) == prediction["answer"]
