"""The deadline policy limits the pods' running time, over all attempts, to `activeDeadlineSeconds`."""

from datetime import datetime, timedelta

from lorakeet.status import Ledger


def reset(ledger: Ledger, now: datetime) -> None:
    """Starts the clock again at zero. Pods that are running count from now on."""
    ledger.running_seconds = 0
    if ledger.running_since:
        ledger.running_since = now


def is_exceeded(ledger: Ledger, limit: int | None, now: datetime) -> bool:
    """Returns whether the pods have run for `limit` seconds."""
    if limit is None:
        return False
    current = (now - ledger.running_since).total_seconds() if ledger.running_since else 0
    return ledger.running_seconds + current >= limit


def expires_at(ledger: Ledger, limit: int | None) -> datetime | None:
    """Returns when the running pods reach the limit. It returns None while no pod runs, as the clock stands still."""
    if limit is None or not ledger.running_since:
        return None
    return ledger.running_since + timedelta(seconds=limit - ledger.running_seconds)
