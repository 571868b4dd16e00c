"""The training loop: steps, evaluations and checkpoints, until the end or a request to stop."""

import logging
import math
import time
from typing import Any

import torch
from torch import Tensor

from lorakeet.base import Json, Model
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.status import Progress
from lorakeet_trainer.data.token_files import TokenFile
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.storage.checkpoints import Checkpoints, Snapshot
from lorakeet_trainer.tracking.trackers import Trackers
from lorakeet_trainer.train.engine import Abandoned, Engine, StepResult
from lorakeet_trainer.train.progress import display, progress_of
from lorakeet_trainer.train.schedule import Schedule

log = logging.getLogger(__name__)

FIRST_LOSS_SCALE = 2.0**16
_SCALE_GROWTH_STEPS = 2000
_METRICS_SECONDS = 60


class State(Model):
    """What a checkpoint holds besides tensors and metrics."""

    dtype: str
    step: int = 0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    evaluated_step: int | None = None
    eval_loss: float | None = None
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    optimizer: dict[str, Any] = {}  # noqa: RUF012


class Loop:
    def __init__(
        self,
        spec: Spec,
        engine: Engine,
        state: State,
        data: tuple[TokenFile, TokenFile | None],
        checkpoints: Checkpoints | None,
        world: World,
        reporter: Reporter,
    ) -> None:
        """Only the first rank has `checkpoints`: adapters and their optimizer are the same on all."""
        self._spec, self._engine, self.state, (self._train, self._held_out) = spec, engine, state, data
        self._checkpoints, self._world, self._reporter = checkpoints, world, reporter
        self.schedule = Schedule(spec.training, len(self._train))
        self.metrics: list[Json] = []
        self._best: dict[str, Tensor] = {}
        self._saved_step = state.step
        self._saved_at = self._metrics_at = time.monotonic()

    def restore(self, snapshot: Snapshot) -> None:
        parts: dict[str, dict[str, Tensor]] = {"adapter": {}, "optimizer": {}, "best": {}}
        for path, tensor in snapshot.tensors.items():
            part, _, name = path.partition("/")
            parts[part][name] = tensor
        self._engine.optimizer.load_weights(parts["adapter"])
        self._engine.optimizer.load_state(parts["optimizer"], self.state.optimizer)
        self._best, self.metrics = parts["best"], snapshot.metrics

    def _snapshot(self) -> Snapshot:
        moments, self.state.optimizer = self._engine.optimizer.state()
        parts = {"adapter": self._engine.optimizer.weights(), "optimizer": moments, "best": self._best}
        tensors = {f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()}
        return Snapshot(self.state.dump(), tensors, [dict(row) for row in self.metrics])

    def run(self, feed: Trackers | None = None) -> bool:
        """True when training is complete; False when it stopped or paused, and saved."""
        state, total = self.state, self.schedule.total
        self._report()
        try:
            with display(state.step, total, self._spec.tracking.log_every_steps, self._world.rank == 0) as shown:
                stop = False
                while True:
                    self._evaluate_if_due()
                    if feed:
                        feed.send(self.metrics)
                    patience = self._spec.evaluation.patience
                    if state.step == total or (patience and state.evaluations_since_best >= patience):
                        self._finish()
                        return True
                    if stop or state.step >= (self._spec.pause_at_step or math.inf):
                        break
                    self._save_if_due()
                    stop = self._step()
                    shown.show(self._report(), self.metrics[-1])
        except Abandoned:
            log.info("gave up the work in hand, which would not have finished in time")
        self.save_now()
        return False

    def _report(self) -> Progress:
        progress = self._reporter.report.progress = progress_of(self.state.step, self.metrics, self.schedule)
        progress.eval_loss = None if self.state.eval_loss is None else round(self.state.eval_loss, 4)
        self._reporter.beat()
        return progress

    def _step(self) -> bool:
        started, step = time.monotonic(), self.state.step + 1
        examples = [self._train[index] for index in self.schedule.examples_of(step)]
        result, rate = self._finite_gradients(step, examples), self.schedule.learning_rate(step)
        self._engine.optimizer.step(rate, result.norm, self.state.loss_scale)
        self.state.step = step
        if self.state.dtype == "float16":
            self.state.steps_at_scale = (self.state.steps_at_scale + 1) % _SCALE_GROWTH_STEPS
            self.state.loss_scale *= 1 if self.state.steps_at_scale else 2
        row = {"step": step, "loss": result.loss, "gradNorm": result.norm, "learningRate": rate}
        self.metrics.append(row | {"tokens": sum(map(len, examples)), "seconds": round(time.monotonic() - started, 6)})
        return result.stop

    def _finite_gradients(self, step: int, examples: list[Any]) -> StepResult:
        """A step whose float16 gradients overflow is redone at a lower scale, not skipped, so no example is lost."""
        while True:
            seed = self.schedule.dropout_seed(step, self._world.rank)
            result = self._engine.gradients(examples, seed, self.state.loss_scale)
            if math.isfinite(result.loss) and math.isfinite(result.norm):
                return result
            if self.state.loss_scale <= 1 or not math.isfinite(result.loss):
                raise self._diverged(
                    f"step {step} has a loss of {result.loss:.4g} and a gradient norm of {result.norm:.4g}"
                )
            self.state.loss_scale, self.state.steps_at_scale = self.state.loss_scale / 2, 0

    def _diverged(self, what: str) -> Failure:
        if self._checkpoints:
            self._checkpoints.wait()
            self._checkpoints.save_metrics(self.metrics)
        precision = ", or set model.dtype to bfloat16" if self.state.dtype == "float16" else ""
        return Failure(Reason.DIVERGED, f"{what}; lower training.learningRate{precision}")

    def _evaluate_if_due(self) -> None:
        state, total = self.state, self.schedule.total
        every = self._spec.evaluation.every_steps
        # By default at each tenth of the run.
        due = state.step % every == 0 if every else 10 * state.step // total != 10 * (state.step - 1) // total
        if not self._held_out or state.evaluated_step == state.step or not (due or state.step == total):
            return
        if not math.isfinite(loss := self._engine.evaluate(self._held_out)):
            raise self._diverged(f"the evaluation after step {state.step} has a loss of {loss}")
        log.info("evaluation after step %d: loss %.4f", state.step, loss)
        if not state.step:
            self.metrics.append({"step": 0})
        self.metrics[-1]["evalLoss"] = state.eval_loss = loss
        state.evaluated_step = state.step
        state.evaluations_since_best += 1
        if state.best_loss is None or loss < state.best_loss:
            state.best_step, state.best_loss, state.evaluations_since_best = state.step, loss, 0
            if self._spec.evaluation.keep_best and self._world.rank == 0:
                self._best = self._engine.optimizer.weights()
        self._report()

    def _save_if_due(self) -> None:
        if not self._checkpoints:
            return
        settings, now, busy = self._spec.checkpoint, time.monotonic(), self._checkpoints.is_busy()
        by_step = (
            settings.every_steps and self.state.step // settings.every_steps > self._saved_step // settings.every_steps
        )
        by_time = now - self._saved_at >= settings.every_seconds and self.state.step > self._saved_step
        # A slow store delays the next checkpoint, and never the training.
        if busy:
            return
        if by_step or by_time:
            self._checkpoints.save_in_background(self._snapshot())
            self._saved_step, self._saved_at, self._metrics_at = self.state.step, now, now
        elif now - self._metrics_at >= _METRICS_SECONDS:
            self._checkpoints.save_metrics_in_background(self.metrics)
            self._metrics_at = now

    def save_now(self) -> None:
        if self._checkpoints:
            self._checkpoints.wait()
            saved = self._reporter.report.checkpoint
            if self.state.step > (saved.step if saved else 0):
                self._checkpoints.save(self._snapshot())

    @torch.no_grad()
    def _finish(self) -> None:
        state = self.state
        if state.step < self.schedule.total:
            log.info("stopping early: %d evaluations without improvement", state.evaluations_since_best)
        if self._checkpoints:
            self._checkpoints.wait()
        if self._best:
            log.info("keeping the adapter of step %s, which had the lowest evaluation loss", state.best_step)
            self._engine.optimizer.load_weights(self._best)
            state.eval_loss = state.best_loss
            if state.best_step == 0:
                message = (
                    "no evaluation was better than the one before training, so keepBest ships an untrained adapter"
                )
                self._reporter.notify("NoImprovement", f"{message}; lower training.learningRate")
        self._report()
