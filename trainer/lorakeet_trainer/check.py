"""The check stage: finds every error that can be found without a GPU, and stores the tokens that training reads."""

import copy
import gc
import logging
from pathlib import Path
from typing import Any

import torch

from lorakeet.base import Json, digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob, Spec
from lorakeet.planning import resolved
from lorakeet.recipe import Lora
from lorakeet.reports import run_id
from lorakeet.status import DataCounts
from lorakeet_trainer.data.pipeline import Pipeline
from lorakeet_trainer.data.token_files import TokenWriter
from lorakeet_trainer.device import host
from lorakeet_trainer.export.serving import unmerged_serving_problem
from lorakeet_trainer.export.stage import check_publishing
from lorakeet_trainer.export.targets import check_targets, refuse_run_folder
from lorakeet_trainer.model.file_layouts import check_layout
from lorakeet_trainer.model.first_release import first_selection
from lorakeet_trainer.model.footprint import measure
from lorakeet_trainer.model.init_from import EarlierAdapter
from lorakeet_trainer.model.inputs import Inputs, open_inputs, versions_line
from lorakeet_trainer.model.lora import MAIN_ADAPTER, attach, grow_embeddings, lora_config, trainable
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.targets import select
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.results.reuse import Reuse
from lorakeet_trainer.storage.run_folder import Plan, RunFolder, Selection, check_output
from lorakeet_trainer.storage.store import file_digest
from lorakeet_trainer.storage.store_errors import misconfiguration_fails
from lorakeet_trainer.tracking.trackers import check_trackers
from lorakeet_trainer.train.schedule import Schedule

log = logging.getLogger(__name__)

# Raise it when the same recipe and inputs would give a different adapter, by more than rounding.
RECIPE_VERSION = 1


def run_hash(job: FineTuneJob, contents: dict[str, Any]) -> str:
    """Returns the hash in a run's id. It covers what the inputs hold, not where they are or how they were read."""
    recipe = job.spec.recipe()
    del recipe["datasets"]
    locations = {
        "model": ("uri", "revision"),
        "tokenizer": ("chatTemplateFrom",),
        "lora": ("initFrom",),
        "evaluation": ("datasets",),
    }
    recipe = {
        section: {name: value for name, value in fields.items() if name not in locations.get(section, ())}
        for section, fields in recipe.items()
    }
    recipe = {section: fields for section, fields in recipe.items() if fields}
    return digest([RECIPE_VERSION, job.metadata.namespace, job.metadata.name, recipe, contents])[:8]


@misconfiguration_fails()
def check(job: FineTuneJob, reporter: Reporter, scratch: Path, write: bool = True) -> None:
    """Checks a job and fills in the reporter's report. With `write`, it also stores the run's tokens and plan."""
    spec = job.spec
    report = reporter.report
    log.info("%s", versions_line())
    if message := check_output(spec.output.uri, spec.output.secret_ref, write):
        reporter.notify("NoConditionalWrites", message)
    check_targets(spec, write)
    check_trackers(spec.tracking, reporter.notify)
    reporter.activity(f"checking the model {spec.model.uri}")
    inputs = open_inputs(spec, scratch)
    check_layout(inputs)
    earlier = EarlierAdapter(spec.lora, inputs, scratch / "earlier") if spec.lora.init_from else None
    for warning in earlier.warnings if earlier else ():
        reporter.notify("InitFromSetting", warning)
    lora = earlier.lora if earlier else spec.lora
    # This fails before the data is read, which can take long.
    selection = earlier.selection() if earlier else select(inputs.skeleton, lora, inputs.trace)

    reporter.activity("checking the data")
    pipeline = Pipeline(spec, inputs.vocabulary, inputs.max_length, reporter.notify)
    report.data, writers = _tokenize(spec, pipeline, inputs, reporter, scratch)
    check_publishing(spec, inputs, reporter, scratch)
    if message := Schedule(spec.training, report.data.examples).warmup_problem():
        reporter.notify("LongWarmup", message)
    rows = inputs.vocabulary.trained_rows()
    if earlier:
        rows = earlier.with_its_rows(rows)
    adapted = _adapted_skeleton(inputs, lora, selection, rows)
    if message := unmerged_serving_problem(spec, lora, bool(rows)):
        reporter.notify("NeedsMergeToServe", message)
    contents = inputs.identity()
    if earlier:
        earlier.check_fits(adapted, list(rows))
        contents["initFrom"] = earlier.fingerprint(list(rows))
    files = [path for writer in writers if writer.examples for path in writer.paths]
    contents["tokens"] = {path.name: file_digest(path) for path in files}
    if (settled := _settle_selection(job, inputs, lora, selection, contents, reporter)) != selection:
        selection = settled
        adapted = _adapted_skeleton(inputs, lora, selection, rows)
    plan = Plan(
        contents=contents,
        model_commit=inputs.source.commit,
        init_from_commit=earlier.commit if earlier else None,
        data=report.data,
        longest_tokens=max(writer.longest for writer in writers),
        largest_step_tokens=writers[0].tokens_in_longest(spec.training.batch_size),
        most_targets=max(writer.most_targets for writer in writers),
        trainable_parameters=sum(parameter.numel() for parameter in trainable(adapted).values()),
        trained_rows=rows,
        stop_ids=inputs.vocabulary.stop_ids(),
        row_kind=pipeline.first_kind,
        selection=selection,
        traced=inputs.trace is not None,
    )
    # Any GPU takes a 16-bit type; which one does not matter here.
    on_any_gpu = spec.resources.uses_gpus and spec.model.dtype == "auto"
    dtype = torch.bfloat16 if on_any_gpu else host().choose_dtype(spec.model.dtype)
    report.footprint = measure(RunConfig(spec, inputs, plan, earlier, dtype))
    report.measured_for_gpus = spec.resources.uses_gpus

    report.run_hash = run_hash(job, contents)
    folder = RunFolder(spec.output.uri, run_id(job.metadata.name, report.run_hash), secret=spec.output.secret_ref)
    refuse_run_folder(spec, folder.store.uri)
    folder.check_promotable()
    if result := Reuse(folder, inputs, adapted, scratch / "finished", reporter.notify, write).finished_result():
        log.info("run %s is already finished, so it is reused", folder.run_id)
        report.adapter_sha256 = result.adapter_sha256
        report.progress = result.progress
        if write:
            folder.remove_working_files()
            folder.promote(result)
        return
    resolved(spec, report.footprint)  # This refuses a job that cannot fit.
    if write:
        if folder.store.list("checkpoints") and (begun := folder.read("tokens/plan.json", Plan)):
            # The base's stop tokens decide which rows are trained. If they were edited, the checkpoints must still fit.
            plan.trained_rows = begun.trained_rows
            plan.trainable_parameters = begun.trainable_parameters
        plan.notices = report.warnings("the log of the check stage")
        folder.store_plan(plan, files)


def _settle_selection(
    job: FineTuneJob, inputs: Inputs, lora: Lora, selection: Selection, contents: Json, reporter: Reporter
) -> Selection:
    """Returns the layers that the run trains, and enters them in `contents` where that must change the run's id.

    The first release chose other layers in some models. A run that it began is continued with those.
    """
    spec = job.spec
    if lora.experts or lora.target_pattern or spec.model.config_overrides or inputs.prequantization:
        return selection
    if (first := first_selection(inputs.skeleton, spec.model, lora)) == selection:
        return selection
    old = RunFolder(spec.output.uri, run_id(job.metadata.name, run_hash(job, contents)), secret=spec.output.secret_ref)
    if not (old.store.exists("run.json") or old.store.list("checkpoints")):
        contents["layers"] = digest(selection.dump())
        return selection
    differences = {
        "also adapts the routed experts": first.experts,
        "leaves some matrices unquantized": first.dense,
        "has adapters on layers that they do not suit": set(first.adapted) - set(selection.adapted),
    }
    found = " and ".join(text for text, applies in differences.items() if applies) or "has other adapters"
    fix = "to train the corrected recipe instead, rename the job or change output.uri"
    reporter.notify("OldTargets", f"run {old.run_id} is kept as an earlier Lorakeet began it, which {found}; {fix}")
    return first


def _tokenize(
    spec: Spec, pipeline: Pipeline, inputs: Inputs, reporter: Reporter, scratch: Path
) -> tuple[DataCounts, list[TokenWriter]]:
    """Writes the training tokens and the held-out ones, and warns if nothing teaches the model to stop."""
    train = TokenWriter(scratch, "train")
    held_out = TokenWriter(scratch, "eval")
    writers = [train, held_out]
    last_targets = set()
    gc.freeze()  # Otherwise each full collection would walk all of torch's and transformers' objects.
    try:
        for held, tokens in pipeline.examples():
            writers[held].add(tokens)
            last_targets.add(tokens.ids[tokens.mask.rfind(1)])
    finally:
        gc.unfreeze()
    for writer in writers:
        writer.flush()
    if not train.examples:
        raise Failure(Reason.INVALID_DATASET, "evaluation.fraction leaves no row to train on; lower it, or add rows")
    if spec.tokenizer.eos_token and inputs.vocabulary.eos_id not in last_targets:
        fix = "a chat template decides what ends an answer, so set tokenizer.chatTemplate, or `chat: never`"
        reporter.notify("EosNotTrained", f"no answer ends with tokenizer.eosToken; {fix}")
    elif last_targets.isdisjoint(inputs.vocabulary.stop_ids()):
        fix = "end each answer with one, in the chat template or the token ids"
        reporter.notify(
            "EosNotTrained", f"no example ends with a stop token, so the model will not learn to stop; {fix}"
        )
    data = DataCounts(
        examples=train.examples,
        tokens=train.tokens,
        target_tokens=train.targets,
        truncated=pipeline.truncated,
        skipped=pipeline.skipped.total(),
        eval_examples=held_out.examples or None,
    )
    log.info(
        "%s", f"{data.examples:,} examples with {data.tokens:,} tokens, of which {data.target_tokens:,} are targets"
    )
    return data, writers


def _adapted_skeleton(inputs: Inputs, lora: Lora, selection: Selection, rows: dict[int, list[int]]) -> Any:
    with torch.device("meta"):
        model = copy.deepcopy(inputs.skeleton)
        grow_embeddings(model, inputs.vocabulary.size, rows)
        return attach(model, MAIN_ADAPTER, lora_config(model, lora, selection, list(rows)))
