"""Finds a model's parameters in its files, where they may have other names."""

import json
from collections.abc import Callable
from typing import Any

from safetensors import safe_open
from torch import Tensor

from lorakeet_trainer.compat import WeightConverter, WeightRenaming, get_model_conversion_mapping, rename_source_key
from lorakeet_trainer.storage.source import Source

_ROWS_AT_ONCE = 4096


def parameter_namer(skeleton: Any) -> Callable[[str], str]:
    """Returns a function from a stored tensor's name to its parameter's. A tensor that is converted keeps its name."""
    known = skeleton.state_dict()
    conversions = get_model_conversion_mapping(skeleton)
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]

    def parameter_name(key: str) -> str:
        name, converted = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, known)
        return key if converted or name not in known else name

    return parameter_name


def matches_stored(source: Source, skeleton: Any, name: str, tensor: Tensor) -> bool:
    """Says whether a tensor is the model's parameter, but for 16-bit rounding. It fetches the one file that has it."""
    parameter = skeleton.get_parameter(name)
    tied = {other for other, same in skeleton.named_parameters(remove_duplicate=False) if same is parameter}
    parameter_name = parameter_namer(skeleton)
    files = source.weight_files()
    if len(files) > 1:
        index = json.loads((source.folder / "model.safetensors.index.json").read_bytes())["weight_map"]
        files = [file for key, file in index.items() if parameter_name(key) in tied]
    if not files:
        return False
    with source.borrowed(files[0]) as path, safe_open(path, "pt") as opened:
        key = next((key for key in opened.offset_keys() if parameter_name(key) in tied), None)
        if key is None or (stored := opened.get_tensor(key)).shape != tensor.shape:
            return False
        parts = zip(tensor.split(_ROWS_AT_ONCE), stored.split(_ROWS_AT_ONCE), strict=True)
        return all(one.float().allclose(other.float(), rtol=2**-7, atol=1e-7) for one, other in parts)
