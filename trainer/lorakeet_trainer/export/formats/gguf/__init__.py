"""The `gguf` format is the merged model in one file, with a Modelfile. It is stored once, in the run's `gguf/`."""

import json
import logging
import shutil
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import torch

from lorakeet.base import digest
from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.output import Quantization, gguf_name
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.export.bundle import MODEL_CARD, MODELFILE, Bundle
from lorakeet_trainer.export.formats.fold import Changes
from lorakeet_trainer.export.formats.gguf.architecture import architecture_of
from lorakeet_trainer.export.formats.gguf.card import card
from lorakeet_trainer.export.formats.gguf.layout import Place, layout_of
from lorakeet_trainer.export.formats.gguf.ollama_engine import warn_of_ollamas_engine
from lorakeet_trainer.export.formats.gguf.tokenizer import Usage, describe_tokenizer
from lorakeet_trainer.export.formats.gguf.writer import write_file
from lorakeet_trainer.export.formats.merged import trained_base
from lorakeet_trainer.export.formats.tensors import MergedTensors
from lorakeet_trainer.model.config import load_config
from lorakeet_trainer.model.init_from import EarlierAdapter
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.skeleton import build_skeleton, head_of, name_of
from lorakeet_trainer.model.targets import select
from lorakeet_trainer.model.weights.prequantized import prequantization_of
from lorakeet_trainer.storage.run_folder import GENERATION_FILE, File, Result, RunFolder, Stored
from lorakeet_trainer.storage.source import Source
from lorakeet_trainer.storage.store import room_in

log = logging.getLogger(__name__)

_RECORD = "gguf.json"


class GgufRecord(Stored):
    """This record is the content of `gguf.json`, which commits `gguf/`."""

    adapter_digest: str
    """This covers the adapter's weights and settings, the tokenizer's files and the stop tokens."""
    quantization: Quantization
    files: dict[str, File]


def gguf_patterns(job_name: str) -> list[str]:
    """Returns the names of the files that are published, apart from the model card."""
    return [f"{job_name}.gguf", MODELFILE]


def check_gguf(spec: Spec, inputs: Inputs, notify: Callable[[str, str], None], scratch: Path) -> None:
    """Raises a Failure now, before any training, if a GGUF file could not carry this job's model."""
    if inputs.has_images:
        cause = "a GGUF file from Lorakeet has no vision tower, so it could not see the images that this job trains on"
        raise Failure(Reason.INVALID_SPEC, f"{cause}; remove the GGUF from `output`, and serve the merged model")
    architecture = architecture_of(inputs.skeleton, notify)
    vocabulary = inputs.vocabulary
    unties = not architecture.family.has_own_head and _adapts_an_end(spec, inputs, scratch / "gguf-earlier")
    layout_of(inputs.skeleton, architecture, vocabulary.size, unties)
    inputs.save_tokenizer({}, folder := scratch / "gguf-tokenizer")
    usage = Usage(vocabulary.size, vocabulary.stop_ids(), spec.tokenizer.add_tokens, spec.datasets[0], None)
    describe_tokenizer(folder, usage, notify)
    warn_of_ollamas_engine(architecture, usage.added, notify)


def _adapts_an_end(spec: Spec, inputs: Inputs, scratch: Path) -> bool:
    """Says whether the embeddings or the head get an adapter."""
    skeleton = inputs.skeleton
    if spec.lora.init_from:
        selection = EarlierAdapter(spec.lora, inputs, scratch).selection()
    else:
        selection = select(skeleton, spec.lora, inputs.trace)
    ends = skeleton.get_input_embeddings(), head_of(skeleton)
    return any(name_of(skeleton, end) in selection.adapted for end in ends)


def gguf_bundle(
    model: BaseModelSpec,
    quantization: Quantization,
    adapter: Bundle,
    result: Result,
    fetched: Path,
    scratch: Path,
    tell: Callable[[str], None],
    notify: Callable[[str, str], None],
) -> Bundle:
    """Returns the run's GGUF file and Modelfile, and makes them first unless whole ones are stored.

    `fetched` is a local copy of the adapter's folder.
    """
    run = adapter.run
    made_from = digest({name: file.sha256 for name, file in adapter.served_files.items()})
    record = _stored(run)
    if not record or (record.adapter_digest, record.quantization) != (made_from, quantization):
        source = trained_base(model, result, scratch / "model")
        folder = scratch / "gguf"
        folder.mkdir()
        with room_in(scratch):
            paths = _write(model, quantization, source, result, fetched, folder, tell, notify)
        tell("storing the GGUF file")
        for path in (_RECORD, f"gguf/{MODELFILE}"):
            run.store.delete(path)
        for file in paths:
            run.store.write(f"gguf/{file.name}", file)
        files = {file.name: File.of(file) for file in paths}
        record = GgufRecord(adapter_digest=made_from, quantization=quantization, files=files)
        run.store.write(_RECORD, record.to_bytes())
        shutil.rmtree(folder)
    return Bundle(run, "gguf", record.files, MODELFILE)


def _stored(run: RunFolder) -> GgufRecord | None:
    """Returns the record of the stored files, if they are whole."""
    record = run.read(_RECORD, GgufRecord)
    if record and (damaged := run.damaged({f"gguf/{name}": file for name, file in record.files.items()})):
        log.warning("%s is gone or has changed since it was written, so the GGUF file is written again", damaged[0])
        run.set_aside([name for name in damaged if not name.endswith(".gguf")])
        return None
    return record


def _write(
    model: BaseModelSpec,
    quantization: Quantization,
    source: Source,
    result: Result,
    adapter: Path,
    folder: Path,
    tell: Callable[[str], None],
    notify: Callable[[str, str], None],
) -> list[Path]:
    """Writes the files to `folder`, and returns them with the Modelfile last. Any refusal comes before the weights."""
    skeleton = build_skeleton(load_config(source.folder, model), model)
    architecture = architecture_of(skeleton, notify)
    changes = Changes(adapter, skeleton, result.training.embedding_rows)
    rows = max(result.training.embedding_rows or 0, skeleton.get_input_embeddings().num_embeddings)
    layout = layout_of(skeleton, architecture, rows, changes.unties)
    usage = _usage(result, adapter, rows)
    metadata, settings = describe_tokenizer(adapter, usage, notify)
    warn_of_ollamas_engine(architecture, usage.added, notify)

    path = folder / gguf_name(result.run_id)
    kind = architecture.family.architecture
    general = {"general.type": "model", "general.basename": path.stem, "general.version": result.run_id}
    metadata = general | architecture.metadata | {f"{kind}.vocab_size": rows} | metadata
    rope = [(Place(name, tuple(tensor.shape)), [tensor]) for name, tensor in architecture.rope_tensors.items()]
    base = MergedTensors(source, skeleton, changes, prequantization_of(source.folder, model), torch.float32)
    heights = {name: place.height for name, place in layout.items()}
    merged = base.read_in_slices(heights, lambda activity: tell(f"{activity} into the GGUF file"))
    tensors = chain(rope, ((layout[name], slices) for name, slices in merged))
    write_file(path, kind, metadata, quantization, [*(place for place, _ in rope), *layout.values()], tensors)

    (folder / MODEL_CARD).write_text(card(result, source, quantization), encoding="utf-8")
    (folder / MODELFILE).write_text(f"FROM ./{path.name}\n{settings}", encoding="utf-8")
    return [path, folder / MODEL_CARD, folder / MODELFILE]


def _usage(result: Result, adapter: Path, rows: int) -> Usage:
    stops = json.loads((adapter / Path(GENERATION_FILE).name).read_bytes())["eos_token_id"]
    added = result.spec["tokenizer"].get("addTokens") or []
    dataset = Dataset.model_validate(result.spec["datasets"][0])
    return Usage(rows, stops if isinstance(stops, list) else [stops], added, dataset, result.training.row_kind)
