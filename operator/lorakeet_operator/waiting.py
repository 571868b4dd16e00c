"""This module explains why a Job's pods do not start, or do not go away."""

import re
from datetime import datetime, timedelta

from lorakeet.base import Json
from lorakeet_operator import reasons
from lorakeet_operator.attempt import condition, container_state, has_ended

_STUCK_CONTAINER = {
    "ErrImagePull": reasons.IMAGE_PULL_FAILED,
    "ImagePullBackOff": reasons.IMAGE_PULL_FAILED,
    "ErrImageNeverPull": reasons.IMAGE_PULL_FAILED,
    "InvalidImageName": reasons.IMAGE_PULL_FAILED,
    "CreateContainerConfigError": reasons.MISSING_CONFIGURATION,
    "CreateContainerError": reasons.CONTAINER_NOT_CREATED,
}


def overdue_at(pod: Json) -> datetime | None:
    """Returns when a pod that was told to stop should long have gone. Its deletion time includes the grace period."""
    deleted = pod["metadata"].get("deletionTimestamp")
    return datetime.fromisoformat(deleted) + timedelta(seconds=60) if deleted and not has_ended(pod) else None


def explain(job: Json, pods: list[Json], warning: Json | None) -> tuple[str, str] | None:
    """Returns a reason and a message if something keeps the pods from starting. `warning` is the newest such Event."""
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        waits_for = f"admission by the Kueue queue {queue}" if queue else "whatever suspended it"
        return reasons.QUEUED, f"Job {job['metadata']['name']} is waiting for {waits_for}"
    for pod in pods:
        if found := _explain_pod(pod):
            return found
    return _explain_warning(warning) if warning else None


def _explain_pod(pod: Json) -> tuple[str, str] | None:
    if unscheduled := condition(pod, "PodScheduled", "False"):
        message = unscheduled.get("message", "")
        if re.search(r"persistentvolumeclaim .* not found", message):
            cause = message.partition(" preemption:")[0]
            return reasons.MISSING_CONFIGURATION, f"{cause} Create the claim in this namespace."
        return unscheduled.get("reason", reasons.UNSCHEDULABLE), message
    waiting = container_state(pod, "waiting")
    reason = _STUCK_CONTAINER.get(waiting.get("reason", ""))
    if reason == reasons.IMAGE_PULL_FAILED:
        # The kubelet's own text is not used, because it alternates between two forms at each try.
        image = pod["status"]["containerStatuses"][0]["image"]
        return reason, f"cannot pull the image {image}; check its name, and pod.imagePullSecrets"
    return (reason, waiting.get("message", "")) if reason else None


def _explain_warning(warning: Json) -> tuple[str, str]:
    # Each try has a new pod name, which would rewrite the status.
    message = re.sub(r'^Error creating: pods "[^"]*" is ', "the pod is ", warning.get("message", ""))
    if "violates PodSecurity" in message:
        return reasons.POD_SECURITY_VIOLATION, message
    if re.search(r"(exceeded|failed) quota", message):
        return reasons.QUOTA_EXCEEDED, message
    if "not found" in message:
        return reasons.MISSING_CONFIGURATION, message
    return warning.get("reason", reasons.POD_NOT_STARTED), message
