"""Builds `report.html`: one file, with no script and nothing to fetch."""

from collections.abc import Callable
from typing import Any

import jinja2
import yaml

from lorakeet.scoring import EVAL_LOSS
from lorakeet.status import short_duration
from lorakeet_trainer.results import plots
from lorakeet_trainer.results.score_tables import score_tables
from lorakeet_trainer.storage.metrics import MetricsRow
from lorakeet_trainer.storage.run_folder import Result
from lorakeet_trainer.storage.scores import Prediction, Scores, TrialCurves, Trials

_COLOURS = 8  # This many trials have a colour of their own, and the rest are grey.
_METHOD_PLOTS = {
    "evalRewardAccuracy": "Held-out preference accuracy",
    "rewardAccuracy": "Preference accuracy",
    "rewardMargin": "Reward margin",
    "evalReward": "Held-out reward",
    "reward": "Reward",
    "answerTokens": "Tokens in an answer",
    "noSignal": "Share of groups with no signal",
    "cutOff": "Share of answers cut off",
    "kl": "KL from the reference",
}
_HEADLINES = (_METHOD_PLOTS["evalRewardAccuracy"], _METHOD_PLOTS["evalReward"])
_FROM_ZERO = ("Learning rate", "Tokens a second", *map(_METHOD_PLOTS.get, ("answerTokens", "noSignal", "cutOff")))
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
)


def recipe_text(result: Result) -> str:
    return yaml.safe_dump(result.recipe, sort_keys=False, allow_unicode=True)


def report_page(
    result: Result,
    metrics: list[MetricsRow],
    scores: Scores | None = None,
    predictions: list[Prediction] | None = None,
    trials: Trials | None = None,
    thumbnails: Callable[[Prediction], list[str]] = lambda _: [],
) -> str:
    steps = [row for row in metrics if row["step"]]
    evaluations: list[tuple[float, float]] = [(row["step"], row["evalLoss"]) for row in metrics if "evalLoss" in row]
    own = _of_the_method(metrics)
    series: dict[str, list[tuple[float, float]]] = {
        **own,
        "Training loss": [(row["step"], row["loss"]) for row in steps],
        "Evaluation loss": evaluations,
        "Learning rate": [(row["step"], row["learningRate"]) for row in steps],
        "Tokens a second": [(row["step"], row["tokens"] / row["seconds"]) for row in steps],
    }
    seconds = sum(row["seconds"] for row in steps)
    data = result.data
    progress = result.progress
    shipped = result.training.best_step if result.spec["evaluation"]["keepBest"] else progress.step
    figures = {
        **{name: f"{own[name][0][1]:.3f} → {dict(own[name])[shipped or 0]:.3f}" for name in _HEADLINES if name in own},
        "Evaluation loss": evaluations and f"{evaluations[0][1]:.3f} → {progress.eval_loss:.3f}",
        "Training loss": steps and f"{steps[0]['loss']:.3f} → {steps[-1]['loss']:.3f}",
        "Steps": f"{progress.step:,}"
        + (f" of {progress.total_steps:,}" if progress.step < progress.total_steps else ""),
        "Time in steps": steps and short_duration(round(seconds)),
        "Tokens a second": steps and f"{sum(row['tokens'] for row in steps) / seconds:,.0f}",
    }
    counts = {
        "Training examples": data.examples,
        "Their tokens": data.tokens,
        **({"Tokens trained on": data.target_tokens} if data.target_tokens else {}),
        "Held-out examples": data.eval_examples or 0,
        **({"Different images": data.images} if data.images else {}),
        "Rows truncated": data.truncated,
        "Rows skipped": data.skipped,
    }
    best = result.training.best_step
    ranked = _best_first(trials) if trials else []
    return _TEMPLATES.get_template("page.html").render(
        result=result,
        figures={name: value for name, value in figures.items() if value},
        plots=[
            plots.plot(name, [values], progress.step, name in _FROM_ZERO) for name, values in series.items() if values
        ],
        frame=plots,
        best=best if best != progress.step else None,
        kept=result.spec["evaluation"]["keepBest"],
        counts=counts,
        recipe=recipe_text(result),
        scores=scores,
        predictions=predictions,
        thumbnails=thumbnails,
        tables=scores and score_tables(scores, predictions or []),
        trials=trials,
        ranked=ranked,
        overlays=_overlays(ranked),
        colours=_COLOURS,
    )


def _of_the_method(metrics: list[MetricsRow]) -> dict[str, list[tuple[float, float]]]:
    """Returns the figures that a method has added, by their titles. A lone reward is the same as their sum."""
    rows: list[Any] = metrics
    rewards = [key for key in (rows[-1] if rows else ()) if key.startswith("rewards/")]
    titles = _METHOD_PLOTS | {key: f"Reward: {key.partition('/')[2]}" for key in rewards if len(rewards) > 1}
    series = {title: [(row["step"], row[key]) for row in rows if key in row] for key, title in titles.items()}
    return {title: points for title, points in series.items() if points}


def _best_first(trials: Trials) -> list[TrialCurves]:
    sign = 1 if trials.metric == EVAL_LOSS else -1
    states = ["Won", "Finished", "Stopped"]
    return sorted(
        trials.trials,
        key=lambda one: (
            [*states, one.state].index(one.state),
            -one.step * (one.state == "Stopped"),
            sign * (one.metric or 0),
        ),
    )


def _overlays(trials: list[TrialCurves]) -> list[plots.Plot]:
    """Returns the plots that have a line for each trial."""
    series = {"Evaluation loss": [one.eval_loss for one in trials], "Training loss": [one.loss for one in trials]}
    last = max((one.step for one in trials), default=0)
    return [plots.plot(f"{name} of each trial", lines, last) for name, lines in series.items() if lines and lines[0]]
