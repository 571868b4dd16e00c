"""Keeps account, in the ledger, of what a job uses up: retries, running time and GPU time."""

from datetime import datetime, timedelta

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.reports import Stage
from lorakeet.status import Ledger
from lorakeet_operator import attempt

_LONGEST_BACKOFF = 300
_FREE_MISHAPS = 2


def renew(ledger: Ledger, now: datetime) -> None:
    ledger.crashes, ledger.running_seconds, ledger.running_since = {}, 0, ledger.running_since and now
    clear_setbacks(ledger)


def clear_setbacks(ledger: Ledger) -> None:
    ledger.setbacks, ledger.not_before, ledger.last_setback = 0, None, None


def charge_retry(ledger: Ledger, stage: Stage, ending: attempt.Ending, progressed: bool, max_retries: int) -> bool:
    """Whether the ending counts as a crash. Raises when it is one too many."""
    repeated = ending.kind == "mishap" and ledger.setbacks >= _FREE_MISHAPS and not progressed
    if ending.kind != "crash" and not repeated:
        return False
    ledger.crashes = ledger.crashes | {stage: ledger.crashes.get(stage, 0) + 1}
    if ledger.crashes[stage] > max_retries:
        summary = f"the {stage} stage crashed, and maxRetries ({max_retries}) is used up"
        raise Failure(Reason.RETRIES_EXHAUSTED, f"{summary}: {ending.message}")
    return True


def back_off(ledger: Ledger, stage: Stage, ending: attempt.Ending, progressed: bool, now: datetime) -> None:
    ledger.setbacks = 0 if progressed else ledger.setbacks + 1
    # A check or an export that crashes has usually met a store that is down, so its retries are spread over minutes.
    growth = 2 ** min(ledger.setbacks, 10)
    delay = 15 * growth if stage != "train" and ending.kind == "crash" else 5 * max(growth // 2 - 1, 0)
    ledger.not_before, ledger.last_setback = now + timedelta(seconds=min(delay, _LONGEST_BACKOFF)), ending.message


def count_running_time(ledger: Ledger, pods: list[Json], now: datetime) -> None:
    if starts := [start for pod in pods if (start := attempt.running_since(pod))]:
        ledger.running_since = ledger.running_since or min(starts)
    elif since := ledger.running_since:
        ledger.running_seconds += _seconds_until_end(since, pods, now)
        ledger.running_since = None


def count_gpu_time(ledger: Ledger, training_pods: list[Json], gpus: int, now: datetime) -> None:
    if starts := [start for pod in training_pods if (start := attempt.running_since(pod))]:
        if gpus and not ledger.gpus_since:
            ledger.gpus_held, ledger.gpus_since = gpus, min(starts)
    elif since := ledger.gpus_since:
        ledger.gpu_seconds += ledger.gpus_held * _seconds_until_end(since, training_pods, now)
        ledger.gpus_held, ledger.gpus_since = 0, None


def _seconds_until_end(since: datetime, pods: list[Json], now: datetime) -> int:
    """The operator may have been away since the pods ended."""
    ends = [attempt.container_state(pod, "terminated").get("finishedAt") for pod in pods]
    end = max((at for text in ends if text and (at := datetime.fromisoformat(text)) >= since), default=now)
    return max(int((end - since).total_seconds()), 0)


def deadline_at(ledger: Ledger, seconds: int, now: datetime) -> datetime:
    """Were the pods to run without a break from here on."""
    return (ledger.running_since or now) + timedelta(seconds=seconds - ledger.running_seconds)
