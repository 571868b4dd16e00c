"""This module defines a job's status, and the conditions that each phase implies."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AliasChoices, ConfigDict, Field

from lorakeet.base import Json, Model
from lorakeet.memory import Footprint
from lorakeet.operating import Strategy

Phase = Literal["Checking", "Pending", "Running", "Scoring", "Exporting", "Suspended", "Succeeded", "Failed"]
TrialState = Literal["Pending", "Running", "Stopped", "Diverged", "Finished", "Won"]
Tally = Annotated[int, Field(ge=0, le=2**53)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
CHECKPOINTED = "Checkpointed"
MAX_MESSAGE_LENGTH = 3000
MAX_NOTICE_LENGTH = 1000


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: datetime
    observed_generation: int | None = None


class Notice(Model):
    """A notice is something that the user should know although the job goes on. It becomes a warning Event."""

    reason: str = Field(pattern="^[A-Z][A-Za-z]{0,40}$")
    """The kind of warning."""
    message: str = Field(max_length=MAX_NOTICE_LENGTH)
    """The cause and the fix."""


class DataCounts(Model):
    examples: Tally = 0
    """The number of training examples."""
    tokens: Tally = 0
    """The number of tokens in the training examples."""
    target_tokens: Tally = 0
    """The number of those tokens that count in the loss. It is 0 under GRPO, whose rows are prompts."""
    truncated: Tally = 0
    """Rows that were cut short, evaluation rows included."""
    skipped: Tally = 0
    """Rows that were left out, evaluation rows included."""
    eval_examples: Tally | None = None
    """The number of evaluation examples."""
    images: Tally | None = None
    """The number of different images, those of evaluation rows included."""


class Progress(Model):
    step: Tally
    """Optimizer steps done."""
    total_steps: Tally
    """Optimizer steps planned."""
    percent: Annotated[int, Field(ge=0, le=100)] = 0
    """The share of the steps that is done."""
    epoch: float | None = None
    """Passes over the data so far."""
    loss: float | None = None
    """The last step's loss."""
    eval_loss: float | None = None
    """The last evaluation's loss; at the end, that of the shipped adapter."""
    reward: float | None = None
    """Under GRPO, the mean reward of the last step's answers."""
    reward_accuracy: float | None = None
    """Under DPO and KTO, the share of the last step's rows that the adapter ranks rightly."""
    tokens_per_second: float | None = None
    """The training speed over recent steps. No padding is counted."""
    seconds_remaining: Tally | None = None
    """The training time that is left at the recent speed."""
    updated_at: datetime | None = None
    """When the trainer measured this."""
    summary: str | None = Field(default=None, max_length=64)
    """Steps and percentage, for `kubectl get`."""
    time_left: str | None = Field(default=None, max_length=64)
    """The time that is left as text, for `kubectl get`."""
    loss_curve: str | None = Field(default=None, max_length=400, pattern="^[-+0-9.e ]*$")
    """The loss so far in up to 40 evenly spaced numbers, for `lorakeet watch`."""


class Estimate(Model):
    gpus: int | None = None
    """The GPUs on each node, where `resources.gpuMemory` let the check plan."""
    strategy: Strategy | None = None
    """The strategy that it planned for them."""
    gpu_memory: str | None = None
    """The least memory that each GPU needs. Training uses more where there is more, to go faster."""
    host_memory: str
    """The host memory that each training pod needs."""


class Checkpoint(Model):
    step: int
    """The step that was saved. A later one may exist, since resuming asks the store."""
    uri: str
    """The checkpoint's folder."""


class Adapter(Model):
    uri: str
    """The folder with the PEFT adapter."""
    sha256: Sha256
    """The digest of its `adapter_model.safetensors`."""


class Exported(Model):
    merged: str | None = None
    """The folder with the merged model."""
    gguf: str | None = None
    """The GGUF file."""
    published: list[str] = Field(default=[])
    """The URIs that hold the run. That of a versioned target has the run id in it."""
    digests: dict[str, str] | None = None
    """The digest of each image, by its URI in `published`."""


class Score(Model):
    name: str
    """The grader."""
    value: float
    """The adapter's mean over the rows."""
    low: float
    """The lower end of its 95% interval, from a seeded bootstrap over the rows."""
    high: float
    """The upper end of that interval."""
    base: float
    """The base model's mean."""
    published: float | None = None
    """The mean of the run that was in `latest.json`, where the gate compares with it."""
    rows: Tally
    """The number of rows that were scored."""

    def __str__(self) -> str:
        published = "" if self.published is None else f", published {self.published:.3g}"
        return f"{self.name} {self.value:.3g} ({self.low:.3g} to {self.high:.3g}; base {self.base:.3g}{published})"


class Trial(Model):
    run_id: str
    """The id that a plain run of its values has."""
    values: Json
    """Its value for each setting that the sweep tries."""
    step: Tally
    """The steps that it has been trained for."""
    metric: float | None = None
    """Its last value of `sweep.metric`."""
    state: TrialState
    """Where it is. Halving leaves a trial `Stopped`, with a checkpoint."""


class Ledger(Model):
    """The ledger holds what the operator must remember between passes.

    A request is a recipe, an output and a `requestedAt`. The keys are stored, so a field that is renamed keeps its key,
    and a new field has a default. A later release's keys are kept, for the upgrade that follows a rollback.
    """

    model_config = ConfigDict(extra="allow")

    request: str | None = None
    """A hash of the current request."""
    checked: str | None = None
    """The hash of the last request whose check passed."""
    finished: str | None = None
    """The hash of the last request whose run finished."""
    stored: str | None = None
    """The hash of a run that is known to be committed, although its training pods may still be generating answers."""
    answered: str | None = None
    """The key of the answers that have been generated for the finished run."""
    promoted: str | None = None
    """The hash of the last request that passed the score stage."""
    sweep: str | None = None
    """The id of the sweep's own folder, if the checked request has a sweep."""
    exported: list[str] = Field(default=[])
    """A hash for each export of that request that is done."""
    output_uri: str | None = None
    """The `output.uri` of the checked request."""
    footprint: Footprint | None = None
    """The sizes that the check measured, from which the estimate and the plan are computed."""
    measured_for_gpus: bool = False
    """Whether the footprint is known to hold a GPU's sizes, which `resources.gpuMemory` needs."""
    settled: dict[str, int] = Field(default={})
    """For each stage, how many of its Jobs have ended and been accounted for."""
    crashes: dict[str, int] = Field(default={})
    """For each stage, how many of its endings count against `maxRetries`."""
    attempts_without_progress: int = Field(default=0, alias="setbacks")
    """This many attempts in a row have ended without progress. They set the back-off."""
    start_timeouts: int = 0
    """This many attempts have met `startTimeoutSeconds` since the last progress. They set a back-off of their own."""
    not_before: datetime | None = None
    """When the back-off ends."""
    last_ending: str | None = Field(
        default=None, alias="lastSetback", validation_alias=AliasChoices("lastSetback", "last_setback")
    )
    """This message says why the last attempt ended."""
    running_seconds: int = 0
    """The running time of the pods that have ended."""
    running_since: datetime | None = None
    """When the pods that run now started."""
    gpu_seconds: int = 0
    """The training pods' GPU time before `gpusSince`, over the job's whole life."""
    gpus_held: int = 0
    """The number of GPUs that the training pods hold on their nodes."""
    gpu_pods: int = 0
    """The number of those pods."""
    gpus_since: datetime | None = None
    """Since when they have held that many. `gpuSeconds` has the time before."""
    stated_loss: str | None = None
    """A hash of the last loss of steps that was announced."""
    stated_removals: list[str] | None = None
    """A hash for each unfinished export whose removal of runs was announced."""
    unreadable: bool = False
    """Whether the job is `Failed` only because the operator could not read its spec."""
    notices: list[str] = Field(default=[])
    """The reason and the message's hash of each warning that has been made an Event."""

    @property
    def setbacks(self) -> int:
        """This is the released name of `attempts_without_progress`."""
        return self.attempts_without_progress

    @setbacks.setter
    def setbacks(self, count: int) -> None:
        self.attempts_without_progress = count

    @property
    def last_setback(self) -> str | None:
        """This is the released name of `last_ending`."""
        return self.last_ending

    @last_setback.setter
    def last_setback(self, message: str | None) -> None:
        self.last_ending = message


class Status(Model):
    model_config = ConfigDict(extra="allow")  # A later release's fields outlast a rollback.

    observed_generation: int = -1
    """The generation of the spec that this status describes."""
    last_handled_requested_at: str | None = None
    """The last value of the `lorakeet.dev/requestedAt` annotation that was acted on."""
    phase: Phase | None = None
    """Where the job is."""
    conditions: list[Condition] = Field(default=[])
    """`Ready`, `Reconciling` and `Stalled` for GitOps; `Succeeded` and `Failed` for `kubectl wait`; `Checkpointed`."""
    run_id: str | None = None
    """The run's folder under `output.uri`. Until a sweep has a winner, this is the sweep's own."""
    data: DataCounts | None = None
    """What the check found."""
    estimate: Estimate | None = None
    """The memory that training needs."""
    checkpoint: Checkpoint | None = None
    """The last checkpoint that was reported."""
    progress: Progress | None = None
    """How far training is."""
    scores: list[Score] | None = None
    """What each grader gave the run, whether or not it passed the gate."""
    score_summary: str | None = None
    """The first score as text, for `kubectl get -o wide`."""
    trials: list[Trial] | None = None
    """The sweep's trials."""
    adapter: Adapter | None = None
    """The last adapter that was promoted."""
    exported: Exported | None = None
    """What `output.merge`, `output.gguf` and `output.publish` have made of that adapter."""
    warnings: list[Notice] | None = None
    """The current request's warnings. One with the reason `MoreWarnings` counts those that only a log has."""
    restarts: int = 0
    """How often a stage was started again, for any cause."""
    start_time: datetime | None = None
    """When work on the current request began."""
    completion_time: datetime | None = None
    """When the current request succeeded or failed."""
    ledger: Ledger | None = None
    """The operator's own records, which are not an interface."""

    def enter(self, phase: Phase, reason: str, message: str, now: datetime) -> None:
        """Sets the phase and the conditions that follow from it. A condition's time moves only when its truth does."""
        finished = phase in ("Succeeded", "Failed")
        truths = {
            "Ready": phase == "Succeeded",
            "Reconciling": not finished and phase != "Suspended",
            "Stalled": phase == "Failed",
            "Succeeded": phase == "Succeeded",
            "Failed": phase == "Failed",
        }
        since = {(c.type, c.status == "True"): c.last_transition_time for c in self.conditions}
        self.phase = phase
        if self.progress and not truths["Reconciling"]:
            self.progress = self.progress.model_copy(update={"seconds_remaining": None, "time_left": None})
        self.start_time = self.start_time or now
        self.completion_time = (self.completion_time or now) if finished else None
        self.conditions = [
            Condition(
                type=kind,
                status="True" if true else "False",
                reason=reason,
                # The false conditions do not repeat the message, because `kubectl describe` prints them all.
                message=message[:MAX_MESSAGE_LENGTH] if true or kind == "Ready" else "",
                last_transition_time=since.get((kind, true), now),
                observed_generation=self.observed_generation if self.observed_generation > 0 else None,
            )
            for kind, true in truths.items()
        ] + [condition for condition in self.conditions if condition.type == CHECKPOINTED]

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def warn(self, notice: Notice) -> None:
        """Adds a warning unless it is there already."""
        if notice not in (self.warnings or []):
            self.warnings = [*(self.warnings or []), notice]

    @property
    def ready(self) -> Condition | None:
        """Returns the condition that always carries the current reason and message."""
        return self.condition("Ready")


def utc_now() -> datetime:
    """Returns the time in whole seconds, as Kubernetes keeps it."""
    return datetime.now(UTC).replace(microsecond=0)


def short_duration(seconds: int) -> str:
    """Formats a duration as kubectl prints ages: 45s, 3m20s, 5h12m, 2d3h."""
    for size, unit, part, part_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if seconds >= size:
            return f"{seconds // size}{unit}{seconds % size // part}{part_unit}"
    return f"{seconds}s"
