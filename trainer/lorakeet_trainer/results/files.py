"""Writes a finished run's files to a local folder."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml

from lorakeet.base import Json
from lorakeet.job import RECIPE_FIELDS, SECRET_REFS, Spec
from lorakeet.reports import Notice
from lorakeet.status import Progress, utc_now
from lorakeet.uris import without_query
from lorakeet_trainer.model.inputs import versions
from lorakeet_trainer.model.lora import adapter_tensors
from lorakeet_trainer.model.skeleton import auto_class
from lorakeet_trainer.results.loading_code import loading_code
from lorakeet_trainer.results.page import report_page
from lorakeet_trainer.storage.checkpoints import metrics_file
from lorakeet_trainer.storage.run_folder import ADAPTER_FILE, METRICS, REPORT, File, Result, RunFolder
from lorakeet_trainer.train.answers import Answer
from lorakeet_trainer.train.assemble import Blueprint


def write_results(
    blueprint: Blueprint,
    model: Any,
    metrics: list[Json],
    progress: Progress,
    training: Json,
    answers: list[Answer],
    notices: list[Notice],
    run: RunFolder,
    folder: Path,
) -> Result:
    adapter, inputs = folder / "adapter", blueprint.inputs
    adapter.mkdir(parents=True)
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in adapter_tensors(model).items()
    }
    safetensors.torch.save_file(tensors, folder / ADAPTER_FILE, {"format": "pt"})
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = inputs.source.public_name, inputs.source.commit
    config.target_modules, config.inference_mode = sorted(config.target_modules), True
    config.save_pretrained(adapter)
    inputs.vocabulary.tokenizer.save_pretrained(adapter)
    _write_generation_config(blueprint, adapter)
    (folder / METRICS).write_bytes(metrics_file(metrics))

    training |= {
        "modelClass": auto_class(inputs.config).__name__,
        "embeddingRows": inputs.vocabulary.size if blueprint.plan.trained_rows else None,
        "rowKind": blueprint.plan.row_kind,
    }
    result = Result(
        run_id=run.run_id,
        attempt=run.attempt,
        finished_at=utc_now(),
        spec=_recorded_spec(blueprint.spec),
        inputs=blueprint.plan.contents | {"modelCommit": inputs.source.commit},
        versions=versions(),
        training=training,
        data=blueprint.plan.data,
        progress=progress,
        files={},
    )
    recipe = yaml.safe_dump(recorded_recipe(blueprint.spec), sort_keys=False, allow_unicode=True)
    (adapter / "README.md").write_text(_model_card(result, inputs.source.public_name, recipe), encoding="utf-8")
    (folder / REPORT).write_text(report_page(result, metrics, answers, notices, recipe), encoding="utf-8")
    result.files = {
        path.relative_to(folder).as_posix(): File.of(path) for path in sorted(folder.rglob("*")) if path.is_file()
    }
    return result


def _write_generation_config(blueprint: Blueprint, adapter: Path) -> None:
    source, stops = blueprint.inputs.source.folder / "generation_config.json", blueprint.plan.stop_ids
    settings = json.loads(source.read_bytes()) if source.exists() else {}
    settings.pop("_from_model_config", None)  # or transformers would derive it from the base model's again
    settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    if (pad := blueprint.inputs.vocabulary.tokenizer.pad_token_id) is not None:
        settings["pad_token_id"] = pad
    (adapter / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _recorded_spec(spec: Spec) -> Json:
    """With defaults filled in. Not `pod`, whose variables may hold secrets, nor the query of a presigned address."""
    recorded = spec.dump(exclude=SECRET_REFS | {"pod": True})
    for dataset in [*recorded["datasets"], *recorded["evaluation"]["datasets"]]:
        dataset["uri"] = without_query(dataset["uri"])
    for unused, used in (("epochs", "maxSteps"), ("warmupRatio", "warmupSteps")):
        if used in recorded["training"]:
            del recorded["training"][unused]
    return recorded


def recorded_recipe(spec: Spec) -> Json:
    return {name: section for name, section in _recorded_spec(spec).items() if name in RECIPE_FIELDS}


def _indented(text: str) -> str:
    """A code block that nothing inside it can close."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _model_card(result: Result, base: str, recipe: str) -> str:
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
