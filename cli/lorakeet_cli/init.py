"""`lorakeet init` writes a manifest for a model and a data set, and checks it."""

import json
import re
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import IO

from lorakeet import FineTuneJob
from lorakeet.base import Json
from lorakeet.manifest import parse_job
from lorakeet.uris import split_uri, without_query
from lorakeet_cli.new_manifest import as_yaml, job_name, new_document, next_steps, relative_uri, require_new, write_new
from lorakeet_cli.paths import with_absolute_paths
from lorakeet_trainer.check import check
from lorakeet_trainer.data.proposal import propose_reading, propose_settings
from lorakeet_trainer.device import gpu_problem, usable_gpus
from lorakeet_trainer.model.inputs import open_inputs
from lorakeet_trainer.process.redaction import printable
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.scoring.proposal import propose_scoring
from lorakeet_trainer.storage.store_errors import misconfiguration_fails

_METHODS = {"dpo": "a chosen and a rejected answer", "kto": "a label that marks each answer as good or bad"}
_COMMENTS = {
    "method": "The rows hold preferences. To build on a supervised adapter, name that in lora.initFrom.",
    "datasets": "`lorakeet preview` shows what is trained. In a cluster, give s3:// or pvc:// for paths.",
    "evaluation": "Held out, for the evaluation loss and the answers in report.html.",
    "scoring": "The adapter and the base answer the held-out rows. A `gate` here would keep a bad adapter back.",
    "training": "A start for this much data. Lower the epochs or the rate if the evaluation loss turns upward.",
    "resources": "In a cluster only: `lorakeet run` uses this machine's GPUs.",
    "output": "Add `merge: true` for a model that needs no adapter.",
}


def init(arguments: Namespace, out: IO[str]) -> int:
    """Runs the command, and returns its exit status."""
    file: Path = arguments.file
    require_new(file)
    folder = file.absolute().parent
    name = arguments.name or job_name(Path(without_query(arguments.data)).name.partition(".")[0])
    dataset: Json = {"uri": _as_uri(arguments.data, folder)}
    spec: Json = {
        "model": {"uri": _as_uri(arguments.model, folder, hub=True)},
        "datasets": [dataset],
        "resources": {"gpus": 1 if usable_gpus() or gpu_problem() else 0},
        "output": {"uri": _as_uri(arguments.output, folder) if arguments.output else f"output/{name}"},
    }
    document = new_document(name, spec)

    def job() -> FineTuneJob:
        return with_absolute_paths(parse_job(document), folder)

    named = {field: column for field in ("prompt", "completion") if (column := getattr(arguments, field))}
    dataset |= {"columns": named} if named else {}
    method, reading = propose_reading(job().spec.datasets[0], job().spec.output, lambda: _sees_images(job()))
    spec |= {"method": method} if method else {}
    spec["datasets"] = [
        {"uri": dataset["uri"]} | reading | ({"images": {"fetch": True}} if arguments.download_images else {})
    ]
    reporter = Reporter()
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
        check(job(), reporter, Path(scratch), write=False)
    data = reporter.report.data
    footprint = reporter.report.footprint
    assert data and footprint
    for section, fields in propose_settings(data.examples, footprint, bool(method)).items():
        spec[section] = spec.get(section, {}) | fields
    proposed = job().spec
    is_scored = "evaluation" in spec and not method  # A method's evaluation has its own accuracy.
    if is_scored and (scoring := propose_scoring(proposed.datasets[0], proposed.output, footprint.most_targets)):
        spec["scoring"] = scoring
    write_new(file, _commented(document))

    print(f"Wrote {file}, for {data.examples:,} examples.", file=out)
    for name in method or ():
        print(
            f"The rows have {_METHODS[name]}, so it trains with {name.upper()}; remove `method` if that is wrong.",
            file=out,
        )
    if "template" in reading and "columns" in reading:
        images, prompt = (
            json.dumps(text, ensure_ascii=False)
            for text in (reading["columns"]["images"], reading["template"]["prompt"])
        )
        said = f"It takes the images from {images}, and asks {prompt}; change `template` there if that is wrong."
        print(printable(said), file=out)
    elif "template" in reading:
        print("It makes the prompt from several columns; change `template` there if that is wrong.", file=out)
    elif (columns := reading.get("columns")) and not named:
        read = " and ".join(
            f"the {field} from {json.dumps(column, ensure_ascii=False)}" for field, column in columns.items()
        )
        print(printable(f"It takes {read}; change `columns` there if that is wrong."), file=out)
    print(*next_steps(file, "preview", "run", "chat"), sep="\n", file=out)
    return 0


@misconfiguration_fails()
def _sees_images(job: FineTuneJob) -> bool:
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
        return not open_inputs(job.spec, Path(scratch)).vocabulary.blindness


def _as_uri(given: str, folder: Path, hub: bool = False) -> str:
    """Returns an argument as a manifest's URI. A path is typed from here, and will be read from `folder`."""
    path = Path(given).expanduser()
    if page := re.fullmatch(r"https://huggingface\.co/((?:datasets/)?[^/]+/[^/?#]+)/?", given):
        return f"hf://{page[1]}"
    if split_uri(given)[0]:
        return given
    if hub and not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
        return f"hf://{given}"
    return str(path) if path.is_absolute() else relative_uri(path, folder)


def _commented(document: Json) -> str:
    """Returns the manifest as YAML, with a comment above each section that the user may want to change."""
    lines = as_yaml({key: value for key, value in document.items() if key != "spec"}) + "spec:\n"
    for section in (name for name in ("model", *_COMMENTS) if name in document["spec"]):
        lines += f"  # {_COMMENTS[section]}\n" if section in _COMMENTS else ""
        lines += as_yaml({"spec": {section: document["spec"][section]}}).removeprefix("spec:\n")
    return lines
