"""The `merged` format is the base model with the adapter folded in. It is stored once, in the run's `merged/`."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.export.bundle import ADAPTER_CONFIG, MODEL_CARD, MODEL_CONFIG, Bundle
from lorakeet_trainer.export.formats.shards import BASE_FILES, merged_files, write_json
from lorakeet_trainer.storage.run_folder import GENERATION_FILE, RUN_AGAIN, File, Result, RunFolder, Stored
from lorakeet_trainer.storage.source import Source

log = logging.getLogger(__name__)

_RECORD = "merged.json"
_SHADOWING = (ADAPTER_CONFIG, "model.safetensors", "model.safetensors.index.json")


class Merged(Stored):
    """This record is the content of `merged.json`, which commits `merged/`."""

    adapter_sha256: str
    files: dict[str, File]


def merged_patterns(base: Path) -> list[str]:
    """Returns globs for what a merge of this base replaces, apart from the tokenizer's files and the model card."""
    copied = [path.name for pattern in BASE_FILES for path in base.glob(pattern)]
    return [MODEL_CONFIG, "generation_config.json", f"model-{'[0-9]' * 5}.safetensors", *_SHADOWING, *copied]


def merged_bundle(
    model: BaseModelSpec, adapter: Bundle, result: Result, fetched: Path, scratch: Path, tell: Callable[[str], None]
) -> Bundle:
    """Returns the run's merged model, and makes it first unless a whole one is stored.

    `fetched` is a local copy of the adapter's folder.
    """
    run = adapter.run
    folder = scratch / "merged"
    folder.mkdir()
    if stored := _stored(run, result):
        files = dict(stored.files)
        settings = json.loads(run.store.read(f"merged/{MODEL_CONFIG}") or b"")
    else:
        files = _merge(model, run, result, fetched, folder, tell)
        settings = json.loads((folder / MODEL_CONFIG).read_bytes())
    # The tokenizer comes from the adapter alone: the base's files would bring its special tokens back. These files
    # may have changed since the weights were merged, as the stop tokens do.
    small = {name: fetched / name for name in adapter.files if not name.startswith(("adapter_", MODEL_CARD))}
    _set_special_tokens(settings, result, json.loads((fetched / Path(GENERATION_FILE).name).read_bytes()))
    small[MODEL_CONFIG] = write_json(folder / MODEL_CONFIG, settings)
    for name, path in small.items():
        if files.get(name) != (file := File.of(path)):
            run.store.write(f"merged/{name}", path)
            files[name] = file
    if (merged := Merged(adapter_sha256=result.adapter_sha256, files=files)) != stored:
        run.store.write(_RECORD, merged.to_bytes())
    return Bundle(run, "merged", files, MODEL_CONFIG, _SHADOWING)


def _stored(run: RunFolder, result: Result) -> Merged | None:
    """Returns the record of the stored model, if that is whole and was made from this adapter."""
    if not (merged := run.read(_RECORD, Merged)):
        return None
    if damaged := run.damaged({f"merged/{name}": file for name, file in merged.files.items()}):
        log.warning("%s is gone or has changed since it was written, so the model is merged again", damaged[0])
        run.set_aside([name for name in damaged if not name.endswith(".safetensors")])
    return None if damaged or merged.adapter_sha256 != result.adapter_sha256 else merged


def trained_base(model: BaseModelSpec, result: Result, scratch: Path) -> Source:
    """Opens the base model, or raises a Failure if it is no longer the one that the run was trained on."""
    source = Source(model, scratch, commit=result.inputs.get("modelCommit"))
    if source.fingerprint() != result.inputs["model"]:
        raise Failure(Reason.MODEL_NOT_FOUND, f"{model.uri} has changed since the run; restore it, or {RUN_AGAIN}")
    return source


def _merge(
    model: BaseModelSpec, run: RunFolder, result: Result, adapter: Path, folder: Path, tell: Callable[[str], None]
) -> dict[str, File]:
    """Stores and returns the files that come from the base. The configuration stays in `folder`, to be stored last."""
    source = trained_base(model, result, folder.parent / "model")
    for path in (_RECORD, f"merged/{MODEL_CONFIG}"):
        run.store.delete(path)
    files = {}
    for file in merged_files(model, source, result, adapter, folder, tell):
        if file.name != MODEL_CONFIG:
            files[file.name] = File.of(file)
            run.store.write(f"merged/{file.name}", file)
            file.unlink()
    return files


def _set_special_tokens(settings: Json, result: Result, generation: Json) -> None:
    """Puts the ids of the job's `eosToken` and `padToken` in a model's configuration, which some servers read alone."""
    changes = result.spec["tokenizer"]
    text = settings.get("text_config", settings)
    for part in (settings, text):
        if changes.get("padToken") and (part is text or "pad_token_id" in part):
            part["pad_token_id"] = generation["pad_token_id"]
        if changes.get("eosToken") and (part is text or "eos_token_id" in part):
            stops = generation["eos_token_id"]
            eos = stops[0] if isinstance(stops, list) else stops
            stated = part.get("eos_token_id")
            part["eos_token_id"] = list(dict.fromkeys([eos, *stated])) if isinstance(stated, list) else eos
