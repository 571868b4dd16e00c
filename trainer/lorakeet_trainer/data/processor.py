"""This module runs a model's own processor, which turns images into tokens and into its vision tower's inputs."""

import json
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import transformers
from numpy.typing import NDArray
from torch import Tensor

from lorakeet.base import Json, digest
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.chat_template import Templates, named
from lorakeet_trainer.data.errors import BadRow

_FILES = "*processor_config.json"
COPY_ITS_FILES = "copy processor_config.json and preprocessor_config.json from the model's latest release"
_ANY_SIZE = (224, 224)


@dataclass(frozen=True)
class Processed:
    """What the processor gives a model besides the token ids."""

    tensors: dict[str, Tensor]
    """These are the pixels, and whatever describes their layout."""
    marked: dict[str, NDArray[np.int64]]
    """Each of these inputs has a 1 where an image has one of the listed tokens, and a 0 at every other token."""


class Processor:
    """The processor in a model's folder. The tokens of an image depend only on the sizes of its row's images."""

    def __init__(self, folder: Path, uri: str, trust_remote_code: bool, max_pixels: int | None) -> None:
        self._folder = folder
        self._uri = uri
        self._own = _load(folder, uri, trust_remote_code)
        self.placeholder: str = str(self._own.image_token)
        """A chat template prints this for each image."""
        self.templates: Templates = named(self._own.chat_template)
        self.changes = _within(self._own.image_processor, max_pixels)
        """These settings of its image processor differ from those in the model's files."""
        for name, value in self.changes.items():
            setattr(self._own.image_processor, name, type(getattr(self._own.image_processor, name))(**value))
        self.most_values = 0
        """The largest image so far has this many numbers in its pixels."""
        self.values_per_token = 0
        """No image so far has more of those numbers for each of its tokens."""
        self.expansions = lru_cache(4096)(self._expansions)

    def _text_for(self, count: int) -> str:
        return f"x{self.placeholder}" * count + "x"

    def _expansions(self, sizes: tuple[tuple[int, int], ...]) -> list[str]:
        """Returns the text that takes the placeholder's place, for each image of a row."""
        try:
            found = self._own(
                text=[self._text_for(len(sizes))],
                images=[[PIL.Image.new("RGB", size) for size in sizes]],
                add_special_tokens=False,
                return_text_replacement_offsets=True,
            )
        except (ValueError, RuntimeError) as error:
            listed = " and ".join(f"{width}×{height}" for width, height in sizes)
            raise BadRow(f"the model's processor refuses an image of {listed} pixels ({error}); resize it") from None
        except Exception as error:  # A setting that its files lack shows as an error of any kind.
            problem = f"the processor of {self._uri} fails on an image ({error!r})"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; {COPY_ITS_FILES}") from None
        if "cross_attention_mask" in found:
            raise self._refusal("gives images to cross-attention, and not as tokens")
        texts = [one["replacement"] for one in found.get("text_replacement_offsets", [[]])[0]]
        ids = list(found["input_ids"][0])
        encode = self._own.tokenizer.encode
        if len(texts) != len(sizes) or ids != encode("x".join(["", *texts, ""]), add_special_tokens=False):
            raise self._refusal("rewrites the text around an image")
        values = sum(_numbers_in(value) for name, value in found.items() if "pixel_values" in name or "patches" in name)
        self.most_values = max(self.most_values, -(-values // len(sizes)))
        self.values_per_token = max(self.values_per_token, -(-values // (len(ids) - len(sizes) - 1 or 1)))
        return texts

    def _refusal(self, flaw: str) -> Failure:
        problem = f"the processor of {self._uri} {flaw}, which Lorakeet cannot train"
        return Failure(Reason.INVALID_SPEC, f"{problem}; use another model, or rows without images")

    def process(self, rows: list[list[PIL.Image.Image]]) -> Processed:
        """Returns a batch's inputs, given the images of each row that has any."""
        texts = [self._text_for(len(images)) for images in rows]
        found = dict(self._own(text=texts, images=rows, add_special_tokens=False, padding=True, return_tensors="pt"))
        ids = found.pop("input_ids")
        found.pop("attention_mask", None)
        types = {name: found.pop(name) for name in list(found) if name.endswith("token_type_ids")}
        return Processed(found, {name: ids[one > 0].unique().numpy() for name, one in types.items() if one.any()})

    @cached_property
    def marked(self) -> dict[str, NDArray[np.int64]]:
        """Returns `Processed.marked`, for a model in which all images have the same tokens marked."""
        return self.process([[PIL.Image.new("RGB", _ANY_SIZE)]]).marked

    def _files(self) -> dict[str, Json]:
        return {path.name: json.loads(path.read_bytes()) for path in sorted(self._folder.glob(_FILES))}

    def _settings(self) -> dict[str, Json]:
        """Returns the content of each of the processor's files, as the run uses it."""
        files = self._files()
        for name, settings in files.items():
            settings.pop("chat_template", None)  # The run's own is stored with its tokenizer.
            settings["processor_class"] = type(self._own).__name__  # An adapter has no config.json to tell it.
            if name == "preprocessor_config.json":
                settings |= self.changes
            elif "image_processor" in settings:
                settings["image_processor"] |= self.changes
        return files

    def identity(self) -> Json:
        """Returns what a run's id covers of the processor."""
        return {"files": digest(self._files()), "changes": self.changes}

    def save(self, folder: Path) -> None:
        """Writes the processor's files beside a tokenizer's. They keep the base's form, which older libraries read."""
        for name, settings in self._settings().items():
            (folder / name).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _load(folder: Path, uri: str, trust_remote_code: bool) -> Any:
    fix = "save it beside the model, with `processor.save_pretrained`"
    try:
        own = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The loaders raise errors of many kinds.
        cause = " ".join(str(error).split())[:300]
        if "torchvision" in cause.lower():
            fix = "install the build of torchvision that matches torch"
        elif isinstance(error, ImportError):
            fix = "install what it needs"
        raise Failure(Reason.MODEL_NOT_FOUND, f"cannot load the processor of {uri}: {cause}; {fix}") from None
    if not (hasattr(own, "image_processor") and getattr(own, "image_token", None)):
        raise Failure(Reason.MODEL_NOT_FOUND, f"{uri} has no processor that puts images in a text; {fix}")
    # Only the token types are wanted of its batches of text, so any token does for padding.
    own.tokenizer.pad_token = own.tokenizer.pad_token or own.tokenizer.eos_token
    return own


def _within(image_processor: Any, max_pixels: int | None) -> Json:
    """Returns the settings that keep a processor from undoing `images.maxPixels`.

    Those of Idefics 3 and SmolVLM enlarge every image to one size, and cut it into tiles.
    """
    tile = getattr(image_processor, "max_image_size", None)
    if not (max_pixels and tile):
        return {}
    edge = max(math.isqrt(max_pixels) // tile["longest_edge"], 1) * tile["longest_edge"]
    return {"size": {"longest_edge": edge}} if edge < image_processor.size["longest_edge"] else {}


def _numbers_in(value: Any) -> int:
    return sum(map(_numbers_in, value)) if isinstance(value, list | tuple) else math.prod(np.shape(value))
