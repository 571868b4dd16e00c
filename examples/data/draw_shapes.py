"""Draws the pictures of examples/images.yaml, and writes its rows to `shapes/` beside this file."""

import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 256
PROMPT = "What shape is this? Answer with its code word."
# These are the words for a triangle, a square and a disc, by their corners. No model can know them.
WORDS = {3: "hotel", 4: "echo", 60: "golf"}
# Each shape comes in every colour equally often, so that the colour tells nothing.
COLOURS = ("red", "green", "blue", "orange")
REPEATS = {"train": 2, "held-out": 1}


def picture(draw: random.Random, corners: int, colour: str) -> Image.Image:
    """Returns one shape on white, at a random size, place and tilt."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    radius = draw.randint(SIDE // 4, SIDE // 3)
    x, y = (draw.randint(radius, SIDE - radius) for _ in range(2))
    ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, draw.randint(-15, 15), colour)
    return image


def main() -> None:
    folder = Path(__file__).parent / "shapes"
    folder.mkdir(exist_ok=True)
    draw = random.Random(0)
    for split, repeats in REPEATS.items():
        with (folder / f"{split}.jsonl").open("w") as rows:
            for number, (colour, corners) in enumerate(product(COLOURS * repeats, WORDS)):
                name = f"{split}-{number}.png"
                picture(draw, corners, colour).save(folder / name)
                print(json.dumps({"image": name, "prompt": PROMPT, "completion": WORDS[corners]}), file=rows)
    print(f"Wrote the pictures and their rows to {folder}")


if __name__ == "__main__":
    main()
