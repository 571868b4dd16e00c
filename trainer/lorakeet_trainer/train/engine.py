"""Computes a step or an evaluation, however it has to be cut."""

import gc
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.memory import MicroBatching
from lorakeet.placement import ADVICE, Placement
from lorakeet_trainer.data.token_files import TARGET_BIT, TokenFile
from lorakeet_trainer.model.cpu.lanes import allows_lanes, lane_shares, side_by_side
from lorakeet_trainer.model.forward import Forward
from lorakeet_trainer.model.lora import trainable
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.train.micro_batches import packed_batches, padded_batches, share_out
from lorakeet_trainer.train.optimizer import Optimizer

log = logging.getLogger(__name__)

Examples = list[NDArray[np.uint32]]
Batches = list[tuple[Examples, float]]  # each with its weight in the loss
Work = Callable[[Examples, float, int], Tensor]  # of a micro-batch, its weight and its lane
_LOSS, _STOP, _ABANDONED = range(3)  # the numbers that travel with the gradients
_EVALUATED_TOGETHER = 1024


class Abandoned(Exception):
    """A stop was requested, and the work in hand would not have finished in time."""


class CutTooLarge(Exception):
    """FSDP ran out of memory. Its ranks cannot redo a step on their own, so they must start again with this cut."""

    def __init__(self, cut: MicroBatching) -> None:
        super().__init__()
        self.cut = cut


@dataclass(frozen=True)
class StepResult:
    loss: float
    norm: float
    stop: bool  # the same on every rank


def _targets(examples: Examples) -> int:
    return sum(int((example >> TARGET_BIT).sum()) for example in examples)


class Engine:
    def __init__(
        self, forward: Forward, spec: Spec, placement: Placement, cut: MicroBatching, world: World, reporter: Reporter
    ) -> None:
        self.forward, self.cut, self._spec = forward, cut, spec
        self._blocks, self._sharded = len(placement.blocks), placement.strategy == "shard"
        self._world, self._reporter = world, reporter
        self.optimizer = Optimizer(trainable(forward.model), spec.training, extras=3)
        self._seconds_per_token = 0.0
        self._proven = False
        self._in_hand: Examples = []
        # LongRoPE switches frequencies by the longest position in the batch, so long and short must not share one.
        rope = getattr(forward.model.config.get_text_config(), "rope_parameters", None) or {}
        self._rope_switch = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
        )
        threads = torch.get_num_threads()
        self._threads = threads if threads > 1 and allows_lanes(forward, placement) else 1

    def gradients(self, examples: Examples, seed: int, loss_scale: float) -> StepResult:
        """Leaves the gradients of the step's mean loss, times `loss_scale`, in the optimizer."""
        count, extras = _targets(examples), self.optimizer.extras
        self.forward.model.train()

        def reset() -> None:
            self.optimizer.zero()
            torch.manual_seed(seed)

        def accumulate(batch: Examples, weight: float, lane: int) -> Tensor:
            loss = self.forward.loss_sum(batch) * (weight / count)
            self.optimizer.backward(loss * loss_scale, lane)
            return loss.detach()

        with self._watching_first_gradients() as unreached:
            finished = self._run(examples, reset, accumulate, extras[_LOSS])
        extras[_ABANDONED].fill_(not finished)
        extras[_STOP].fill_(self._world.seconds_since_stop() is not None)
        norm = self.optimizer.reduce(self._world)
        *values, total = torch.cat([extras, norm[None]]).tolist()  # the step's one wait for the GPU
        if values[_ABANDONED]:
            raise Abandoned
        if unreached:
            message = f"no gradient reaches {min(unreached)}, which the model does not use on text"
            raise Failure(Reason.INVALID_SPEC, f"{message}; name only layers that it does use in lora.targetModules")
        return StepResult(values[_LOSS], total / loss_scale, bool(values[_STOP]))

    @contextmanager
    def _watching_first_gradients(self) -> Iterator[set[str]]:
        """A set that empties as gradients arrive. Only the first rank is sure to get an example."""
        watched = {} if self._proven or self._world.rank else self.optimizer.parameters
        self._proven = True
        # An expert that no token chose is no fault.
        unreached = {name for name in watched if ".experts." not in name}
        with ExitStack() as hooks:
            for name in list(unreached):
                hooks.enter_context(watched[name].register_hook(lambda _, name=name: unreached.discard(name)))
            yield unreached

    @torch.no_grad()
    def evaluate(self, tokens: TokenFile) -> float:
        self.forward.model.eval()
        total, count = 0.0, 0
        sums = torch.zeros(2, dtype=torch.float64, device=self.forward.device)

        def loss_of(batch: Examples, weight: float, _: int) -> Tensor:
            return self.forward.loss_sum(batch) * weight

        for start in range(0, len(tokens), _EVALUATED_TOGETHER):
            examples = [tokens[index] for index in range(start, min(start + _EVALUATED_TOGETHER, len(tokens)))]
            sums[1] = not self._run(examples, sums.zero_, loss_of, sums[0])
            loss, abandoned = self._world.reduce(sums).tolist()
            if abandoned:
                raise Abandoned
            total, count = total + loss, count + _targets(examples)
        return total / count

    def _run(self, examples: Examples, reset: Callable[[], Any], work: Work, total: Tensor) -> bool:
        """This rank's share, from the start again after running out of memory. False if it gave up for a stop.

        What `work` returns is added to `total`.
        """
        while True:
            reset()
            self.forward.recomputed = self.cut.recomputed
            lanes = self._lanes(examples)
            try:
                losses = side_by_side(partial(self._run_lane, work, lanes), len(lanes))
            except torch.OutOfMemoryError:
                pass  # handled below, once the traceback has let go of the tensors
            else:
                for loss in itertools.chain(*losses):
                    total += loss.to(total.device)
                return sum(map(len, losses)) == sum(map(len, lanes))
            gc.collect()
            torch.cuda.empty_cache()
            self._shrink(self._in_hand)

    def _run_lane(self, work: Work, lanes: list[Batches], lane: int) -> list[Tensor]:
        left, losses = sum(len(example) for batch, _ in lanes[lane] for example in batch), []
        for batch, weight in lanes[lane]:
            if self._out_of_time(left):
                break
            started, size, self._in_hand = time.monotonic(), sum(map(len, batch)), batch
            losses.append(work(batch, weight, lane))
            self._seconds_per_token, left = (time.monotonic() - started) / size, left - size
            if not lane:
                self._reporter.beat()
        return losses

    def _lanes(self, examples: Examples) -> list[Batches]:
        """This rank's micro-batches, for each lane."""
        shares = [[examples[i] for i in share] for share in share_out(list(map(len, examples)), self._world.size)]
        own = shares[self._world.rank]
        if self._sharded:
            # Every rank must take part in every gathering of weights, so the idle ones run a batch of no weight.
            batches, filler = self._batches(own, self.cut.tokens), np.array([0, 1 << TARGET_BIT], np.uint32)
            most = max(len(self._batches(share, self.cut.tokens)) for share in shares)
            return [batches + [([filler], 0.0)] * (most - len(batches))]
        lanes = lane_shares(list(map(len, own)), self.cut.tokens, self._threads)
        return [self._batches([own[i] for i in lane], self.cut.tokens // len(lanes)) for lane in lanes]

    def _batches(self, examples: Examples, budget: int) -> Batches:
        cut_up = packed_batches if self.forward.attention.packed else padded_batches
        groups = [[one for one in examples if (len(one) > self._rope_switch) == long] for long in (True, False)]
        return [([group[i] for i in batch], 1.0) for group in groups for batch in cut_up(list(map(len, group)), budget)]

    def _out_of_time(self, tokens_left: int) -> bool:
        """Half of the grace period is for finishing, and half for saving."""
        waited = self._world.seconds_since_stop()
        grace = self._spec.pod.termination_grace_period_seconds
        late = waited is not None and waited + tokens_left * self._seconds_per_token > grace / 2
        return not self._world.least(not late) if self._sharded else late

    def _shrink(self, failed: Examples) -> None:
        tokens = sum(map(len, failed))
        may_recompute = self._spec.runtime.activation_checkpointing != "never"
        if len(failed) > 1:
            self.cut = MicroBatching(max(tokens // 2, 1), self.cut.recomputed)
        elif may_recompute and self.cut.recomputed < self._blocks:
            self.cut = MicroBatching(
                self.cut.tokens, min(max(2 * self.cut.recomputed, math.ceil(self._blocks / 4)), self._blocks)
            )
        else:
            first = "lower training.maxLength" if may_recompute else "set runtime.activationCheckpointing to auto"
            raise Failure(
                Reason.OUT_OF_MEMORY, f"one example of {tokens} tokens does not fit on the GPU; {first}, {ADVICE}"
            )
        message = (
            f"the GPU ran out of memory; going on with micro-batches of {self.cut.tokens} tokens and "
            f"{self.cut.recomputed} of {self._blocks} layers recomputed, which changes only the speed"
        )
        log.info("%s", message)
        self._reporter.notify("OutOfMemoryRecovered", message)
        if self._sharded:
            raise CutTooLarge(self.cut)
