"""This module brings what a FineTuneJob's Jobs have done into its status."""

from lorakeet.base import Json
from lorakeet.errors import Failure
from lorakeet.reports import Report, Stage, estimate_for
from lorakeet_operator import attempt, notices, reasons, removals
from lorakeet_operator.attempt import Ending
from lorakeet_operator.names import STEP_ANNOTATION, SUBJECT_ANNOTATION
from lorakeet_operator.owner import Owner, run_key
from lorakeet_operator.passes import Pass
from lorakeet_operator.pods import is_first, is_running
from lorakeet_operator.policies import lost_nodes, retry, unsaved_work
from lorakeet_operator.stages import STAGES, is_wanted


def record_stages(this: Pass, owner: Owner) -> None:
    """Brings every stage's news into the status, and plans again for the spec as it is now."""
    # The check comes last, because another stage's ending belongs to the run that the earlier check named.
    for stage in reversed(STAGES):
        if job := this.children.open_job(stage):
            _record_job(this, owner, stage, job)
    removals.announce_of_stopped_exports(this)
    if owner.needs_gpu_footprint:
        this.ledger.checked = None
    if this.ledger.footprint and owner.stage != "check":
        this.status.estimate = estimate_for(owner.spec, this.ledger.footprint)
    # A target that leaves the spec is forgotten, because something else may be there by the time it returns.
    this.ledger.exported = [key for key in owner.export_keys() if key in this.ledger.exported]


def record_progress_only(this: Pass) -> None:
    """Follows the training of a job whose spec cannot be read. Endings wait, as what follows them is in the spec."""
    job = this.children.open_job("train")
    if job and attempt.annotation(job, SUBJECT_ANNOTATION) == run_key(this.status):
        pods = this.children.pods_of(job)
        this.decision.poll_log_of = _reporting_pod(pods)
        if report := attempt.newest_report(pods, this.observed.reports.get(job["metadata"]["uid"])):
            _record_progress(this, report, final=False)


def _reporting_pod(pods: list[Json]) -> Json | None:
    return next((pod for pod in pods if is_first(pod) and is_running(pod)), None)


def _record_job(this: Pass, owner: Owner, stage: Stage, job: Json) -> None:
    """Brings the open Job's reports, and its ending if it has ended, into the status."""
    pods = this.children.pods_of(job)
    report = attempt.newest_report(pods, this.observed.reports.get(job["metadata"]["uid"]))
    abandoned = this.children.abandoned_pods_of(job)
    ending = attempt.ending(job, pods, report)
    if abandoned and not ending:
        ending = Ending("interruption", lost_nodes.cause(abandoned[0]), report=report)
    current = attempt.annotation(job, SUBJECT_ANNOTATION) == STAGES[stage].subject(owner)
    if stage == "train" and current and (newest := ending.report if ending else report):
        _record_progress(this, newest, final=ending is not None)
        # After an edit, the trials may no longer be those of the spec.
        if owner.stage == "train":
            Report(trials=newest.trials).record_scores(this.status, owner.job)
    if stage != "check" and current:
        this.decision.poll_log_of = _reporting_pod(pods)
    if not ending:
        return
    if attempt.is_deleted(job) and ending.kind != "success":
        if abandoned:
            this.settle(stage)  # This Job will never go, so the next one needs another name.
        return
    this.settle(stage)
    if stage == "export" and ending.report:
        removals.announce(this, ending.report)
    if current and ending.report:
        notices.announce_last(this, ending.report, job)
        if stage == "score":
            _record_scores(owner, ending.report)
    if current and ending.kind == "success":
        assert ending.report
        retry.clear_backoff(this.ledger)
        with unsaved_work.stating_loss_if_replaced(this):
            STAGES[stage].record_success(owner, ending.report)
        if stage == "check" and owner.is_complete:
            this.enter("Succeeded", reasons.REUSED, "")
    elif is_wanted(owner, stage, job):
        _retry_or_fail(this, owner, stage, ending, int(attempt.annotation(job, STEP_ANNOTATION) or 0))


def _record_progress(this: Pass, report: Report, final: bool) -> None:
    # A pod may claim only what its stage can know, and a result counts only once the pod has ended.
    fields = {name: getattr(report, name) for name in ("progress", "checkpoint", "stored", "trials")}
    allowed = Report.model_validate(fields | {"adapter_sha256": report.adapter_sha256 if final else None})
    allowed.record(this.status, this.metadata["name"], this.ledger.output_uri or "")
    if report.stored:
        this.ledger.stored = run_key(this.status)
    notices.announce_new(this, report)
    unsaved_work.follow(this, report)


def _record_scores(owner: Owner, report: Report) -> None:
    """Records what the score stage has found, which holds whether or not the run has passed the gate."""
    winner = Report(run_hash=report.run_hash if owner.spec.sweep else None, progress=report.progress)
    winner.record(owner.status, owner.job.metadata.name, owner.spec.output.uri)
    report.record_scores(owner.status, owner.job)


def _retry_or_fail(this: Pass, owner: Owner, stage: Stage, ending: Ending, from_step: int) -> None:
    if ending.reason:
        raise Failure(ending.reason, ending.message)
    progressed = stage == "train" and owner.saved_step > from_step
    crashed = retry.count_crash(this.ledger, stage, ending, progressed, owner.spec.max_retries)
    asked_to_stop = owner.spec.suspend or (stage == "train" and owner.is_at_pause)
    if crashed or not asked_to_stop:
        retry.back_off(this.ledger, stage, ending, progressed, this.now)
        this.status.restarts += 1
        this.announce("Warning", reasons.CRASHED if crashed else reasons.INTERRUPTED, ending.message)
