"""Shows transformers a quantized checkpoint as if it were not, so that it builds the ordinary model."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from lorakeet.errors import Failure, Reason
from lorakeet_trainer.compat import Transpose
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.layers.storable import by_output, is_transposed
from lorakeet_trainer.model.stand_ins import stand_in
from lorakeet_trainer.model.stored_tensors import Location, TensorMap
from lorakeet_trainer.model.weights.formats import Destination, JoinedWeight, StoredWeight, TransposedWeight
from lorakeet_trainer.model.weights.prequantized import QuantizedTensor, quantized_groups
from lorakeet_trainer.storage.source import USABLE_FORMATS


def expand_for(skeleton: Any, location: Location, tensor: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """Returns a quantized tensor as a checkpoint that is not quantized would hold it."""
    return tensor.expanded(dtype, location.converter is None and is_transposed(_holder(skeleton, location)))


def _holder(skeleton: Any, location: Location) -> nn.Module | None:
    try:
        return skeleton.get_submodule(location.name.rpartition(".")[0])
    except AttributeError:
        return None  # The files have layers that the model does not build, as for predicting several tokens.


def refuse_without_scales(key: str, tensor: Tensor, parameter: Tensor | None) -> None:
    """Raises a Failure for a weight of one byte that has no scales, which a cast would turn into wrong numbers."""
    if tensor.itemsize == 1 and parameter is not None and parameter.is_floating_point():
        problem = f"the model's {key} is quantized, and its scales are missing or in an unknown form"
        raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; {USABLE_FORMATS}")


@dataclass(frozen=True)
class _ExpandedWhenRead:
    """A lazy tensor. transformers reads one with `[...]`, as it does a slice of a safetensors file."""

    skeleton: Any
    location: Location
    tensor: QuantizedTensor

    def __getitem__(self, _: Any) -> Tensor:
        return expand_for(self.skeleton, self.location, self.tensor, torch.float32)


class QuantizedCheckpoint:
    """A model's quantized files, opened for loading.

    The parameters in `keepable` are shown as stand-ins, and `stored` then gives their bytes as they are. The others
    are expanded as they are read, and so are those that transformers cuts or interleaves.
    """

    def __init__(self, inputs: Inputs, dtype: torch.dtype, keepable: Collection[str] = ()) -> None:
        assert inputs.prequantization
        self._inputs = inputs
        skeleton = inputs.skeleton
        tensors: dict[str, Tensor] = {}
        for file in inputs.source.weight_files():
            with safe_open(inputs.source.folder / file, "pt") as opened:
                tensors |= {key: opened.get_tensor(key) for key in opened.offset_keys()}  # They are only mapped.
        locate = TensorMap(skeleton).locate
        found: dict[str, list[tuple[Location, QuantizedTensor]]] = defaultdict(list)
        for key, group in quantized_groups(tensors).items():
            parts = {role: tensors.pop(name) for role, name in group.items()}
            location = locate(key)
            found[location.name].append((location, QuantizedTensor(key, parts, inputs.prequantization)))
        parameters = dict(skeleton.named_parameters())
        dense = set()
        for key, tensor in tensors.items():
            dense.add(name := locate(key).name)
            refuse_without_scales(key, tensor, parameters.get(name))
        self.kept = {
            name: pieces
            for name, pieces in found.items()
            if name in keepable and name not in dense and all(_keeps_its_bytes(location) for location, _ in pieces)
        }
        self._state: dict[str, Any] = {**tensors}
        for name, pieces in found.items():
            if name in self.kept or (name in parameters and not inputs.runs(name.rpartition(".")[0])):
                self._state[name] = stand_in(parameters[name].shape, dtype, torch.device("cpu"))
            else:
                self._state |= {one.key: _ExpandedWhenRead(skeleton, location, one) for location, one in pieces}

    def load(self, **options: Any) -> Any:
        """Returns what `from_pretrained` does with these options."""
        inputs = self._inputs
        if (inputs.source.folder / "generation_config.json").exists():
            options["generation_config"] = transformers.GenerationConfig.from_pretrained(inputs.source.folder)
        else:
            options["generation_config"] = transformers.GenerationConfig.from_model_config(inputs.config)
        return type(inputs.skeleton).from_pretrained(None, config=inputs.config, state_dict=self._state, **options)

    def stored(self, name: str, destination: Destination) -> list[StoredWeight]:
        """Returns the (outputs, inputs) matrices of a parameter that is kept: one, or one for each expert."""
        skeleton = self._inputs.skeleton
        holder = skeleton.get_submodule(name.rpartition(".")[0])
        parameter = skeleton.get_parameter(name)
        shape = by_output(holder, parameter).shape
        pieces = self.kept[name]
        location, tensor = pieces[0]
        if location.expert is None:
            matrices = tensor.matrices(destination)
            # transformers transposes a tensor only where its shape is not the parameter's already.
            flips = matrices[0].shape != shape[-2:] if location.converter else is_transposed(holder)
            if flips and not tensor.is_by_output:
                matrices = [TransposedWeight(matrix) for matrix in matrices]
        else:
            by_expert: dict[int | None, list[StoredWeight]] = defaultdict(list)
            for location, tensor in sorted(pieces, key=lambda piece: (piece[0].expert, piece[0].part)):
                by_expert[location.expert] += tensor.matrices(destination)
            matrices = [JoinedWeight(parts) if len(parts) > 1 else parts[0] for parts in by_expert.values()]
        if [matrix.shape for matrix in matrices] != [shape[-2:]] * shape[:-2].numel():
            message = f"{self._inputs.source.uri} does not match its config.json: {name} has another shape"
            raise Failure(Reason.MODEL_NOT_FOUND, message)
        return matrices


def _keeps_its_bytes(location: Location) -> bool:
    """Says whether a tensor's matrices go into the model whole."""
    if location.converter is None or location.expert is not None:
        return True
    return [type(operation) for operation in location.converter.operations] == [Transpose]
