"""Finds a model's parameters in its files, where they may have other names and be cut or joined otherwise."""

import json
import re
from dataclasses import dataclass
from typing import Any

from safetensors import safe_open
from torch import Tensor

from lorakeet_trainer.compat import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    get_model_conversion_mapping,
    rename_source_key,
)
from lorakeet_trainer.storage.source import Source

_ROWS_AT_ONCE = 4096
_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")


@dataclass(frozen=True)
class Location:
    """Where a file's tensor goes in the model."""

    name: str
    """The parameter, or the first of several that the converter makes. It is the key itself if the model has none."""
    converter: Any = None
    """transformers' `WeightConverter`, unless the tensor is the parameter as it is."""
    pattern: str | None = None
    """The converter's pattern that the key matches."""
    expert: int | None = None
    """The expert whose matrix it is, where the converter only stacks matrices."""

    @property
    def part(self) -> int:
        """Returns its place among the converter's sources, such as 0 for an expert's gate and 1 for its up."""
        return self.converter.source_patterns.index(self.pattern)

    @property
    def parts(self) -> int:
        return len(self.converter.source_patterns)


class TensorMap:
    """Applies transformers' own renamings and conversions to the keys of a model's files."""

    def __init__(self, skeleton: Any) -> None:
        self._known = skeleton.state_dict()
        self._prefix = skeleton.base_model_prefix
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, WeightConverter)]
        self._by_pattern = {pattern: one for one in self._converters for pattern in one.source_patterns}

    def locate(self, key: str) -> Location:
        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self._known)
        if name not in self._known:
            return Location(key)
        if pattern is None:
            return Location(name)
        converter = self._by_pattern[pattern]
        first, *rest = converter.operations
        stacks = isinstance(first, MergeModulelist) and all(isinstance(one, Concatenate) for one in rest)
        number = _EXPERT_NUMBER.search(key) if stacks else None
        return Location(name, converter, pattern, int(number[1]) if number else None)


def weight_map(source: Source) -> dict[str, str] | None:
    """Returns the file of each key, or None where the model is one file."""
    if source.weight_files() == ["model.safetensors"]:
        return None
    return json.loads((source.folder / "model.safetensors.index.json").read_bytes())["weight_map"]


def matches_stored(source: Source, skeleton: Any, name: str, tensor: Tensor) -> bool:
    """Says whether a tensor is the model's parameter, but for 16-bit rounding. It fetches the one file that has it."""
    parameter = skeleton.get_parameter(name)
    tied = {other for other, same in skeleton.named_parameters(remove_duplicate=False) if same is parameter}
    locate = TensorMap(skeleton).locate
    index = weight_map(source)
    files = [file for key, file in index.items() if locate(key).name in tied] if index else source.weight_files()
    if not files:
        return False
    with source.borrowed(files[0]) as path, safe_open(path, "pt") as opened:
        key = next((key for key in opened.offset_keys() if locate(key).name in tied), None)
        if key is None or (stored := opened.get_tensor(key)).shape != tensor.shape:
            return False
        parts = zip(tensor.split(_ROWS_AT_ONCE), stored.split(_ROWS_AT_ONCE), strict=True)
        return all(one.float().allclose(other.float(), rtol=2**-7, atol=1e-7) for one, other in parts)
