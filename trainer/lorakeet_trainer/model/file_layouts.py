"""Refuses weight files that would be misread, and tells which quantized ones plain transformers can load."""

from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open

from lorakeet.errors import Failure, Reason
from lorakeet.recipe import Lora
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.layers.storable import expert_tensors, is_fused_experts, matrices, storable
from lorakeet_trainer.model.lora import trained_whole
from lorakeet_trainer.model.skeleton import blocks_of, is_inside
from lorakeet_trainer.model.stored_tensors import TensorMap, weight_map
from lorakeet_trainer.model.weights.prequantized import quantized_groups
from lorakeet_trainer.storage.source import USABLE_FORMATS

_MODELOPT_SETTINGS = "hf_quant_config.json"


def check_layout(inputs: Inputs) -> None:
    """Raises a Failure where the names of the files, or of the tensors in their index, show that training would."""
    source = inputs.source
    files = source.weight_files()
    if not inputs.prequantization and (source.folder / _MODELOPT_SETTINGS).exists():
        with source.borrowed(files[len(files) // 2]) as path:
            refuse_unstated_quantization(source.uri, [path])
    if inputs.prequantization and (index := weight_map(source)):
        locate = TensorMap(inputs.skeleton).locate
        found = {locate(key).name for key in (*index, *quantized_groups(index))}
        for name, module in _block_modules(inputs.skeleton).items():
            if is_fused_experts(module) and not found >= {f"{name}.{own}" for own in expert_tensors(module)}:
                problem = f"{source.uri} holds {name} in a layout that transformers does not read"
                raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; use the release of the model's own makers")


def refuse_unstated_quantization(uri: str, files: list[Path]) -> None:
    """Raises a Failure for quantized weights that config.json does not mention. A cast would drop their scales."""
    types: dict[str, str] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            types |= {key: opened.get_slice(key).get_dtype() for key in opened.offset_keys()}
    for key in quantized_groups(types):
        if types.get(key, "U8").startswith(("F8", "U8", "I8")):
            problem = f"{uri} has {key} quantized, and its config.json has no quantization_config that says how"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; {USABLE_FORMATS}")


def plain_loading(inputs: Inputs, lora: Lora) -> Literal["expanded", "original"] | None:
    """Returns the base that plain peft needs, where the quantized one as transformers loads it will not do."""
    if not (stored := inputs.prequantization):
        return None
    modules = _block_modules(inputs.skeleton).items()
    quantized = {name: one for name, one in modules if stored.kind_of(name, is_fused_experts(one)) != "none"}
    if stored.kind in ("fp8", "mxfp4"):
        shapes = (shape for module in quantized.values() for _, *shape in matrices(module))
        return "expanded" if stored.kind == "mxfp4" or all(stored.fits_blocks(*one) for one in shapes) else "original"
    if any(map(is_fused_experts, quantized.values())):
        return "original"  # transformers 5 cannot join experts that bitsandbytes has quantized.
    copied = any(is_inside(name, whole) for whole in trained_whole(inputs.skeleton, lora) for name in quantized)
    return "expanded" if copied or (lora.dora and stored.kind == "int8") else None


def _block_modules(skeleton: Any) -> dict[str, Any]:
    blocks = blocks_of(skeleton).items()
    return {name: module for prefix, block in blocks for name, module in storable(prefix, block, set()).items()}
