"""The model's structure, built from its configuration with no weights."""

import copy
import inspect
import re
from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakeet.errors import Failure, Reason
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.compat import forbid_attention_from_the_hub
from lorakeet_trainer.model.absent_towers import leave_out_timm_towers
from lorakeet_trainer.model.families import family_of

# A config.json may name kernels that transformers would fetch from the Hub and run. These options take its defaults.
BUILT_IN_KERNELS: dict[str, Any] = {"attn_implementation": None, "experts_implementation": None}
_OTHER_MODALITY = re.compile(r"(^|[._])(vision|visual|audio|image|multi_modal|projector)([._]|$)")
# MPT, Whisper's decoder, the GPT-2 family, OLMo and ChatGLM give their limit on positions these names.
_POSITION_LIMITS = ("max_seq_len", "max_target_positions", "n_positions", "max_sequence_length", "seq_length")
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)(\.|$)")


def auto_class(config: Any) -> Any:
    """Returns the class that loads a model. A multimodal one keeps its own, as servers expect its names."""
    declared = (config.architectures or [""])[0]
    is_listed_so = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map")
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        declared.endswith("ForConditionalGeneration") or is_listed_so
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build_skeleton(config: Any, spec: BaseModelSpec) -> Any:
    """Returns the model with no weights, or raises a Failure if it cannot learn to predict the next token."""

    def refusal(cause: str) -> Failure:
        problem = f"{spec.uri} ({config.model_type}) is not a causal language model"
        return Failure(Reason.INVALID_SPEC, f"{problem}: {cause}; use another model")

    forbid_attention_from_the_hub()
    family = family_of(config)
    if family.refusal and (not family.refused_with or getattr(config, family.refused_with)):
        raise refusal(family.refusal)
    if config.is_encoder_decoder:
        raise refusal("it is an encoder with a decoder")
    # BERT and its kin have a causal class too, which would see the future with these weights' configuration.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if (encoder and not getattr(config, "causal", False)) or attends_both_ways(config):
        raise refusal("each token sees those after it")
    leave_out_timm_towers(config)
    try:
        with torch.device("meta"):
            options = BUILT_IN_KERNELS | {"trust_remote_code": spec.trust_remote_code}
            model = auto_class(config).from_config(copy.deepcopy(config), **options)
    except ValueError as error:
        if "Unrecognized configuration" in str(error):
            raise refusal("transformers has no class for it that generates text") from None
        raise Failure(Reason.INVALID_SPEC, str(error)) from None
    if language_model_of(model) is None:
        raise refusal("it has no head that predicts tokens")
    return model


def attends_both_ways(config: Any) -> bool:
    """Says whether text is set to see later text. With "vision", only the tokens of an image see each other so."""
    return getattr(config, "use_bidirectional_attention", None) in (True, "all")


def first_layer_config(config: Any) -> Any:
    """Returns the text model's configuration. Where the layers' heads differ, the first layer's stand for all."""
    text = config.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def language_model_of(model: Any) -> Any:
    """Returns the model, or the part of it that knows its head where the whole does not. It may be None."""
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next((part for part in parts if part.get_output_embeddings() is not None), None)


def head_of(model: Any) -> Any:
    return language_model_of(model).get_output_embeddings()


def shared_parameters(model: nn.Module) -> dict[str, list[str]]:
    """Returns all the names of each parameter that has several, under each of them."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return {name: group for group in names.values() if len(group) > 1 for name in group}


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


def is_inside(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def is_router(name: str) -> bool:
    return bool(_ROUTER.search(name))


def is_linear(name: str, module: nn.Module) -> bool:
    """Says whether a module is a projection of the text model. A router is not: its rounding changes the experts."""
    return isinstance(module, nn.Linear | Conv1D) and is_text(name) and not is_router(name)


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
