"""This module writes the base model with the adapter folded in, a shard at a time."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.memory import MERGED_SHARD_BYTES
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.export.formats.fold import Changes
from lorakeet_trainer.export.formats.tensors import MergedTensors
from lorakeet_trainer.model.config import config_settings, load_config
from lorakeet_trainer.model.finite import is_finite
from lorakeet_trainer.model.skeleton import build_skeleton
from lorakeet_trainer.model.weights.prequantized import prequantization_of
from lorakeet_trainer.storage.run_folder import Result
from lorakeet_trainer.storage.source import Source

BASE_FILES = ("*processor_config.json", "*.py")  # These are copied from the base as they are.
_HALVES = (torch.bfloat16, torch.float16)


def merged_files(
    spec: BaseModelSpec, source: Source, result: Result, adapter: Path, folder: Path, tell: Callable[[str], None]
) -> Iterator[Path]:
    """Writes all but the tokenizer's files to `folder`, and yields each, which may then be removed."""
    config = load_config(source.folder, spec)
    skeleton = build_skeleton(config, spec)
    changes = Changes(adapter, skeleton, result.training.embedding_rows)
    stated = config.dtype if config.dtype in _HALVES else None
    dtype = stated or (torch.float16 if result.training.dtype == "float16" else torch.bfloat16)

    def narrowed(key: str, tensor: Tensor) -> Tensor:
        # Some 16-bit models keep their norms or decay rates in float32 on purpose.
        keep = not tensor.is_floating_point() or (stated and tensor.ndim < 2)
        narrow = (tensor if keep else tensor.to(dtype)).contiguous()
        if narrow.dtype != tensor.dtype and is_finite(tensor) and not is_finite(narrow):
            problem = f"with the adapter folded in, {key} is too large for {str(dtype).removeprefix('torch.')}"
            raise Failure(Reason.DIVERGED, f"{problem}; serve the adapter, or lower training.learningRate")
        return narrow

    tensors = MergedTensors(source, skeleton, changes, prequantization_of(source.folder, spec), dtype).read(tell)
    yield from _shards(((key, narrowed(key, tensor)) for key, tensor in tensors), folder)
    if changes.pending:
        problem = f"{spec.uri} stores {min(changes.pending)} in another form, which cannot be merged a shard at a time"
        raise Failure(Reason.INVALID_SPEC, f"{problem}; serve the adapter, or merge with peft's `merge_and_unload`")
    for path in [path for pattern in BASE_FILES for path in source.folder.glob(pattern)]:
        if path.is_file():
            yield Path(shutil.copyfile(path, folder / path.name))
    (folder / "README.md").write_text(_model_card(result, source), encoding="utf-8")
    yield folder / "README.md"
    yield write_json(folder / "config.json", _settings(source, spec, config, result, changes, dtype))


def _shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> Iterator[Path]:
    """Writes the tensors in shards. A shard's name has no total in it, which is not known until the last one."""
    shard: dict[str, Tensor] = {}
    shard_of: dict[str, str] = {}
    size = 0
    total = 0

    def write(name: str) -> Path:
        safetensors.torch.save_file(shard, folder / name, {"format": "pt"})
        shard_of.update(dict.fromkeys(shard, name))
        shard.clear()
        return folder / name

    def next_name() -> str:
        return f"model-{len(set(shard_of.values())) + 1:05}.safetensors"

    for key, tensor in tensors:
        if shard and size + tensor.nbytes > MERGED_SHARD_BYTES:
            yield write(next_name())
            size = 0
        shard[key] = tensor
        size += tensor.nbytes
        total += tensor.nbytes
    if not shard_of:
        yield write("model.safetensors")
    else:
        yield write(next_name())
        yield write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": shard_of}
        )


def _settings(
    source: Source, spec: BaseModelSpec, config: Any, result: Result, changes: Changes, dtype: torch.dtype
) -> Json:
    """Returns the base's own config, edited. A server's older transformers could misread one that ours wrote."""
    settings = config_settings(source.folder, spec)
    text = settings.get("text_config", settings)
    for part in (settings, text):
        part.pop("quantization_config", None)
    name = str(dtype).removeprefix("torch.")
    for part in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        part.update({key: name for key in ("dtype", "torch_dtype") if key in part or part is settings})
    if rows := result.training.embedding_rows:
        text[config.get_text_config().attribute_map.get("vocab_size", "vocab_size")] = rows
    if changes.unties:
        settings["tie_word_embeddings"] = False
        text["tie_word_embeddings"] = False
    return settings


def write_json(path: Path, content: Json) -> Path:
    path.write_text(json.dumps(content, indent=2) + "\n")
    return path


def _model_card(result: Result, source: Source) -> str:
    base = f"base_model: {json.dumps(source.public_name)}\n" if source.commit else ""
    return (
        f"---\n{base}library_name: transformers\npipeline_tag: text-generation\ntags: [lorakeet]\n---\n\n"
        f"# {result.run_id}\n\nA model with a LoRA adapter merged in, trained with Lorakeet. "
        f"Load it with `{result.training.model_class}.from_pretrained`. The base model's licence applies.\n"
    )
