"""This module removes a job's older runs, as `output.keepRuns` asks. A run about which there is any doubt stays."""

import re
import shutil
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet_trainer.export.targets import is_published
from lorakeet_trainer.export.targets.inputs import location
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.storage.run_folder import Result, RunFolder
from lorakeet_trainer.storage.run_ids import is_run_of
from lorakeet_trainer.storage.store import Store
from lorakeet_trainer.sweep.trials import SWEEP, SweepPlan

_PLAN = "tokens/plan.json"  # A run or a sweep has this file from its check until it is over.


@dataclass(frozen=True)
class _Group:
    """A group counts as one run. It is a plain run, or a sweep with its trials."""

    finished_at: datetime
    folders: list[str]
    """They are in the order of removal. What is left at any point still shows whose it is, and that it is over."""


def remove_old_runs(spec: Spec, namespace: str, current: RunFolder, reporter: Reporter, scratch: Path) -> None:
    """Removes what is not among the job's newest runs and not in use, and reports each folder that it has removed."""
    name = current.run_id.rpartition("-")[0]
    output = Store(spec.output.uri, Reason.OUTPUT_NOT_WRITABLE, secret=spec.output.secret_ref)
    runs = {n: current.sibling(n) for n in output.folders() if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{8}}", n)}
    try:
        groups, kept = _groups(runs, namespace, name)
    except Failure as failure:
        if failure.reason != Reason.INVALID_SPEC:
            raise
        # A later release has written a run, which may need the others in ways that this one does not know.
        reporter.notify("RunsKept", f"output.keepRuns has removed nothing: {failure.message}")
        return
    groups.sort(key=lambda group: (group.finished_at, current.run_id in group.folders), reverse=True)
    bases = [result.spec["model"]["uri"] for run in runs.values() if (result := run.read("run.json", Result))]
    uris = [*spec.input_uris(), *bases, *(target.uri for target in spec.output.publish)]
    places = [f"{location(uri)}/" for uri in uris]

    def is_in_use(run_id: str) -> bool:
        run = runs[run_id]
        if run_id in (current.run_id, current.promoted()) or run.store.exists(_PLAN):
            return True
        if any(place.startswith(f"{location(run.store.uri)}/") for place in places):
            return True
        return any(is_published(target, run_id, scratch) for target in spec.output.publish)

    surplus = []
    for rank, group in enumerate(groups):
        if rank < (spec.output.keep_runs or len(groups)) or any(map(is_in_use, group.folders)):
            kept.update(group.folders)
        else:
            surplus.append(group)
    for run_id in dict.fromkeys(n for group in reversed(surplus) for n in group.folders if n not in kept):
        # An edit of the job may have gone back to this run in the meantime.
        if run_id != current.promoted():
            reporter.activity(f"removing the run {run_id}")
            _remove(runs[run_id].store)
            reporter.report.count_removed(run_id)


def _groups(runs: dict[str, RunFolder], namespace: str, name: str) -> tuple[list[_Group], set[str]]:
    """Returns the job's finished runs and sweeps, and the trials of the sweeps that are not over."""
    results = {run_id: result for run_id, run in runs.items() if (result := run.read("run.json", Result))}
    own = {n: result for n, result in results.items() if result.run_id == n and is_run_of(namespace, name, result)}
    groups = []
    trials: set[str] = set()
    pending: set[str] = set()
    for sweep_id, folder in runs.items():
        if sweep_id in results or not (plan := folder.read(SWEEP, SweepPlan)):
            continue
        members = [trial.run_id for trial in plan.trials if trial.run_id in runs]
        trials.update(members)
        finished = sorted((n for n in members if n in own), key=lambda n: own[n].finished_at)
        if not finished or folder.store.exists(_PLAN):
            pending.update(members)
            continue
        stopped = [n for n in members if n not in results]
        groups.append(_Group(own[finished[-1]].finished_at, [*stopped, *finished[:-1], sweep_id, finished[-1]]))
    groups += [_Group(result.finished_at, [n]) for n, result in own.items() if n not in trials]
    return groups, pending


def _remove(store: Store) -> None:
    """Removes a run's folder. Its record goes last, so that a removal which is cut short is finished by the next."""
    records = ("run.json", SWEEP)
    if not (folder := store.local):
        for entry in sorted(store.list(), key=lambda entry: entry.path in records):
            store.delete(entry.path)
        return
    try:
        # A link is removed and never followed, as the store's own listing would follow it.
        inside = [] if folder.is_symlink() else sorted(folder.iterdir(), key=lambda path: path.name in records)
        for path in (*inside, folder):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    except OSError as error:
        problem = f"output.keepRuns cannot remove {store.uri} ({error.strerror})"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; remove it yourself, or raise keepRuns") from None
