"""Lays `model.configOverrides` over a config.json, and refuses what transformers would silently ignore."""

import difflib
from collections.abc import Collection
from typing import Any

import transformers
from transformers.modeling_rope_utils import RopeParameters

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason

FIELD = "model.configOverrides"
# These choose the model's code or describe its files, and so are no settings.
_FIXED = ("architectures", "auto_map", "dtype", "model_type", "quantization_config", "torch_dtype")
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")  # transformers 5 puts all three in the second.


def _refusal(path: str, problem: str, fix: str) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"{path}: {problem}; {fix}")


def laid_over(settings: Json, overrides: Json, config: Any, path: str = FIELD) -> Json:
    """Returns a file's settings with the overrides, in the file's own form. `config` is the file, as it was read."""
    result = dict(settings)
    for key, value in overrides.items():
        _refuse_unknown(key, settings, config, path)
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            if not isinstance(value, dict):
                raise _refusal(path, f"{key} is a section", "give a mapping of the settings to change in it")
            if key not in settings and inner is config.get_text_config():
                result = laid_over(result, value, inner, f"{path}.{key}")  # Qwen2-VL's files have these at the top.
            else:
                result[key] = laid_over(settings.get(key) or {}, value, inner, f"{path}.{key}")
        elif key in _ROPE_KEYS:
            result = _with_rope(result, key, value, config, path)
        else:
            result[key] = _merged(settings.get(key), value)
    return result


def _merged(old: Any, new: Any) -> Any:
    """Returns the new value. A mapping changes only the keys that it names."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _refuse_unknown(key: str, settings: Json, config: Any, path: str) -> None:
    if key in _FIXED or key.startswith("_"):
        fix = "set model.dtype" if key.endswith("dtype") else "remove it, or name another model"
        raise _refusal(path, f"{key} cannot be overridden", fix)
    text = config.get_text_config()
    is_read_below = text is not config and key in _keys_of(text)
    if key not in _keys_of(config) and (key not in settings or is_read_below):
        holder = next((name for name, part in vars(config).items() if part is text), None)
        fix = f"put it under {holder}" if holder and is_read_below else _suggestion(key, _keys_of(config))
        raise _refusal(path, f"a {config.model_type} model has no setting {key!r}", fix)


def _keys_of(config: Any) -> set[str]:
    known = set(config.to_dict())
    return known if known.isdisjoint(_ROPE_KEYS) else known | set(_ROPE_KEYS)


def _suggestion(key: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(key, known, n=1)
    return f"did you mean {close[0]}?" if close else "name a key of its config.json"


def _with_rope(settings: Json, key: str, value: Any, config: Any, path: str) -> Json:
    """Returns the settings with one change to the rotary embedding."""
    current = getattr(config, "rope_parameters", None) or {}
    if kinds := [kind for kind, part in current.items() if isinstance(part, dict)]:
        if not (isinstance(value, dict) and value.keys() <= set(kinds)):
            problem = "this model has rotary settings for each kind of layer"
            raise _refusal(f"{path}.{key}", problem, f"put them under rope_parameters.{' or .'.join(sorted(kinds))}")
        changes = {kind: _rope_change(part, current[kind], f"{path}.{key}.{kind}") for kind, part in value.items()}
        # Only transformers 5 has a form for these, which an older `rope_scaling` beside it would overrule.
        kept = {name: old for name, old in settings.items() if name != "rope_scaling"}
        return kept | {"rope_parameters": _merged(current, changes)}
    # A second name for the rotary settings would hide the file's own, and with them its `rope_theta`.
    # Every version of transformers reads the older name.
    name = "rope_parameters" if settings.get("rope_parameters") and not settings.get("rope_scaling") else "rope_scaling"
    old = settings.get(name) or {}
    if key == "rope_theta":
        return settings | ({name: old | {key: value}} if key in old else {key: value})
    if value is None:
        kept = {own: old[own] for own in ("rope_theta", "partial_rotary_factor", "mrope_section") if own in old}
        return settings | {name: kept | {"rope_type": "default"} if kept else None}
    return settings | {name: old | _rope_change(value, current, f"{path}.{key}")}


def _rope_change(value: Any, current: Json, path: str) -> Json:
    """Returns the change with its type under each name that is in use: `type` is the older name of `rope_type`."""
    if not isinstance(value, dict):
        raise _refusal(path, f"{value!r} is not a mapping", "write it as in {rope_type: yarn, factor: 4.0}")
    known = {*RopeParameters.__annotations__, *current, "type"}
    for key in value.keys() - known:
        raise _refusal(path, f"there is no rotary setting {key!r}", _suggestion(key, known))
    if kind := value.get("rope_type") or value.get("type"):
        return value | {"rope_type": kind} | ({"type": kind} if "type" in current else {})
    if "factor" in value and current.get("rope_type", "default") == "default":
        raise _refusal(path, "a factor alone changes nothing", "add a rope_type, such as yarn or linear")
    return value


def refuse_ignored(overrides: Json, config: Any, path: str = FIELD) -> None:
    """Raises a Failure for a value that the finished configuration does not have, since it derives its own."""
    for key, value in overrides.items():
        found = vars(config).get(key, value)
        if isinstance(found, transformers.PreTrainedConfig):
            refuse_ignored(value, found, f"{path}.{key}")
        elif not isinstance(value, dict | list | None) and found != value:
            problem = f"transformers changes {key} from {value!r} to {found!r} in a {config.model_type} model"
            raise _refusal(path, problem, "remove it, or override the settings that it follows from")
