"""Reads a model's config.json, with `model.configOverrides` laid over it."""

import json
from pathlib import Path
from typing import Any

import transformers

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.model.overrides import FIELD, laid_over, refuse_ignored


def load_config(folder: Path, spec: BaseModelSpec) -> Any:
    """Returns the configuration of the model as it is when expanded, whether or not its files are quantized."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    except Exception as error:  # Validation raises many kinds.
        if "trust_remote_code" in str(error):
            message = f"{spec.uri} needs its own Python code; read that code, then set model.trustRemoteCode to true"
            raise Failure(Reason.INVALID_SPEC, message) from None
        raise Failure(Reason.MODEL_NOT_FOUND, f"cannot use the config.json of {spec.uri}: {_brief(error)}") from None
    if spec.config_overrides:
        settings = config_settings(folder, spec)
        try:
            config = type(config).from_dict(settings, name_or_path=str(folder))
        except Exception as error:
            raise Failure(Reason.INVALID_SPEC, f"{FIELD}: {_brief(error)}") from None
        refuse_ignored(spec.config_overrides, config)
    for part in (config, getattr(config, "text_config", None) or config):
        vars(part).pop("quantization_config", None)
    return config


def config_settings(folder: Path, spec: BaseModelSpec) -> Json:
    """Returns the content of config.json, with the overrides."""
    settings = json.loads((folder / "config.json").read_bytes())
    if not spec.config_overrides:
        return settings
    return laid_over(settings, spec.config_overrides, load_config(folder, without_overrides(spec)))


def without_overrides(spec: BaseModelSpec) -> BaseModelSpec:
    return spec.model_copy(update={"config_overrides": {}})


def config_changes(folder: Path, spec: BaseModelSpec) -> Json:
    """Returns the settings that the overrides change, with their whole values, as `from_pretrained` takes them."""

    def changes(old: Any, new: Any) -> Json:
        before = old.to_dict()
        return {
            key: changes(vars(old)[key], part) if isinstance(part, transformers.PreTrainedConfig) else value
            for key, value in new.to_dict().items()
            if value != before.get(key) and not key.startswith("_")
            for part in [vars(new).get(key)]
        }

    if not spec.config_overrides:
        return {}
    return changes(load_config(folder, without_overrides(spec)), load_config(folder, spec))


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n\n")[0]
