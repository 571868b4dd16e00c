"""Decides whether a finished run is reused, and brings the one that is up to date with the base model."""

import logging
from collections.abc import Callable
from pathlib import Path

from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.results.files import write_generation_config
from lorakeet_trainer.results.soundness import stored_flaw
from lorakeet_trainer.storage.run_folder import GENERATION_FILE, METRICS, REPORT, File, Result, RunFolder

log = logging.getLogger(__name__)


def reusable_result(run: RunFolder, scratch: Path, notify: Callable[[str, str], None], write: bool) -> Result | None:
    """Returns the finished run's record if its adapter is sound. With `write`, any other run is made ready to train."""
    if not (result := run.read("run.json", Result)):
        # The record may have been lost or damaged, while the adapter beside it is somebody's only copy.
        if write and run.store.list("adapter") and not (run.store.list("staged") or run.store.list("tokens")):
            log.warning("run %s has lost its record; its files are kept in %s", run.run_id, run.set_result_aside())
        return None
    # The generation settings are not a result of training, and `refresh_generation` writes them again.
    needed = {name: file for name, file in result.adapter_files.items() if name != GENERATION_FILE}
    if damaged := run.damaged(needed):
        problem = f"{damaged[0]} is gone or has changed since it was written"
    elif flaw := stored_flaw(result, run.fetch_adapter(scratch)):
        problem = f"its adapter {flaw}"
    else:
        for name in run.damaged({name: file for name, file in result.files.items() if name in (METRICS, REPORT)}):
            notify("RunDamaged", f"{name} of run {run.run_id} is gone or has changed; the adapter is whole")
        return result
    kept = run.reopen() if write else "its replaced/ folder"
    notify("RunDamaged", f"run {run.run_id} is trained again, since {problem}; its files are kept in {kept}")
    return None


def refresh_generation(run: RunFolder, result: Result, inputs: Inputs, stops: list[int], scratch: Path) -> None:
    """Gives a reused run the base model's present stop tokens and sampling settings, which its id does not cover."""
    path = scratch / Path(GENERATION_FILE).name
    write_generation_config(inputs, stops, path)
    outdated = run.damaged({GENERATION_FILE: File.of(path)})
    if outdated and run.store.exists(GENERATION_FILE):
        copy = run.set_aside(outdated)
        log.info("%s follows the base model's again, and the old one is kept in %s", GENERATION_FILE, copy)
    if outdated or result.files.get(GENERATION_FILE) != File.of(path):
        run.amend(result, GENERATION_FILE, path)
