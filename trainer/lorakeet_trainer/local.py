"""Runs a job's stages on this machine."""

import logging
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob
from lorakeet.operating import Resources
from lorakeet.reports import EXIT_INTERRUPTED, Stage, Task, estimate_for, exports_of, success_message
from lorakeet.status import Status, utc_now
from lorakeet_trainer.check import check
from lorakeet_trainer.device import gpu_problem, has_gpu_build, usable_gpus
from lorakeet_trainer.export.stage import export
from lorakeet_trainer.process.launcher import Launcher, Layout
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.scoring.stage import score
from lorakeet_trainer.train.stage import train

log = logging.getLogger(__name__)


class Crashed(Exception):
    """A training process ended without a reason of its own."""


def on_this_machine(job: FineTuneJob) -> FineTuneJob:
    """Returns the job with this machine's GPUs in place of `resources`.

    A GPU that is present and cannot be used stays in a job that asks for one, so that `train_job` refuses it.
    """
    gpus = usable_gpus()
    if job.spec.resources.uses_gpus and (problem := gpu_problem()):
        if has_gpu_build():
            gpus = 1
        else:
            log.warning("warning: training will not use this machine's GPU: %s", problem)
    resources = Resources(gpus=gpus)
    return job.model_copy(update={"spec": job.spec.model_copy(update={"resources": resources})})


@contextmanager
def _stage(name: Stage, status: Status) -> Iterator[tuple[Reporter, Path]]:
    """Gives a stage a reporter and a scratch folder. Its warnings go into the status however it ends."""
    reporter = Reporter()
    try:
        with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
            yield reporter, Path(scratch)
    finally:
        for notice in reporter.report.warnings(f"the log of the {name} stage"):
            status.warn(notice)


def check_job(job: FineTuneJob, status: Status, write: bool) -> None:
    status.enter("Checking", "Checking", "", utc_now())
    with _stage("check", status) as (reporter, scratch):
        check(job, reporter, scratch, write)
    reporter.report.record(status, job.metadata.name, job.spec.output.uri)
    assert reporter.report.footprint
    status.estimate = estimate_for(job.spec, reporter.report.footprint)
    if status.adapter:
        status.enter("Succeeded", "Reused", f"Reused the finished run {status.run_id}", utc_now())
    elif reporter.report.answered:
        status.enter("Scoring", "Reused", f"Reused the finished run {status.run_id}", utc_now())
    else:
        status.enter("Pending", "Checked", "The check passed", utc_now())


def train_job(job: FineTuneJob, status: Status, processes: int | None = None) -> None:
    """Trains a job that `check_job` has prepared, or raises.

    It leaves the status Succeeded or Suspended, or else Scoring in a job that `score_job` is to take on.
    """
    assert status.run_id
    if job.spec.resources.uses_gpus and has_gpu_build() and (problem := gpu_problem()):
        message = f"this machine's GPU cannot be used: {problem}, or set resources.gpus to 0 to train on the CPU"
        raise Failure(Reason.INVALID_SPEC, message)
    processes = processes or max(job.spec.resources.gpu_count, 1)
    with _stage("train", status) as (reporter, scratch):
        try:
            if processes == 1:
                train(job.spec, status.run_id, world := World(), reporter, scratch)
                stopped = world.seconds_since_stop() is not None
            else:
                stopped = _launch(Task(job=job, run_id=status.run_id), processes, reporter, scratch)
        finally:
            reporter.report.record(status, job.metadata.name, job.spec.output.uri)
            reporter.report.record_scores(status, job)
    if reporter.report.answered and not stopped:
        status.enter("Scoring", "Scoring", "Stored the adapter and its answers", utc_now())
    elif reporter.report.stored:
        status.enter("Suspended", "Interrupted", "Stored the adapter; run it again to score it", utc_now())
    elif status.adapter and stopped and exports_of(job.spec.output, status.run_id):
        status.enter("Suspended", "Interrupted", "Stored the adapter; run it again to export it", utc_now())
    elif status.adapter:
        status.enter("Succeeded", "Trained", success_message(status), utc_now())
    else:
        step = status.checkpoint.step if status.checkpoint else 0
        paused = step >= (job.spec.pause_at_step or float("inf"))
        fix = "raise or remove pauseAtStep to go on" if paused else "run it again to go on"
        status.enter("Suspended", "Paused" if paused else "Interrupted", f"Saved at step {step}; {fix}", utc_now())


def score_job(job: FineTuneJob, status: Status) -> None:
    """Grades a job whose status is Scoring, and promotes its run. It raises a Failure if the gate does not hold."""
    assert status.run_id
    with _stage("score", status) as (reporter, scratch):
        try:
            score(job.spec, status.run_id, reporter, scratch)
        finally:
            reporter.report.record(status, job.metadata.name, job.spec.output.uri)
            reporter.report.record_scores(status, job)
    status.enter("Succeeded", "Scored", success_message(status), utc_now())


def export_job(job: FineTuneJob, status: Status) -> None:
    assert status.run_id
    assert status.adapter or not job.spec.is_judged, "only a run that score_job has promoted may be exported"
    output = job.spec.output
    if not (exports_of(output, status.run_id) or output.keep_runs):
        return
    with _stage("export", status) as (reporter, scratch):
        export(job.spec, status.run_id, reporter, scratch, job.metadata.namespace)
    status.exported = exports_of(output, status.run_id, reporter.report.digests_by_uri(output, status.run_id))
    if status.exported:
        status.enter("Succeeded", "Exported", success_message(status), utc_now())


def _launch(task: Task, processes: int, reporter: Reporter, scratch: Path) -> bool:
    """Trains in several processes, and returns whether they were asked to stop."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threads = max(torch.get_num_threads() // processes, 1)
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": str(threads)}
    launcher = Launcher("train", task, Layout(processes), scratch, environment)
    code, report = launcher.wait()
    reporter.report = report
    if report.failure:
        raise Failure(report.failure, report.message or "")
    if code not in (0, EXIT_INTERRUPTED):
        raise Crashed(report.message or f"a training process exited with {code}")
    return launcher.asked_to_stop
