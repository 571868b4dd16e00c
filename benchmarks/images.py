"""The benchmarks' workload on images: a random vision model, generated pictures, and how a run on them is timed."""

import io
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import PIL.Image
import transformers

from benchmarks import common
from lorakeet.base import Json

EPOCHS = 3
# Lorakeet neither adapts nor quantizes the tower and the projector, so a peer is told the same.
LANGUAGE_LAYERS = r".*\.text_model\..*_proj"
UNQUANTIZED = ["model.vision_model", "model.connector", "lm_head"]

_PHOTO = (1024, 768)
# Nothing follows an answer's stop token. TRL would train on it, and Lorakeet would not.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder: Path, shape: Json, tiles_across: int) -> Path:
    """Writes an Idefics 3 model with random weights. Its processor scales an image to so many tiles on a side."""
    common.write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens(["<global-img>", *places], special_tokens=True)
    tile, patch = shape["vision_config"]["image_size"], shape["vision_config"]["patch_size"]
    sizes = {"size": {"longest_edge": tiles_across * tile}, "max_image_size": {"longest_edge": tile}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes),
        tokenizer,
        image_seq_len=(tile // patch // shape["scale_factor"]) ** 2,
        chat_template=_TEMPLATE,
    )
    processor.save_pretrained(folder)
    tokens = {"image_token_id": processor.image_token_id, "pad_token_id": tokenizer.pad_token_id}
    return common.write_weights(folder, shape | tokens, transformers.AutoModelForImageTextToText)


def picture(draw: random.Random, size: tuple[int, int], grain: int) -> bytes:
    """Returns a JPEG file of random colours, in blurred spots that are `grain` pixels wide."""
    width, height = size[0] // grain, size[1] // grain
    spots = PIL.Image.frombytes("RGB", (width, height), draw.randbytes(3 * width * height))
    spots.resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def rows(count: int, folder: Path, size: tuple[int, int] = _PHOTO, grain: int = 16) -> Iterator[Json]:
    """Yields questions with their answers, and writes a picture of its own for each into the data file's folder."""
    draw, words = random.Random(0), common.words()
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(picture(draw, size, grain))
        question, answer = (" ".join(draw.choices(words, k=draw.randint(5, most))) for most in (30, 60))
        yield {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": answer}],
            "images": [f"{number}.jpg"],
        }


def peer_dataset(found: list[Json], folder: Path) -> Any:
    """Returns rows as TRL takes them, with images that are decoded when a batch is made."""
    import datasets

    located = [row | {"images": [str(folder / name) for name in row["images"]]} for row in found]
    return datasets.Dataset.from_list(located).cast_column("images", datasets.List(datasets.Image()))


def speed(steps: list[Json], steps_per_epoch: int) -> float:
    """Returns the tokens a second of these steps, which are a run's first epoch or more.

    The first step holds each trainer's warming up, so it is not timed. Leaving it out would give Lorakeet that step's
    images for nothing in the later epochs. So it is charged at the rate of the rest of the first epoch.
    """
    first, epoch, last = steps[0], steps[steps_per_epoch - 1], steps[-1]
    first_epoch = (epoch["at"] - first["at"]) * epoch["tokens"] / (epoch["tokens"] - first["tokens"])
    return last["tokens"] / (first_epoch + last["at"] - epoch["at"])
