"""Rows with generated pictures, and what plain transformers makes of them with the model's own processor."""

import random
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache

import torch
import transformers

from tests.support.models import sentence
from tests.support.project import jsonl
from tests.support.vision_models import picture, save_vision_model

_SIZES = [(64, 48), (30, 90), (56, 56), (100, 40)]
# Each row has so many images in each of its user turns. The first and the last row share a picture.
_LAYOUTS = [(1,), (0,), (2,), (1, 1), (0, 1), (1,)]


def vision_model(project, name):
    """Returns the folder of a tiny model, which is made once for all tests."""
    folder = project.models.root / f"vision-{name}"
    return folder if folder.exists() else save_vision_model(folder, name)


@dataclass
class Row:
    """A conversation in typed parts, whose image parts are filled from `pictures` in order."""

    messages: list
    pictures: list


def said(role, text, images=0, images_last=False):
    parts = [{"type": "image"}] * images + [{"type": "text", "text": text}]
    return {"role": role, "content": parts[::-1] if images_last else parts}


def image_rows(layouts=_LAYOUTS, seed=0):
    draw = random.Random(seed)
    rows = []
    shown = 0
    for number, layout in enumerate(layouts):
        messages = []
        for images in layout:
            messages += [said("user", sentence(draw, 6), images, number == 3), said("assistant", sentence(draw, 6))]
        numbers = [(shown + at) % 6 for at in range(sum(layout))]
        rows.append(Row(messages, [picture(100 * seed + one, _SIZES[one % len(_SIZES)]) for one in numbers]))
        shown += sum(layout)
    return rows


def saved(project, row, name):
    """Writes a row's pictures, and returns their paths."""
    paths = [f"pictures/{name}-{at}.png" for at in range(len(row.pictures))]
    for path, one in zip(paths, row.pictures, strict=True):
        one.save(project.write(path, b""))
    return paths


def write_rows(project, rows, name="rows"):
    items = [{"messages": row.messages, "images": saved(project, row, f"{name}-{at}")} for at, row in enumerate(rows)]
    return project.write(f"{name}.jsonl", jsonl(items))


@cache
def processor_of(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def processed(processor, messages, pictures, prompt=False):
    """Returns the model's inputs for the first turns of a row, by transformers alone."""
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
    pictures = pictures[: sum(part["type"] == "image" for message in messages for part in message["content"])]
    inputs = processor(
        text=[text], images=[pictures] if pictures else None, add_special_tokens=False, return_tensors="pt"
    )
    return {name: one.float() if one.is_floating_point() else one for name, one in inputs.items()}


def labelled(base, row):
    """Returns a row's inputs with labels. An answer goes from the end of its prompt to its stop token."""
    processor = processor_of(base)
    inputs = processed(processor, row.messages, row.pictures)
    ids = inputs["input_ids"][0].tolist()
    stops = transformers.GenerationConfig.from_pretrained(base).eos_token_id
    labels = torch.full((1, len(ids)), -100)
    for at in range(1, len(row.messages), 2):
        prompt = processor.decode(processed(processor, row.messages[:at], row.pictures, prompt=True)["input_ids"][0])
        start = bisect_right(range(len(ids)), len(prompt), key=lambda index: len(processor.decode(ids[: index + 1])))
        end = next(index + 1 for index in range(start, len(ids)) if ids[index] in stops)
        labels[0, start:end] = torch.tensor(ids[start:end])
    return inputs | {"labels": labels}


def answer_logprobs(model, inputs):
    """Returns the log-probability of each label, from the model's own forward pass."""
    labels = inputs["labels"][0, 1:]
    logits = model(**{name: one for name, one in inputs.items() if name != "labels"}, use_cache=False).logits[0, :-1]
    return logits.log_softmax(1)[labels >= 0].gather(1, labels[labels >= 0, None])[:, 0]


def reference_loss(model, examples):
    return -torch.cat([answer_logprobs(model, inputs) for inputs in examples]).mean()


def greedy(model, processor, messages, pictures, tokens):
    inputs = processed(processor, messages, pictures, prompt=True)
    output = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
