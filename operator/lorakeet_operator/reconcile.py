"""This module decides, from what is in the cluster now, what to do and what the status should say. It is pure."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pydantic import ValidationError

from lorakeet.base import Json, digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import REQUESTED_AT
from lorakeet.manifest import parse_job
from lorakeet.reports import Report, Stage, estimate_for, exports_of, more_warnings, success_message
from lorakeet.status import Ledger, Notice, Phase, Status
from lorakeet_operator import attempt, manifests, mounts, reasons, usage, waiting
from lorakeet_operator.children import Children
from lorakeet_operator.defaults import with_defaults
from lorakeet_operator.names import KEY_ANNOTATION, STEP_ANNOTATION, SUBJECT_ANNOTATION
from lorakeet_operator.owner import Owner
from lorakeet_operator.policies import cleanup, deadline, retry
from lorakeet_operator.settings import Settings
from lorakeet_operator.stages import STAGES

_MAX_ANNOUNCED_NOTICES = 64


@dataclass(frozen=True)
class Observed:
    """This class holds all that a pass knows of the cluster."""

    resource: Json
    jobs: list[Json]
    pods: list[Json]
    now: datetime
    reports: dict[str, Report] = field(default_factory=dict)
    """Each Job's newest report is kept under the Job's uid."""
    warnings: dict[str, Json] = field(default_factory=dict)
    """Each object's newest warning Event is kept under the object's uid."""
    refusal: tuple[int, str] | None = None
    """The API server gave this code and message when it refused to create this pass's Job."""


@dataclass(frozen=True)
class Event:
    type: str
    reason: str
    message: str


@dataclass
class Decision:
    """A decision lists what the controller is to do after a pass."""

    status: Status
    create: list[Json] = field(default_factory=list)
    delete: list[Json] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    wake_at: datetime | None = None
    poll_log_of: Json | None = None
    """This pod's log has the reports."""
    poll_events_of: Json | None = None
    """The Events of this Job or pod may say why it does not start."""


def stored_status(resource: Json) -> Status:
    """Returns the resource's status. One that cannot be read counts as empty, as storage still knows what was done."""
    try:
        return Status.model_validate(resource.get("status") or {})
    except ValidationError:
        return Status()


def reconcile(observed: Observed, settings: Settings) -> Decision:
    """Makes one pass over a FineTuneJob."""
    this_pass = _Pass(observed, settings)
    if "deletionTimestamp" not in observed.resource["metadata"]:
        this_pass.decide()
    return this_pass.decision


class _Pass:
    """A pass records what has happened since the last one, and then starts or stops Jobs."""

    def __init__(self, observed: Observed, settings: Settings) -> None:
        self.observed = observed
        self.settings = settings
        self.now = observed.now
        self.metadata = observed.resource["metadata"]
        self.status = stored_status(observed.resource)
        self.ledger = self.status.ledger or Ledger()
        self.status.ledger = self.ledger
        self.children = Children(self.metadata, observed.jobs, observed.pods, self.ledger)
        self.decision = Decision(self.status)

    def decide(self) -> None:
        before = (self.status.phase, self.status.ready and self.status.ready.reason)
        edited = self._acknowledge_edit()
        try:
            job = parse_job(self.observed.resource)
        except Failure as failure:
            self._enter("Failed", failure.reason, failure.message)
        else:
            self.owner = Owner(job, self.metadata["uid"], self.metadata.get("labels", {}), self.status)
            self.spec = job.spec
            self._begin_request(edited)
            self._advance()
        ready = self.status.ready
        assert ready
        if before != (self.status.phase, ready.reason):
            self.decision.events.append(Event(reasons.event_type(ready.reason), ready.reason, ready.message))

    def _acknowledge_edit(self) -> bool:
        """Notes which generation and `requestedAt` the status describes, and returns whether either is new."""
        status = self.status
        generation = self.metadata["generation"]
        requested_at = self.metadata.get("annotations", {}).get(REQUESTED_AT)
        edited = generation != status.observed_generation or requested_at != status.last_handled_requested_at
        status.observed_generation = generation
        status.last_handled_requested_at = requested_at
        return edited

    def _begin_request(self, edited: bool) -> None:
        """Starts afresh when the request is new, or when a failed job has been edited."""
        request = self.owner.request_key()
        if (edited and self.status.phase == "Failed") or request != self.ledger.request:
            self.ledger.request = request
            self.ledger.notices = []
            self.status.warnings = None
            retry.reset(self.ledger)
            deadline.reset(self.ledger, self.now)
            self.status.phase = None
            self.status.start_time = None
            self.status.completion_time = None

    def _advance(self) -> None:
        usage.count_running_time(self.ledger, self.observed.pods, self.now)
        usage.count_gpu_time(self.ledger, self.children.stage_pods("train"), self.owner.total_gpus, self.now)
        try:
            self._record_stages()
            if self._is_complete:
                self._succeed()
            elif self.status.phase != "Failed":
                self._work()
                self._explain_lost_pods()
        except Failure as failure:
            self._enter("Failed", failure.reason, failure.message)
        if self.status.phase == "Failed":
            self._stop_after_failure()
        self._clean_up()

    # The following methods record what the Jobs have done.

    def _record_stages(self) -> None:
        """Brings every stage's news into the status, and plans again for the spec as it is now."""
        # The check comes last, because another stage's ending belongs to the run that the earlier check named.
        for stage in reversed(STAGES):
            self._record_stage(stage)
        if self.owner.needs_gpu_footprint:
            self.ledger.checked = None
        if self.ledger.footprint and self.owner.stage != "check":
            self.status.estimate = estimate_for(self.spec, self.ledger.footprint)
        # A target that leaves the spec is forgotten, because something else may be there by the time it returns.
        self.ledger.exported = [key for key in self.owner.export_keys() if key in self.ledger.exported]

    def _record_stage(self, stage: Stage) -> None:
        """Brings the open Job's reports, and its ending if it has ended, into the status."""
        if not (job := self.children.open_job(stage)):
            return
        pods = self.children.pods_of(job)
        report = self.observed.reports.get(job["metadata"]["uid"])
        ending = attempt.ending(job, pods, report)
        current = attempt.annotation(job, SUBJECT_ANNOTATION) == STAGES[stage].subject(self.owner)
        if stage == "train" and current:
            self._record_progress(ending.report if ending else report, final=ending is not None)
        if stage != "check" and current:
            running = (pod for pod in pods if attempt.is_first(pod) and attempt.running_since(pod))
            self.decision.poll_log_of = next(running, None)
        if not ending or ("deletionTimestamp" in job["metadata"] and ending.kind != "success"):
            return
        self.ledger.settled = self.ledger.settled | {stage: self.ledger.settled.get(stage, 0) + 1}
        if current and ending.report:
            self._announce_last_notices(ending.report, job)
        if current and ending.kind == "success":
            assert ending.report
            self._record_success(stage, ending.report)
        elif self._is_wanted(stage, job):
            self._retry_or_fail(stage, ending, int(attempt.annotation(job, STEP_ANNOTATION) or 0))

    def _record_progress(self, report: Report | None, final: bool) -> None:
        if not report:
            return
        # A pod may claim only what its stage can know, and a result counts only once the pod has ended.
        fields = {"progress": report.progress, "checkpoint": report.checkpoint}
        allowed = Report.model_validate(fields | {"adapter_sha256": report.adapter_sha256 if final else None})
        allowed.record(self.status, self.metadata["name"], self.ledger.output_uri or "")
        self._announce_notices(report)

    def _record_success(self, stage: Stage, report: Report) -> None:
        retry.clear_backoff(self.ledger)
        STAGES[stage].record_success(self.owner, report)
        if stage == "check" and self._is_complete:
            self._enter("Succeeded", reasons.REUSED, "")

    def _announce_notices(self, report: Report) -> int:
        """Announces the warnings that are new, and returns how many there was no room for."""
        left_out = 0
        for notice in report.notices:
            if (key := f"{notice.reason}-{digest(notice.message)[:8]}") in self.ledger.notices:
                continue
            if len(self.ledger.notices) < _MAX_ANNOUNCED_NOTICES:
                self.ledger.notices = [*self.ledger.notices, key]
                self._warn(notice)
            else:
                left_out += 1
        return left_out

    def _announce_last_notices(self, report: Report, job: Json) -> None:
        """Announces an ended Job's warnings, and how many more its log has."""
        left_out = report.unlisted + self._announce_notices(report)
        for notice in more_warnings(left_out, f"the log of Job {job['metadata']['name']}"):
            self._warn(notice)

    def _warn(self, notice: Notice) -> None:
        self.decision.events.append(Event("Warning", notice.reason, notice.message))
        self.status.warn(notice)
        # Each attempt may add a count of its own, and the status must stay small.
        assert self.status.warnings
        del self.status.warnings[2 * _MAX_ANNOUNCED_NOTICES :]

    def _retry_or_fail(self, stage: Stage, ending: attempt.Ending, from_step: int) -> None:
        if ending.reason:
            raise Failure(ending.reason, ending.message)
        progressed = stage == "train" and self.owner.saved_step > from_step
        crashed = retry.count_crash(self.ledger, stage, ending, progressed, self.spec.max_retries)
        asked_to_stop = self.spec.suspend or (stage == "train" and self._at_pause)
        if crashed or not asked_to_stop:
            retry.back_off(self.ledger, stage, ending, progressed, self.now)
            self.status.restarts += 1
            reason = reasons.CRASHED if crashed else reasons.INTERRUPTED
            self.decision.events.append(Event("Warning", reason, ending.message))

    # The following methods say where the job stands.

    @property
    def _is_complete(self) -> bool:
        return self.owner.stage == "export" and self.ledger.exported == self.owner.export_keys()

    @property
    def _at_pause(self) -> bool:
        return self.spec.pause_at_step is not None and self.owner.saved_step >= self.spec.pause_at_step

    def _is_wanted(self, stage: Stage, job: Json) -> bool:
        """Returns whether the Job is what the spec, as it is now, would start."""
        if self.status.phase == "Failed" or stage != self.owner.stage:
            return False
        return attempt.annotation(job, KEY_ANNOTATION) == STAGES[stage].job_key(self.owner)

    def _check_deadline(self) -> bool:
        """Returns whether the deadline has passed, and asks for a pass at the time when it will."""
        limit = self.spec.active_deadline_seconds
        self._wake(deadline.expires_at(self.ledger, limit))
        return deadline.is_exceeded(self.ledger, limit, self.now)

    # The following methods start and stop Jobs.

    def _work(self) -> None:
        """Moves a job that has neither succeeded nor failed towards its next stage."""
        stage = self.owner.stage
        mounts.check_paths(with_defaults(self.spec, self.settings.job_defaults), STAGES[stage].access(self.spec))
        if self.spec.suspend:
            self._suspend()
            return
        if self._check_deadline():
            cause = f"the pods have run for {self.spec.active_deadline_seconds} seconds"
            fix = "raise activeDeadlineSeconds to go on from the checkpoint"
            raise Failure(Reason.DEADLINE_EXCEEDED, f"{cause}; {fix}")
        # Only the stages before this one are stopped. An earlier run trains on during a check, and its export may
        # finish at any time: if that were cut short, it would leave its target with nothing to serve.
        order = list(STAGES)
        self._stop(order[: order.index(stage)])
        if stage == "train" and self._at_pause and not self.children.open_job("train"):
            message = f"Saved at step {self.owner.saved_step}; raise or remove spec.pauseAtStep to go on"
            self._enter("Suspended", reasons.PAUSED, message)
        else:
            self._ensure_job(stage)

    def _suspend(self) -> None:
        if not self._stop(STAGES):
            self._enter("Suspended", reasons.SUSPENDED, "Set spec.suspend to false to go on")
        elif self.owner.stage == "export":
            self._enter("Exporting", reasons.STOPPING, "Stopping the export before the job is suspended")
        else:
            self._enter("Running", reasons.STOPPING, "Saving a checkpoint before the job is suspended")

    def _ensure_job(self, stage: Stage) -> None:
        """Keeps the stage's Job if it is the wanted one. Otherwise it starts one, once the earlier pods have ended."""
        phase = STAGES[stage].waiting_phase
        job = self.children.open_job(stage)
        if job and self._is_wanted(stage, job) and "deletionTimestamp" not in job["metadata"]:
            self._describe(stage, job)
        elif self._stop([stage]):
            self._enter(phase, reasons.STOPPING, f"Waiting for the earlier {stage} pods to save and end")
        elif self.ledger.not_before and self.now < self.ledger.not_before:
            self._wake(self.ledger.not_before)
            when = f"{self.ledger.not_before:%H:%M:%S} UTC"
            self._enter(phase, reasons.BACKING_OFF, f"Trying again at {when}. Last time: {self.ledger.last_ending}")
        elif self.observed.refusal:
            self._explain_refusal(phase, *self.observed.refusal)
        else:
            job = manifests.build_job(self.owner, stage, self.children.name(stage), self.settings)
            if "completions" in job["spec"]:
                self.decision.create.append(manifests.build_service(self.owner))
            self.decision.create.append(job)
            self._enter_starting(stage)

    def _succeed(self) -> None:
        self._stop(STAGES)
        self.status.exported = exports_of(self.spec.output, self.status.run_id or "")
        if self.status.phase == "Succeeded" and self.status.ready:
            reason = self.status.ready.reason
        else:
            reason = reasons.EXPORTED if self.status.exported else reasons.TRAINED
        self._enter("Succeeded", reason, success_message(self.status))

    def _stop_after_failure(self) -> None:
        """Stops a failed job's pods, except those of a run that was going well before a mistaken edit.

        Such a run is not restarted if it ends.
        """
        ready = self.status.ready
        assert ready
        spared = (
            self.owner.stage == "check"
            and not self.spec.suspend
            and not self._check_deadline()
            and ready.reason != Reason.DEADLINE_EXCEEDED
        )
        self._stop(["check"] if spared else STAGES)
        note = f"\nThe earlier run {self.status.run_id} goes on."
        goes_on = spared and self.children.live("train")
        self._enter("Failed", ready.reason, ready.message.removesuffix(note) + (note if goes_on else ""))

    def _clean_up(self) -> None:
        expiry = cleanup.expires_at(self.status.completion_time, self.spec.ttl_seconds_after_finished)
        self._wake(expiry)
        # A Job stays until its ending is in the stored status. This pass's own status write may still fail.
        stored = stored_status(self.observed.resource).ledger
        if stored and stored.settled == self.ledger.settled:
            for job in cleanup.surplus_jobs(self.children, expiry, self.now):
                self._delete(job)

    def _stop(self, stages: Iterable[Stage]) -> bool:
        """Deletes the stages' unfinished Jobs, and returns whether anything is left to wait for.

        Deleting a Job sends its pods SIGTERM, on which they save.
        """
        left = [
            item for stage in stages for item in [self.children.open_job(stage), *self.children.live(stage)] if item
        ]
        for job in self.observed.jobs:
            if job in left:
                self._delete(job)
        return bool(left)

    def _delete(self, job: Json) -> None:
        if "deletionTimestamp" not in job["metadata"] and job not in self.decision.delete:
            self.decision.delete.append(job)

    def _wake(self, at: datetime | None) -> None:
        """Asks for another pass at a time that is still to come."""
        if at and at > self.now:
            self.decision.wake_at = min(at, self.decision.wake_at or at)

    # The following methods tell the user what the job is doing.

    def _describe(self, stage: Stage, job: Json) -> None:
        pods = self.children.pods_of(job)
        unstarted = [pod for pod in pods if not attempt.has_started(pod)]
        lacks_pods = len(pods) < job["spec"].get("parallelism", 1) and not attempt.is_ending(job)
        pending = job if lacks_pods else next(iter(unstarted), None)
        self.decision.poll_events_of = pending
        warning = self.observed.warnings.get(pending["metadata"]["uid"]) if pending else None
        if explanation := waiting.explain(job, unstarted, warning):
            self._enter(STAGES[stage].waiting_phase, *explanation)
        elif stage == "check" or pending:
            self._enter_starting(stage)
        else:
            report = self.observed.reports.get(job["metadata"]["uid"])
            activity = f": {report.activity}" if report and report.activity else ""
            message = f"Job {self.children.name(stage)} is running{activity}"
            if stage == "train":
                self._enter("Running", reasons.TRAINING, message)
            else:
                self._enter("Exporting", reasons.EXPORTING, message)

    def _explain_refusal(self, phase: Phase, code: int, message: str) -> None:
        if code != 403:
            raise Failure(Reason.INVALID_SPEC, f"Kubernetes refuses the pod settings: {message}")
        self._wake(self.now + timedelta(seconds=15))
        self._enter(phase, reasons.QUOTA_EXCEEDED if "quota" in message else reasons.JOB_REFUSED, message)

    def _explain_lost_pods(self) -> None:
        for pod in self.observed.pods:
            overdue = waiting.overdue_at(pod)
            self._wake(overdue)
            if overdue and self.now >= overdue:
                name = pod["metadata"]["name"]
                cause = f"Pod {name} was told to stop, and its node does not answer"
                fix = f"if the node is gone for good, delete it, or run `kubectl delete pod {name} --force`"
                self._enter("Pending", reasons.NODE_LOST, f"{cause}; {fix}")

    def _enter_starting(self, stage: Stage) -> None:
        name = self.children.name(stage)
        if stage == "check":
            self._enter("Checking", reasons.CHECKING, f"Job {name} is checking the model, the data and the output")
        else:
            self._enter(STAGES[stage].waiting_phase, reasons.STARTING, f"Waiting for the pods of Job {name}")

    def _enter(self, phase: Phase, reason: str, message: str) -> None:
        self.status.enter(phase, str(reason), message, self.now)
