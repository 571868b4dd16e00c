"""Computes a step or an evaluation over ranks and micro-batches. It knows no loss."""

import gc
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.sequence import Example, shortest_sequence
from lorakeet_trainer.data.token_files import TokenFile
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.families import family_of
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.towers import is_vision
from lorakeet_trainer.objectives.objective import Objective
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.train.fitting import Fit
from lorakeet_trainer.train.micro_batches import lane_shares, packed_batches, padded_batches, runs_of, share_out

MicroBatch = list[Example]
Work = Callable[[MicroBatch, int], Tensor]  # It takes a micro-batch and its lane, and returns sums.
_EVALUATED_TOGETHER = 1024


class Abandoned(Exception):
    """A stop was requested, and the work in hand would not have finished in time."""


class RestartNeeded(Exception):
    """A rank with sharded weights ran out of memory. It cannot redo a step alone, so all must start again."""


@dataclass(frozen=True)
class Metrics:
    """The figures of one step, which are the same on every rank."""

    loss: float
    gradient_norm: float
    others: dict[str, float]
    """The objective's own metrics and figures."""
    tokens: int
    stop_requested: bool


class Engine:
    """Divides work between ranks and micro-batches, redoes it when memory runs out, and gives it up for a stop."""

    def __init__(self, policy: Policy, fit: Fit, world: World, reporter: Reporter) -> None:
        self.policy = policy
        self._fit = fit
        self._world = world
        self._reporter = reporter
        self._seconds_per_token = 0.0
        self._in_hand: MicroBatch = []
        self._most_lanes: dict[Adapter | None, int] = {}
        self._trained: set[Adapter] = set()

    def forward_backward(
        self, adapter: Adapter, examples: list[Example], objective: Objective, seed: int = 0
    ) -> Metrics:
        """Leaves the gradients of a step's loss, times the adapter's loss scale, in the adapter.

        Every rank passes the same examples. `seed` decides this rank's dropout. If float16 overflows, it lowers the
        scale and tries again, so that no example is lost.
        """
        with torch.no_grad():
            examples = objective.prepare(examples, self, adapter)
        state = adapter.state
        while True:
            result = self._gradients(adapter, examples, objective, seed)
            if math.isfinite(result.gradient_norm) or not math.isfinite(result.loss) or state.loss_scale <= 1:
                return result
            state.loss_scale /= 2
            state.steps_at_scale = 0

    def _gradients(self, adapter: Adapter, examples: list[Example], objective: Objective, seed: int) -> Metrics:
        computed = [example for example in examples if example.needs_pass]
        divisor = sum(map(objective.weight, examples))
        gradients = adapter.gradients
        loss_scale = adapter.state.loss_scale
        extras = gradients.extras[: 3 + len(objective.metrics)]

        def reset() -> None:
            gradients.zero()
            torch.manual_seed(seed)

        def accumulate(batch: MicroBatch, lane: int) -> Tensor:
            means = self._sums(adapter, batch, objective) * (1 / divisor)
            gradients.backward(means[0] * loss_scale, lane)
            return means.detach()

        with self._watching_first_gradients(adapter, bool(computed)) as unreached:
            finished = self._run(adapter, computed, reset, accumulate, extras[2:])
        extras[0].fill_(not finished)
        extras[1].fill_(self._world.seconds_since_stop() is not None)
        scaled_norm = gradients.reduce(self._world)
        # This is the step's one wait for the device.
        norm, abandoned, stop, loss, *others = torch.cat([scaled_norm[None], extras]).tolist()
        if abandoned:
            raise Abandoned
        if unreached:
            message = f"no gradient reaches {min(unreached)}, which the model does not use on text"
            raise Failure(Reason.INVALID_SPEC, f"{message}; name only layers that it does use in lora.targetModules")
        figures = dict(zip(objective.metrics, others, strict=True)) | _mean_figures([one.figures for one in examples])
        return Metrics(loss, norm / loss_scale, figures, sum(example.tokens for example in examples), bool(stop))

    @torch.no_grad()
    def evaluate(self, adapter: Adapter, data: TokenFile, objective: Objective) -> dict[str, float]:
        """Returns `loss` and the objective's metrics and figures for all the data, as if it were one step.

        A figure that is named `loss` takes the place of the loss.
        """
        totals = np.zeros(1 + len(objective.metrics))
        divisor = 0.0
        figures = []
        sums = torch.zeros(1 + len(totals), dtype=torch.float64, device=self.policy.device.torch_device)

        def sums_of(batch: MicroBatch, _: int) -> Tensor:
            return self._sums(adapter, batch, objective)

        for start in range(0, len(data), _EVALUATED_TOGETHER):
            examples = [data[index] for index in range(start, min(start + _EVALUATED_TOGETHER, len(data)))]
            examples = objective.prepare(examples, self, adapter)
            computed = [example for example in examples if example.needs_pass]
            sums[0] = not self._run(adapter, computed, sums.zero_, sums_of, sums[1:])
            abandoned, *found = self._world.reduce(sums).tolist()
            if abandoned:
                raise Abandoned
            totals += found
            divisor += sum(map(objective.weight, examples))
            figures += [example.figures for example in examples]
        names = ("loss", *objective.metrics) if computed else ()
        return dict(zip(names, (totals / divisor).tolist(), strict=False)) | _mean_figures(figures)

    @torch.no_grad()
    def logprobs(self, adapter: Adapter | None, examples: list[Example]) -> list[list[NDArray[np.float32]]]:
        """Returns the log-probabilities of the targets of each example's sequences, on every rank."""
        sequences = [sequence for example in examples for sequence in example.sequences]
        counts = [1, *(len(sequence.targets) for sequence in sequences)]
        # Each rank fills in its own share, and the first number counts the ranks that have given up.
        flat = torch.zeros(sum(counts), device=self.policy.device.torch_device)
        places = dict(zip(sequences, flat.split(counts)[1:], strict=True))
        nothing = flat.new_zeros(())

        def fill(batch: MicroBatch, _: int) -> Tensor:
            own = [sequence for example in batch for sequence in example.sequences]
            for sequence, found in zip(own, self.policy.logprobs(own or [shortest_sequence()], adapter), strict=False):
                places[sequence].copy_(found)
            return nothing

        flat[0] = not self._run(adapter, examples, flat.zero_, fill, nothing)
        abandoned, *found = np.split(self._world.reduce(flat).cpu().numpy(), np.cumsum(counts[:-1]))
        if abandoned.any():
            raise Abandoned
        each = iter(found)
        return [list(itertools.islice(each, len(example.sequences))) for example in examples]

    def _sums(self, adapter: Adapter, batch: MicroBatch, objective: Objective) -> Tensor:
        """Returns a micro-batch's summed loss, followed by the sum of each of the objective's metrics."""
        if not batch:
            # Every rank must take part in every gathering of sharded weights, so one with no work runs for nothing.
            (logprobs,) = self.policy.logprobs([shortest_sequence()], adapter)
            return (logprobs * 0).expand(1 + len(objective.metrics))
        found = iter(self.policy.logprobs([one for example in batch for one in example.sequences], adapter))
        figures = []
        for example in batch:
            loss, metrics = objective.loss(example, list(itertools.islice(found, len(example.sequences))))
            figures += [loss, *(metrics[name].detach() for name in objective.metrics)]
        return torch.stack(figures).view(len(batch), -1).sum(0)

    @contextmanager
    def _watching_first_gradients(self, adapter: Adapter, has_passes: bool) -> Iterator[set[str]]:
        """Yields the names of the parameters that no gradient has reached, in an adapter's first step.

        Only the first rank watches, as only it is sure to get an example. Nobody need watch a model that the check has
        traced, and there some layers may rightly wait for a longer example.
        """
        is_known = adapter in self._trained or self._world.rank or self.policy.traced
        watched = adapter.parameters if has_passes and not is_known else {}
        if has_passes:
            self._trained.add(adapter)
        # An expert that no token chose is no fault, and neither is a tower that no image has come to yet.
        unreached = {name for name in watched if ".experts." not in name and not is_vision(name)}
        self.policy.use(adapter, training=True)
        with ExitStack() as hooks:
            for name in list(unreached):
                hooks.enter_context(watched[name].register_hook(lambda _, name=name: unreached.discard(name)))
            yield unreached

    def _run(
        self, adapter: Adapter | None, examples: list[Example], reset: Callable[[], object], work: Work, total: Tensor
    ) -> bool:
        """Adds the work on this rank's share to `total`. Returns False if it gave up for a stop.

        After running out of memory it calls `reset` and starts again.
        """
        device = self.policy.device
        # Gaps in the allocator's cache may be all that is wrong, so the job gets one more try before it fails.
        last_try_left = not self.policy.sharded
        may_repeat = self._fit.compiled and not self.policy.sharded
        while True:
            self.policy.arrange(self._fit.micro_batching)
            lanes = self._lanes(adapter, examples)
            self.policy.use(adapter, torch.is_grad_enabled())
            reset()
            try:
                with self.policy.unchanging(adapter):
                    results = device.run_lanes(partial(self._run_lane, work, lanes), len(lanes))
            except torch.OutOfMemoryError:
                pass  # It is handled below, once the traceback has let go of the tensors.
            except CheckpointError:
                # A block whose tracing failed half-way has run twice. The next pass runs it once.
                if not may_repeat:
                    raise
                may_repeat = False
                continue
            else:
                for sums in itertools.chain(*results):
                    total += sums.to(total.device)
                return sum(map(len, results)) == sum(map(len, lanes))
            gc.collect()
            device.release_cache()
            if last_try_left and not self._fit.can_shrink(self._in_hand):
                last_try_left = False
                continue
            self._fit.shrink(self._in_hand, self._reporter.notify)
            if self.policy.sharded:
                raise RestartNeeded

    def _run_lane(self, work: Work, lanes: list[list[MicroBatch]], lane: int) -> list[Tensor]:
        left = sum(example.tokens for batch in lanes[lane] for example in batch)
        results = []
        for batch in lanes[lane]:
            if self._is_out_of_time(left):
                break
            started = time.monotonic()
            self._in_hand = batch
            results.append(work(batch, lane))
            if tokens := sum(example.tokens for example in batch):
                self._seconds_per_token = (time.monotonic() - started) / tokens
                left -= tokens
            if not lane:
                self._reporter.beat()
        return results

    def _lanes(self, adapter: Adapter | None, examples: list[Example]) -> list[list[MicroBatch]]:
        """Returns this rank's micro-batches, for each lane."""
        budget = self._fit.micro_batching.tokens
        # A rank that has run out of memory has a budget of its own, so the shares must not depend on that.
        examples = self._divided(examples, sum(example.tokens for example in examples) / self._world.size)
        positions = share_out([example.tokens for example in examples], self._world.size)
        shares = [[examples[index] for index in share] for share in positions]
        own = shares[self._world.rank]
        if self.policy.sharded:
            batches = self._micro_batches(own, budget)
            most = max(len(self._micro_batches(share, budget)) for share in shares)
            return [batches + [[]] * (most - len(batches))]
        if adapter not in self._most_lanes:
            offered = self.policy.device.lanes
            self._most_lanes[adapter] = offered if offered > 1 and self.policy.is_thread_safe(adapter) else 1
        own = self._divided(own, budget / self._most_lanes[adapter])
        lanes = lane_shares([example.tokens for example in own], budget, self._most_lanes[adapter])
        return [self._micro_batches([own[index] for index in lane], budget // len(lanes)) for lane in lanes]

    def _divided(self, examples: list[Example], most: float) -> list[Example]:
        """Cuts each divisible example into runs of sequences with up to `most` tokens, which can share their prompt."""
        shares = self.policy.attention.packed and self.policy.long_from == math.inf
        parts = []
        for example in examples:
            runs = runs_of(list(map(len, example.sequences)), most if shares else 0) if example.is_divisible else ()
            parts += [replace(example, sequences=example.sequences[run]) for run in runs] or [example]
        return parts

    def _micro_batches(self, examples: list[Example], budget: int) -> list[MicroBatch]:
        if not family_of(self.policy.model.config).takes_padding:
            return [[example] for example in examples]
        examples = self._divided(examples, budget)
        packs = self.policy.attention.packed
        divide = packed_batches if packs else padded_batches
        long_from = self.policy.long_from
        batches = []
        for long in (True, False):
            group = [example for example in examples if (example.longest >= long_from) == long]
            sizes = [one.tokens if packs else len(one.sequences) * one.longest for one in group]
            batches += [[group[index] for index in batch] for batch in divide(sizes, budget)]
        return batches

    def _is_out_of_time(self, tokens_left: int) -> bool:
        """Says whether a stop leaves too little time. Half of the grace period is kept for saving."""
        waited = self._world.seconds_since_stop()
        grace = self._fit.spec.pod.termination_grace_period_seconds
        late = waited is not None and waited + tokens_left * self._seconds_per_token > grace / 2
        return not self._world.least(not late) if self.policy.sharded else late


def _mean_figures(figures: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(one[name] for one in figures) for name in figures[0]}
