"""What the operator and a stage's pod tell each other.

Pods have no access to the API server. They get their task in an environment variable, log their state on a timer, and
leave their outcome in the termination message. A pod may run a model's own code, so the operator takes only numbers,
digests and bounded text from it, never a name or a URI.
"""

import json
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import ConfigDict, Field, ValidationError, model_validator

from lorakeet.base import Json, Model, as_quantity
from lorakeet.errors import Reason
from lorakeet.job import FineTuneJob, Spec
from lorakeet.memory import Footprint
from lorakeet.output import MAX_TARGETS, Output, gguf_name
from lorakeet.scoring import MAX_GRADERS
from lorakeet.sizing import can_run, estimate, planned_layout
from lorakeet.status import (
    Adapter,
    Checkpoint,
    DataCounts,
    Estimate,
    Exported,
    Notice,
    Progress,
    Score,
    Sha256,
    Status,
    Tally,
    Trial,
    TrialState,
)
from lorakeet.sweep import MAX_TRIALS
from lorakeet.uris import join_uri

Stage = Literal["check", "train", "score", "export"]
TASK_VARIABLE = "LORAKEET_TASK"
REPORT_PREFIX = "lorakeet-report: "
LOG_TAIL_LINES = 500  # The operator reads no more of a log, so a pod repeats its report within so many lines.
TERMINATION_MESSAGE_BYTES = 4096  # The kubelet keeps no more.
MAX_NOTICES = 8  # An older operator refuses a report with more under `notices`, so the rest go under `moreNotices`.
MAX_SAVE_ERROR_LENGTH = 400
_MOST_LISTED = 200
_MOST_LISTED_FOR_A_REASON = 20
_MOST_REMOVED = 100
EXIT_INTERRUPTED = 75  # The stage stopped on request, with everything saved.
EXIT_PEER_LOST = 76  # Another rank went away, and its own exit says why.

RunHash = Annotated[str, Field(pattern="^[0-9a-f]{8}$")]
ImageDigest = Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]


def run_id(name: str, run_hash: str) -> str:
    return f"{name}-{run_hash}"


def estimate_for(spec: Spec, footprint: Footprint) -> Estimate:
    """Returns the status's estimate for any spec. A job that cannot fit gets no GPU count and no strategy."""
    gpu, host = estimate(spec, footprint)
    found = Estimate(gpu_memory=as_quantity(gpu) if gpu else None, host_memory=as_quantity(host))
    if spec.resources.uses_gpus and spec.resources.gpu_memory and can_run(layout := planned_layout(spec, footprint)):
        found.gpus = layout.hardware.devices
        found.strategy = layout.strategy
    return found


def exports_of(output: Output, run: str, digests: dict[str, str] | None = None) -> Exported | None:
    """Returns what a finished export stage has made, or None where the spec asks for nothing."""
    published = [target.uri_for(run) for target in output.publish]
    exported = Exported(
        merged=join_uri(output.uri, run, "merged") if output.merges else None,
        gguf=join_uri(output.uri, run, "gguf", gguf_name(run)) if output.gguf_quantization else None,
        published=published,
        digests={uri: digest for uri, digest in (digests or {}).items() if uri in published} or None,
    )
    return exported if exported != Exported() else None


def success_message(status: Status) -> str:
    assert status.adapter
    exported = status.exported or Exported()
    merged = f", and the merged model at {exported.merged}" if exported.merged else ""
    gguf = f", and the GGUF file at {exported.gguf}" if exported.gguf else ""
    digests = exported.digests or {}
    places = [f"{uri}@{digests[uri]}" if uri in digests else uri for uri in exported.published]
    published = f". Published to {', '.join(places)}" if places else ""
    scores = f". It scores {', '.join(map(str, status.scores))}" if status.scores else ""
    return f"The adapter is at {status.adapter.uri}{merged}{gguf}{published}{scores}"


class Task(Model):
    model_config = ConfigDict(hide_input_in_errors=True)  # A URI in it may be presigned.

    job: FineTuneJob
    run_id: str | None = None


def more_warnings(count: int, log: str) -> list[Notice]:
    """Returns the warning that stands for those that only a log has, if there are any."""
    message = f"{count:,} more {'warning is' if count == 1 else 'warnings are'} in {log}"
    return [Notice(reason="MoreWarnings", message=message)] if count else []


class Saved(Model):
    step: Tally
    attempt: Tally

    @property
    def folder(self) -> str:
        return f"checkpoints/step-{self.step}-{self.attempt}"


class TrialReport(NamedTuple):
    """This and `ScoreReport` are written without keys, so that the largest sweep fits in a termination message."""

    run_hash: RunHash
    step: Tally
    metric: float | None
    state: Literal["P", "R", "S", "D", "F", "W"]
    """This is the first letter of a `TrialState`."""

    def named(self, job: str, values: Json) -> Trial:
        state = next(state for state in get_args(TrialState) if state[0] == self.state)
        return Trial(run_id=run_id(job, self.run_hash), values=values, step=self.step, metric=self.metric, state=state)


class ScoreReport(NamedTuple):
    value: float
    low: float
    high: float
    base: float
    published: float | None
    rows: Tally

    @classmethod
    def of(cls, score: Score) -> Self:
        figures = (getattr(score, name) for name in cls._fields)
        return cls._make(float(f"{one:.8g}") if isinstance(one, float) else one for one in figures)


class Report(Model):
    """A stage's whole state. The last one is its outcome."""

    activity: str | None = Field(default=None, max_length=200)
    notices: list[Notice] = Field(default=[], max_length=_MOST_LISTED)
    unlisted: Tally = 0
    """This many warnings are in the log and not in `notices`."""
    run_hash: RunHash | None = None
    data: DataCounts | None = None
    footprint: Footprint | None = None
    measured_for_gpus: bool | None = None
    """This says which sizes the footprint holds. An older check leaves it out."""
    checkpoint: Saved | None = None
    save_error: str | None = Field(default=None, max_length=MAX_SAVE_ERROR_LENGTH)
    """This says why the store cannot be written. It stays until a checkpoint has been saved again."""
    progress: Progress | None = None
    adapter_sha256: Sha256 | None = None
    """This is set once the run is promoted."""
    stored: bool | None = None
    """This says that training is over and safe, in a job that has a score stage."""
    answered: RunHash | None = None
    """This is the spec's `answers_key`, once all that the score stage needs has been generated."""
    scores: list[ScoreReport] | None = Field(default=None, max_length=MAX_GRADERS)
    """These are in the order of the spec's graders, as `trials` is in that of its combinations."""
    trials: list[TrialReport] | None = Field(default=None, max_length=MAX_TRIALS)
    exported: bool | None = None
    digests: list[ImageDigest] | None = Field(default=None, max_length=MAX_TARGETS)
    """These are in the order of the images under `output.publish`."""
    removed: list[RunHash] | None = Field(default=None, max_length=_MOST_REMOVED)
    removed_count: Tally | None = None
    """This many runs have been removed, of which `removed` has the first."""
    failure: Reason | None = None
    message: str | None = Field(default=None, max_length=TERMINATION_MESSAGE_BYTES)

    @model_validator(mode="before")
    @classmethod
    def _join_notices(cls, data: Any) -> Any:
        match data:
            case {"notices": list(first), "moreNotices": list(more)}:
                return data | {"notices": first + more}
        return data

    def warn(self, notice: Notice) -> None:
        """Lists a new warning, or counts it if there are too many. A flood of one reason leaves room for the others."""
        if notice in self.notices:
            return
        alike = sum(listed.reason == notice.reason for listed in self.notices)
        if alike < _MOST_LISTED_FOR_A_REASON and len(self.notices) < _MOST_LISTED:
            self.notices.append(notice)
        else:
            self.unlisted += 1

    def warnings(self, log: str) -> list[Notice]:
        """Returns the listed warnings, and one that says how many more the named log has."""
        return self.notices + more_warnings(self.unlisted, log)

    def count_removed(self, run: str) -> None:
        self.removed = [*(self.removed or []), run.rpartition("-")[2]][:_MOST_REMOVED]
        self.removed_count = (self.removed_count or 0) + 1

    def digests_by_uri(self, output: Output, run: str) -> dict[str, str]:
        images = [target.uri_for(run) for target in output.publish if target.is_image]
        return dict(zip(images, self.digests or [], strict=False))

    def record(self, status: Status, name: str, output_uri: str) -> None:
        """Copies what this report knows into the status. URIs are built from the spec, never taken from the pod."""
        if self.run_hash:
            status.run_id = run_id(name, self.run_hash)
        status.data = self.data or status.data
        status.progress = self.progress or status.progress
        folder = join_uri(output_uri, status.run_id or "")
        if self.checkpoint:
            # A sweep's step is a sum over its trials, each of which has checkpoints of its own.
            uri = folder if self.trials else join_uri(folder, self.checkpoint.folder)
            status.checkpoint = Checkpoint(step=self.checkpoint.step, uri=uri)
        if self.stored:
            status.checkpoint = None
        if self.adapter_sha256:
            adapter = Adapter(uri=join_uri(folder, "adapter"), sha256=self.adapter_sha256)
            status.exported = status.exported if adapter == status.adapter else None
            status.adapter = adapter
            status.checkpoint = None

    def record_scores(self, status: Status, job: FineTuneJob) -> None:
        """Copies the scores and the trials into the status, with the names and values of the job that they are of."""
        spec = job.spec
        if self.scores and spec.scoring:
            graded = zip(spec.scoring.graders, self.scores, strict=False)
            status.scores = [Score(name=grader.name, **figures._asdict()) for grader, figures in graded]
            status.score_summary = str(status.scores[0]) if status.scores else None
        if self.trials and spec.sweep:
            status.trials = [
                trial.named(job.metadata.name, values)
                for values, trial in zip(spec.sweep.trials(), self.trials, strict=False)
            ]

    def to_json(self) -> str:
        fields = self.dump()
        if more := fields["notices"][MAX_NOTICES:]:
            fields |= {"notices": fields["notices"][:MAX_NOTICES], "moreNotices": more}
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))

    def to_termination_message(self) -> str:
        """Returns the report cut to fit, as the kubelet would drop a long message's start.

        A warning ends with its fix, so one that does not fit is counted and not shortened.
        """
        report = self.model_copy(update={"notices": [], "unlisted": self.unlisted + len(self.notices)})
        if report.trials and report.progress and not report._fits():
            report.activity = None
            report.progress = report.progress.model_copy(update={"loss_curve": None})
        while not report._fits():
            assert report.message
            report.message = report.message[: len(report.message) * 3 // 4 - 3] + "..."
        for notice in _reasons_in_turn(self.notices):
            fuller = report.model_copy(update={"notices": [*report.notices, notice], "unlisted": report.unlisted - 1})
            report = fuller if fuller._fits() else report
        return report.to_json()

    def _fits(self) -> bool:
        return len(self.to_json().encode()) <= TERMINATION_MESSAGE_BYTES

    @classmethod
    def parse(cls, text: str) -> Self | None:
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            return None

    @classmethod
    def last_in(cls, log: str) -> Self | None:
        for line in reversed(log.split("\n")):
            if line.startswith(REPORT_PREFIX) and (report := cls.parse(line.removeprefix(REPORT_PREFIX))):
                return report
        return None


def _reasons_in_turn(notices: list[Notice]) -> list[Notice]:
    """Returns each reason's first warning, then each one's second, and so on."""
    seen: Counter[str] = Counter()

    def turn(notice: Notice) -> int:
        seen[notice.reason] += 1
        return seen[notice.reason]

    return sorted(notices, key=turn)
