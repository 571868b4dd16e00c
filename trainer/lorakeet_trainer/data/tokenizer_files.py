"""This module loads a model's tokenizer, and saves it so that transformers 4 and 5 give the same ids."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.chat_template import Templates


def load_tokenizer(folder: Path, uri: str, trust_remote_code: bool) -> Any:
    """Loads the tokenizer in a model's folder, or raises a Failure that names `uri`."""
    fix = "save the tokenizer beside the model, with `tokenizer.save_pretrained`"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The loaders raise errors of many kinds.
        raise Failure(Reason.MODEL_NOT_FOUND, f"cannot load the tokenizer of {uri}: {error}; {fix}") from None
    # With no files to read, transformers builds a tokenizer of only the special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise Failure(Reason.MODEL_NOT_FOUND, f"{uri} has no tokenizer.json or tokenizer.model; {fix}")
    return tokenizer


def save_tokenizer(tokenizer: Any, templates: Templates, folder: Path) -> None:
    """Writes the tokenizer's files, with these chat templates."""
    tokenizer.chat_template = templates or None
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    if "auto_map" not in settings:
        # A model's own class rebuilds parts of tokenizer.json, and each version does so in its own way.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Version 4 has another name for the list of special tokens, and keeps the named ones under this one.
    if listed := settings.pop("extra_special_tokens", None):
        settings["additional_special_tokens"] = listed
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    # Version 4 writes this setting over the pre-tokenizer's own.
    settings["add_prefix_space"] = getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False)
    # By default, version 4 adds token_type_ids, which `generate` refuses.
    settings["model_input_names"] = tokenizer.model_input_names
    path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
