"""This module removes a job's older runs, as `output.keepRuns` asks. A run about which there is any doubt stays."""

import logging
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
from lorakeet_trainer.storage.run_folder import PLAN, REUSED, Plan, Result, Reused, RunFolder, S
from lorakeet_trainer.storage.run_ids import is_run_of
from lorakeet_trainer.storage.store import Store
from lorakeet_trainer.sweep.trials import SWEEP, SweepPlan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Group:
    """A group counts as one run. It is a plain run, or a sweep with its trials."""

    finished_at: datetime
    folders: list[str]
    """They are in the order of removal. What is left at any point still shows whose it is, and that it is over."""


class _Runs:
    """These are the folders of an output that are named for one job, and what they say when first read."""

    def __init__(self, spec: Spec, current: RunFolder) -> None:
        self._name = current.run_id.rpartition("-")[0]
        output = Store(spec.output.uri, Reason.OUTPUT_NOT_WRITABLE, secret=spec.output.secret_ref)
        names = [name for name in output.folders() if re.fullmatch(rf"{re.escape(self._name)}-[0-9a-f]{{8}}", name)]
        self.folders = {name: current.sibling(name) for name in names}
        self.results = self._read("run.json", Result)
        self.reuses = self._read(REUSED, Reused)
        self.sweeps = self._read(SWEEP, SweepPlan)
        # A run or a sweep has a plan from its check until it is over.
        self.plans = self._read(PLAN, Plan)

    def _read(self, path: str, kind: type[S]) -> dict[str, S]:
        return {name: found for name, folder in self.folders.items() if (found := folder.read(path, kind))}

    def groups(self, namespace: str) -> tuple[list[_Group], set[str]]:
        """Returns the job's finished runs and sweeps, and the trials of the sweeps that are not over."""
        times = {
            name: max(result.finished_at, self.reuses[name].at) if name in self.reuses else result.finished_at
            for name, result in self.results.items()
            if result.run_id == name and is_run_of(namespace, self._name, result)
        }
        groups = []
        trials: set[str] = set()
        pending: set[str] = set()
        for sweep_id, sweep in self.sweeps.items():
            members = [trial.run_id for trial in sweep.trials if trial.run_id in self.folders]
            trials.update(members)
            finished = sorted(times.keys() & members, key=times.__getitem__)
            if not finished or sweep_id in self.plans:
                pending.update(members)
                continue
            stopped = [name for name in members if name not in self.results]
            groups.append(_Group(times[finished[-1]], [*stopped, *finished[:-1], sweep_id, finished[-1]]))
        return groups + [_Group(time, [name]) for name, time in times.items() if name not in trials], pending

    def model_uris(self) -> list[str]:
        """Returns what the runs still need: a finished one its base, and another also the adapter that it continues."""
        bases = [result.spec["model"]["uri"] for result in self.results.values()]
        return bases + [uri for plan in self.plans.values() for uri in plan.model_uris]


def remove_old_runs(spec: Spec, namespace: str, current: RunFolder, reporter: Reporter, scratch: Path) -> None:
    """Removes what is not among the job's newest runs and not in use, and reports each folder that it has removed."""
    try:
        runs = _Runs(spec, current)
    except Failure as failure:  # A run of a later release, for one, may need the others in unknown ways.
        reporter.notify("RunsKept", f"output.keepRuns has removed nothing: {failure.message}")
        return
    groups, kept = runs.groups(namespace)
    groups.sort(key=lambda group: (group.finished_at, current.run_id in group.folders), reverse=True)
    uris = [*spec.input_uris(), *runs.model_uris(), *(target.uri for target in spec.output.publish)]
    places = [f"{location(uri)}/" for uri in uris]

    def is_wanted_again(name: str) -> bool:
        """Reads the store anew, since an edit of the job may go back to a run at any time."""
        folder = runs.folders[name]
        is_reused = folder.read(REUSED, Reused) != runs.reuses.get(name)
        return is_reused or name == current.promoted() or folder.store.exists(PLAN)

    def is_in_use(name: str) -> bool:
        is_read = any(place.startswith(f"{location(runs.folders[name].store.uri)}/") for place in places)
        if name == current.run_id or is_read or is_wanted_again(name):
            return True
        return any(is_published(target, name, scratch) for target in spec.output.publish)

    surplus = []
    for rank, group in enumerate(groups):
        if rank < (spec.output.keep_runs or len(groups)):
            kept.update(group.folders)
        elif used := next(filter(is_in_use, group.folders), None):
            log.info("the run %s is in use or published, so it stays", used)
            kept.update(group.folders)
        else:
            surplus.append(group)
    for group in reversed(surplus):
        left = [name for name in group.folders if name not in kept]
        kept.update(left)  # Two sweeps may share a trial, which is dealt with once.
        if any(map(is_wanted_again, left)):
            continue
        try:
            for name in left:
                _remove(runs.folders[name].store)
                reporter.report.count_removed(name)
                reporter.activity(f"removed the run {name}")
        except Failure as failure:
            reporter.notify("RunsKept", f"output.keepRuns cannot remove {name}: {failure.message}")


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
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{error}; remove {store.uri} yourself") from None
