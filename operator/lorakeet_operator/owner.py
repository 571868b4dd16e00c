"""This module holds a FineTuneJob as one pass sees it, and computes the hashes that identify its work."""

from dataclasses import dataclass

from lorakeet.base import digest
from lorakeet.job import FineTuneJob, Spec
from lorakeet.reports import Stage
from lorakeet.status import Ledger, Status


def saved_step(status: Status) -> int:
    return status.checkpoint.step if status.checkpoint else 0


def run_key(status: Status) -> str:
    """Returns a hash of the run, or the sweep, that the last successful check named."""
    assert status.ledger
    return digest([status.ledger.sweep or status.run_id, status.ledger.output_uri])[:16]


@dataclass(frozen=True)
class Owner:
    """An owner is a valid FineTuneJob, together with the status that the pass is bringing up to date."""

    job: FineTuneJob
    uid: str
    labels: dict[str, str]
    status: Status

    @property
    def spec(self) -> Spec:
        return self.job.spec

    @property
    def ledger(self) -> Ledger:
        assert self.status.ledger
        return self.status.ledger

    @property
    def queue_labels(self) -> dict[str, str]:
        """Returns the labels that go on to the training Job. With a GitOps tool's labels, that tool would prune it."""
        return {key: value for key, value in self.labels.items() if key.startswith("kueue.x-k8s.io/")}

    @property
    def stage(self) -> Stage:
        """Returns the first stage that the current request has not passed, or else the last stage."""
        if self.ledger.checked != self.ledger.request:
            return "check"
        if self.ledger.finished != self.ledger.request or self.ledger.answered != self.spec.answers_key():
            return "train"
        return "score" if self.spec.is_judged and self.ledger.promoted != self.ledger.request else "export"

    @property
    def checked_id(self) -> str | None:
        """Returns the id that the check gave. A sweep keeps it, when `status.runId` has become its winner's."""
        return self.ledger.sweep or self.status.run_id

    @property
    def is_complete(self) -> bool:
        return self.stage == "export" and self.ledger.exported == self.export_keys()

    @property
    def is_scoring(self) -> bool:
        """Returns whether training is over, and the answers or their grades are what is left."""
        return self.stage == "score" or (self.spec.is_judged and self.ledger.stored == self.run_key())

    @property
    def is_at_pause(self) -> bool:
        return self.spec.pause_at_step is not None and self.saved_step >= self.spec.pause_at_step

    @property
    def saved_step(self) -> int:
        return saved_step(self.status)

    @property
    def gpus_per_pod(self) -> int:
        """Returns the number of GPUs that each training pod holds, or 0 while `auto` has no plan."""
        resources = self.spec.resources
        planned = self.status.estimate and self.status.estimate.gpus
        return (planned or 0) if resources.gpus == "auto" else resources.gpus

    @property
    def needs_gpu_footprint(self) -> bool:
        """Returns whether GPUs are to be planned from sizes for a CPU, whose weights may be twice as large."""
        resources = self.spec.resources
        plans = resources.uses_gpus and resources.gpu_memory is not None
        return plans and self.stage == "train" and not self.ledger.measured_for_gpus

    def request_key(self) -> str:
        """Returns a hash of what is asked for: the recipe, the output and the `requestedAt` annotation.

        It covers `scoring` and `sweep` too. An edit of those keeps the runs, and needs a new check all the same.
        """
        parts = [self.spec.recipe(), self.spec.output.uri, self.status.last_handled_requested_at]
        judging = self.spec.dump(include={"scoring", "sweep"}, exclude_defaults=True)
        return digest([*parts, judging] if judging else parts)[:16]

    def run_key(self) -> str:
        return run_key(self.status)

    def export_keys(self) -> list[str]:
        """Returns a hash for each export that the spec asks for."""
        output = self.spec.output
        wanted: list[list[object]] = [["merge"]] if output.merges else []
        if output.gguf_quantization:
            wanted.append(["gguf", output.gguf_quantization])
        for target in output.publish:
            # A target that uses none of these settings keeps the hash that it had before they existed.
            settings = target.dump(include={"path", "versioned"}, exclude_defaults=True)
            quantization = target.content == "gguf" and output.gguf_quantization
            wanted.append([target.uri, target.content, *filter(None, (settings, quantization))])
        if output.keep_runs:
            wanted.append(["keepRuns", output.keep_runs])
        return [digest([self.ledger.request, self.run_key(), *item])[:16] for item in wanted]
