"""The export stage converts a finished run and publishes it. It does only what is missing, so it may run again."""

from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.uris import image_hint
from lorakeet_trainer.export.formats.adapter import ADAPTER_FILES, adapter_bundle
from lorakeet_trainer.export.formats.gguf import check_gguf, gguf_bundle, gguf_patterns
from lorakeet_trainer.export.formats.merged import Merged, merged_bundle, merged_patterns
from lorakeet_trainer.export.retention import remove_old_runs
from lorakeet_trainer.export.targets import check_replaceable, check_targets, publish, refuse_run_folder
from lorakeet_trainer.export.targets.inputs import replaces, same_place
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.results.soundness import stored_flaw
from lorakeet_trainer.storage.run_folder import RUN_AGAIN, RunFolder
from lorakeet_trainer.storage.store import LONG_PATIENCE

__all__ = ["Merged", "check_publishing", "export"]  # `Merged` was released in this module.


def check_publishing(spec: Spec, inputs: Inputs, reporter: Reporter, scratch: Path, name: str = "*") -> None:
    """Raises a Failure now, before any training, if the job of this name could not be converted or published."""
    if spec.output.gguf_quantization:
        check_gguf(spec, inputs, reporter.notify, scratch)
    if not spec.output.publish:
        return
    folder = scratch / "tokenizer"
    inputs.save_tokenizer({}, folder)
    tokenizer = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    patterns = {
        "adapter": [*tokenizer, *ADAPTER_FILES],
        "merged": [*tokenizer, *merged_patterns(inputs.source.folder)],
        "gguf": gguf_patterns(name),
    }
    for target in spec.output.publish:
        if (hint := image_hint(target.uri)) and not Path(target.uri).exists():
            reporter.notify("PublishesToFolder", f"{target.uri} will be a folder{hint}")
        if target.is_image or target.versioned:
            continue
        if same_place(target.uri, str(inputs.source.folder)):
            message = f"output.publish names {target.uri}, where the base model is cached; publish elsewhere"
            raise Failure(Reason.INVALID_SPEC, message)
        check_replaceable(spec, target, patterns[target.content], scratch / "target")
        if replaces(target.uri, spec.lora.init_from):
            effect = "so running this job again trains again, from the adapter that it last published"
            reporter.notify(
                "PublishesOverInitFrom", f"lora.initFrom reads {target.uri}, which is published to, {effect}"
            )


def export(spec: Spec, run_id: str, reporter: Reporter, scratch: Path, namespace: str = "default") -> None:
    """Makes each format that the spec asks for, copies it to its targets, and then removes the job's older runs."""
    for warning in check_targets(spec, write=True, patience=LONG_PATIENCE):
        reporter.notify("NoConditionalWrites", warning)
    run = RunFolder(spec.output.uri, run_id, LONG_PATIENCE, spec.output.secret_ref)
    refuse_run_folder(spec, run.store.uri)
    if not (result := run.result()):
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"the adapter under {run.store.uri} is damaged or gone; {RUN_AGAIN}")
    adapter = run.fetch_adapter(scratch)
    if flaw := stored_flaw(result, adapter):
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"the adapter under {run.store.uri} {flaw}; {RUN_AGAIN}")
    bundles = {"adapter": adapter_bundle(run, adapter)}
    if spec.output.merges:
        bundles["merged"] = merged_bundle(spec.model, bundles["adapter"], result, adapter, scratch, reporter.activity)
    if kind := spec.output.gguf_quantization:
        bundles["gguf"] = gguf_bundle(
            spec.model, kind, bundles["adapter"], result, adapter, scratch, reporter.activity, reporter.notify
        )
    digests = []
    for target in spec.output.publish:
        if digest := publish(spec, bundles[target.content], result, target, reporter.activity, scratch / "publishing"):
            digests.append(digest)
    if spec.output.keep_runs:
        remove_old_runs(spec, namespace, run, reporter, scratch / "publishing")
    reporter.report.digests = digests or None
    reporter.report.exported = True
