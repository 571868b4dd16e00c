"""Hands a run's figures to its trackers.

Each tracker has a process of its own, which reads a file that training only appends to. So no client's retries, hang or
crash can reach the training, and none holds up its end for long.
"""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from lorakeet.base import Json, Model
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.operating import Output, Tracking
from lorakeet_trainer.storage.run_folder import RunFolder

Notify = Callable[[str, str], None]
Outcome = Literal["finished", "stopped", "failed"]
PARTING_SECONDS = 45
_TRACKERS = ("wandb", "mlflow", "tensorboard")
_QUIET = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class Heading(Model):
    """The feed's first line. Rows of metrics follow, and the outcome comes last."""

    run_id: str
    key: str  # the same in every attempt at the run
    tracking: Tracking
    output: Output
    parameters: Json


def _wanted(tracking: Tracking) -> list[str]:
    return [name for name in _TRACKERS if getattr(tracking, name)]


def check_trackers(tracking: Tracking, notify: Notify) -> None:
    for name in _wanted(tracking):
        if not find_spec(name):
            fix = "install Lorakeet with its [tracking] extra"
            raise Failure(Reason.INVALID_SPEC, f"tracking.{name} needs a library that is not installed; {fix}")
    if tracking.mlflow and not (tracking.mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")):
        notify("TrackerUnavailable", "MLflow has no server; set tracking.mlflow.trackingUri or MLFLOW_TRACKING_URI")


def _flattened(node: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in node.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value) if isinstance(value, list) else value
    return flat


class Feed:
    def __init__(self, heading: Heading, folder: Path, grace: float, notify: Notify) -> None:
        self._every, self._folder, self._notify, self._seen = heading.tracking.log_every_steps, folder, notify, 0
        self._last: Json | None = None  # a row that was passed over, and is due if it is the last
        self._grace = grace
        folder.mkdir()
        self._append(heading.dump(exclude_unset=True))
        # Not the ranks' variables, or accelerate would take the sender for one of them.
        environment = {key: value for key, value in os.environ.items() if not key.endswith(("RANK", "WORLD_SIZE"))}
        self._senders = {
            name: subprocess.Popen(
                [sys.executable, "-m", "lorakeet_trainer.tracking.sender", name, str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # the clients quote requests; what matters comes through a file
                env=_QUIET | environment | {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"},
                start_new_session=True,  # Ctrl-C is for the training
            )
            for name in _wanted(heading.tracking)
        }

    def _append(self, line: Json) -> None:
        with (self._folder / "feed.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def send(self, metrics: list[Json]) -> None:
        """Takes all rows so far. Those from before a resume go too: a tracker may have missed them."""
        for row in metrics[self._seen :]:
            self._last = row
            if row["step"] == 1 or row["step"] % self._every == 0 or "evalLoss" in row:
                self._append(row)
                self._last = None
        self._seen = len(metrics)
        for name in self._senders:
            if trouble := self._trouble(name):
                self._notify("TrackerUnavailable", f"cannot report to {name}, and training goes on: {trouble}")

    def _trouble(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self._folder / f"{name}.trouble").read_text(errors="replace")
        return ""

    def end(self, outcome: Outcome) -> None:
        """Only the first call counts."""
        senders, self._senders = self._senders, {}
        if self._last and outcome == "finished":
            self._append(self._last)
        self._append({"outcome": outcome})
        deadline = time.monotonic() + (
            PARTING_SECONDS if outcome == "finished" else min(PARTING_SECONDS, self._grace / 4)
        )
        for name, sender in senders.items():
            with suppress(subprocess.TimeoutExpired):
                sender.wait(max(deadline - time.monotonic(), 0))
            if sender.returncode != 0:
                cause = self._trouble(name) or "it did not answer in time"
                self._notify("TrackerUnavailable", f"{name} lacks figures that metrics.jsonl has: {cause}")
            with suppress(ProcessLookupError):
                os.killpg(sender.pid, signal.SIGKILL)  # with whatever its client started
            sender.communicate()


@contextmanager
def tracked(spec: Spec, recipe: Json, run: RunFolder, scratch: Path, notify: Notify) -> Iterator[Feed | None]:
    if not _wanted(spec.tracking):
        yield None
        return
    # Not the run id, which comes again when a deleted run is trained anew.
    run.store.create("attempts/tracker-key", uuid.uuid4().hex.encode())
    heading = Heading(
        run_id=run.run_id,
        key=(run.store.read("attempts/tracker-key") or b"").decode(),
        tracking=spec.tracking,
        output=spec.output,
        parameters=_flattened(recipe),
    )
    feed = Feed(heading, scratch / "tracking", spec.pod.termination_grace_period_seconds, notify)
    try:
        yield feed
    except Failure:
        feed.end("failed")
        raise
    finally:
        feed.end("stopped")  # anything but a Failure is tried again
