"""This module reads the base model's tensors one at a time, expands those that are quantized, and changes them."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lorakeet_trainer.compat import Transpose, revert_weight_conversion
from lorakeet_trainer.export.formats.fold import Changes
from lorakeet_trainer.model.quantized_checkpoint import expand_for
from lorakeet_trainer.model.skeleton import shared_parameters
from lorakeet_trainer.model.stored_tensors import Location, TensorMap, weight_map
from lorakeet_trainer.model.weights.prequantized import Prequantization, QuantizedTensor, quantized_groups
from lorakeet_trainer.storage.source import Source

Tensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class _StoredTensor:
    """A file may hold the whole model, so it is opened for each read, and its pages go with what was read."""

    path: Path
    key: str

    def whole(self) -> Tensor:
        with safe_open(self.path, "pt") as opened:
            return opened.get_tensor(self.key)

    def __len__(self) -> int:
        with safe_open(self.path, "pt") as opened:
            return opened.get_slice(self.key).get_shape()[0]

    def __getitem__(self, rows: slice, /) -> Tensor:
        with safe_open(self.path, "pt") as opened:
            return opened.get_slice(self.key)[rows.start : min(rows.stop, len(self))]


class MergedTensors:
    """The merged model's tensors under the base's own names, which are the ones that servers know."""

    def __init__(
        self, source: Source, skeleton: Any, changes: Changes, stored: Prequantization | None, dtype: torch.dtype
    ) -> None:
        """Expands a stack of quantized matrices to `dtype`, and a single one to float32."""
        self._source = source
        self._skeleton = skeleton
        self._changes = changes
        self._stored = stored
        self._dtype = dtype
        self._locate = TensorMap(skeleton).locate
        self._shared = shared_parameters(skeleton)
        self._written: set[str] = set()
        self._groups: dict[str, dict[str, str]] = {}
        self._owners: dict[str, str] = {}
        self._source_counts: Counter[str] = Counter()
        # A tensor waits in one of these for those that it goes with, which may be in a later file.
        self._quantized_parts: dict[str, Tensor] = {}
        self._converter_inputs: dict[str, list[tuple[str, Location, Tensor]]] = defaultdict(list)

    def read(self, tell: Callable[[str], None]) -> Tensors:
        for stored in self._in_files(tell):
            for whole in self._expanded(stored.key, stored.whole()):
                yield from self._changed(*whole)

    def read_in_slices(
        self, heights: dict[str, int], tell: Callable[[str], None]
    ) -> Iterator[tuple[str, Iterator[Tensor]]]:
        """Yields these parameters of a dense model by their own names, each as float32 slices of so many rows.

        Each must be used up before the next is taken. Only a quantized matrix is ever whole in memory.
        """
        for stored in self._in_files(tell):
            is_quantized = stored.key in self._owners
            for key, base in self._expanded(stored.key, stored.whole()) if is_quantized else [(stored.key, stored)]:
                location = self._locate(key)
                for name in () if location.converter else self._shared.get(location.name, [location.name]):
                    if name in heights and name not in self._written:
                        self._written.add(name)
                        yield name, self._changes.applied_in_slices(name, base, heights[name])

    def _in_files(self, tell: Callable[[str], None]) -> Iterator[_StoredTensor]:
        files = self._source.weight_files()
        index = weight_map(self._source)
        for number, file in enumerate(files, start=1):
            tell(f"merging file {number} of {len(files)}")
            with self._source.borrowed(file) as path:
                with safe_open(path, "pt") as opened:
                    keys = opened.offset_keys()
                if number == 1:
                    self._survey(list(index or keys))
                yield from (_StoredTensor(path, key) for key in self._in_groups(keys))

    def _survey(self, keys: list[str]) -> None:
        self._groups = quantized_groups(keys) if self._stored else {}
        self._owners = {key: owner for owner, group in self._groups.items() for key in group.values()}
        self._source_counts = Counter(self._locate(key).name for key in {self._owners.get(key, key) for key in keys})

    def _in_groups(self, keys: list[str]) -> list[str]:
        """Puts each weight's scales beside it. A file is ordered by type, so all its scales would otherwise wait."""
        return sorted(keys, key=lambda key: self._owners.get(key, key)) if self._owners else keys

    def _expanded(self, key: str, tensor: Tensor) -> Tensors:
        if not (self._stored and (owner := self._owners.get(key))):
            yield key, tensor
            return
        self._quantized_parts[key] = tensor.clone()
        group = self._groups[owner]
        if all(name in self._quantized_parts for name in group.values()):
            parts = {role: self._quantized_parts.pop(name) for role, name in group.items()}
            quantized = QuantizedTensor(owner, parts, self._stored)
            dtype = self._dtype if quantized.is_stack else torch.float32
            yield owner, expand_for(self._skeleton, self._locate(owner), quantized, dtype)

    def _changed(self, key: str, tensor: Tensor) -> Tensors:
        changes = self._changes
        location = self._locate(key)
        name = location.name
        if location.expert is not None:
            yield key, changes.applied_to_expert(location, tensor)
        elif location.converter:
            yield from self._through_converter(key, location, tensor)
        elif name not in self._shared:
            yield key, changes.applied(name, tensor)
        elif name not in self._written:
            # Each layer that shares a weight has its own adapter, and so gets its own copy.
            names = self._shared[name]
            self._written.update(names)
            unties = changes.unties if changes.is_shared(name) else any(map(changes.affects, names))
            for own in names if unties else (name,):
                yield key if own == name else own, changes.applied(own, tensor.clone() if unties else tensor)

    def _through_converter(self, key: str, location: Location, tensor: Tensor) -> Tensors:
        """Changes a tensor that transformers cuts, joins or reorders: it converts it, and converts the result back."""
        changes = self._changes
        skeleton = self._skeleton
        name = location.name
        patterns = location.converter.target_patterns
        if not any(changes.affects(name.replace(patterns[0], pattern)) for pattern in patterns):
            yield key, tensor
            return
        first, *rest = location.converter.operations
        if isinstance(first, Transpose) and not rest and first.check_dims:
            # Files have this tensor either way round, and converting back would forget which.
            flips = tensor.shape != skeleton.get_parameter(name).shape
            yield key, changes.applied(name, tensor.mT).mT if flips else changes.applied(name, tensor)
            return
        self._converter_inputs[name].append((key, location, tensor.clone()))
        if len(self._converter_inputs[name]) == self._source_counts[name]:
            converter = copy.deepcopy(location.converter)
            for source, at, part in self._converter_inputs.pop(name):
                converter.add_tensor(name, source, at.pattern, part)
            converted = converter.convert(name, model=skeleton, config=skeleton.config)
            parameters = {own: value[0] if isinstance(value, list) else value for own, value in converted.items()}
            changed = {own: changes.applied(own, value).float() for own, value in parameters.items()}
            yield from revert_weight_conversion(skeleton, changed).items()
