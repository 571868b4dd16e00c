"""Names a job's run, or its sweep's trials, and finds out how far their folders have come."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lorakeet.base import digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob, Spec
from lorakeet.recipe import Lora
from lorakeet.reports import run_id
from lorakeet.sweep import in_words
from lorakeet_trainer.data.token_files import TokenWriter
from lorakeet_trainer.export.targets import refuse_run_folder, warn_of_versions
from lorakeet_trainer.model.adapted_skeleton import adapted_skeleton, count_trainable
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.results.reuse import Reuse
from lorakeet_trainer.scoring.grading import metric_key
from lorakeet_trainer.storage.questions import Questions
from lorakeet_trainer.storage.run_folder import Result, RunFolder
from lorakeet_trainer.storage.run_ids import run_hash
from lorakeet_trainer.sweep.halving import rungs_of
from lorakeet_trainer.sweep.trials import SWEEP, PlannedTrial, StoredSweep, SweepPlan
from lorakeet_trainer.train.schedule import Schedule

Finished = tuple[RunFolder, Result]


@dataclass(frozen=True)
class RunLookup:
    """This is the check's look at a job's runs. In a sweep, `config` and `adapted` are those of the largest trial."""

    job: FineTuneJob
    config: RunConfig
    adapted: Any
    questions: Questions | None
    reporter: Reporter
    scratch: Path
    write: bool

    def single(self) -> tuple[RunFolder, Finished | None]:
        """Returns the run's folder, and the run if it is finished."""
        self.reporter.report.run_hash = run_hash(self.job, self.config.plan.contents)
        folder = self._folder(self.reporter.report.run_hash)
        folder.check_promotable()
        self._schedule(self.job.spec)
        result = self._finished(folder, self.adapted)
        return folder, (folder, result) if result else None

    def of_sweep(self, training: TokenWriter) -> tuple[RunFolder, Finished | None]:
        """Returns the sweep's own folder, and its winner if it is over."""
        spec = self.job.spec
        assert spec.sweep
        plan = self.config.plan
        if spec.sweep.seed and any(dataset.weight % 1 for dataset in (*spec.datasets, *spec.evaluation.datasets)):
            cause = "a fractional `weight` picks other rows for each seed, and a sweep's trials share their tokens"
            raise Failure(Reason.INVALID_SPEC, f"sweep.seed: {cause}; use whole weights, or one seed")
        adapted = cache(
            lambda rank, alpha: self._adapted(self.config.lora.model_copy(update={"rank": rank, "alpha": alpha}))
        )
        trials = []
        for values in spec.sweep.trials():
            own = spec.with_values(values)
            folder = self._folder(run_hash(self.job.model_copy(update={"spec": own}), plan.contents))
            skeleton = adapted(own.lora.rank, own.lora.alpha) if values.keys() & {"rank", "alpha"} else self.adapted
            self._finished(folder, skeleton)
            schedule = self._schedule(own, f"with {in_words(values)}, ")
            if schedule.total == 1 and schedule.warmup:
                raise Failure(Reason.INVALID_SPEC, f"sweep: with {in_words(values)}, {schedule.warmup_problem()}")
            trial = PlannedTrial(
                run_id=folder.run_id,
                total=schedule.total,
                rungs=rungs_of(schedule.total, schedule.warmup) if spec.sweep.halving else [],
                trainable_parameters=count_trainable(skeleton),
                largest_step_tokens=training.tokens_in_longest(own.training.batch_size),
            )
            trials.append(trial)
        planned = SweepPlan(metric=metric_key(spec, self.questions), trials=trials)
        self.reporter.report.run_hash = digest([planned.metric, [[one.run_id, one.rungs] for one in trials]])[:8]
        folder = self._folder(self.reporter.report.run_hash)
        folder.check_promotable()
        if self.write:
            folder.store.write(SWEEP, planned.to_bytes())
        sweep = StoredSweep.read(folder, planned)
        if sweep.winner is None or not (result := sweep.runs[sweep.winner].result()):
            return folder, None
        return folder, (sweep.runs[sweep.winner], result)

    def _adapted(self, lora: Lora) -> Any:
        return adapted_skeleton(self.config.inputs, lora, self.config.selection, self.config.plan.trained_rows)

    def _folder(self, own_hash: str) -> RunFolder:
        output = self.job.spec.output
        folder = RunFolder(output.uri, run_id(self.job.metadata.name, own_hash), secret=output.secret_ref)
        refuse_run_folder(self.job.spec, folder.store.uri)
        return folder

    def _schedule(self, spec: Spec, trial: str = "") -> Schedule:
        schedule = Schedule(spec.training, self.config.plan.data.examples)
        if message := schedule.warmup_problem():
            self.reporter.notify("LongWarmup", trial + message)
        return schedule

    def _finished(self, folder: RunFolder, adapted: Any) -> Result | None:
        with tempfile.TemporaryDirectory(dir=self.scratch) as scratch:
            reuse = Reuse(folder, self.config.inputs, adapted, Path(scratch), self.reporter.notify, self.write)
            result = reuse.finished_result()
            if not result:
                warn_of_versions(self.job.spec, folder.run_id, self.reporter.notify, Path(scratch))
            return result
