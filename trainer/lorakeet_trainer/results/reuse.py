"""Decides whether a finished run is reused, and mends those of its files that need no training."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lorakeet.base import Json
from lorakeet_trainer.model.expert_files import as_published
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.lora import MAIN_ADAPTER, adapter_tensors
from lorakeet_trainer.results.files import write_generation_config, write_peft_config
from lorakeet_trainer.results.soundness import stored_flaw
from lorakeet_trainer.storage.run_folder import ADAPTER_FILE, GENERATION_FILE, METRICS, REPORT, File, Result, RunFolder

log = logging.getLogger(__name__)

_PEFT_CONFIG = "adapter/adapter_config.json"
_TOKENIZER_CONFIG = "adapter/tokenizer_config.json"


@dataclass(frozen=True)
class Reuse:
    """This is the check's look at a run's folder. `adapted` is the job's model with its adapter, and no weights."""

    run: RunFolder
    inputs: Inputs
    adapted: Any
    scratch: Path
    notify: Callable[[str, str], None]
    write: bool
    """Without this, the folder is left as it is."""

    def finished_result(self) -> Result | None:
        """Returns the finished run's record if its weights are sound. Any other run is made ready to train."""
        run = self.run
        if not (result := run.read("run.json", Result)):
            # The record may have been lost or damaged, while the adapter beside it is somebody's only copy.
            if self.write and run.store.list("adapter") and not (run.store.list("staged") or run.store.list("tokens")):
                log.warning("run %s has lost its record; its files are kept in %s", run.run_id, run.set_result_aside())
            return None
        damaged = run.damaged(result.adapter_files)
        if problem := self._mend(result, damaged):
            kept = run.reopen() if self.write else "its replaced/ folder"
            message = f"run {run.run_id} is trained again, since {problem}; its files are kept in {kept}"
            self.notify("RunDamaged", message)
            return None
        for name in run.damaged({name: file for name, file in result.files.items() if name in (METRICS, REPORT)}):
            self.notify("RunDamaged", f"{name} of run {run.run_id} is gone or has changed; the adapter is whole")
        if _TOKENIZER_CONFIG not in damaged and _needs_version_5(json.loads(run.store.read(_TOKENIZER_CONFIG) or "{}")):
            fix = f"delete {_TOKENIZER_CONFIG} in {run.store.uri} and run the job again, which needs no training"
            self.notify("OldTokenizerFiles", f"the tokenizer of run {run.run_id} loads only in transformers 5; {fix}")
        return result

    def _mend(self, result: Result, damaged: list[str]) -> str | None:
        """Brings the files beside the weights up to date, or returns what only training can mend."""
        if ADAPTER_FILE in damaged:
            return f"{ADAPTER_FILE} is gone or has changed since it was written"
        adapter = self.run.fetch_adapter(self.scratch / "stored")
        if flaw := stored_flaw(result, adapter):
            return f"its adapter {flaw}"
        fresh = self._fresh_files(result, adapter, damaged)
        if lost := [name for name in damaged if name not in fresh]:
            return f"{lost[0]} is gone or has changed since it was written"
        self._replace(result, fresh, damaged)
        return None

    def _fresh_files(self, result: Result, adapter: Path, damaged: list[str]) -> dict[str, Path]:
        """Writes the generation settings, which a run's id does not cover, and what can stand in for damaged files."""
        root = self.scratch / "fresh"
        folder = root / "adapter"
        folder.mkdir(parents=True)
        write_generation_config(self.inputs, self.inputs.vocabulary.stop_ids(), root / GENERATION_FILE)
        if _PEFT_CONFIG in damaged:
            fused = self.adapted.peft_config[MAIN_ADAPTER], adapter_tensors(self.adapted, MAIN_ADAPTER)
            settings, tensors = as_published(self.inputs.skeleton, *fused)
            # Edited stop tokens can change what the job trains, and then its settings do not describe these weights.
            if _stored_shapes(adapter) == {name: list(tensor.shape) for name, tensor in tensors.items()}:
                write_peft_config(self.inputs, settings, folder)
        if set(damaged) - {_PEFT_CONFIG, GENERATION_FILE}:
            self.inputs.save_tokenizer(result.inputs, folder)
        return {path.relative_to(root).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}

    def _replace(self, result: Result, fresh: dict[str, Path], damaged: list[str]) -> None:
        """Puts the fresh files in the run, and keeps a copy of each that was different."""
        run = self.run
        files = {name: File.of(path) for name, path in fresh.items()}
        outdated = run.damaged(files)
        present = [name for name in outdated if run.store.exists(name)]
        kept = "its replaced/ folder"
        if self.write:
            if present:
                kept = run.set_aside(present)
                log.info("replacing %s; a copy is kept in %s", ", ".join(present), kept)
            for name, path in fresh.items():
                if name in outdated or result.files.get(name) != files[name]:
                    run.amend(result, name, path)
        if names := [name for name in damaged if name in outdated]:
            problem = f"run {run.run_id} has lost or changed files, which are written again with no training"
            fix = f"; what was there is kept in {kept}; to ship other settings, edit a copy of the adapter's folder"
            self.notify("RunDamaged", f"{problem}: {', '.join(names)}{fix if present else ''}")


def _stored_shapes(adapter: Path) -> dict[str, list[int]]:
    with safe_open(adapter / Path(ADAPTER_FILE).name, "pt") as opened:
        return {name: opened.get_slice(name).get_shape() for name in opened.offset_keys()}


def _needs_version_5(tokenizer: Json) -> bool:
    """Says whether transformers 4 refuses a `tokenizer_config.json`, as it does those of Lorakeet's first release."""
    listed = isinstance(tokenizer.get("extra_special_tokens"), list)
    return listed or tokenizer.get("tokenizer_class") == "TokenizersBackend"
