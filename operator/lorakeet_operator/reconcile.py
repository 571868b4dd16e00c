"""The operator's one decision: from what is in the cluster now, what to do and what the status should say. Pure."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pydantic import ValidationError

from lorakeet.base import Json, digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import REQUESTED_AT
from lorakeet.manifest import parse_job
from lorakeet.reports import Report, Stage, estimate_for, exports_of, success_message
from lorakeet.status import Ledger, Phase, Status
from lorakeet_operator import allowances, attempt, manifests, places
from lorakeet_operator.children import Children
from lorakeet_operator.defaults import with_defaults
from lorakeet_operator.manifests import KEY_ANNOTATION, RUN_ANNOTATION, STEP_ANNOTATION, Owner
from lorakeet_operator.settings import Settings

STAGES: tuple[Stage, ...] = ("check", "train", "export")
_JOBS_KEPT = 3  # of each stage, for their logs
_USUAL_REASONS = {"Checking", "Starting", "Training", "Stopping", "Queued", "Suspended", "Paused", "Trained", "Reused"}
_USUAL_REASONS |= {"Exporting", "Exported"}


@dataclass(frozen=True)
class Observed:
    resource: Json
    jobs: list[Json]
    pods: list[Json]
    now: datetime
    reports: dict[str, Report] = field(default_factory=dict)  # the newest, by the uid of its Job
    warnings: dict[str, Json] = field(default_factory=dict)  # the newest warning Event, by the uid of its object
    refusal: tuple[int, str] | None = None  # the API server's answer to this pass's create


@dataclass(frozen=True)
class Event:
    type: str
    reason: str
    message: str


@dataclass
class Decision:
    status: Status
    create: list[Json] = field(default_factory=list)
    delete: list[Json] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    wake_at: datetime | None = None
    follow: Json | None = None  # the pod whose log has the reports
    suspect: Json | None = None  # the Job or pod whose Events may say why it does not start


def stored_status(resource: Json) -> Status:
    try:
        return Status.model_validate(resource.get("status") or {})
    except ValidationError:
        return Status()  # storage still knows what was done


def reconcile(observed: Observed, settings: Settings) -> Decision:
    run = _Pass(observed, settings)
    if "deletionTimestamp" not in observed.resource["metadata"]:
        run.decide()
    return run.decision


class _Pass:
    def __init__(self, observed: Observed, settings: Settings) -> None:
        self.observed, self.settings, self.now = observed, settings, observed.now
        self.metadata = observed.resource["metadata"]
        self.status = stored_status(observed.resource)
        self.ledger = self.status.ledger = self.status.ledger or Ledger()
        self.children = Children(self.metadata, observed.jobs, observed.pods, self.ledger)
        self.decision = Decision(self.status)
        self.before = (self.status.phase, self.status.ready and self.status.ready.reason)

    def decide(self) -> None:
        edited = self._notice_edit()
        try:
            self.owner = Owner(parse_job(self.observed.resource), self.metadata["uid"], self.metadata.get("labels", {}))
            self.spec = self.owner.job.spec
        except Failure as failure:
            self._enter("Failed", failure.reason, failure.message)
        else:
            self._begin_request(edited)
            self._advance()
        assert self.status.ready
        if self.before != (self.status.phase, reason := self.status.ready.reason):
            kind = "Normal" if reason in _USUAL_REASONS else "Warning"
            self.decision.events.append(Event(kind, reason, self.status.ready.message))

    def _notice_edit(self) -> bool:
        seen = (self.metadata["generation"], self.metadata.get("annotations", {}).get(REQUESTED_AT))
        edited = seen != (self.status.observed_generation, self.status.last_handled_requested_at)
        self.status.observed_generation, self.status.last_handled_requested_at = seen
        return edited

    def _begin_request(self, edited: bool) -> None:
        ledger, status = self.ledger, self.status
        request = digest([self.spec.recipe(), self.spec.output.uri, status.last_handled_requested_at])[:16]
        if (edited and status.phase == "Failed") or request != ledger.request:
            ledger.request, ledger.notices = request, []
            allowances.renew(ledger, self.now)
            status.phase = status.start_time = status.completion_time = None

    def _advance(self) -> None:
        ledger, status = self.ledger, self.status
        allowances.count_running_time(ledger, self.observed.pods, self.now)
        gpus = self.spec.resources.nodes * self.spec.resources.gpus
        allowances.count_gpu_time(ledger, self.children.stage_pods("train"), gpus, self.now)
        try:
            # The check last: an ending belongs to the run that the check before named.
            for stage in reversed(STAGES):
                self._account(stage)
            if ledger.footprint and ledger.checked == ledger.request:
                status.estimate = estimate_for(self.spec, ledger.footprint)
            # A place that leaves the spec is forgotten: something else may be there by the time it returns.
            ledger.exported = [key for key in self._exports() if key in ledger.exported]
            if self._stage == "export" and ledger.exported == self._exports():
                self._succeed()
            elif status.phase != "Failed":
                self._work()
                self._explain_lost_pods()
        except Failure as failure:
            self._enter("Failed", failure.reason, failure.message)
        if status.phase == "Failed":
            self._wind_down()
        self._tidy()

    def _wind_down(self) -> None:
        """A mistake in an edit must not end the run that was going well. That run is not restarted, though."""
        ready = self.status.ready
        assert ready
        spared = self.ledger.checked != self.ledger.request and not self.spec.suspend and not self._past_deadline()
        spared = spared and ready.reason != Reason.DEADLINE_EXCEEDED
        self._stop(("check",) if spared else STAGES)
        note = f"\nThe earlier run {self.status.run_id} goes on."
        self._enter(
            "Failed",
            ready.reason,
            ready.message.removesuffix(note) + (note if spared and self.children.live("train") else ""),
        )

    def _explain_lost_pods(self) -> None:
        for pod in self.observed.pods:
            if (overdue := attempt.overdue_at(pod)) and self.now < overdue:
                self._wake(overdue)
            elif overdue:
                name = pod["metadata"]["name"]
                fix = f"if the node is gone for good, delete it, or run `kubectl delete pod {name} --force`"
                self._enter("Pending", "NodeLost", f"Pod {name} was told to stop, and its node does not answer; {fix}")

    def _succeed(self) -> None:
        assert self.status.adapter
        self._stop(STAGES)
        kept = self.status.ready if self.status.phase == "Succeeded" else None
        exported = self.status.exported = exports_of(self.spec.output, self.status.run_id or "")
        reason = kept.reason if kept else "Exported" if exported else "Trained"
        self._enter("Succeeded", reason, success_message(self.status))

    @property
    def _stage(self) -> Stage:
        """The first that the current request has not passed, or else the last."""
        ledger = self.ledger
        return (
            "check" if ledger.checked != ledger.request else "train" if ledger.finished != ledger.request else "export"
        )

    def _exports(self) -> list[str]:
        output = self.spec.output
        wanted = [["merge"]] * output.merges + [[place.uri, place.content] for place in output.publish]
        return [digest([self.ledger.request, self._run_key(), *item])[:16] for item in wanted]

    def _subject(self, stage: Stage) -> str:
        """What a Job of that stage would work on."""
        if stage == "export":
            return digest(self._exports())[:16]
        return self._run_key() if stage == "train" else self.ledger.request or ""

    def _work(self) -> None:
        spec, stage = self.spec, self._stage
        places.check_paths(with_defaults(spec, self.settings.job_defaults), stage)
        if spec.suspend:
            if not self._stop(STAGES):
                self._enter("Suspended", "Suspended", "Set spec.suspend to false to go on")
            elif stage == "export":
                self._enter("Exporting", "Stopping", "Stopping the export before the job is suspended")
            else:
                self._enter("Running", "Stopping", "Saving a checkpoint before the job is suspended")
            return
        if self._past_deadline():
            message = f"the pods have run for {spec.active_deadline_seconds} seconds"
            raise Failure(
                Reason.DEADLINE_EXCEEDED, f"{message}; raise activeDeadlineSeconds to go on from the checkpoint"
            )
        # An earlier run's export may finish meanwhile: cut short, it would leave its place with nothing to serve.
        if stage == "check":
            self._drive("check", "Checking")
            return
        self._stop(("check",))
        if stage == "export":
            self._stop(("train",))
            self._drive("export", "Exporting")
        elif self._at_pause and not self.children.open_job("train"):
            self._enter(
                "Suspended", "Paused", f"Saved at step {self._saved_step}; raise or remove spec.pauseAtStep to go on"
            )
        else:
            self._drive("train", "Pending")

    def _run_key(self) -> str:
        return digest([self.status.run_id, self.ledger.output_uri])[:16]

    def _account(self, stage: Stage) -> None:
        """Brings the open Job's reports, and its ending if it has ended, into the status."""
        if not (job := self.children.open_job(stage)):
            return
        notes, pods = job["metadata"].get("annotations", {}), self.children.pods_of(job)
        report = self.observed.reports.get(job["metadata"]["uid"])
        ending = attempt.ending(job, pods, report)
        ours = notes.get(RUN_ANNOTATION) == self._subject(stage)
        if stage == "train" and ours:
            self._record(ending.report if ending else report, final=ending is not None)
        if stage != "check" and ours:
            self.decision.follow = next((p for p in pods if attempt.is_first(p) and attempt.running_since(p)), None)
        if not ending or ("deletionTimestamp" in job["metadata"] and ending.kind != "success"):
            return
        self.ledger.settled = self.ledger.settled | {stage: self.ledger.settled.get(stage, 0) + 1}
        if ours and ending.kind == "success":
            assert ending.report
            allowances.clear_setbacks(self.ledger)
            if stage == "check":
                self._checked(ending.report)
            elif stage == "train":
                self.ledger.finished = self.ledger.checked
            else:
                self.ledger.exported = self._exports()
                self.ledger.crashes = self.ledger.crashes | {stage: 0}
                self._announce(ending.report)
        elif self._is_wanted(stage, job):
            self._set_back(stage, ending, int(notes.get(STEP_ANNOTATION, 0)))

    def _is_wanted(self, stage: Stage, job: Json) -> bool:
        """Whether the Job is what the spec, as it is now, would start."""
        if self.status.phase == "Failed" or stage != self._stage:
            return False
        key = manifests.job_key(self.owner, stage, self._subject(stage))
        return job["metadata"].get("annotations", {}).get(KEY_ANNOTATION) == key

    def _record(self, report: Report | None, final: bool) -> None:
        if not report:
            return
        # A pod may claim only what its stage can know, and a result counts only once the pod has ended.
        fields = {"progress": report.progress, "checkpoint": report.checkpoint}
        allowed = Report.model_validate(fields | {"adapter_sha256": report.adapter_sha256 if final else None})
        allowed.record(self.status, self.metadata["name"], self.ledger.output_uri or "")
        self._announce(report)

    def _announce(self, report: Report) -> None:
        for notice in report.notices:
            if notice.reason not in self.ledger.notices and len(self.ledger.notices) < 32:
                self.ledger.notices = [*self.ledger.notices, notice.reason]
                self.decision.events.append(Event("Warning", notice.reason, notice.message))

    def _checked(self, report: Report) -> None:
        ledger, status = self.ledger, self.status
        earlier, kept = self._run_key(), (status.progress, status.checkpoint)
        ledger.checked, ledger.output_uri, ledger.footprint = ledger.request, self.spec.output.uri, report.footprint
        status.progress = status.checkpoint = None
        report.record(status, self.metadata["name"], self.spec.output.uri)
        self._announce(report)
        ledger.finished = ledger.request if report.adapter_sha256 else None
        ledger.exported = []
        if ledger.finished and not self._exports():
            self._enter("Succeeded", "Reused", "")
        elif not ledger.finished and earlier == self._run_key():
            status.progress, status.checkpoint = kept

    def _set_back(self, stage: Stage, ending: attempt.Ending, from_step: int) -> None:
        if ending.reason:
            raise Failure(ending.reason, ending.message)
        progressed = stage == "train" and self._saved_step > from_step
        crashed = allowances.charge_retry(self.ledger, stage, ending, progressed, self.spec.max_retries)
        if crashed or not (self.spec.suspend or (stage == "train" and self._at_pause)):
            allowances.back_off(self.ledger, stage, ending, progressed, self.now)
            self.status.restarts += 1
            self.decision.events.append(Event("Warning", "Crashed" if crashed else "Interrupted", ending.message))

    @property
    def _saved_step(self) -> int:
        return self.status.checkpoint.step if self.status.checkpoint else 0

    @property
    def _at_pause(self) -> bool:
        return self.spec.pause_at_step is not None and self._saved_step >= self.spec.pause_at_step

    def _drive(self, stage: Stage, phase: Phase) -> None:
        job = self.children.open_job(stage)
        if job and self._is_wanted(stage, job) and "deletionTimestamp" not in job["metadata"]:
            self._describe(stage, phase, job)
        elif self._stop((stage,)):
            self._enter(phase, "Stopping", f"Waiting for the earlier {stage} pods to save and end")
        elif self.ledger.not_before and self.now < self.ledger.not_before:
            self._wake(self.ledger.not_before)
            when = f"{self.ledger.not_before:%H:%M:%S} UTC"
            self._enter(phase, "BackingOff", f"Trying again at {when}. Last time: {self.ledger.last_setback}")
        else:
            self._start(stage, phase, self._subject(stage))

    def _start(self, stage: Stage, phase: Phase, subject: str) -> None:
        if self.observed.refusal:
            code, message = self.observed.refusal
            if code != 403:
                raise Failure(Reason.INVALID_SPEC, f"Kubernetes refuses the pod settings: {message}")
            self._wake(self.now + timedelta(seconds=15))
            self._enter(phase, "QuotaExceeded" if "quota" in message else "JobRefused", message)
            return
        notes = {
            KEY_ANNOTATION: manifests.job_key(self.owner, stage, subject),
            RUN_ANNOTATION: subject,
            STEP_ANNOTATION: str(self._saved_step),
        }
        job = manifests.build_job(self.owner, stage, self.children.name(stage), notes, self.status, self.settings)
        self.decision.create += [manifests.build_service(self.owner), job] if "completions" in job["spec"] else [job]
        self._enter_starting(stage, phase)

    def _enter_starting(self, stage: Stage, phase: Phase) -> None:
        if stage == "check":
            self._enter(
                phase, "Checking", f"Job {self.children.name(stage)} is checking the model, the data and the output"
            )
        else:
            self._enter(phase, "Starting", f"Waiting for the pods of Job {self.children.name(stage)}")

    def _describe(self, stage: Stage, phase: Phase, job: Json) -> None:
        pods = self.children.pods_of(job)
        waiting = [pod for pod in pods if not attempt.has_started(pod)]
        ending = any(attempt.condition(job, c) for c in ("FailureTarget", "SuccessCriteriaMet", "Failed", "Complete"))
        lacking = len(pods) < job["spec"].get("parallelism", 1) and not ending
        suspect = self.decision.suspect = job if lacking else next(iter(waiting), None)
        warning = self.observed.warnings.get(suspect["metadata"]["uid"]) if suspect else None
        if found := attempt.obstacle(job, waiting, warning):
            self._enter(phase, *found)
        elif stage == "check" or suspect:
            self._enter_starting(stage, phase)
        else:
            report = self.observed.reports.get(job["metadata"]["uid"])
            doing = f": {report.activity}" if report and report.activity else ""
            message = f"Job {self.children.name(stage)} is running{doing}"
            if stage == "train":
                self._enter("Running", "Training", message)
            else:
                self._enter("Exporting", "Exporting", message)

    def _stop(self, stages: tuple[Stage, ...]) -> bool:
        """Deleting a Job sends its pods SIGTERM, on which they save. True while anything is left to wait for."""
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

    def _past_deadline(self) -> bool:
        if not (deadline := self.spec.active_deadline_seconds):
            return False
        end = allowances.deadline_at(self.ledger, deadline, self.now)
        if self.ledger.running_since and self.now < end:
            self._wake(end)
        return self.now >= end

    def _tidy(self) -> None:
        kept = {self.children.name(stage, back) for stage in STAGES for back in range(_JOBS_KEPT + 1)}
        ttl, done = self.spec.ttl_seconds_after_finished, self.status.completion_time
        if ttl is not None and done:
            if self.now >= (expiry := done + timedelta(seconds=ttl)):
                kept = {self.children.name(stage) for stage in STAGES}
            else:
                self._wake(expiry)
        # Never on the strength of this pass's own count: if its status write failed, the ending would be lost.
        counted = stored_status(self.observed.resource).ledger
        if counted and counted.settled == self.ledger.settled:
            for job in self.observed.jobs:
                if job["metadata"]["name"] not in kept:
                    self._delete(job)

    def _wake(self, at: datetime) -> None:
        self.decision.wake_at = min(at, self.decision.wake_at or at)

    def _enter(self, phase: Phase, reason: str, message: str) -> None:
        self.status.enter(phase, str(reason), message, self.now)
