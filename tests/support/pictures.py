"""Image files, and rows with images as `Parsing` gives them. No model is needed."""

import base64
import io
from dataclasses import dataclass

import numpy as np
import PIL.Image

from lorakeet.job import Spec
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.images import IMAGE
from lorakeet_trainer.data.parsing import Parsing
from tests.support.project import jsonl


def saved(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(width):
    """Tests tell images apart by their width."""
    return saved(noise(width, 5))


def encoded(width):
    return base64.b64encode(png(width)).decode()


def data_url(width):
    return f"data:image/png;base64,{encoded(width)}"


def shown(parsed):
    """The turns joined by `|`, with each image as its width in brackets. A bad row is its message."""
    if isinstance(parsed, BadRow):
        return str(parsed)
    first, *others = "|".join(turn["content"] for turn in parsed.messages).split(IMAGE)
    return first + "".join(f"[{image.size[0]}]{text}" for image, text in zip(parsed.images, others, strict=True))


def parsing(uri, notify=lambda *_: None, method=None, blindness=None, **fields):
    spec = {"model": {"uri": "m"}, "datasets": [{"uri": str(uri)} | fields], "output": {"uri": "s3://elsewhere/out"}}
    spec = Spec.model_validate(spec | ({"method": method} if method else {}))
    return Parsing(spec, spec.datasets[0], blindness, set(), notify)


@dataclass
class Parsed:
    places: tuple
    columns: tuple
    rows: tuple
    warnings: dict

    @property
    def shown(self):
        return list(map(shown, self.rows))


def parse(uri, **settings):
    warnings = {}
    return Parsed(*zip(*parsing(uri, warnings.setdefault, **settings).rows(), strict=True), warnings)


def with_pictures(folder, rows):
    """Writes the rows beside the images 1.png to 4.png, and returns their file."""
    folder.mkdir(parents=True, exist_ok=True)
    for width in range(1, 5):
        (folder / f"{width}.png").write_bytes(png(width))
    (folder / "rows.jsonl").write_text(jsonl(rows))
    return folder / "rows.jsonl"


def asking(*images):
    """A row for each of these values of the image column."""
    return [{"prompt": "q", "completion": "a", "image": image} for image in images]
