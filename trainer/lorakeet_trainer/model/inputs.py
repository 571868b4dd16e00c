"""Opens what a job starts from: the model's configuration and its tokenizer. No weights are read."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import transformers

from lorakeet.base import Json
from lorakeet.job import Spec
from lorakeet.version import __version__
from lorakeet_trainer.data.vocabulary import Vocabulary, load_tokenizer, model_stop_ids
from lorakeet_trainer.model.skeleton import build_skeleton, load_config, max_positions
from lorakeet_trainer.storage.source import Source


@dataclass(frozen=True)
class Inputs:
    source: Source
    config: Any
    skeleton: Any
    vocabulary: Vocabulary
    max_length: int

    def identity(self) -> Json:
        """Returns what a run's id covers of the model and the tokenizer, beyond the recipe and the tokens."""
        return {"model": self.source.fingerprint()}


def open_inputs(spec: Spec, scratch: Path, commit: str | None = None) -> Inputs:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = Source(spec.model, scratch / "model", commit=commit)
    config = load_config(source.folder, spec.model)
    skeleton = build_skeleton(config, spec.model)
    tokenizer = load_tokenizer(source.folder, spec.model.uri, spec.model.trust_remote_code)
    rows = skeleton.get_input_embeddings().num_embeddings
    vocabulary = Vocabulary(tokenizer, spec.tokenizer, rows, model_stop_ids(source.folder, config))
    limit = spec.training.max_length
    return Inputs(source, config, skeleton, vocabulary, min(limit, max_positions(config) or limit))


def versions() -> dict[str, str]:
    libraries = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "tokenizers")
    return {"lorakeet": __version__} | {name: metadata.version(name) for name in libraries}


def versions_line() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items())
