"""Writes a model of any size in a moment, as sparse files that read as zeros and take no room on the disk."""

import itertools
import json
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.common import write_tokenizer
from lorakeet.base import Json

_TENSORS_IN_A_FILE = 12  # Linux refuses one mapping that is larger than the machine's memory.


def write_sparse_model(folder: Path, shape: Json, as_published: bool = False) -> Path:
    """Writes bfloat16 weights, a configuration and a tokenizer.

    Experts are stored fused, which loads quickly. `as_published` stores them one by one, for transformers to join.
    """
    config = transformers.AutoConfig.for_model(**shape, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    write_tokenizer(folder)
    weights = {name: weight.data for name, weight in model.named_parameters()}
    weights = revert_weight_conversion(model, weights) if as_published else weights
    shapes = ((name, weight.shape) for name, weight in weights.items())
    files: dict[str, str] = {}
    while tensors := dict(itertools.islice(shapes, _TENSORS_IN_A_FILE)):
        path = folder / f"model-{len(files):05}.safetensors"
        _write_sparse_file(path, tensors)
        files |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _write_sparse_file(path: Path, tensors: dict[str, torch.Size]) -> None:
    entries = {}
    size = 0
    for name, shape in tensors.items():
        entries[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [size, size + 2 * shape.numel()]}
        size += 2 * shape.numel()
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
