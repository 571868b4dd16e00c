"""Builds `report.html`: one file, with no script and nothing to fetch."""

from importlib import resources

import jinja2

from lorakeet.reports import Notice
from lorakeet.status import short_duration
from lorakeet_trainer.results import plots
from lorakeet_trainer.results.answers import Answer
from lorakeet_trainer.storage.metrics import MetricsRow
from lorakeet_trainer.storage.run_folder import Result


def report_page(
    result: Result, metrics: list[MetricsRow], answers: list[Answer], notices: list[Notice], recipe: str
) -> str:
    steps = [row for row in metrics if row["step"]]
    evaluations: list[tuple[float, float]] = [(row["step"], row["evalLoss"]) for row in metrics if "evalLoss" in row]
    series: dict[str, list[tuple[float, float]]] = {
        "Training loss": [(row["step"], row["loss"]) for row in steps],
        "Evaluation loss": evaluations,
        "Learning rate": [(row["step"], row["learningRate"]) for row in steps],
        "Tokens a second": [(row["step"], row["tokens"] / row["seconds"]) for row in steps],
    }
    seconds = sum(row["seconds"] for row in steps)
    data = result.data
    progress = result.progress
    figures = {
        "Evaluation loss": evaluations and f"{evaluations[0][1]:.3f} → {progress.eval_loss:.3f}",
        "Training loss": f"{steps[0]['loss']:.3f} → {steps[-1]['loss']:.3f}",
        "Steps": f"{progress.step:,}"
        + (f" of {progress.total_steps:,}" if progress.step < progress.total_steps else ""),
        "Time in steps": short_duration(round(seconds)),
        "Tokens a second": f"{sum(row['tokens'] for row in steps) / seconds:,.0f}",
    }
    counts = {
        "Training examples": data.examples,
        "Their tokens": data.tokens,
        "Tokens trained on": data.target_tokens,
        "Held-out examples": data.eval_examples or 0,
        "Rows truncated": data.truncated,
        "Rows skipped": data.skipped,
    }
    best = result.training.best_step
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        result=result,
        figures={name: value for name, value in figures.items() if value},
        plots=[
            plots.plot(name, values, progress.step, "loss" not in name) for name, values in series.items() if values
        ],
        frame=plots,
        best=best if best != progress.step else None,
        kept=result.spec["evaluation"]["keepBest"],
        counts=counts,
        answers=answers,
        notices=notices,
        recipe=recipe,
    )
