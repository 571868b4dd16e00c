"""Writes a finished run's files to a local folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch

from lorakeet.base import Json
from lorakeet.job import RECIPE_FIELDS, SECRET_REFS, Spec
from lorakeet.reports import Notice
from lorakeet.status import Progress, utc_now
from lorakeet.uris import without_queries
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.config import config_changes
from lorakeet_trainer.model.expert_files import as_published
from lorakeet_trainer.model.file_layouts import plain_loading
from lorakeet_trainer.model.inputs import Inputs, versions
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import auto_class
from lorakeet_trainer.process.world import World
from lorakeet_trainer.results.model_card import model_card
from lorakeet_trainer.results.page import recipe_text, report_page
from lorakeet_trainer.storage.metrics import MetricsRow, metrics_file
from lorakeet_trainer.storage.run_folder import (
    ADAPTER_FILE,
    GENERATION_FILE,
    METRICS,
    MODEL_CARD,
    REPORT,
    File,
    Result,
    RunFolder,
    SampleAnswer,
    TrainingRecord,
)


@dataclass(frozen=True)
class Outcome:
    """What training gave."""

    adapter: Adapter
    metrics: list[MetricsRow]
    progress: Progress
    answers: list[SampleAnswer]
    notices: list[Notice]


def write_results(
    config: RunConfig, outcome: Outcome, strategy: str, world: World, run: RunFolder, folder: Path
) -> Result:
    """Writes the adapter, the metrics and the report to `folder`, and returns the record that lists them."""
    inputs = config.inputs
    plan = config.plan
    _write_adapter(config, outcome.adapter, folder)
    (folder / METRICS).write_bytes(metrics_file(outcome.metrics))
    training = TrainingRecord(
        dtype=outcome.adapter.state.dtype,
        strategy=strategy,
        ranks=world.size,
        device=world.describe(),
        best_step=outcome.adapter.state.best_step,
        model_class=auto_class(inputs.config).__name__,
        embedding_rows=inputs.vocabulary.size if plan.trained_rows else None,
        row_kind=plan.row_kind,
        stored_quantization=inputs.prequantization.kind if inputs.prequantization else None,
        plain_base=plain_loading(inputs, config.lora),
        config_changes=config_changes(inputs.source.folder, config.spec.model) or None,
    )
    result = Result(
        run_id=run.run_id,
        attempt=run.attempt,
        finished_at=utc_now(),
        spec=_recorded_spec(config.spec),
        inputs=plan.contents | {"modelCommit": inputs.source.commit},
        versions=versions(),
        training=training,
        data=plan.data,
        progress=outcome.progress,
        files={},
        notices=outcome.notices,
        samples=outcome.answers,
        rollouts=outcome.adapter.state.rollouts,
    )
    card = model_card(result, inputs.source.public_name, recipe_text(result), folder / "adapter")
    (folder / MODEL_CARD).write_text(card, encoding="utf-8")
    (folder / REPORT).write_text(report_page(result, outcome.metrics), encoding="utf-8")
    result.files = {
        path.relative_to(folder).as_posix(): File.of(path) for path in sorted(folder.rglob("*")) if path.is_file()
    }
    return result


def _write_adapter(config: RunConfig, adapter: Adapter, results: Path) -> None:
    """Writes the folder that peft and servers load."""
    folder = results / "adapter"
    folder.mkdir(parents=True)
    settings, tensors = as_published(config.inputs.skeleton, adapter.peft_config, adapter.peft_tensors())
    safetensors.torch.save_file(tensors, results / ADAPTER_FILE, {"format": "pt"})
    write_peft_config(config.inputs, settings, folder)
    config.inputs.save_tokenizer(config.plan.contents, folder)
    write_generation_config(config.inputs, config.plan.stop_ids, results / GENERATION_FILE)


def write_peft_config(inputs: Inputs, settings: Any, folder: Path) -> None:
    """Writes `adapter_config.json`, from the settings of an adapter that is attached to the job's model."""
    settings.base_model_name_or_path = inputs.source.public_name
    settings.revision = inputs.source.commit
    settings.target_modules = sorted(settings.target_modules)
    settings.inference_mode = True
    settings.save_pretrained(folder)


def write_generation_config(inputs: Inputs, stops: list[int], path: Path) -> None:
    """Writes the base model's settings for generation, with the run's stop tokens."""
    source = inputs.source.folder / "generation_config.json"
    settings = json.loads(source.read_bytes()) if source.exists() else {}
    settings.pop("_from_model_config", None)  # With this, transformers would derive it from the base model again.
    settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    if (pad := inputs.vocabulary.tokenizer.pad_token_id) is not None:
        settings["pad_token_id"] = pad
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _recorded_spec(spec: Spec) -> Json:
    """Returns the spec with its defaults, and without what may hold a secret: `pod` and an address's query.

    It leaves out `scoring` too, which may change after the run is finished.
    """
    recorded = without_queries(spec.dump(exclude=SECRET_REFS | {"pod": True, "scoring": True}))
    for unused, used in (("epochs", "maxSteps"), ("warmupRatio", "warmupSteps")):
        if used in recorded["training"]:
            del recorded["training"][unused]
    if spec.lora.target_pattern:
        del recorded["lora"]["targetModules"]
    if not spec.model.config_overrides:
        del recorded["model"]["configOverrides"]  # The first release reads this section, and knows no such field.
    return recorded


def recorded_recipe(spec: Spec) -> Json:
    return {name: section for name, section in _recorded_spec(spec).items() if name in RECIPE_FIELDS}
