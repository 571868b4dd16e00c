"""The README of an adapter's folder."""

import re
from pathlib import Path

import yaml

from lorakeet.base import Json
from lorakeet_trainer.results.loading_code import loading_code
from lorakeet_trainer.results.serving_command import ADAPTER, serving_command
from lorakeet_trainer.storage.run_folder import Result
from lorakeet_trainer.storage.scores import Scores

_SCORES_BEGIN = "<!-- Lorakeet's scores: what follows is replaced when the run is scored again. -->"
_SCORES_END = "<!-- The end of Lorakeet's scores. -->"


def _indented(text: str) -> str:
    """Returns a code block that nothing inside it can close."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def model_card(result: Result, base: str, recipe: str, adapter: Path) -> str:
    front: Json = {
        "library_name": "peft",
        "pipeline_tag": "image-text-to-text" if "processor" in result.inputs else "text-generation",
        "tags": ["lora", "lorakeet", *result.spec.get("method", ())],
    }
    if result.inputs["modelCommit"]:
        front["base_model"] = base
    figures = {
        "Steps": result.progress.step,
        "Examples": f"{result.data.examples:,}",
        "Target tokens": f"{result.data.target_tokens:,}" if result.data.target_tokens else None,
        "Last training loss": result.progress.loss,
        "Last reward": result.progress.reward,
        "Last preference accuracy": result.progress.reward_accuracy,
        "Evaluation loss": result.progress.eval_loss,
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in figures.items() if value is not None)
    advice, command = serving_command(result, adapter)
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {result.run_id}\n\nA LoRA adapter trained with Lorakeet.\n\n"
        f"| | |\n|---|---|\n{table}\n\n## Use\n\n{_indented(loading_code(result, ADAPTER))}\n\n"
        f"## Serve\n\n{advice}\n\n{_indented(command)}\n\n## Recipe\n\n{_indented(recipe)}\n"
    )


def with_scores(card: str, scores: Scores) -> str:
    """Returns the card with these scores in place of earlier ones, or else before its first section."""
    rows = "".join(
        f"| `{one.name}` | {one.base:.3f} | **{one.value:.3f}** | {one.low:.3f} to {one.high:.3f} | {one.rows:,} |\n"
        for one in scores.scores
    )
    section = rows and (
        f"{_SCORES_BEGIN}\n## Scores\n\n"
        f"| Grader | Base | Adapter | 95% interval | Rows |\n|---|---|---|---|---|\n{rows}\n"
        f"These are of greedy answers of up to {scores.max_new_tokens} tokens to held-out rows, on this base:\n\n"
        f"{_indented(scores.base)}\n\n{_SCORES_END}\n\n"
    )
    earlier = rf"^{re.escape(_SCORES_BEGIN)}.*?^{re.escape(_SCORES_END)}\s*"
    if place := re.search(earlier, card, re.MULTILINE | re.DOTALL) or re.search(r"^(?=## )", card, re.MULTILINE):
        return card[: place.start()] + section + card[place.end() :]
    return f"{card}\n\n{section}" if section else card
