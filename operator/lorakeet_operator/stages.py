"""This module has the table of stages, whose rows say how checking, training, scoring and exporting differ."""

from collections.abc import Callable
from dataclasses import dataclass

from lorakeet.base import Json, digest
from lorakeet.job import Spec
from lorakeet.planning import resolved
from lorakeet.reports import Report, Stage, exports_of
from lorakeet.status import Phase
from lorakeet_operator import mounts, requirements
from lorakeet_operator.mounts import Access
from lorakeet_operator.names import KEY_ANNOTATION
from lorakeet_operator.owner import Owner
from lorakeet_operator.settings import Settings


@dataclass(frozen=True)
class StageDefinition:
    """A definition is one row of the table."""

    waiting_phase: Phase
    """The job is in this phase until the stage's pods run."""
    subject: Callable[[Owner], str]
    """It returns a hash of what the stage works on. A Job's result counts only while its subject is current."""
    replacing_fields: Callable[[Owner], list[Json]]
    """It returns the settings whose change replaces the stage's Job."""
    pod_spec: Callable[[Owner], Spec]
    """It returns the spec that the stage's pods get, or raises a Failure if they could not do their work."""
    access: Callable[[Spec], Access]
    """It returns the storage that the stage's pods write and read."""
    resources: Callable[[Spec, Owner, Settings], Json]
    """It returns the container's requests and limits, from a spec that has the cluster's defaults laid under it."""
    resources_field: str
    """The user sets the pods' requests and limits in this part of the spec."""
    is_result: Callable[[Report, bool], bool]
    """It tells from a last report, and from whether the Job failed, if the stage's work is done."""
    record_success: Callable[[Owner, Report], None]
    """It writes the stage's success into the status."""

    def job_key(self, owner: Owner) -> str:
        """Returns the hash whose change replaces the Job. It leaves out defaults and settings, which upgrades alter."""
        secrets = mounts.secrets(self.access(owner.spec))
        return digest([self.subject(owner), *self.replacing_fields(owner), *secrets])[:16]


def _helper_fields(owner: Owner) -> list[Json]:
    pods = owner.spec.dump(include={"pod", "helper_pods"}, exclude_defaults=True)
    exports = owner.spec.output.dump(include={"merge", "gguf", "publish"}, exclude_defaults=True)
    return [pods, exports] if exports else [pods]


def _check_fields(owner: Owner) -> list[Json]:
    """Adds what the check plans with, so that a job is never refused for the GPUs that it asked for earlier."""
    if not owner.spec.resources.gpu_memory:
        return _helper_fields(owner)
    return [*_helper_fields(owner), owner.spec.dump(include={"resources", "runtime"}, exclude_defaults=True)]


def _training_fields(owner: Owner) -> list[Json]:
    fields = {"resources", "runtime", "checkpoint", "tracking", "pod", "pause_at_step"}
    resources = owner.spec.resources
    # Beside claims, it matters whether `gpuResourceName` is given at all, even with its default value.
    source_of_gpus = [{"claimsGiveGpus": resources.claims_give_gpus}] if resources.claims else []
    answers = [{"answers": key}] if (key := owner.spec.answers_key()) else []
    # A reward's time limit and its judge's query are no part of the run id, and the pods must still get new ones.
    rewards = [
        reward.dump(include={"timeout_seconds": True, "judge": {"url"}}, exclude_defaults=True)
        for reward in (owner.spec.grpo.rewards if owner.spec.grpo else ())
    ]
    stated = owner.spec.dump(include=fields, exclude_defaults=True)
    return [stated, owner.queue_labels, *source_of_gpus, *answers, *filter(None, rewards)]


def _planned_spec(owner: Owner) -> Spec:
    """Returns the spec with a number of GPUs. Only a new Job is planned, so a new planner stops no running one."""
    return resolved(owner.spec, owner.ledger.footprint) if owner.ledger.footprint else owner.spec


def _check_access(spec: Spec) -> Access:
    return Access(writes=[spec.output, *spec.output.publish], reads=spec.inputs(), asks=spec.judges)


def _training_access(spec: Spec) -> Access:
    # Training reads the tokens and the chat template that the check stored, so it gets no claim or Secret of theirs.
    models = [source for source in (spec.model, spec.lora.init_from) if source]
    judge = spec.sweep_grader and spec.sweep_grader.judge
    return Access(writes=[spec.output], reads=models, asks=spec.reward_judges + ([judge] if judge else []))


def _export_access(spec: Spec) -> Access:
    return Access(writes=[spec.output, *spec.output.publish], reads=[spec.model] if spec.output.reads_base else [])


def _is_check_result(report: Report, failed: bool) -> bool:
    return bool(report.adapter_sha256 or (not failed and report.run_hash and report.footprint))


def _record_check(owner: Owner, report: Report) -> None:
    ledger = owner.ledger
    status = owner.status
    earlier_run = owner.run_key()
    progress = status.progress
    checkpoint = status.checkpoint
    ledger.checked = ledger.request
    ledger.output_uri = owner.spec.output.uri
    ledger.footprint = report.footprint
    # The spec may have been edited while the check ran.
    ledger.measured_for_gpus = owner.spec.resources.uses_gpus and report.measured_for_gpus is not False
    ledger.finished = ledger.request if report.adapter_sha256 or report.stored else None
    ledger.answered = report.answered
    ledger.promoted = None
    ledger.exported = []
    status.scores = None
    status.score_summary = None
    status.trials = None
    status.progress = None
    status.checkpoint = None
    report.record(status, owner.job.metadata.name, owner.spec.output.uri)
    ledger.sweep = status.run_id if owner.spec.sweep else None
    ledger.stored = owner.run_key() if report.stored else None
    if not ledger.finished and earlier_run == owner.run_key():
        # The check has named the same run again, so its progress still holds.
        status.progress = progress
        status.checkpoint = checkpoint


def _record_training(owner: Owner, report: Report) -> None:
    owner.ledger.finished = owner.ledger.checked
    owner.ledger.answered = report.answered


def _record_promotion(owner: Owner, report: Report) -> None:
    owner.ledger.promoted = owner.ledger.request
    Report(adapter_sha256=report.adapter_sha256).record(owner.status, owner.job.metadata.name, owner.spec.output.uri)


def _record_export(owner: Owner, report: Report) -> None:
    output = owner.spec.output
    run = owner.status.run_id or ""
    owner.status.exported = exports_of(output, run, report.digests_by_uri(output, run))
    owner.ledger.exported = owner.export_keys()
    # One request may have several exports, and each gets all the retries.
    owner.ledger.crashes = owner.ledger.crashes | {"export": 0}


STAGES: dict[Stage, StageDefinition] = {
    "check": StageDefinition(
        waiting_phase="Checking",
        subject=lambda owner: owner.ledger.request or "",
        replacing_fields=_check_fields,
        pod_spec=lambda owner: owner.spec,
        access=_check_access,
        resources=requirements.for_check,
        resources_field="helperPods",
        is_result=_is_check_result,
        record_success=_record_check,
    ),
    "train": StageDefinition(
        waiting_phase="Pending",
        subject=Owner.run_key,
        replacing_fields=_training_fields,
        pod_spec=_planned_spec,
        access=_training_access,
        resources=requirements.for_training,
        resources_field="resources",
        is_result=lambda report, _failed: bool(report.adapter_sha256 or report.answered),
        record_success=_record_training,
    ),
    "score": StageDefinition(
        waiting_phase="Scoring",
        subject=lambda owner: owner.ledger.request or "",
        replacing_fields=_helper_fields,
        pod_spec=lambda owner: owner.spec,
        access=lambda spec: Access(writes=[spec.output], reads=[], asks=spec.scoring.judges if spec.scoring else []),
        resources=requirements.for_check,
        resources_field="helperPods",
        is_result=lambda report, _failed: bool(report.adapter_sha256),
        record_success=_record_promotion,
    ),
    "export": StageDefinition(
        waiting_phase="Exporting",
        subject=lambda owner: digest(owner.export_keys())[:16],
        replacing_fields=_helper_fields,
        pod_spec=lambda owner: owner.spec,
        access=_export_access,
        resources=requirements.for_export,
        resources_field="helperPods",
        is_result=lambda report, _failed: bool(report.exported),
        record_success=_record_export,
    ),
}


def is_wanted(owner: Owner, stage: Stage, job: Json) -> bool:
    """Returns whether the Job is what the spec, as it is now, would start."""
    if owner.status.phase == "Failed" or stage != owner.stage:
        return False
    return job["metadata"].get("annotations", {}).get(KEY_ANNOTATION) == STAGES[stage].job_key(owner)
