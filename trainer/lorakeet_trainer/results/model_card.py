"""The README of an adapter's folder."""

import yaml

from lorakeet.base import Json
from lorakeet_trainer.results.loading_code import loading_code
from lorakeet_trainer.storage.run_folder import Result


def _indented(text: str) -> str:
    """Returns a code block that nothing inside it can close."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def model_card(result: Result, base: str, recipe: str) -> str:
    front: Json = {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["lora", "lorakeet"]}
    if result.inputs["modelCommit"]:
        front["base_model"] = base
    figures = {
        "Steps": result.progress.step,
        "Examples": f"{result.data.examples:,}",
        "Target tokens": f"{result.data.target_tokens:,}",
        "Last training loss": result.progress.loss,
        "Evaluation loss": result.progress.eval_loss,
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in figures.items() if value is not None)
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {result.run_id}\n\nA LoRA adapter trained with Lorakeet.\n\n"
        f"| | |\n|---|---|\n{table}\n\n## Use\n\n{_indented(loading_code(result, 'path/to/this/folder'))}\n\n"
        f"## Recipe\n\n{_indented(recipe)}\n"
    )
