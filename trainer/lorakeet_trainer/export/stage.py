"""The export stage: merges a finished run and publishes it. It does only what is missing, so it may run again."""

from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet_trainer.export.merge import merged_files
from lorakeet_trainer.export.publish import Bundle, check_places, publish
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.storage.run_folder import ADAPTER_FILE, File, Result, RunFolder, Stored
from lorakeet_trainer.storage.source import Source
from lorakeet_trainer.storage.store import LONG_PATIENCE

_AGAIN = "run the job again (in a cluster: set the annotation lorakeet.dev/requestedAt to a new value)"


class Merged(Stored):
    """`merged.json`, which commits `merged/`."""

    adapter_sha256: str
    files: dict[str, File]


def export(spec: Spec, run_id: str, reporter: Reporter, scratch: Path) -> None:
    check_places(spec, write=True)
    run = RunFolder(spec.output.uri, run_id, LONG_PATIENCE, spec.output.secret_ref)
    if not (result := run.result()):
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"the adapter under {run.store.uri} is gone; {_AGAIN}")
    adapter = run.fetch_adapter(scratch)
    # As it is now, since people edit the model card.
    files = {"adapter": {path.name: File.of(path) for path in sorted(adapter.iterdir()) if path.is_file()}}
    if files["adapter"][Path(ADAPTER_FILE).name].sha256 != result.adapter_sha256:
        raise Failure(
            Reason.OUTPUT_NOT_WRITABLE, f"the adapter under {run.store.uri} is damaged; delete it and {_AGAIN}"
        )
    if spec.output.merges:
        files["merged"] = (_found(run, result) or _merge(spec, run, result, adapter, reporter, scratch)).files
    for place in spec.output.publish:
        reporter.activity(f"publishing to {place.uri}")
        publish(Bundle(run_id, run.store, place.content, files[place.content], scratch / "publishing"), place)
    reporter.report.exported = True


def _found(run: RunFolder, result: Result) -> Merged | None:
    merged = run.read("merged.json", Merged)
    sizes = {entry.path: entry.size for entry in run.store.list("merged")}
    whole = merged and all(sizes.get(name) == file.size for name, file in merged.files.items())
    return merged if merged and whole and merged.adapter_sha256 == result.adapter_sha256 else None


def _merge(spec: Spec, run: RunFolder, result: Result, adapter: Path, reporter: Reporter, scratch: Path) -> Merged:
    source = Source(spec.model, scratch / "model", commit=result.inputs.get("modelCommit"))
    if source.fingerprint() != result.inputs["model"]:
        raise Failure(Reason.MODEL_NOT_FOUND, f"{spec.model.uri} has changed since the run; restore it, or {_AGAIN}")
    for path in ("merged.json", "merged/config.json"):
        run.store.delete(path)
    (folder := scratch / "merged").mkdir()
    merged = Merged(adapter_sha256=result.adapter_sha256, files={})
    for file in merged_files(spec.model, source, result, adapter, folder, reporter.activity):
        merged.files[file.name] = File.of(file)
        run.store.write(f"merged/{file.name}", file)
        file.unlink()
    run.store.write("merged.json", merged.to_bytes())
    return merged
