"""An earlier adapter to continue from. A job starts at the loss that peft gives for it, or is refused."""

import copy
import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorakeet.base import digest
from lorakeet.errors import Failure, Reason
from lorakeet.recipe import Lora
from lorakeet_trainer.compat import peft
from lorakeet_trainer.model import peft_settings
from lorakeet_trainer.model.expert_files import adapted_experts, as_fused, fused_prefixes
from lorakeet_trainer.model.finite import is_finite
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.lora import (
    MAIN_ADAPTER,
    PREFIX,
    UntiedLora,
    adapter_tensors,
    attach,
    embedding_names,
    is_tied,
    layer_of,
    trained_whole,
)
from lorakeet_trainer.model.peft_settings import MERGE_IT
from lorakeet_trainer.model.skeleton import head_of
from lorakeet_trainer.model.stored_tensors import matches_stored
from lorakeet_trainer.model.targets import select, target_names
from lorakeet_trainer.storage.run_folder import Selection
from lorakeet_trainer.storage.source import Source
from lorakeet_trainer.storage.store import file_digest

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
# With `save_embedding_layers`, peft also writes these copies, on which the adapter's outputs do not depend.
_UNUSED_COPY = re.compile(r"\.(original_module|modules_to_save|trainable_tokens_original)\b")


class EarlierAdapter:
    """The adapter that `lora.initFrom` names, with the settings that it gives to the job."""

    def __init__(self, lora: Lora, inputs: Inputs, scratch: Path, commit: str | None = None) -> None:
        assert lora.init_from
        self._inputs = inputs
        self._source = Source(lora.init_from, scratch, "adapter_config.json", commit)
        if not self._source.has(ADAPTER_WEIGHTS):
            raise self._failure(f"has no {ADAPTER_WEIGHTS}; save it again with peft", Reason.MODEL_NOT_FOUND)
        self._source.fetch([ADAPTER_WEIGHTS])
        path = self._source.folder / ADAPTER_WEIGHTS
        self.commit = self._source.commit
        try:
            self._config = {**json.loads((self._source.folder / "adapter_config.json").read_bytes())}
            self.tensors = safetensors.torch.load_file(path)
        except (ValueError, TypeError, safetensors.SafetensorError) as error:
            raise self._failure(f"is damaged ({error}); copy it again", Reason.MODEL_NOT_FOUND) from None
        if problem := peft_settings.refusal(self._config):
            raise self._failure(problem)
        if broken := next((key for key, tensor in self.tensors.items() if not is_finite(tensor)), None):
            raise self._failure(f"has infinite or NaN values in {broken}; start from an earlier checkpoint of it")
        try:
            self._config, self.tensors = as_fused(inputs.skeleton, self._config, self.tensors)
        except (ValueError, RuntimeError) as error:
            raise self._failure(f"does not fit this model's experts ({error}); {MERGE_IT}") from None
        self._experts = adapted_experts(inputs.skeleton, self._config, self.tensors)
        warnings = [*peft_settings.warnings_of(self._config), *self._other_tokens()]
        self.warnings = [self._about(warning) for warning in warnings]
        self.lora = self._settle(lora)
        self._rows = self._trained_rows()
        self._digest = file_digest(path)

    def _about(self, text: str) -> str:
        return f"lora.initFrom: {self._source.uri} {text}"

    def _failure(self, problem: str, reason: Reason = Reason.INVALID_SPEC) -> Failure:
        return Failure(reason, self._about(problem))

    def _other_tokens(self) -> list[str]:
        """Returns a warning if the tokenizer beside the adapter has added tokens that the job's has under other ids."""
        try:
            added = json.loads((self._source.folder / "tokenizer.json").read_bytes())["added_tokens"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return []  # peft itself needs no tokenizer there.
        ours = self._inputs.vocabulary.backend
        if not (lost := [token["content"] for token in added if ours.token_to_id(token["content"]) != token["id"]]):
            return []
        fix = "list its added tokens under tokenizer.addTokens, in that order"
        return [f"was trained with the tokens {lost[:8]}, which this job lacks or gives other ids; {fix}"]

    def fingerprint(self, rows: list[int]) -> str:
        """Returns a hash of where a job starts, if it trains these rows of the embeddings."""
        parts: list[object] = [self._digest, self.lora.dump(exclude={"init_from"}, exclude_defaults=True)]
        if isinstance(self.lora, UntiedLora):
            parts.append("untied")
        if any(theirs != rows for theirs in self._rows.values()):
            parts.append(self._rows)
        return digest(parts)

    def selection(self) -> Selection:
        """Returns the layers that the job adapts, whose experts are laid out as this adapter's are."""
        ours = select(self._inputs.skeleton, self.lora, self._inputs.trace, self._inputs.has_images)
        if not (self._experts and self.lora.experts):
            return ours
        return Selection(adapted=ours.adapted, experts=self._experts, doubled=bool(self._config.get("rank_pattern")))

    def _settle(self, lora: Lora) -> Lora:
        """Returns the spec's `lora`, with the adapter's settings for the fields that it leaves unset."""
        theirs = {field: self._config.get(*setting) for field, setting in peft_settings.TAKEN.items()}
        if self._experts and lora.rs_lora and not theirs["rs_lora"]:
            # A file with a pair for each expert has rsLoRA's scale in its alpha.
            alpha = round(theirs["alpha"] / math.sqrt(theirs["rank"]), 9)
            theirs |= {"rs_lora": True, "alpha": alpha}
        for field in theirs.keys() & lora.model_fields_set:
            if getattr(lora, field) != theirs[field]:
                name = Lora.model_fields[field].alias
                raise self._failure(
                    f"has {name} {theirs[field]}, and the spec {getattr(lora, field)}; remove lora.{name}"
                )
        # The targets come from the tensors' names, as the configuration may hold a pattern.
        adapted = {layer_of(key) for key in self.tensors if ".lora_" in key}
        wrappers = {prefix.removeprefix(PREFIX) for prefix in fused_prefixes(self._experts).values()}
        theirs |= {"modules_to_save": self._config.get("modules_to_save") or [], "experts": bool(self._experts)}
        theirs["target_modules"] = sorted(adapted - wrappers)
        if self._experts and lora.dropout:
            raise self._failure("adapts experts, which peft cannot load with dropout; remove lora.dropout")
        settled = lora.model_copy(update={field: theirs[field] for field in theirs.keys() - lora.model_fields_set})
        view = self._as_peft_builds_it(adapted)
        if self._has_untied_ends(view):
            settled = UntiedLora.model_construct(**dict(settled))
        targets = "target_parameters" if self._config.get("target_parameters") else "target_modules"
        for field, setting, resolve in (
            ("modules_to_save", "modules_to_save", trained_whole),
            (
                "target_modules",
                targets,
                partial(target_names, trace=self._inputs.trace, has_images=self._inputs.has_images),
            ),
        ):
            try:
                resolve(self._inputs.skeleton, settled)
            except Failure as failure:
                if field in lora.model_fields_set or (field == "target_modules" and lora.target_pattern):
                    raise
                cause = failure.message.partition(";")[0].partition(": ")[2] or failure.message
                raise self._failure(f"has {setting} that this job cannot train ({cause}); {MERGE_IT}") from None
        return settled

    def _as_peft_builds_it(self, adapted: set[str]) -> Any:
        """Returns the model with peft's layers and no weights. Raises a Failure if peft would leave tensors out."""
        settings = {name: self._config[name] for name in peft_settings.SELECTING if name in self._config}
        named = ", ".join(name for name, value in settings.items() if value or type(value) is int)
        fix = "use the model that it was trained on, and its adapter_config.json as peft saved it"
        if (task := self._config.get("task_type")) not in (None, "CAUSAL_LM"):
            fix = f"its task_type is {task}, so use an adapter of a causal language model"
        try:
            with torch.device("meta"):
                config = peft.LoraConfig(**copy.deepcopy(settings))
                view = attach(copy.deepcopy(self._inputs.skeleton), MAIN_ADAPTER, config)
        except (Failure, ValueError, TypeError, re.error) as error:
            raise self._failure(f"does not fit this job with its {named} ({error}); {fix}") from None
        built = {layer_of(key) for key in adapter_tensors(view, MAIN_ADAPTER)}
        if unused := adapted - built:
            raise self._failure(f"does not fit this job: peft does not find {min(unused)} by its {named}; {fix}")
        for name in sorted(adapted):
            layer = view.get_submodule(PREFIX + name)
            # peft takes every parameter for (outputs, inputs), which these layers' weights are not.
            if hasattr(layer, "parameter_name") and isinstance(layer.get_base_layer(), Conv1D | nn.Embedding):
                raise self._failure(f"adapts {name} through target_parameters, which transposes it; {MERGE_IT}")
        return view

    def _has_untied_ends(self, view: Any) -> bool:
        """Says whether the adapter has trained the embeddings and the head apart, where the base model ties them."""
        ends = view.get_input_embeddings(), head_of(view)
        if not is_tied(self._inputs.skeleton) or ends[0].weight is ends[1].weight:
            return False
        if not any(isinstance(end, peft.utils.ModulesToSaveWrapper) for end in ends):
            return False
        one, other = (self.tensors.get(f"{PREFIX}{name}.weight") for name in embedding_names(self._inputs.skeleton))
        return one is None or other is None or not torch.equal(one, other)

    def _trained_rows(self) -> dict[str, list[int]]:
        """Returns, for each tensor of single embedding rows, the token ids that they belong to."""
        stated = self._config.get("trainable_token_indices") or []
        by_module = stated if isinstance(stated, dict) else {"": stated}
        found = {}
        embedding, head = (f"{PREFIX}{name}{_ROWS}" for name in embedding_names(self._inputs.skeleton))
        has_both = is_tied(self._inputs.skeleton) and {embedding, head} <= self.tensors.keys()
        if has_both and torch.equal(self.tensors[embedding], self.tensors[head]):
            del self.tensors[head]  # With `save_embedding_layers`, peft writes the tied rows twice.
        for key in (key for key in self.tensors if key.endswith(_ROWS)):
            rows = next((rows for name, rows in by_module.items() if key.endswith(name + _ROWS)), None)
            if not isinstance(rows, list) or len(rows) != len(self.tensors[key]):
                raise self._failure(f"has trainable_token_indices that do not describe {key}; save it again with peft")
            if beyond := [row for row in rows if row not in range(len(self._inputs.vocabulary.tokenizer))]:
                fix = "add its tokens under `tokenizer`, in the same order"
                raise self._failure(f"has {beyond[0]} in trainable_token_indices, which is no token of this job; {fix}")
            found[key] = rows
        return found

    def with_its_rows(self, rows: dict[int, list[int]]) -> dict[int, list[int]]:
        """Returns the job's embedding rows to train, and the adapter's too, each of which starts from itself."""
        theirs = {row: [row] for indices in self._rows.values() for row in indices}
        skeleton = self._inputs.skeleton
        ends = set(embedding_names(skeleton))
        untied_and_frozen = isinstance(self.lora, UntiedLora) and ends - trained_whole(skeleton, self.lora)
        targets = target_names(skeleton, self.lora, self._inputs.trace, self._inputs.has_images)
        if not (untied_and_frozen or ends & targets):
            return dict(sorted((theirs | rows).items()))
        if theirs or self._inputs.spec.tokenizer.add_tokens or any(rows[row] != [row] for row in rows):
            setting = "modules_to_save" if untied_and_frozen else "target_modules"
            problem = f"has the embeddings or the head in its {setting}, so no single rows can be trained beside it"
            raise self._failure(f"{problem}, as new tokens and trainable_token_indices need; {MERGE_IT}")
        return {}  # The job's rows are only stop tokens that the model has, and this adapter can teach those itself.

    def check_fits(self, model: Any, rows: list[int]) -> None:
        """Raises a Failure unless the model's adapter, which trains these rows, can hold all of this one."""
        ours = {key: tuple(tensor.shape) for key, tensor in adapter_tensors(model, MAIN_ADAPTER).items()}
        theirs = {key: tuple(tensor.shape) for key, tensor in self.tensors.items() if not _UNUSED_COPY.search(key)}
        skeleton = self._inputs.skeleton
        base = {name for name, _ in skeleton.named_parameters(remove_duplicate=False)}
        copies = {key: _WRAPPERS.sub("", key.removeprefix(PREFIX)) for key in sorted(theirs.keys() - ours.keys())}
        copies = {key: name for key, name in copies.items() if name in base}
        for key in sorted((ours.keys() | theirs.keys()) - copies.keys()):
            # The job may train more rows than the adapter has.
            has_room = key.endswith(_ROWS) and key in ours and theirs.get(key, ours[key])[1:] == ours[key][1:]
            if not has_room and ours.get(key) != theirs.get(key):
                raise self._misfit(key, theirs.get(key, "absent"), ours.get(key, "absent"))
        for key, name in copies.items():
            if not self._equals_the_base(self.tensors[key], name):
                trained_bias = name.endswith(".bias") and self._config.get("bias", "none") != "none"
                setting = f"bias {self._config['bias']}" if trained_bias else "save_embedding_layers"
                raise self._failure(f"holds a {name} of its own ({setting}), which is not the model's; {MERGE_IT}")

    def _misfit(self, key: str, theirs: object, ours: object) -> Failure:
        suspects = ("trainable_token_indices",) if key.endswith(_ROWS) else ("use_qalora", "target_parameters")
        cause = next((f" because of its {name}" for name in suspects if self._config.get(name)), "")
        fix = MERGE_IT if cause else "use the model, `tokenizer` fields and target modules that it was trained with"
        return self._failure(f"does not fit this job{cause}: {key} is {theirs} there and {ours} here; {fix}")

    def _equals_the_base(self, saved: Tensor, name: str) -> bool:
        """Says whether a copy of a frozen parameter, which peft would load over it, differs by rounding at most."""
        skeleton = self._inputs.skeleton
        parameter: nn.Parameter = skeleton.get_parameter(name)
        owners = {key: skeleton.get_submodule(key.removeprefix(PREFIX).removesuffix(_ROWS)) for key in self._rows}
        replaced = {row for key, owner in owners.items() if owner.weight is parameter for row in self._rows[key]}
        # Rows beyond the base's matter only where the adapter has no trained row to put in their place.
        if saved.shape[1:] != parameter.shape[1:] or len(saved) < len(parameter):
            return False
        if not replaced.issuperset(range(len(parameter), len(saved))):
            return False
        return matches_stored(self._inputs.source, skeleton, name, saved[: len(parameter)])

    def laid_over(self, first: dict[str, Tensor], rows: list[int]) -> dict[str, Tensor]:
        """Returns the tensors of a new adapter, which trains these rows, with this one's values in them."""
        tensors = {key: self.tensors.get(key, tensor) for key, tensor in first.items()}
        for key, theirs in self._rows.items():
            places = torch.tensor([rows.index(row) for row in theirs])
            tensors[key] = first[key].index_copy(0, places, self.tensors[key].to(first[key].dtype))
        return tensors
