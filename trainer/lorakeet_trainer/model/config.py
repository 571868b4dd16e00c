"""Reads a model's config.json, with `model.configOverrides` laid over it."""

import difflib
import json
from pathlib import Path
from typing import Any

import transformers

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.recipe import BaseModelSpec

# These choose the model's code or describe its files, and so are no settings.
_FIXED = ("architectures", "auto_map", "dtype", "model_type", "quantization_config", "torch_dtype")
_ROPE_NAMES = {"rope_scaling", "rope_parameters"}  # transformers 5 renamed the first to the second.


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
        _refuse_unknown(spec.config_overrides, config, "model.configOverrides")
        try:
            config = type(config).from_dict(config_settings(folder, spec), name_or_path=str(folder))
        except Exception as error:
            raise Failure(Reason.INVALID_SPEC, f"model.configOverrides: {_brief(error)}") from None
    for part in (config, getattr(config, "text_config", None) or config):
        vars(part).pop("quantization_config", None)
    return config


def config_settings(folder: Path, spec: BaseModelSpec) -> Json:
    """Returns the content of config.json, with the overrides."""
    return _laid_over(json.loads((folder / "config.json").read_bytes()), spec.config_overrides)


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


def _laid_over(settings: Json, overrides: Json) -> Json:
    """Returns the settings with the overrides. A mapping changes only the keys that it names."""
    result = dict(settings)
    for key, value in overrides.items():
        # A second name for the rotary settings would hide the file's own, and with them its `rope_theta`.
        if key in _ROPE_NAMES:
            key = next((name for name in sorted(_ROPE_NAMES, reverse=True) if settings.get(name)), key)
            if isinstance(value, dict) and (kind := value.get("rope_type") or value.get("type")):
                value = value | {"rope_type": kind} | ({"type": kind} if "type" in (settings.get(key) or ()) else {})
            if value is None and "rope_theta" in (settings.get(key) or ()):
                result[key] = {"rope_type": "default", "rope_theta": settings[key]["rope_theta"]}
                continue
        elif key == "rope_theta" and key in (settings.get("rope_parameters") or ()):
            key, value = "rope_parameters", {key: value}
        old = result.get(key)
        result[key] = _laid_over(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def _refuse_unknown(overrides: Json, config: Any, path: str) -> None:
    """Raises a Failure for a key that the model would never read."""
    known = set(config.to_dict())
    known |= {"rope_theta", *_ROPE_NAMES} if known & _ROPE_NAMES else set()
    for key, value in overrides.items():
        if key in _FIXED or key.startswith("_"):
            fix = "set model.dtype" if key.endswith("dtype") else "remove it, or name another model"
            raise Failure(Reason.INVALID_SPEC, f"{path}: {key} cannot be overridden; {fix}")
        if key not in known:
            text = config.get_text_config()
            holder = next((name for name, part in vars(config).items() if part is text), None)
            close = difflib.get_close_matches(key, known, n=1)
            fix = f"did you mean {close[0]}?" if close else "name a key of its config.json"
            fix = f"put it under {holder}" if holder and (hasattr(text, key) or key == "rope_theta") else fix
            raise Failure(Reason.INVALID_SPEC, f"{path}: a {config.model_type} model has no setting {key!r}; {fix}")
        if isinstance(value, dict) and isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            _refuse_unknown(value, inner, f"{path}.{key}")
