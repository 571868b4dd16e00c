"""These are the reasons that the operator gives in conditions and Events. A failure's are in `lorakeet.Reason`."""

from typing import Final

# With these reasons, the job is going as planned.
CHECKING: Final = "Checking"
STARTING: Final = "Starting"
QUEUED: Final = "Queued"
TRAINING: Final = "Training"
SCORING: Final = "Scoring"
EXPORTING: Final = "Exporting"
STOPPING: Final = "Stopping"
SUSPENDED: Final = "Suspended"
PAUSED: Final = "Paused"
TRAINED: Final = "Trained"
SCORED: Final = "Scored"
REUSED: Final = "Reused"
EXPORTED: Final = "Exported"

# With these reasons, something keeps the pods from starting.
BACKING_OFF: Final = "BackingOff"
CONTAINER_NOT_CREATED: Final = "ContainerNotCreated"
IMAGE_PULL_FAILED: Final = "ImagePullFailed"
JOB_REFUSED: Final = "JobRefused"
LIMIT_RANGE_VIOLATION: Final = "LimitRangeViolation"
MISSING_CONFIGURATION: Final = "MissingConfiguration"
NODE_LOST: Final = "NodeLost"
POD_NOT_STARTED: Final = "PodNotStarted"
POD_SECURITY_VIOLATION: Final = "PodSecurityViolation"
QUOTA_EXCEEDED: Final = "QuotaExceeded"
UNSCHEDULABLE: Final = "Unschedulable"

# With these reasons, training goes on, and something about it is amiss.
CHECKPOINT_FAILED: Final = "CheckpointFailed"
PROGRESS_UNKNOWN: Final = "ProgressUnknown"
WAITING_FOR_SAVE: Final = "WaitingForSave"

# These Events say what has become of steps that were not saved.
CHECKPOINT_SAVED: Final = "CheckpointSaved"
WORK_LOST: Final = "WorkLost"

# This Event names the runs that `output.keepRuns` has removed.
RUNS_REMOVED: Final = "RunsRemoved"

# This Event says that a Job was deleted, as that was the only way to stop a sidecar.
SIDECAR_NOT_STOPPED: Final = "SidecarNotStopped"

# These Events say that an attempt has ended and that another follows.
CRASHED: Final = "Crashed"
INTERRUPTED: Final = "Interrupted"
START_TIMED_OUT: Final = "StartTimedOut"

_NORMAL = {CHECKING, STARTING, QUEUED, TRAINING, SCORING, EXPORTING, STOPPING, SUSPENDED, PAUSED}
_NORMAL |= {TRAINED, SCORED, REUSED, EXPORTED}


def event_type(reason: str) -> str:
    """Returns the type of the Event that announces a reason."""
    return "Normal" if reason in _NORMAL else "Warning"
