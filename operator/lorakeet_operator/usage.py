"""This module counts, in the ledger, how long a job's pods have run and how much GPU time they have used."""

from datetime import datetime

from lorakeet.base import Json
from lorakeet.status import Ledger
from lorakeet_operator import attempt


def count_running_time(ledger: Ledger, pods: list[Json], now: datetime) -> None:
    """Starts the clock when a pod runs, and adds up the time once none does."""
    if start := _first_start(pods):
        ledger.running_since = ledger.running_since or start
    elif since := ledger.running_since:
        ledger.running_seconds += _seconds_until_end(since, pods, now)
        ledger.running_since = None


def count_gpu_time(ledger: Ledger, training_pods: list[Json], gpus: int, now: datetime) -> None:
    """Counts the training pods' running time once for each of the `gpus` that they hold together."""
    if start := _first_start(training_pods):
        if gpus and not ledger.gpus_since:
            ledger.gpus_held = gpus
            ledger.gpus_since = start
    elif since := ledger.gpus_since:
        ledger.gpu_seconds += ledger.gpus_held * _seconds_until_end(since, training_pods, now)
        ledger.gpus_held = 0
        ledger.gpus_since = None


def _first_start(pods: list[Json]) -> datetime | None:
    return min(filter(None, map(attempt.running_since, pods)), default=None)


def _seconds_until_end(since: datetime, pods: list[Json], now: datetime) -> int:
    """Returns the seconds until the last pod ended. That may be long ago, if the operator has been away."""
    ends = [attempt.container_state(pod, "terminated").get("finishedAt") for pod in pods]
    end = max((at for text in ends if text and (at := datetime.fromisoformat(text)) >= since), default=now)
    return max(int((end - since).total_seconds()), 0)
