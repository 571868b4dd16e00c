"""An earlier adapter to continue from."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from lorakeet.base import digest
from lorakeet.errors import Failure, Reason
from lorakeet.recipe import Lora
from lorakeet_trainer.model.lora import MAIN_ADAPTER, adapter_tensors
from lorakeet_trainer.storage.source import Source
from lorakeet_trainer.storage.store import file_digest

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "rs_lora": "use_rslora", "dora": "use_dora"}


class EarlierAdapter:
    """The adapter that `lora.initFrom` names, with the settings that it gives to the job."""

    def __init__(self, lora: Lora, scratch: Path, commit: str | None = None) -> None:
        assert lora.init_from
        self._source = Source(lora.init_from, scratch, "adapter_config.json", commit)
        if not self._source.has(ADAPTER_WEIGHTS):
            raise self._failure(f"has no {ADAPTER_WEIGHTS}; save it again with peft", Reason.MODEL_NOT_FOUND)
        self._source.fetch([ADAPTER_WEIGHTS])
        self._path = self._source.folder / ADAPTER_WEIGHTS
        self.commit = self._source.commit
        try:
            self._config = json.loads((self._source.folder / "adapter_config.json").read_bytes())
            self.tensors = safetensors.torch.load_file(self._path)
        except (ValueError, safetensors.SafetensorError) as error:
            raise self._failure(f"is damaged ({error}); copy it again", Reason.MODEL_NOT_FOUND) from None
        if (
            self._config.get("peft_type") != "LORA"
            or self._config.get("rank_pattern")
            or self._config.get("alpha_pattern")
        ):
            raise self._failure("is not a LoRA adapter with one rank and one alpha")
        self.lora = self._settle(lora)
        self.fingerprint = digest(
            [file_digest(self._path), self.lora.dump(exclude={"init_from"}, exclude_defaults=True)]
        )

    def _failure(self, problem: str, reason: Reason = Reason.INVALID_SPEC) -> Failure:
        return Failure(reason, f"lora.initFrom: {self._source.uri} {problem}")

    def _settle(self, lora: Lora) -> Lora:
        theirs = {field: self._config.get(name, False) for field, name in _PEFT_NAMES.items()}
        for field in theirs.keys() & lora.model_fields_set:
            if getattr(lora, field) != theirs[field]:
                name = Lora.model_fields[field].alias
                raise self._failure(
                    f"has {name} {theirs[field]}, and the spec {getattr(lora, field)}; remove lora.{name}"
                )
        # The targets come from the tensors' names, as the configuration may hold a pattern.
        adapted = {
            key.removeprefix("base_model.model.").partition(".lora_")[0] for key in self.tensors if ".lora_" in key
        }
        theirs |= {"target_modules": sorted(adapted), "modules_to_save": self._config.get("modules_to_save") or []}
        return lora.model_copy(update={field: theirs[field] for field in theirs.keys() - lora.model_fields_set})

    def check_fits(self, model: Any) -> None:
        """Raises a Failure unless the model's adapter has exactly these tensors."""
        ours = {key: tuple(tensor.shape) for key, tensor in adapter_tensors(model, MAIN_ADAPTER).items()}
        theirs = {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}
        for key in sorted(ours.keys() | theirs.keys()):
            if ours.get(key) != theirs.get(key):
                raise self._failure(
                    f"does not fit this job: {key} is {theirs.get(key, 'absent')} there and {ours.get(key, 'absent')} "
                    "here; use the model, `tokenizer` fields and target modules that it was trained with"
                )
