"""The files in which a run keeps its scores, and what a sweep has measured of it."""

import json
from typing import NotRequired, TypedDict

from pydantic import Field

from lorakeet.base import Model
from lorakeet.status import Score, Trial
from lorakeet_trainer.storage.run_folder import RunFolder, Stored

SCORES = "scores.json"
PREDICTIONS = "predictions.jsonl"
TRIAL = "trial.json"
TRIALS = "trials.json"


class Scores(Stored):
    """The content of `scores.json`, from the last time that the run was scored."""

    scores: list[Score]
    base: str
    """The model that the answers were generated on, with its type and quantization."""
    max_new_tokens: int
    cut_off: dict[str, int] = Field(default={})
    """How many answers of the `adapter`, the `base` and the `published` run had not ended by then."""
    published_run: str | None = None
    """The run that the `published` figures are of."""
    gate_failures: list[str]
    """A sentence for each rule of the gate that does not hold."""
    confusion: list[tuple[str, str | None, int]] = Field(default=[])
    """Where the answers are labels: the expected one, the one given or None for any other text, and the rows."""


class Prediction(TypedDict):
    """A line of `predictions.jsonl`."""

    prompt: str
    expected: str | None
    answer: str
    base: str
    scores: dict[str, float]
    baseScores: dict[str, float]
    images: NotRequired[list[str]]
    """The SHA-256 of each of the prompt's images, which is its name in `scoring/images/`."""


class Measurement(Model):
    eval_loss: float
    score: float | None = None
    """The mean of the grader that ranks the trials, if one does."""

    @property
    def metric(self) -> float:
        return self.eval_loss if self.score is None else self.score

    @property
    def order(self) -> tuple[float, float]:
        """Returns what sorts the best first. Early on many trials score the same, and then the loss decides."""
        return -(self.score or 0), self.eval_loss


class TrialRecord(Stored):
    """The content of `trial.json`, which any sweep that has the run as a trial reads and adds to."""

    diverged_at: int | None = None
    measurements: dict[str, dict[str, Measurement]] = {}  # noqa: RUF012
    """For each metric, those at steps, and the finished adapter's under its digest."""


class TrialCurves(Trial):
    loss: list[tuple[float, float]]
    """Steps with their training loss, thinned for a plot."""
    eval_loss: list[tuple[float, float]]


class Trials(Stored):
    """The content of `trials.json`, from the last sweep that the run has won."""

    metric: str
    trials: list[TrialCurves]


def read_predictions(run: RunFolder) -> list[Prediction]:
    return [json.loads(line) for line in (run.store.read(PREDICTIONS) or b"").splitlines()]
