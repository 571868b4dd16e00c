"""This module decides, from what is in the cluster now, what to do and what the status should say. It is pure.

A pass first records what has happened since the last one, and then starts or stops Jobs.
"""

from lorakeet.errors import Failure, Reason
from lorakeet.job import REQUESTED_AT
from lorakeet.manifest import parse_job
from lorakeet.reports import Stage, exports_of, success_message
from lorakeet.version import __version__
from lorakeet_operator import attempt, mounts, reasons, recording, starting, usage
from lorakeet_operator.defaults import with_defaults
from lorakeet_operator.owner import Owner
from lorakeet_operator.passes import Decision, Observed, Pass
from lorakeet_operator.pods import is_done
from lorakeet_operator.policies import cleanup, deadline, lost_nodes, promotion, retry, sidecars, unsaved_work
from lorakeet_operator.settings import Settings
from lorakeet_operator.stages import STAGES


def reconcile(observed: Observed, settings: Settings) -> Decision:
    """Makes one pass over a FineTuneJob."""
    this = Pass(observed)
    if attempt.is_deleted(observed.resource):
        return this.decision
    before = (this.status.phase, this.status.ready and this.status.ready.reason)
    edited = _acknowledge_edit(this)
    try:
        job = parse_job(observed.resource)
    except Failure as failure:
        _refuse_spec(this, failure)
    else:
        owner = Owner(job, this.metadata["uid"], this.metadata.get("labels", {}), this.status)
        _begin_request(this, owner, edited)
        _advance(this, owner, settings)
    # A pod that is ended fails its Job, which may delete the other pods with their outcomes.
    if this.endings_are_stored:
        this.decision.end_pods = sidecars.pods_to_end(this.children)
    ready = this.status.ready
    assert ready
    if before != (this.status.phase, ready.reason):
        this.announce(reasons.event_type(ready.reason), ready.reason, ready.message)
    return this.decision


def _acknowledge_edit(this: Pass) -> bool:
    """Notes which generation and `requestedAt` the status describes, and returns whether either is new."""
    status = this.status
    generation = this.metadata["generation"]
    requested_at = this.metadata.get("annotations", {}).get(REQUESTED_AT)
    edited = generation != status.observed_generation or requested_at != status.last_handled_requested_at
    status.observed_generation = generation
    status.last_handled_requested_at = requested_at
    return edited


def _refuse_spec(this: Pass, failure: Failure) -> None:
    """Starts nothing for a spec that cannot be read. Running pods go on, until a suspension or the deadline."""
    spec = this.observed.resource["spec"]
    _count_usage(this, gpus_per_pod=0)
    recording.record_progress_only(this)
    unsaved_work.state_loss(this)
    this.ledger.unreadable = True
    message = failure.message
    if "unknown field" in message:
        message += f"\nThis operator is version {__version__}. If the field is a later release's, upgrade it."
    # The CRD has checked the types of these two fields.
    waits = spec.get("suspend") and unsaved_work.why_suspension_waits(this)
    if _is_past_deadline(this, spec.get("activeDeadlineSeconds")) or (spec.get("suspend") and not waits):
        this.stop(STAGES)
    elif waits:
        message += f"\n{waits}"
    elif this.children.live("train"):
        message += f"\nThe earlier run {this.status.run_id} goes on."
    this.enter("Failed", failure.reason, message)


def _begin_request(this: Pass, owner: Owner, edited: bool) -> None:
    """Starts afresh when the request is new, or when a failed job has been edited or has become readable."""
    request = owner.request_key()
    tries_again = this.status.phase == "Failed" and (edited or this.ledger.unreadable)
    this.ledger.unreadable = False
    if edited and this.ledger.start_timeouts:
        retry.clear_backoff(this.ledger)  # The edit may be what lets the pods start.
    if tries_again or request != this.ledger.request:
        this.ledger.request = request
        this.ledger.notices = []
        this.status.warnings = None
        retry.reset(this.ledger)
        deadline.reset(this.ledger, this.now)
        this.status.phase = None
        this.status.start_time = None
        this.status.completion_time = None


def _count_usage(this: Pass, gpus_per_pod: int) -> None:
    usage.count_running_time(this.ledger, this.children.pods, this.now)
    usage.count_gpu_time(this.ledger, this.children.stage_pods("train"), gpus_per_pod, this.now)


def _advance(this: Pass, owner: Owner, settings: Settings) -> None:
    _count_usage(this, owner.gpus_per_pod)
    try:
        try:
            recording.record_stages(this, owner)
        finally:
            unsaved_work.state_loss(this)
        if owner.is_complete:
            _succeed(this, owner)
        elif this.status.phase != "Failed":
            _work(this, owner, settings)
            _explain_lost_pods(this, owner)
    except Failure as failure:
        this.enter("Failed", failure.reason, failure.message)
    if this.status.phase == "Failed":
        _stop_after_failure(this, owner)
    _clean_up(this, owner)


def _is_past_deadline(this: Pass, limit: int | None) -> bool:
    """Returns whether the deadline has passed, and asks for a pass at the time when it will."""
    this.wake(deadline.expires_at(this.ledger, limit))
    return deadline.is_exceeded(this.ledger, limit, this.now)


def _work(this: Pass, owner: Owner, settings: Settings) -> None:
    """Moves a job that has neither succeeded nor failed towards its next stage."""
    stage = owner.stage
    spec = owner.spec
    mounts.check_paths(with_defaults(spec, settings.job_defaults), STAGES[stage].access(spec))
    if spec.suspend:
        _suspend(this, owner)
        return
    if _is_past_deadline(this, spec.active_deadline_seconds):
        cause = f"the pods have run for {spec.active_deadline_seconds} seconds"
        raise Failure(Reason.DEADLINE_EXCEEDED, f"{cause}; raise activeDeadlineSeconds to go on from the checkpoint")
    # Only the stages before this one are stopped. An earlier run trains on during a check, and its export may
    # finish at any time: if that were cut short, it would leave its target with nothing to serve.
    order = list(STAGES)
    this.stop(order[: order.index(stage)])
    this.stop(promotion.stages_to_stop(this, owner))
    if stage == "train" and owner.is_at_pause and not this.children.open_job("train"):
        message = f"Saved at step {owner.saved_step}; raise or remove spec.pauseAtStep to go on"
        this.enter("Suspended", reasons.PAUSED, message)
    else:
        starting.ensure_job(this, owner, stage, settings)


def _suspend(this: Pass, owner: Owner) -> None:
    waits = unsaved_work.why_suspension_waits(this)
    if waits and not _is_past_deadline(this, owner.spec.active_deadline_seconds):
        this.stop(stage for stage in STAGES if stage != "train")
        this.enter("Running", reasons.WAITING_FOR_SAVE, waits)
    elif not this.stop(STAGES):
        lost = f"{loss}. " if (loss := unsaved_work.loss(this)) else ""
        this.enter("Suspended", reasons.SUSPENDED, f"{lost}Set spec.suspend to false to go on")
    elif owner.stage == "export":
        this.enter("Exporting", reasons.STOPPING, "Stopping the export before the job is suspended")
    elif owner.is_scoring:
        this.enter("Scoring", reasons.STOPPING, "Stopping the scoring before the job is suspended")
    else:
        this.enter("Running", reasons.STOPPING, "Saving a checkpoint before the job is suspended")


def _succeed(this: Pass, owner: Owner) -> None:
    status = this.status
    this.stop(STAGES)
    digests = status.exported.digests if status.exported else None
    status.exported = exports_of(owner.spec.output, status.run_id or "", digests)
    if status.phase == "Succeeded" and status.ready:
        reason = status.ready.reason
    elif status.exported:
        reason = reasons.EXPORTED
    else:
        reason = reasons.SCORED if owner.spec.is_judged else reasons.TRAINED
    this.enter("Succeeded", reason, success_message(status))


def _stop_after_failure(this: Pass, owner: Owner) -> None:
    """Stops a failed job's pods, except those of a run that was going well before a mistaken edit.

    Such a run is not restarted if it ends.
    """
    ready = this.status.ready
    assert ready
    spared = (
        owner.stage == "check"
        and not owner.spec.suspend
        and not _is_past_deadline(this, owner.spec.active_deadline_seconds)
        and ready.reason != Reason.DEADLINE_EXCEEDED
    )
    stopped: list[Stage] = ["check", *promotion.stages_to_stop(this, owner)] if spared else list(STAGES)
    this.stop(stopped)
    note = f"\nThe earlier run {this.status.run_id} goes on."
    goes_on = "train" not in stopped and this.children.live("train")
    this.enter("Failed", ready.reason, ready.message.removesuffix(note) + (note if goes_on else ""))


def _explain_lost_pods(this: Pass, owner: Owner) -> None:
    for pod in this.children.pods:
        if is_done(pod) and pod not in this.children.stage_pods(owner.stage):
            continue  # Only a sidecar is left of an earlier stage, and nothing waits for it.
        this.wake(lost_nodes.overdue_at(pod))
        if lost_nodes.is_lost(pod, this.now):
            this.enter("Pending", reasons.NODE_LOST, lost_nodes.explanation(pod))


def _clean_up(this: Pass, owner: Owner) -> None:
    expiry = cleanup.expires_at(this.status.completion_time, owner.spec.ttl_seconds_after_finished)
    this.wake(expiry)
    if this.endings_are_stored:
        for job in cleanup.surplus_jobs(this.children, expiry, this.now):
            this.delete(job)
