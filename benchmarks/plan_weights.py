"""Writes a model of any size in a moment, as sparse files that read as zeros and take no room on the disk."""

import copy
import itertools
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.common import write_tokenizer
from benchmarks.plan_images import write_processor
from lorakeet.base import Json

Entry = tuple[str, list[int]]  # This is a tensor's type, as safetensors names it, and its shape.
_ITEM_SIZES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}
_TENSORS_IN_A_FILE = 12  # Linux refuses one mapping that is larger than the machine's memory.


def write_sparse_model(folder: Path, shape: Json, as_published: bool = False, stored: str | None = None) -> Path:
    """Writes bfloat16 weights, a configuration and a tokenizer. With `stored`, the matrices are in fp8 or mxfp4.

    Experts are stored fused, which loads quickly. `as_published` stores them one by one, for transformers to join.
    """
    config = transformers.AutoConfig.for_model(**copy.deepcopy(shape), dtype="bfloat16")
    builder: Any = (
        transformers.AutoModelForImageTextToText if "vision_config" in shape else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = builder.from_config(config)
    if stored:
        config.quantization_config = {"quant_method": stored}
    config.save_pretrained(folder)
    write_tokenizer(folder)
    if "vision_config" in shape:
        write_processor(folder)
    weights = {name: weight.data for name, weight in model.named_parameters()}
    weights = revert_weight_conversion(model, weights) if as_published else weights
    shapes = (entry for name, weight in weights.items() for entry in _entries(name, weight.shape, stored).items())
    files: dict[str, str] = {}
    while tensors := dict(itertools.islice(shapes, _TENSORS_IN_A_FILE)):
        path = folder / f"model-{len(files):05}.safetensors"
        _write_sparse_file(path, tensors)
        files |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _entries(name: str, shape: torch.Size, stored: str | None) -> dict[str, Entry]:
    """Returns the tensors that stand for a parameter in a file."""
    if stored == "mxfp4" and len(shape) == 3:
        blocks = [shape[0], shape[2], shape[1] // 32]
        return {f"{name}_blocks": ("U8", [*blocks, 16]), f"{name}_scales": ("U8", blocks)}
    if stored == "fp8" and name.endswith("_proj.weight"):
        return {name: ("F8_E4M3", list(shape)), f"{name}_scale_inv": ("F32", [-(-size // 128) for size in shape])}
    return {name: ("BF16", list(shape))}


def _write_sparse_file(path: Path, tensors: dict[str, Entry]) -> None:
    entries = {}
    size = 0
    for name, (dtype, shape) in tensors.items():
        length = _ITEM_SIZES[dtype] * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size + length]}
        size += length
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
