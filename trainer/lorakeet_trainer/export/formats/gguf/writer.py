"""This module writes a GGUF file: its header first, and then each tensor in slices, in whatever order they come."""

import math
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.output import Quantization
from lorakeet_trainer.export.formats.gguf.layout import EMBEDDING, HEAD, Place

_LARGEST_HALF = float(np.finfo(np.float16).max)
# A quantized value is a small integer times its block's scale, which is a 16-bit float.
_LARGEST = {
    Type.F32: float(np.finfo(np.float32).max),
    Type.F16: _LARGEST_HALF,
    Type.Q8_0: 127 * _LARGEST_HALF,
    Type.Q4_0: 8 * _LARGEST_HALF,
}


def write_file(
    path: Path,
    architecture: str,
    metadata: Json,
    quantization: Quantization,
    places: list[Place],
    tensors: Iterable[tuple[Place, Iterable[Tensor]]],
) -> None:
    """Writes the file. `tensors` gives each place's parameter as slices of rows in float32."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        is_count = type(value) is int  # The package would store it with a sign, which llama.cpp refuses.
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    types = {place: _type_of(place, quantization) for place in places}
    sizes = {place: math.prod(gguf.quant_shape_to_byte_shape(place.shape, types[place])) for place in places}
    for place in places:
        writer.add_tensor_info(place.name, place.shape, np.dtype(np.float32), sizes[place], types[place])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The package takes only whole tensors, and only in the header's order, so the data is placed here.
    lengths = (writer.ggml_pad(size, writer.data_alignment) for size in (path.stat().st_size, *sizes.values()))
    *offsets, end = accumulate(lengths)
    waiting = dict(zip(places, offsets, strict=True))
    with path.open("r+b") as file:
        for place, slices in tensors:
            file.seek(waiting.pop(place))
            if sum(file.write(_encoded(place, rows, types[place]).data) for rows in slices) != sizes[place]:
                raise _unlike_its_config(f"hold {place.name} in another shape than {list(place.shape)}")
        if waiting:
            raise _unlike_its_config(f"lack {next(iter(waiting)).name}")
        file.truncate(end)


def _type_of(place: Place, quantization: Quantization) -> Type:
    if len(place.shape) == 1:
        return Type.F32
    wanted = Type[quantization.upper()]
    if place.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    # These two hold the rows of added tokens, and an error in the head goes straight into the logits.
    return Type.Q8_0 if wanted == Type.Q4_0 and place.name in (EMBEDDING, HEAD) else wanted


def _encoded(place: Place, rows: Tensor, kind: Type) -> np.ndarray:
    rows = place.converted(rows)
    if not all(extreme.abs() <= _LARGEST[kind] for extreme in rows.aminmax()):
        problem = f"with the adapter folded in, {place.name} is too large for GGUF's {kind.name.lower()}"
        raise Failure(Reason.DIVERGED, f"{problem}; serve the adapter, or lower training.learningRate")
    # torch rounds to 16 bits as numpy does, and several times as fast.
    return np.ascontiguousarray(rows.half().numpy() if kind == Type.F16 else gguf.quantize(rows.numpy(), kind))


def _unlike_its_config(problem: str) -> Failure:
    fix = "load the model and save it again with `save_pretrained`"
    return Failure(Reason.MODEL_NOT_FOUND, f"cannot export to GGUF: the base model's files {problem}; {fix}")
