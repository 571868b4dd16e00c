"""This module reads one attempt, which is a Job and its pods, to tell whether it has ended and how."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from lorakeet.base import Json
from lorakeet.errors import Reason
from lorakeet.reports import EXIT_INTERRUPTED, EXIT_PEER_LOST, REPORT_PREFIX, Report
from lorakeet_operator.names import CONTAINER, STAGE_LABEL
from lorakeet_operator.stages import STAGES


@dataclass(frozen=True)
class Ending:
    """An ending says how an attempt ended.

    A failure is final, a crash counts against `maxRetries`, and an interruption is free. A transient failure, such as a
    broken connection between ranks, is free too, and counts as a crash once it keeps coming with no progress.
    """

    kind: Literal["success", "failure", "crash", "interruption", "transient"]
    message: str = ""
    reason: Reason | None = None
    report: Report | None = None


def condition(resource: Json, kind: str, status: str = "True") -> Json | None:
    conditions = resource.get("status", {}).get("conditions") or []
    return next((item for item in conditions if item["type"] == kind and item["status"] == status), None)


def annotation(resource: Json, key: str) -> str | None:
    return resource["metadata"].get("annotations", {}).get(key)


def is_ending(job: Json) -> bool:
    """Returns whether the Job's outcome is decided, so that it makes no more pods."""
    return any(condition(job, kind) for kind in ("FailureTarget", "SuccessCriteriaMet", "Failed", "Complete"))


def container_state(pod: Json, state: str) -> Json:
    statuses = pod.get("status", {}).get("containerStatuses") or []
    return next((item["state"].get(state) for item in statuses if item["name"] == CONTAINER), None) or {}


def has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def has_started(pod: Json) -> bool:
    """Returns whether the pod has started. That also holds between its container's end and its own."""
    return has_ended(pod) or bool(container_state(pod, "running") or container_state(pod, "terminated"))


def running_since(pod: Json) -> datetime | None:
    started = container_state(pod, "running").get("startedAt")
    return datetime.fromisoformat(started) if started and not has_ended(pod) else None


def is_first(pod: Json) -> bool:
    """Returns whether the pod has the first rank, whose reports alone carry progress and results."""
    return pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", "0") == "0"


def outcome_of(pod: Json) -> Report | None:
    return Report.parse(container_state(pod, "terminated").get("message", ""))


def job_uid_of(pod: Json) -> str | None:
    return next((owner["uid"] for owner in pod["metadata"].get("ownerReferences", []) if owner["kind"] == "Job"), None)


def ending(job: Json, pods: list[Json], last_report: Report | None) -> Ending | None:
    """Returns how the attempt ended, or None until the Job and all its pods have ended."""
    failed = condition(job, "Failed")
    if not (failed or condition(job, "Complete")) or not all(map(has_ended, pods)):
        return None
    stage = job["metadata"]["labels"][STAGE_LABEL]
    report = next((outcome for pod in pods if is_first(pod) and (outcome := outcome_of(pod))), last_report)
    if report and STAGES[stage].is_result(report, bool(failed)):
        return Ending("success", report=report)
    if not failed:
        if any(map(is_first, pods)):
            return Ending(
                "crash", "the pod ended without a result; pod.image must be built from a Lorakeet trainer image"
            )
        return Ending("interruption", "the pod was removed before its result was read")
    for outcome in [*map(outcome_of, pods), report]:
        if outcome and outcome.failure:
            return Ending("failure", outcome.message or "", outcome.failure, report)
    if any(container_state(pod, "terminated").get("reason") == "OOMKilled" for pod in pods):
        field = STAGES[stage].memory_field
        message = f"the {stage} pod was killed for using too much host memory (OOMKilled); raise {field}"
        return Ending("failure", message, Reason.OUT_OF_MEMORY, report)
    disruption = next((found for pod in pods if (found := condition(pod, "DisruptionTarget"))), None)
    rule = re.search(r"rule at index (\d)$", failed.get("message", ""))
    crashed = [pod for pod in pods if _crashed(pod)]
    # A pod that is deleted and does not stop in time is killed, and may be gone by now.
    killed_on_removal = not crashed and "exit code 137" in failed.get("message", "")
    if disruption or (rule and rule[1] == "0"):
        cause = (disruption or {}).get("message") or "evicted or preempted"
        # The kubelet's own evictions are for a full disk or memory, which this very pod may cause each time.
        pressure = any(pod["status"].get("reason") == "Evicted" for pod in pods)
        return Ending("transient" if pressure else "interruption", f"the pod was disrupted: {cause}", report=report)
    if crashed or (rule and rule[1] == "2" and not killed_on_removal):
        return Ending("crash", _crash_message(crashed[0]) if crashed else failed["message"], report=report)
    refused = next((pod["status"]["message"] for pod in pods if pod["status"].get("message")), None)
    said = next((outcome.message for outcome in map(outcome_of, pods) if outcome and outcome.message), None)
    codes = {container_state(pod, "terminated").get("exitCode") for pod in pods}
    kind: Literal["transient", "interruption"] = "transient" if EXIT_PEER_LOST in codes else "interruption"
    return Ending(kind, said or refused or "the pod was stopped", report=report)


def _crashed(pod: Json) -> bool:
    code = container_state(pod, "terminated").get("exitCode", 0)
    return code not in (0, EXIT_INTERRUPTED, EXIT_PEER_LOST) and "deletionTimestamp" not in pod["metadata"]


def _crash_message(pod: Json) -> str:
    if (outcome := outcome_of(pod)) and outcome.message:
        return outcome.message
    state = container_state(pod, "terminated")
    lines = [line for line in state.get("message", "").splitlines() if not line.startswith(REPORT_PREFIX)]
    return "\n".join([f"exit code {state['exitCode']}", *lines[-12:]])
