"""The `merged` format is the base model with the adapter folded in. It is stored once, in the run's `merged/`."""

from collections.abc import Callable
from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.export.bundle import ADAPTER_CONFIG, MODEL_CONFIG, RUN_AGAIN, Bundle
from lorakeet_trainer.export.formats.shards import merged_files
from lorakeet_trainer.storage.run_folder import File, Result, RunFolder, Stored
from lorakeet_trainer.storage.source import Source

_SHADOWING = (ADAPTER_CONFIG, "model.safetensors", "model.safetensors.index.json")


class Merged(Stored):
    """This record is the content of `merged.json`, which commits `merged/`."""

    adapter_sha256: str
    files: dict[str, File]


def merged_bundle(
    model: BaseModelSpec, run: RunFolder, result: Result, adapter: Path, scratch: Path, tell: Callable[[str], None]
) -> Bundle:
    """Returns the run's merged model, and makes it first unless a whole one is stored."""
    merged = _stored(run, result) or _merge(model, run, result, adapter, scratch, tell)
    return Bundle(run, "merged", merged.files, MODEL_CONFIG, _SHADOWING)


def _stored(run: RunFolder, result: Result) -> Merged | None:
    merged = run.read("merged.json", Merged)
    sizes = {entry.path: entry.size for entry in run.store.list("merged")}
    whole = merged and all(sizes.get(name) == file.size for name, file in merged.files.items())
    return merged if merged and whole and merged.adapter_sha256 == result.adapter_sha256 else None


def _merge(
    model: BaseModelSpec, run: RunFolder, result: Result, adapter: Path, scratch: Path, tell: Callable[[str], None]
) -> Merged:
    source = Source(model, scratch / "model", commit=result.inputs.get("modelCommit"))
    if source.fingerprint() != result.inputs["model"]:
        raise Failure(Reason.MODEL_NOT_FOUND, f"{model.uri} has changed since the run; restore it, or {RUN_AGAIN}")
    for path in ("merged.json", f"merged/{MODEL_CONFIG}"):
        run.store.delete(path)
    folder = scratch / "merged"
    folder.mkdir()
    merged = Merged(adapter_sha256=result.adapter_sha256, files={})
    for file in merged_files(model, source, result, adapter, folder, tell):
        merged.files[file.name] = File.of(file)
        run.store.write(f"merged/{file.name}", file)
        file.unlink()
    run.store.write("merged.json", merged.to_bytes())
    return merged
