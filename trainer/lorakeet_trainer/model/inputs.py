"""Opens what a job starts from: the model's configuration and its tokenizer. No weights are read."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import transformers

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.recipe import BaseModelSpec
from lorakeet.version import __version__
from lorakeet_trainer.data.chat_template import Templates, read_templates
from lorakeet_trainer.data.processor import Processor
from lorakeet_trainer.data.tokenizer_files import load_tokenizer, save_tokenizer
from lorakeet_trainer.data.vocabulary import Sight, Vocabulary, model_stop_ids
from lorakeet_trainer.model.config import load_config, without_overrides
from lorakeet_trainer.model.lora import trained_whole
from lorakeet_trainer.model.skeleton import build_skeleton, head_of, is_text, max_positions, shared_parameters
from lorakeet_trainer.model.towers import blindness, is_vision
from lorakeet_trainer.model.tracing import Trace, trace
from lorakeet_trainer.model.weights.prequantized import Prequantization, prequantization_of
from lorakeet_trainer.storage.source import Source


@dataclass
class Inputs:
    spec: Spec
    source: Source
    config: Any
    skeleton: Any
    vocabulary: Vocabulary
    max_length: int
    prequantization: Prequantization | None
    scratch: Path
    """A node's ranks share this folder."""
    has_images: bool = False
    """Whether images go through the model. The data decides that, and `pin` takes it from a run."""

    @cached_property
    def trace(self) -> Trace | None:
        if not self.spec.model.config_overrides:
            return trace(self.skeleton)
        with suppress(Failure):
            if found := trace(self.skeleton):
                return found
        if trace(_plain_skeleton(self.source, self.spec.model)):
            problem = "model.configOverrides: the model runs without these and not with them"
            raise Failure(Reason.INVALID_SPEC, f"{problem}; correct their values")
        return None

    def runs(self, name: str) -> bool:
        """Says whether a module may run. Gemma 3n's embeddings of images and sounds do, whatever the input."""
        return self.needs(name) or (self.trace is not None and name in self.trace.ran)

    def needs(self, name: str) -> bool:
        """Says whether a module or a parameter is meant for the kinds of input that the job has."""
        return is_text(name) or (self.has_images and is_vision(name))

    def identity(self) -> Json:
        """Returns what a run's id covers of the model and the tokenizer, beyond the recipe and the tokens."""
        identity: Json = {"model": self.source.fingerprint()}
        if self.has_images:
            identity["processor"] = self.vocabulary.processor.identity()
        # Rows of text use no template, but one that cannot be shipped must fail the check, and not the finished run.
        self.vocabulary.shipped_templates()
        if not self.vocabulary.has_own_templates:
            identity["chatTemplates"] = self.vocabulary.templates
        if (retrained := self.vocabulary.retrained_ids()) and not self._trains_all_rows():
            identity["retrainedTokens"] = retrained
        return identity

    def _trains_all_rows(self) -> bool:
        whole = {self.skeleton.get_submodule(name) for name in trained_whole(self.skeleton, self.spec.lora)}
        return whole >= {self.skeleton.get_input_embeddings(), head_of(self.skeleton)}

    def pin(self, identity: Json) -> None:
        """Takes the text of `chatTemplateFrom` from a run's identity, so that its source is not read again.

        It also learns there whether the run has images.
        """
        self.has_images |= "processor" in identity
        if "chatTemplates" in identity:
            self.vocabulary.templates = identity["chatTemplates"]

    def save_tokenizer(self, identity: Json, folder: Path) -> None:
        """Writes the tokenizer of the run with this identity, and the processor if the run has images."""
        self.pin(identity)
        save_tokenizer(self.vocabulary.tokenizer, self.vocabulary.shipped_templates(), folder)
        if self.has_images:
            self.vocabulary.processor.save(folder)


def open_inputs(spec: Spec, scratch: Path, commit: str | None = None) -> Inputs:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = Source(spec.model, scratch / "model", commit=commit)
    config = load_config(source.folder, spec.model)
    prequantization = prequantization_of(source.folder, spec.model)
    skeleton = (
        _overridden_skeleton(config, source, spec.model)
        if spec.model.config_overrides
        else build_skeleton(config, spec.model)
    )
    tokenizer = load_tokenizer(source.folder, spec.model.uri, spec.model.trust_remote_code)
    rows = skeleton.get_input_embeddings().num_embeddings
    templates = partial(_templates, spec, source, scratch)
    processor = partial(
        Processor, source.folder, spec.model.uri, spec.model.trust_remote_code, most_pixels(spec.datasets)
    )
    sight = blindness(skeleton) or Sight(processor, getattr(config, "image_token_id", None))
    vocabulary = Vocabulary(tokenizer, spec.tokenizer, rows, model_stop_ids(source.folder, config), templates, sight)
    limit = spec.training.max_length
    max_length = min(limit, max_positions(config) or limit)
    return Inputs(spec, source, config, skeleton, vocabulary, max_length, prequantization, scratch)


def most_pixels(datasets: list[Dataset]) -> int | None:
    """Returns the largest `images.maxPixels` that one of the data sets states."""
    return max(filter(None, (dataset.images.max_pixels for dataset in datasets)), default=None)


def _plain_skeleton(source: Source, spec: BaseModelSpec) -> Any:
    plain = without_overrides(spec)
    return build_skeleton(load_config(source.folder, plain), plain)


def _overridden_skeleton(config: Any, source: Source, spec: BaseModelSpec) -> Any:
    """Raises a Failure if the overrides give no model, or one with a parameter that its files cannot have."""
    plain = _plain_skeleton(source, spec)
    try:
        skeleton = build_skeleton(config, spec)
    except Exception as error:  # The model's code meets the values first.
        problem = f"model.configOverrides: transformers cannot build the model with these ({error!r})"
        raise Failure(Reason.INVALID_SPEC, f"{problem}; correct their values") from None
    stored, tied, was_tied = plain.state_dict(), shared_parameters(skeleton), shared_parameters(plain)
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        if name not in stored or stored[name].shape != parameter.shape:
            problem = f"the files of {spec.uri} have no {name} of shape {list(parameter.shape)}"
        elif (name in tied) != (name in was_tied):
            problem = f"they would {'tie' if name in tied else 'untie'} {name}"
        else:
            continue
        fix = "override only settings that leave the weights as they are"
        raise Failure(Reason.INVALID_SPEC, f"model.configOverrides: {problem}; {fix}")
    return skeleton


def _templates(spec: Spec, model: Source, scratch: Path) -> Templates:
    """Reads the chat templates of `chatTemplateFrom`, or else those in the model's folder."""
    if not (other := spec.tokenizer.chat_template_from):
        return read_templates(model.folder, model.uri)
    source = Source(other, scratch / "template", required=None)  # The cache keeps its files while this lives.
    if not (templates := read_templates(source.folder, other.uri)):
        fix = "name an instruct model, or a folder that holds a chat_template.jinja"
        raise Failure(Reason.MODEL_NOT_FOUND, f"tokenizer.chatTemplateFrom: {other.uri} has no chat template; {fix}")
    return templates


def versions() -> dict[str, str]:
    libraries = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "tokenizers")
    return {"lorakeet": __version__} | {name: metadata.version(name) for name in libraries}


def versions_line() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items())
