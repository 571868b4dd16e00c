"""The check stage: finds every error that can be found without a GPU, and stores the tokens that training reads."""

import logging
import shutil
from contextlib import closing
from pathlib import Path

import torch

from lorakeet.base import Json, digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob, Spec
from lorakeet.planning import resolved
from lorakeet.recipe import Lora
from lorakeet.reports import run_id
from lorakeet.status import DataCounts, utc_now
from lorakeet.uris import without_query
from lorakeet_trainer.data.image_pack import ImagePack
from lorakeet_trainer.data.pipeline import Pipeline, TemplateChanged
from lorakeet_trainer.data.token_files import TokenWriter
from lorakeet_trainer.data.tokenizing import write_tokens
from lorakeet_trainer.device import host
from lorakeet_trainer.export.serving import unmerged_serving_problem
from lorakeet_trainer.export.stage import check_publishing
from lorakeet_trainer.export.targets import check_targets
from lorakeet_trainer.model.adapted_skeleton import adapted_skeleton, count_trainable
from lorakeet_trainer.model.families import family_of
from lorakeet_trainer.model.file_layouts import check_layout
from lorakeet_trainer.model.first_release import first_selection
from lorakeet_trainer.model.footprint import measure
from lorakeet_trainer.model.init_from import EarlierAdapter
from lorakeet_trainer.model.inputs import Inputs, open_inputs, versions_line
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.targets import select
from lorakeet_trainer.model.towers import is_vision
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.run_lookup import RunLookup
from lorakeet_trainer.scoring.checking import RewardCheck, check_gate, check_graders, check_questions, store_images
from lorakeet_trainer.scoring.rivals import unanswered
from lorakeet_trainer.storage.questions import QUESTIONS, Questions
from lorakeet_trainer.storage.run_folder import (
    FORMAT_VERSION,
    PLAN,
    REUSED,
    WITH_IMAGES,
    ImageSizes,
    Plan,
    Result,
    Reused,
    RunFolder,
    Selection,
    check_output,
)
from lorakeet_trainer.storage.run_ids import RECIPE_VERSION, run_hash
from lorakeet_trainer.storage.store import SHORT_PATIENCE, file_digest
from lorakeet_trainer.storage.store_errors import misconfiguration_fails
from lorakeet_trainer.tracking.trackers import check_trackers

log = logging.getLogger(__name__)


__all__ = ["RECIPE_VERSION", "check", "run_hash"]  # All three were released in this module.


@misconfiguration_fails()
def check(job: FineTuneJob, reporter: Reporter, scratch: Path, write: bool = True) -> None:
    """Checks a job and fills in the reporter's report. With `write`, it also stores the run's tokens and plan."""
    spec = job.spec
    report = reporter.report
    log.info("%s", versions_line())
    if message := check_output(spec.output.uri, spec.output.secret_ref, write):
        reporter.notify("NoConditionalWrites", message)
    for message in check_targets(spec, write, SHORT_PATIENCE):
        reporter.notify("NoConditionalWrites", message)
    check_trackers(spec.tracking, reporter.notify)
    reporter.activity(f"checking the model {spec.model.uri}")
    inputs = open_inputs(spec, scratch)
    check_layout(inputs)
    largest = spec.largest_trial()
    # This fails before the data is read, which can take long. Until then, a model that sees may be given images.
    inputs.has_images = not inputs.vocabulary.blindness
    earlier, lora, selection = _layers(largest, inputs, scratch / "earlier")
    for warning in earlier.warnings if earlier else ():
        reporter.notify("InitFromSetting", warning)
    check_graders(spec)
    _check_method(spec, inputs, reporter)

    reporter.activity("checking the data")
    try:
        pipeline, pack, report.data, writers = _read_data(spec, inputs, reporter, scratch / "tokens")
    except TemplateChanged:
        shutil.rmtree(scratch / "tokens")
        pipeline, pack, report.data, writers = _read_data(spec, inputs, reporter, scratch / "tokens")
    if inputs.has_images and not pack.count:
        inputs.has_images = False
        earlier, lora, selection = _layers(largest, inputs, scratch / "earlier-on-text")
    if pack.count and not writers[0].image_share and (tower := next(filter(is_vision, selection.adapted), None)):
        cause = f"lora adapts {tower}, and no training row has an image"
        raise Failure(
            Reason.INVALID_SPEC, f"{cause}; train on rows with images, or name only the language model's layers"
        )
    check_publishing(spec, inputs, reporter, scratch, job.metadata.name)
    rows = inputs.vocabulary.trained_rows()
    if earlier:
        rows = earlier.with_its_rows(rows)
    adapted = adapted_skeleton(inputs, lora, selection, rows)
    if message := unmerged_serving_problem(spec, lora, bool(rows), selection.adapted):
        reporter.notify("NeedsMergeToServe", message)
    contents = inputs.identity()
    if earlier:
        earlier.check_fits(adapted, list(rows))
        contents["initFrom"] = earlier.fingerprint(list(rows))
    if spec.grpo:
        contents["stopTokens"] = inputs.vocabulary.stop_ids()  # They end the samples.
    files = [path for writer in writers if writer.examples for path in writer.paths] + [pack.path] * bool(pack.count)
    contents["tokens"] = {path.name: file_digest(path) for path in files}
    if (settled := _settle_selection(job, inputs, lora, selection, contents, reporter)) != selection:
        selection = settled
        adapted = adapted_skeleton(inputs, lora, selection, rows)
    plan = Plan(
        format_version=WITH_IMAGES if pack.count else FORMAT_VERSION,
        images=_image_sizes(pack, writers, inputs) if pack.count else None,
        contents=contents,
        model_commit=inputs.source.commit,
        init_from_commit=earlier.commit if earlier else None,
        data=report.data,
        longest_tokens=max(writer.longest for writer in writers),
        largest_step_tokens=writers[0].tokens_in_longest(largest.training.batch_size),
        most_targets=max(writer.most_targets for writer in writers),
        trainable_parameters=count_trainable(adapted),
        trained_rows=rows,
        stop_ids=inputs.vocabulary.stop_ids(),
        row_kind=pipeline.first_kind,
        selection=selection,
        traced=inputs.trace is not None,
        model_uris=[without_query(source.uri) for source in (spec.model, spec.lora.init_from) if source],
    )
    # Any GPU takes a 16-bit type; which one does not matter here.
    on_any_gpu = spec.resources.uses_gpus and spec.model.dtype == "auto"
    dtype = torch.bfloat16 if on_any_gpu else host().choose_dtype(spec.model.dtype)
    config = RunConfig(largest, inputs, plan, earlier, dtype)
    report.footprint = measure(config)
    report.measured_for_gpus = spec.resources.uses_gpus
    questions = (
        check_questions(config, pipeline.scored, scratch / "tokens", reporter.notify) if pipeline.scored else None
    )

    runs = RunLookup(job, config, adapted, questions, reporter, scratch, write)
    folder, finished = runs.of_sweep(writers[0]) if spec.sweep else runs.single()
    if questions:
        scored = finished[0] if finished else folder
        questions.incomparable = check_gate(config, scored, scratch / "published", reporter.notify)
    if finished:
        _reuse(spec, *finished, questions, reporter, write)
    if not (report.adapter_sha256 or report.answered):
        resolved(spec, report.footprint)  # This refuses a job that cannot fit.
    if write and questions and pipeline.scored:
        store_images(questions, pipeline.scored, folder)
        folder.store.write(QUESTIONS, questions.to_bytes())
    # A sweep's stage reads its plan even if only the winner's answers are missing.
    if write and (not finished or (spec.sweep and not report.answered)):
        if folder.store.list("checkpoints") and (begun := folder.read(PLAN, Plan)):
            # The base's stop tokens decide which rows are trained. If they were edited, the checkpoints must still fit.
            plan.trained_rows = begun.trained_rows
            plan.trainable_parameters = begun.trainable_parameters
        plan.notices = report.warnings("the log of the check stage")
        folder.store_plan(plan, files)


def _read_data(
    spec: Spec, inputs: Inputs, reporter: Reporter, folder: Path
) -> tuple[Pipeline, ImagePack, DataCounts, list[TokenWriter]]:
    """Makes one pass over the data, and writes its tokens and images to a new folder."""
    folder.mkdir()
    on_prompt = RewardCheck(spec, inputs, reporter.notify)
    pipeline = Pipeline(spec, inputs.vocabulary, inputs.max_length, reporter.notify, on_prompt=on_prompt)
    with closing(ImagePack(folder)) as pack:
        return pipeline, pack, *write_tokens(spec, pipeline, inputs.vocabulary, reporter.notify, pack)


def _layers(spec: Spec, inputs: Inputs, scratch: Path) -> tuple[EarlierAdapter | None, Lora, Selection]:
    """Returns the adapter that the job starts from, if any, with the job's settings and the layers that they select."""
    if not spec.lora.init_from:
        return None, spec.lora, select(inputs.skeleton, spec.lora, inputs.trace, inputs.has_images)
    earlier = EarlierAdapter(spec.lora, inputs, scratch)
    return earlier, earlier.lora, earlier.selection()


def _image_sizes(pack: ImagePack, writers: list[TokenWriter], inputs: Inputs) -> ImageSizes:
    processor = inputs.vocabulary.processor
    return ImageSizes(
        stored=pack.size,
        tokens=pack.tokens,
        share=max(writer.image_share for writer in writers),
        repeats=pack.repeats,
        most_values=processor.most_values,
        values_per_token=processor.values_per_token,
    )


def _check_method(spec: Spec, inputs: Inputs, reporter: Reporter) -> None:
    if not spec.method:
        return
    family = family_of(inputs.config)
    flaw = None
    if not family.takes_padding:
        flaw = "takes one sequence at a time, and a method compares several"
    elif spec.grpo and not family.generates_as_trained:
        flaw = "generates with other probabilities than it is trained on, so its samples would mislead"
    if flaw:
        cause = f"method.{spec.method_name}: a {inputs.config.model_type} model {flaw}"
        raise Failure(Reason.INVALID_SPEC, f"{cause}; remove `method`, or use another model")
    if spec.lora.dropout:
        cause = f"method.{spec.method_name} trains without dropout, which would blur the comparison of answers"
        reporter.notify("DropoutIgnored", f"{cause}; remove lora.dropout")


def _reuse(
    spec: Spec, run: RunFolder, result: Result, questions: Questions | None, reporter: Reporter, write: bool
) -> None:
    """Reports a finished run, and promotes it unless that is for the score stage to decide."""
    log.info("run %s is already finished, so it is reused", run.run_id)
    report = reporter.report
    report.progress = result.progress
    if write:
        run.remove_working_files()
    if spec.is_judged:
        if write and run.promoted() != run.run_id:
            # The export of the job's earlier spec may still be running, and must not take this run for an old one.
            run.store.write(REUSED, Reused(at=utc_now()).to_bytes())
        report.stored = True
        report.answered = None if questions and unanswered(spec, run, result, questions) else spec.answers_key()
    else:
        report.adapter_sha256 = result.adapter_sha256
        if write:
            run.promote(result)


def _settle_selection(
    job: FineTuneJob, inputs: Inputs, lora: Lora, selection: Selection, contents: Json, reporter: Reporter
) -> Selection:
    """Returns the layers that the run trains, and enters them in `contents` where that must change the run's id.

    The first release chose other layers in some models. A run that it began is continued with those.
    """
    spec = job.spec
    if (
        lora.experts
        or lora.target_pattern
        or spec.model.config_overrides
        or inputs.prequantization
        or inputs.has_images
    ):
        return selection
    if (first := first_selection(inputs.skeleton, spec.model, lora)) == selection:
        return selection
    old = RunFolder(spec.output.uri, run_id(job.metadata.name, run_hash(job, contents)), secret=spec.output.secret_ref)
    if spec.sweep or not (old.store.exists("run.json") or old.store.list("checkpoints")):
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
