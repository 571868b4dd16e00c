"""The train stage, as one rank runs it. It does all of a job's work that needs the model."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet.job import Spec
from lorakeet_trainer.device import gpu_problem, has_gpu_build, usable_gpus
from lorakeet_trainer.model.inputs import versions_line
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.signals import on_stop
from lorakeet_trainer.process.world import World
from lorakeet_trainer.scoring.rivals import unanswered
from lorakeet_trainer.storage.questions import Questions
from lorakeet_trainer.storage.run_folder import Plan, Result, RunFolder
from lorakeet_trainer.storage.store import LONG_PATIENCE
from lorakeet_trainer.sweep.trials import StoredSweep
from lorakeet_trainer.train.answering import Answering, shared_questions
from lorakeet_trainer.train.compile_cache import compile_cache
from lorakeet_trainer.train.engine import Abandoned, RestartNeeded
from lorakeet_trainer.train.fitting import Fit, fit_run
from lorakeet_trainer.train.run import Run
from lorakeet_trainer.train.setup import first_state, load_base, load_model, open_run, resume
from lorakeet_trainer.train.sweep import Sweeper

log = logging.getLogger(__name__)


def train(spec: Spec, run_id: str, world: World, reporter: Reporter, scratch: Path) -> bool:
    """Trains a run or a sweep that the check has prepared, and generates what its scoring needs.

    A node's ranks share `scratch`. Returns True when this rank's work is complete, and False when it has stopped or
    paused, and saved.
    """
    log.info("%s", versions_line())
    world.device.set_up()
    log.info("device: %s", world.describe())
    folder = RunFolder(spec.output.uri, run_id, LONG_PATIENCE, spec.output.secret_ref)
    stage = _Stage(spec, folder, world, reporter, scratch, scratch / f"rank-{world.local_rank}")
    stage.own.mkdir()
    with reporter.waiting("waiting for the other pods") if world.nodes > 1 else nullcontext():
        world.connect()
    with world.watching_peers():
        try:
            return stage.sweep() if spec.sweep else stage.single_run()
        except Abandoned:
            world.barrier()
            return False
        except RestartNeeded:
            return False


def require_devices(gpus: int, reporter: Reporter) -> None:
    """Raises unless a pod can use the GPUs that it claimed. That counts as a crash, as another node may be healthy."""
    if gpus and not has_gpu_build():
        reporter.notify("TrainingOnCpu", "this image has the CPU build of torch, so the job's GPUs are not used")
    elif gpus and (found := usable_gpus()) < gpus:
        cause = gpu_problem() or "the node needs NVIDIA's driver, and some clusters need pod.runtimeClassName"
        raise RuntimeError(f"can use {found} of {gpus} GPUs: {cause}")


@dataclass(frozen=True)
class _Stage:
    spec: Spec
    folder: RunFolder
    world: World
    reporter: Reporter
    scratch: Path
    own: Path
    """This rank alone uses this folder."""

    def single_run(self) -> bool:
        world = self.world
        # This also completes the commit of an attempt that was killed during it.
        finished = self.folder.complete_result(self.own) if world.rank == 0 else None
        if result := Result.parse(world.share(finished.to_bytes() if finished else b"") or None, self.folder.store.uri):
            return self._finished_run(result)
        checkpoints, snapshot = resume(self.spec, self.folder, world, self.reporter, self.own)
        state = snapshot.state if snapshot else first_state(self._fastest_dtype())
        if not (opened := self._open(self.spec, state.dtype)):
            return True
        config, fit = opened
        policy, adapter = load_model(config, fit, world, self.reporter, self.own)
        adapter.state = state
        run = Run(config, fit, policy, adapter, self.folder, self._tokens, checkpoints, world, self.reporter, self.own)
        if snapshot:
            run.restore(snapshot)
        del snapshot, adapter
        with on_stop(world.request_stop), compile_cache(config, fit.compiled, world):
            complete = run.train(self.spec.pause_at_step, self._report_stored)
            del run  # Its optimizer's memory goes to the answers.
            if complete and self.spec.scoring:
                questions = shared_questions(self.folder, world)
                self._answer(self._answering(config, fit, policy, questions), self.folder)
            # The first pod to end would make the Job stop the others, while the first rank may still be saving.
            world.barrier()
        return complete

    def _finished_run(self, result: Result) -> bool:
        """Trains nothing, and loads the model only if answers are missing."""
        world = self.world
        if world.rank == 0:
            self._report_stored(result)
        if not self.spec.scoring:
            return True
        questions = shared_questions(self.folder, world)
        if world.least(world.rank > 0 or not unanswered(self.spec, self.folder, result, questions)):
            self.reporter.report.answered = self.spec.answers_key()
        elif opened := self._open(self.spec, result.training.dtype, questions.plan):
            config, fit = opened
            policy = load_base(config, fit, world, self.reporter, self.own)
            with on_stop(world.request_stop):
                self._answer(self._answering(config, fit, policy, questions), self.folder)
                world.barrier()
        return True

    def sweep(self) -> bool:
        world = self.world
        sweep = StoredSweep.read(self.folder)
        questions: Questions | None = shared_questions(self.folder, world) if self.spec.scoring else None
        if not (opened := self._open(self.spec.largest_trial(), self._fastest_dtype())):
            return True
        config, fit = opened
        policy = load_base(config, fit, world, self.reporter, self.own)
        answering = self._answering(config, fit, policy, questions) if questions else None
        sweeper = Sweeper(
            self.spec, config, fit, policy, sweep, self._tokens, answering, world, self.reporter, self.own
        )
        with on_stop(world.request_stop), compile_cache(config, fit.compiled, world):
            winner = sweeper.run()
            self.reporter.report.stored = True
            self._answer(answering, winner)
            world.barrier()
        return True

    @property
    def _tokens(self) -> Path:
        return (self.folder.store.local or self.scratch) / "tokens"

    def _fastest_dtype(self) -> str:
        own = str(self.world.device.choose_dtype(self.spec.model.dtype)).removeprefix("torch.")
        return self.world.share(own.encode()).decode()

    def _open(self, spec: Spec, dtype: str, plan: Plan | None = None) -> tuple[RunConfig, Fit] | None:
        """Opens the inputs and plans for the hardware. Returns None in a process that the plan has no use for."""
        world = self.world
        config = open_run(spec, self.folder, getattr(torch, dtype), world, self.reporter, self.scratch, self.own, plan)
        fit = fit_run(config, world)
        if fit.placement.strategy == "split" and not world.keep_one_for_each_node():
            return None
        stored = config.inputs.prequantization
        quantization = f"{stored.kind} as stored" if stored else spec.model.quantization
        self.reporter.activity(f"loading the model in {dtype}, quantization {quantization}")
        return config, fit

    def _report_stored(self, result: Result) -> None:
        """Promotes a committed run, unless that is for the score stage to decide."""
        report = self.reporter.report
        report.progress = result.progress
        if self.spec.scoring:
            report.stored = True
        else:
            self.folder.promote(result)
            report.adapter_sha256 = result.adapter_sha256

    def _answering(self, config: RunConfig, fit: Fit, policy: Policy, questions: Questions) -> Answering:
        return Answering(config, fit, policy, questions, self.world, self.reporter, self.own, self.folder)

    def _answer(self, answering: Answering | None, run: RunFolder) -> None:
        if answering:
            answering.answer_all(run)
        self.reporter.report.answered = self.spec.answers_key()
