"""This module lays out what `lorakeet preview` prints."""

from lorakeet.base import Json
from lorakeet_trainer.preview import Preview
from lorakeet_trainer.process.redaction import printable


def as_json(example: Preview) -> Json:
    own: Json = {"input_ids": example.input_ids, "labels": example.labels}
    if example.images:
        own["images"] = [
            {"start": start, "end": end, "width": image.size[0], "height": image.size[1], "sha256": image.digest}
            for image, start, end in example.images
        ]
    if example.rejected:
        return {"chosen": own, "rejected": as_json(example.rejected)}
    others = {"desirable": example.desirable, "expected": example.expected}
    return own | {name: value for name, value in others.items() if value is not None}


def as_text(example: Preview, number: int, colour: bool) -> str:
    if example.rejected:
        pair = {"chosen": example, "rejected": example.rejected}
        return "\n".join(_sequence(one, f"{number}, {name}", colour) for name, one in pair.items())
    verdict = {None: "", True: ", desirable", False: ", undesirable"}[example.desirable]
    expected = "" if example.expected is None else f"\n--- expected\n{printable(example.expected)}"
    return _sequence(example, f"{number}{verdict}", colour) + expected


def _sequence(example: Preview, title: str, colour: bool) -> str:
    marked, legend = ("\033[1;32m{}\033[0m", "in green") if colour else ("⟦{}⟧", "in ⟦brackets⟧")
    targets = sum(label >= 0 for label in example.labels)
    trained = f"{targets} targets {legend}" if targets else "after which answers are sampled"
    text = "".join((marked if target else "{}").format(printable(text)) for target, text in example.pieces)
    return f"--- example {title}: {len(example.input_ids)} tokens, {trained}\n{text}"
