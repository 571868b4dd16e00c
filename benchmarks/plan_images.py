"""Gives the models of `benchmarks.plan` their processors, and its rows their images."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from benchmarks.common import words
from lorakeet.base import Json

_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "vision_start_token": "<|vision_start|>"}
_INTERNVL = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
# These are the tokens that each family's processor asks its tokenizer for.
_TOKENS = {
    "gemma3": _GEMMA,
    "qwen3_vl": _QWEN | {"vision_end_token": "<|vision_end|>"},
    "mistral3": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    "llava": {"image_token": "<image>"},
    "internvl": _INTERNVL | {"image_token": "<IMG_CONTEXT>", "video_token": "<video>"},
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _square(side: int) -> Json:
    return {"height": side, "width": side}


def _processor(kind: str, tokenizer: Any) -> Any:
    """Returns a family's processor, which cuts images to the sizes that the published one does."""
    library: Any = transformers
    if kind == "gemma3":
        return library.Gemma3Processor(library.Gemma3ImageProcessor(size=_square(896)), tokenizer)
    if kind == "qwen3_vl":
        images = library.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 2**16, "longest_edge": 2**24})
        return library.Qwen3VLProcessor(images, tokenizer, library.Qwen3VLVideoProcessor())
    if kind == "mistral3":
        images = library.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14)
        return library.PixtralProcessor(images, tokenizer, patch_size=14, spatial_merge_size=2)
    if kind == "llava":
        images = library.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=_square(336))
        return library.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)
    images = library.GotOcr2ImageProcessor(size=_square(448))
    return library.InternVLProcessor(images, tokenizer, library.InternVLVideoProcessor())


def write_processor(folder: Path) -> None:
    """Adds a processor to a model's folder, and names its image token in the configuration."""
    config = transformers.AutoConfig.from_pretrained(folder)
    tokens = _TOKENS[config.model_type]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    processor = _processor(config.model_type, tokenizer)
    processor.chat_template = tokenizer.chat_template = _TEMPLATE.replace("IMAGE", processor.image_token)
    processor.save_pretrained(folder)
    config.image_token_id = tokenizer.convert_tokens_to_ids(tokens["image_token"])
    config.save_pretrained(folder)


def image_rows(
    folder: Path, lengths: tuple[tuple[int, int], ...], sizes: tuple[tuple[int, int], ...]
) -> Iterator[Json]:
    """Yields rows with so many words in the prompt and the answer. Each has images of its own, of these sizes."""
    draw = random.Random(0)
    known = words()
    for number, counts in enumerate(lengths):
        names = [f"{number}-{index}.png" for index in range(len(sizes))]
        for name, size in zip(names, sizes, strict=True):
            Image.new("RGB", size, tuple(draw.randbytes(3))).save(folder / name)
        prompt, answer = (" ".join(draw.choices(known, k=count)) for count in counts)
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        yield {"messages": messages, "images": names}
