"""The model's structure, built from its configuration with no weights."""

import copy
import inspect
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakeet.errors import Failure, Reason
from lorakeet.recipe import BaseModelSpec

# A config.json may name kernels that transformers would fetch from the Hub and run. These options take its defaults.
BUILT_IN_KERNELS: dict[str, Any] = {"attn_implementation": None, "experts_implementation": None}
_OTHER_MODALITY = re.compile(r"(^|[._])(vision|visual|audio|image|multi_modal|projector)([._]|$)")
# MPT, Whisper's decoder, the GPT-2 family, OLMo and ChatGLM give their limit on positions these names.
_POSITION_LIMITS = ("max_seq_len", "max_target_positions", "n_positions", "max_sequence_length", "seq_length")
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)(\.|$)")


def load_config(folder: Path, spec: BaseModelSpec) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    except Exception as error:  # Validation raises many kinds.
        if "trust_remote_code" in str(error):
            message = f"{spec.uri} needs its own Python code; read that code, then set model.trustRemoteCode to true"
            raise Failure(Reason.INVALID_SPEC, message) from None
        brief = str(error).strip().partition("\n\n")[0]
        raise Failure(Reason.MODEL_NOT_FOUND, f"cannot use the config.json of {spec.uri}: {brief}") from None
    if getattr(config, "quantization_config", None):
        message = f"{spec.uri} is already quantized; use the 16-bit model and set model.quantization"
        raise Failure(Reason.INVALID_SPEC, message)
    return config


def auto_class(config: Any) -> Any:
    """Returns the class that loads a model. A multimodal one keeps its own, as servers expect its names."""
    declared = (config.architectures or [""])[0]
    if (
        declared.endswith("ForConditionalGeneration")
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build_skeleton(config: Any, spec: BaseModelSpec) -> Any:
    refusal = Failure(Reason.INVALID_SPEC, f"{spec.uri} is a {config.model_type} model, not a causal language model")
    # BERT and its kin have a causal class too, which would see the future with these weights' configuration.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or encoder:
        raise refusal
    try:
        with torch.device("meta"):
            options = BUILT_IN_KERNELS | {"trust_remote_code": spec.trust_remote_code}
            return auto_class(config).from_config(copy.deepcopy(config), **options)
    except ValueError as error:
        raise (
            refusal if "Unrecognized configuration" in str(error) else Failure(Reason.INVALID_SPEC, str(error))
        ) from None


def is_text(name: str) -> bool:
    return not _OTHER_MODALITY.search(name)


def text_parameters(model: Any) -> int:
    """Returns the number of parameters, without those of a vision tower."""
    return sum(parameter.numel() for name, parameter in model.named_parameters() if is_text(name))


def blocks_of(model: Any) -> dict[str, nn.Module]:
    """Returns the decoder's layers by name. They are the list of modules that holds the most parameters."""
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    name, layers = max(
        ((name, module) for name, module in lists if is_text(name)),
        key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()),
    )
    return {f"{name}.{index}": layer for index, layer in enumerate(layers)}


def is_linear(name: str, module: nn.Module) -> bool:
    """Says whether a module is a projection of the text model. A router is not: its rounding changes the experts."""
    return isinstance(module, nn.Linear | Conv1D) and is_text(name) and not _ROUTER.search(name)


def name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def max_positions(config: Any) -> int | None:
    """Returns the most tokens that the model takes, or None if it has no limit."""
    text = config.get_text_config()
    # A key that the class does not declare limits nothing, as with the `seq_length` that BLOOM was trained at.
    declared = inspect.signature(type(text)).parameters
    names = ["max_position_embeddings", *(name for name in _POSITION_LIMITS if name in declared)]
    limits = (getattr(text, name, None) for name in names)
    return next((int(limit) for limit in limits if limit and limit > 0), None)
