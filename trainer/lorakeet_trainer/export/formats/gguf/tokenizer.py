"""This module turns a run's tokenizer files into the file's metadata and the Modelfile's settings."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet_trainer.data.chat_template import read_templates
from lorakeet_trainer.export.formats.gguf.modelfile import modelfile_settings
from lorakeet_trainer.export.formats.gguf.prompt import Prompt, conversation, prompt_of
from lorakeet_trainer.export.formats.gguf.spacing import closest_spacing
from lorakeet_trainer.export.formats.gguf.splitting import pre_tokenizer_of
from lorakeet_trainer.export.formats.gguf.vocabulary import stop_metadata, token_metadata

_ROLES = {"bos_token": "bos_token_id", "unk_token": "unknown_token_id", "pad_token": "padding_token_id"}


@dataclass(frozen=True)
class Usage:
    """A usage is what a run has made of its tokenizer, beyond the files."""

    rows: int
    stops: list[int]
    added: list[str]
    dataset: Dataset
    row_kind: str | None


def describe_tokenizer(folder: Path, usage: Usage, notify: Callable[[str, str], None]) -> tuple[Json, str]:
    """Returns the metadata, and the Modelfile without its first line. It raises a Failure for an unknown tokenizer."""
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    content = json.loads((folder / "tokenizer.json").read_bytes())
    pre_tokenizer = pre_tokenizer_of(content, backend)
    settings = token_metadata(content, pre_tokenizer, usage.rows)
    stops = [stop for stop in usage.stops if stop < usage.rows]
    settings |= stop_metadata(stops, settings["tokens"], usage.added, notify)
    special = _special_tokens(folder)
    for name, role in _ROLES.items():
        if name in special and (index := backend.token_to_id(special[name])) is not None and index < usage.rows:
            settings[role] = index

    prompt = prompt_of(read_templates(folder, "the adapter"), special, usage.dataset, usage.row_kind)
    samples = _samples(prompt, usage.added)
    spacing, differing = closest_spacing(backend, pre_tokenizer is not None, samples)
    if differing:
        cause = (
            f"llama.cpp treats blanks beside special tokens otherwise than the tokenizer, as in {differing[-120:]!r}"
        )
        notify("GgufTokensDiffer", f"{cause}; send it token ids, or serve the merged model")
    # Training adds no BOS to what a chat template prints. Both servers add theirs, and llama.cpp drops the template's.
    adds_bos = "bos_token_id" in settings and backend.encode("a").ids[:1] == [settings["bos_token_id"]]
    if adds_bos and prompt.is_chat:
        adds_bos = all(text.startswith(special["bos_token"]) for text in samples)
    settings |= {"add_bos_token": adds_bos, "add_eos_token": False, "add_space_prefix": spacing.prefixes}

    metadata = {f"tokenizer.ggml.{name}": value for name, value in settings.items()}
    metadata |= _template_metadata(prompt.for_llama_cpp(spacing.lead))
    if spacing.swallows:  # The name is llama.cpp's only switch for this, so no other file has one.
        metadata["general.name"] = "phi3"
    bos = special["bos_token"] if adds_bos and prompt.is_chat else ""
    return metadata, modelfile_settings(prompt, bos, spacing.lead, [settings["tokens"][stop] for stop in stops], notify)


def _special_tokens(folder: Path) -> dict[str, str]:
    """Returns the tokens that a template knows by name."""
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):  # An older run may have a list here.
        named |= extra
    spelt = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: token for name, token in spelt.items() if isinstance(token, str)}


def _samples(prompt: Prompt, added: list[str]) -> list[str]:
    """Returns prompts in the run's form: mostly ordinary ones, and one with some of the job's added tokens."""
    talks = [["Why?"], ["Why?", "It is so.", "And then?"]]
    conversations = [conversation(system, turns) for system in (None, "Be brief.") for turns in talks]
    if added:
        conversations.append(
            conversation(None, ["".join(f"Use {token} now, {token}here. " for token in added[:8]) + "Go"])
        )
    return list(filter(None, map(prompt.text, conversations)))


def _template_metadata(templates: dict[str, str]) -> Json:
    others = {
        re.sub(r"\W", "_", name, flags=re.ASCII): templates[name] for name in sorted(templates.keys() - {"default"})
    }
    metadata: Json = {"tokenizer.chat_template": templates["default"]}
    metadata |= {f"tokenizer.chat_template.{name}": text for name, text in others.items()}
    return metadata | ({"tokenizer.chat_templates": list(others)} if others else {})
