"""A run's folder: the check's plan, the writers' claims, and the result.

A small JSON file, written last, commits each thing. Nothing without one is read.
"""

import json
import logging
import os
import tempfile
import uuid
from datetime import datetime, timedelta
from pathlib import Path
from typing import ClassVar, Self, TypeVar

from pydantic import Field, ValidationError, field_serializer

from lorakeet.base import Json, Model
from lorakeet.errors import Failure, Reason
from lorakeet.job import RECIPE_FIELDS
from lorakeet.status import DataCounts, Notice, Progress
from lorakeet.uris import SecretRef, join_uri
from lorakeet_trainer.storage.store import (
    SHORT_PATIENCE,
    Store,
    StoreUnavailable,
    file_digest,
    local_path,
    stream_digest,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WITH_IMAGES = 2  # A plan with images has this format, since an older trainer would train on its tokens alone.
ADAPTER_FILE = "adapter/adapter_model.safetensors"
GENERATION_FILE = "adapter/generation_config.json"
LATEST = "latest.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
REUSED = "reused.json"
PLAN = "tokens/plan.json"
RUN_AGAIN = "run the job again (in a cluster: set the annotation lorakeet.dev/requestedAt to a new value)"
MODEL_CARD = "adapter/README.md"


class Superseded(Exception):
    """A later attempt has claimed the run, so this one must write nothing more."""


class Stored(Model):
    format_version: int = FORMAT_VERSION
    newest_format: ClassVar[int] = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return json.dumps(self.dump(), indent=2, ensure_ascii=False).encode() + b"\n"

    @classmethod
    def parse(cls, content: bytes | None, uri: str) -> Self | None:
        """Reads a stored file. Returns None for one that is absent or damaged."""
        if content is None:
            return None
        try:
            if (version := Stored.model_validate_json(content).format_version) > cls.newest_format:
                raise Failure(
                    Reason.INVALID_SPEC, f"{uri} has format {version}, from a newer Lorakeet; upgrade this one"
                )
            return cls.model_validate_json(content)
        except ValidationError:
            log.warning("%s is damaged, and is ignored", uri)
            return None


class File(Model):
    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> "File":
        return cls(sha256=file_digest(path), size=path.stat().st_size)


class Selection(Model):
    """The layers of a model that a run adapts and quantizes, by their names."""

    adapted: list[str]
    """The linear layers and embeddings that get an adapter."""
    experts: list[str] = Field(default=[])
    """The fused tensors of routed experts that get one."""
    doubled: bool = False
    """Whether the experts' `gate_up_proj` has twice the rank and alpha, as peft gives it when it joins the two."""
    dense: list[str] = Field(default=[])
    """The modules that `model.quantization` passes over, in a run that the first release began."""


class ImageSizes(Model):
    """What the memory plan needs to know of a run's images."""

    stored: int
    """The bytes of their files."""
    tokens: int
    """Their tokens, with each image counted once."""
    share: float
    """The largest share that they have of a sequence's tokens."""
    repeats: bool
    """Whether any image is in several sequences."""
    most_values: int
    """The numbers in the pixels that the processor makes of the largest."""
    values_per_token: int
    """The most of those numbers that an image has for each of its tokens."""


class Plan(Stored):
    """The content of `tokens/plan.json`, which is what the check settled."""

    newest_format = WITH_IMAGES
    contents: Json
    model_commit: str | None = None
    init_from_commit: str | None = None
    data: DataCounts
    longest_tokens: int
    largest_step_tokens: int = 0
    """The tokens in a step of the longest examples. This and `most_targets` are 0 where an older check wrote it."""
    most_targets: int = 0
    trainable_parameters: int
    trained_rows: dict[int, list[int]]
    stop_ids: list[int]
    row_kind: str | None = None
    """The form of the first row, so that `lorakeet chat` can ask in the same form."""
    notices: list[Notice] = Field(default=[])
    """The check's warnings, for the report."""
    selection: Selection | None = None
    """This is None where the first release's check wrote the plan."""
    traced: bool = False
    """Whether the check has found that a gradient can reach each adapter."""
    model_uris: list[str] = Field(default=[])
    """The base and the adapter that training will read, which `output.keepRuns` must not remove."""
    images: ImageSizes | None = None


class Reused(Stored):
    """The content of `reused.json`, which says when a job last went back to this finished run, to score it."""

    at: datetime


class TrainingRecord(Model):
    """How a finished run was trained, and what loading its adapter needs."""

    dtype: str
    strategy: str
    ranks: int
    device: str
    best_step: int | None = None
    model_class: str
    embedding_rows: int | None = None
    """The size of the vocabulary, where rows of the embeddings were trained."""
    row_kind: str | None = None
    stored_quantization: str | None = None
    """The format of the base model's files, if they are quantized."""
    plain_base: str | None = None
    """What peft needs in place of those files: the `expanded` model, or the 16-bit `original` if they do not load."""
    config_changes: Json | None = None
    """What `model.configOverrides` comes to, as arguments of `from_pretrained`."""


class SampleAnswer(Model):
    prompt: str
    expected: str
    before: str
    after: str
    thumbnails: list[str] | None = None
    """The prompt's images, as data URLs."""


class Rollout(Model):
    """The best and the worst of the answers that a step of GRPO sampled for one prompt."""

    step: int
    prompt: str
    best: str
    best_reward: float
    worst: str
    worst_reward: float
    thumbnails: list[str] | None = None


class Result(Stored):
    """The content of `run.json`, which commits a finished run."""

    run_id: str
    attempt: int
    finished_at: datetime
    spec: Json
    inputs: Json
    versions: dict[str, str]
    training: TrainingRecord
    data: DataCounts
    progress: Progress
    files: dict[str, File]
    notices: list[Notice] = Field(default=[])
    samples: list[SampleAnswer] = Field(default=[])
    rollouts: list[Rollout] | None = None
    """These three are kept so that the report can be written again, with scores."""

    @field_serializer("training")
    def _with_every_key(self, training: TrainingRecord) -> Json:
        """Writes null for what is unset, as scripts that read the file expect."""
        return training.model_dump(by_alias=True)

    @property
    def recipe(self) -> Json:
        return {name: section for name, section in self.spec.items() if name in RECIPE_FIELDS}

    @property
    def adapter_sha256(self) -> str:
        return self.files[ADAPTER_FILE].sha256

    @property
    def adapter_files(self) -> dict[str, File]:
        """Returns the files of `adapter/` that must stay as they were written. People edit the model card."""
        return {name: file for name, file in self.files.items() if name.startswith("adapter/") and name != MODEL_CARD}


S = TypeVar("S", bound=Stored)


def stored_digest(store: Store, path: str) -> str:
    return stream_digest(store.chunks(path))


def check_output(uri: str, secret: SecretRef | None, write: bool) -> str | None:
    """Raises a Failure if a folder cannot be written. Returns a warning if it cannot keep two writers apart."""
    store = Store(uri, Reason.OUTPUT_NOT_WRITABLE, secret=secret)
    if write:
        if _replaces_on_create(store):
            return (
                f"the store of {uri} ignores conditional writes (If-None-Match), so trainers that overlap, as after "
                "the loss of a node, could mix their checkpoints and results; upgrade the store, or use another"
            )
    elif path := local_path(uri):
        nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise Failure(
                Reason.OUTPUT_NOT_WRITABLE, f"cannot write to {uri}: {nearest} is not a folder that you may write to"
            )
    else:
        store.list(".lorakeet-probe")
    return None


def _replaces_on_create(store: Store) -> bool:
    """Creates a file twice and deletes it. Returns whether the store took the second write too."""
    probe = f".lorakeet-probe-{uuid.uuid4().hex}"
    store.create(probe, b"")
    try:
        replaced = store.create(probe, b"")
    except (Failure, StoreUnavailable):  # A store may refuse the second write in words of its own.
        replaced = False
    store.delete(probe)
    return replaced


class RunFolder:
    def __init__(
        self, output_uri: str, run_id: str, patience: timedelta = SHORT_PATIENCE, secret: SecretRef | None = None
    ) -> None:
        self.run_id = run_id
        self.attempt = 0
        self._settings = patience, secret
        self._output = Store(output_uri, Reason.OUTPUT_NOT_WRITABLE, patience, secret)
        self.store = Store(join_uri(output_uri, run_id), Reason.OUTPUT_NOT_WRITABLE, patience, secret)

    def sibling(self, run_id: str) -> "RunFolder":
        """Returns another run of the same output."""
        return RunFolder(self._output.uri, run_id, *self._settings)

    def read(self, path: str, kind: type[S]) -> S | None:
        return kind.parse(self.store.read(path), join_uri(self.store.uri, path))

    def store_plan(self, plan: Plan, token_files: list[Path]) -> None:
        for path in token_files:
            self.store.write(f"tokens/{path.name}", path)
        self.store.write(PLAN, plan.to_bytes())

    def plan(self) -> Plan:
        if not (plan := self.read(PLAN, Plan)):
            raise self._tokens_lost()
        return plan

    def fetch_tokens(self, plan: Plan, scratch: Path) -> None:
        for name, expected in plan.contents["tokens"].items():
            path = f"tokens/{name}"
            if not self.store.exists(path) or file_digest(self.store.fetch(path, scratch)) != expected:
                raise self._tokens_lost()

    def _tokens_lost(self) -> Failure:
        return Failure(Reason.INVALID_DATASET, f"the tokens under {self.store.uri} are gone or damaged; {RUN_AGAIN}")

    def claim(self) -> None:
        """Takes the next attempt's number. Earlier writers see it before their next commit, and stop."""
        taken = [int(entry.path) for entry in self.store.list("attempts") if entry.path.isdigit()]
        self.attempt = max(taken, default=0) + 1
        while not self.store.create(f"attempts/{self.attempt}", b""):
            self.attempt += 1

    def ensure_claim(self) -> None:
        if self.store.exists(f"attempts/{self.attempt + 1}"):
            raise Superseded(f"another trainer has taken over {self.store.uri}")

    def result(self) -> Result | None:
        """Returns the finished run's record, if its adapter is all there and as it was written."""
        result = self.read("run.json", Result)
        return result if result and not self.damaged(result.adapter_files) else None

    def damaged(self, files: dict[str, File]) -> list[str]:
        """Returns those of the run's files that are gone, or have another digest. It reads each one whole."""
        return [
            name
            for name, file in files.items()
            if not self.store.exists(name) or stored_digest(self.store, name) != file.sha256
        ]

    def set_aside(self, names: list[str]) -> str:
        """Copies the files that exist to a new folder under `replaced/`, and returns that folder's URI."""
        taken = (entry.path.partition("/")[0] for entry in self.store.list("replaced"))
        folder = f"replaced/{max((int(number) for number in taken if number.isdigit()), default=0) + 1}"
        for name in filter(self.store.exists, names):
            with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
                self.store.write(f"{folder}/{name}", self.store.fetch(name, Path(scratch)))
        return join_uri(self.store.uri, folder)

    def set_result_aside(self) -> str:
        """Copies all that training the run again would replace, and returns the copy's URI."""
        adapter = [f"adapter/{entry.path}" for entry in self.store.list("adapter")]
        return self.set_aside([*adapter, METRICS, REPORT, "run.json"])

    def reopen(self) -> str:
        """Makes a finished run an unfinished one, which is not promoted. Returns the URI of a copy of its result."""
        copy = self.set_result_aside()
        if self.promoted() == self.run_id:
            self._output.delete(LATEST)
        self.store.delete("attempts/winner.json")
        self.store.delete("run.json")
        return copy

    def amend(self, result: Result, name: str, path: Path) -> None:
        """Replaces one file of a finished run, and enters it in the run's record."""
        self.store.write(name, path)
        result.files[name] = File.of(path)
        for record in ("attempts/winner.json", "run.json"):
            self.store.write(record, result.to_bytes())

    def fetch_adapter(self, scratch: Path) -> Path:
        for entry in self.store.list("adapter"):
            self.store.fetch(f"adapter/{entry.path}", scratch)
        return (self.store.local or scratch) / "adapter"

    def commit_result(self, result: Result, local: Path) -> Result:
        """Stores a finished run's files from a local folder, and returns the record of the attempt that won.

        Two writers may both get here, and `adapter/` is shared. So each uploads to a folder of its own, one wins a
        create-only put, and only the winner's bytes are ever written to `adapter/`.
        """
        self.ensure_claim()
        for name in result.files:
            self.store.write(f"staged/{self.attempt}/{name}", local / name)
        self.store.create("attempts/winner.json", result.to_bytes())
        if not (winner := self.complete_result(local)):
            raise Superseded(f"another trainer is finishing {self.store.uri}")
        return winner

    def complete_result(self, scratch: Path) -> Result | None:
        """Finishes the commit of whichever attempt won, if one has. Any writer may do so, any number of times."""
        if not (result := self.result()):
            if not (result := self.read("attempts/winner.json", Result)):
                return None
            for name, file in result.files.items():
                staged = f"staged/{result.attempt}/{name}"
                if result.attempt == self.attempt:
                    self.store.write(name, scratch / name)
                elif self.store.exists(staged) and File.of(path := self.store.fetch(staged, scratch)) == file:
                    self.store.write(name, path)
                elif not self.result():  # The result was damaged, or deleted by hand.
                    self.store.delete("attempts/winner.json")
                    return None
            self.store.write("run.json", result.to_bytes())
        self.remove_working_files()
        return result

    def remove_working_files(self) -> None:
        """Removes what a committed run no longer needs."""
        for working in ("staged", "checkpoints", "tokens"):
            self.store.delete_folder(working)

    def promoted(self) -> str | None:
        """Returns the run that `latest.json` names, or raises a Failure if that file is somebody else's."""
        if not (content := self._output.read(LATEST)):
            return None
        try:
            return json.loads(content)["runId"]
        except (ValueError, LookupError, TypeError):
            problem = f"{join_uri(self._output.uri, LATEST)} is not Lorakeet's, and a run would replace it"
            raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; move it away, or change output.uri") from None

    def check_promotable(self) -> None:
        """Raises a Failure if promoting the run would replace a file that Lorakeet did not write."""
        self.promoted()

    def promote(self, result: Result) -> None:
        """Makes a committed run the one that `latest.json` names."""
        self.check_promotable()
        latest = {
            "formatVersion": FORMAT_VERSION,
            "runId": self.run_id,
            "adapter": {"uri": join_uri(self.store.uri, "adapter"), "sha256": result.adapter_sha256},
        }
        self._output.write(LATEST, json.dumps(latest, indent=2).encode() + b"\n")
