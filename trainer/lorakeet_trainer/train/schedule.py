"""Which examples each step takes, and at what rate. All are functions of the step, so any step can be resumed."""

import math

import numpy as np
from numpy.typing import NDArray

from lorakeet.recipe import Training


def _ceil(value: float) -> int:
    return math.ceil(round(value, 9))  # In floating point, 0.1 * 30 is a little more than 3.


class Schedule:
    def __init__(self, training: Training, examples: int) -> None:
        self._training = training
        self._examples = examples
        self.steps_per_epoch = math.ceil(examples / training.batch_size)
        self.total = training.max_steps or max(_ceil(training.epochs * self.steps_per_epoch), 1)
        self.epochs = self.total / self.steps_per_epoch
        # The first step of a warm-up has a rate of zero, so a run of one step must have none.
        by_ratio = min(_ceil(training.warmup_ratio * self.total), self.total - 1)
        self.warmup = by_ratio if training.warmup_steps is None else training.warmup_steps
        self._order: tuple[int, NDArray[np.int64]] | None = None

    def examples_of(self, step: int) -> list[int]:
        """Returns the positions of a step's examples in the data. Steps count from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            # numpy promises never to change RandomState's sequence.
            self._order = epoch, np.random.RandomState([self._training.seed, epoch]).permutation(self._examples)
        size = self._training.batch_size
        return self._order[1][batch * size : (batch + 1) * size].tolist()

    def learning_rate(self, step: int) -> float:
        """Returns a step's rate, which is the one that `transformers.Trainer` would use."""
        done = step - 1
        peak = self._training.learning_rate
        if done < self.warmup:
            return peak * done / self.warmup
        progress = (done - self.warmup) / max(self.total - self.warmup, 1)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return peak * factors[self._training.scheduler]

    def warmup_problem(self) -> str | None:
        """Returns a warning if the warm-up takes more than half of the run."""
        if 2 * self.warmup <= self.total:
            return None
        if self._training.warmup_steps is None:
            fix = "lower training.warmupRatio to 0.1"
        else:
            fix = f"lower training.warmupSteps to {self.total // 10}, or train for longer"
        if self.total == 1:
            return f"the run's only step is the first of the warm-up, whose rate is zero, so nothing is trained; {fix}"
        reached = max(self.learning_rate(min(self.warmup + step, self.total)) for step in (0, 1))
        share = f"most steps are well below training.learningRate, and the highest rate is {reached:.3g}"
        return f"the warm-up takes {self.warmup} steps and the run has {self.total}, so {share}; {fix}"

    def dropout_seed(self, step: int, rank: int) -> int:
        return int(np.random.SeedSequence([self._training.seed, step, rank]).generate_state(1)[0])
