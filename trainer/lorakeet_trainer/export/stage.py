"""The export stage merges a finished run and publishes it. It does only what is missing, so it may run again."""

from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet_trainer.export.bundle import RUN_AGAIN
from lorakeet_trainer.export.formats.adapter import adapter_bundle
from lorakeet_trainer.export.formats.merged import Merged, merged_bundle
from lorakeet_trainer.export.targets import check_targets, publish
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.storage.run_folder import RunFolder
from lorakeet_trainer.storage.store import LONG_PATIENCE

__all__ = ["Merged", "export"]  # `Merged` was released in this module.


def export(spec: Spec, run_id: str, reporter: Reporter, scratch: Path) -> None:
    """Makes each format that the spec asks for, and copies it to its targets."""
    check_targets(spec, write=True)
    run = RunFolder(spec.output.uri, run_id, LONG_PATIENCE, spec.output.secret_ref)
    if not (result := run.result()):
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"the adapter under {run.store.uri} is gone; {RUN_AGAIN}")
    adapter = run.fetch_adapter(scratch)
    bundles = {"adapter": adapter_bundle(run, result, adapter)}
    if spec.output.merges:
        bundles["merged"] = merged_bundle(spec.model, run, result, adapter, scratch, reporter.activity)
    for target in spec.output.publish:
        reporter.activity(f"publishing to {target.uri}")
        publish(bundles[target.content], target, scratch / "publishing")
    reporter.report.exported = True
