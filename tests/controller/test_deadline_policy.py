from datetime import UTC, datetime, timedelta

from lorakeet.status import Ledger
from lorakeet_operator.policies import deadline


def at(seconds):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def test_earlier_attempts_and_the_running_one_count_together():
    ledger = Ledger(running_seconds=70, running_since=at(1000))
    assert deadline.expires_at(ledger, 100) == at(1030)
    assert [deadline.is_exceeded(ledger, 100, at(seconds)) for seconds in (1029, 1030)] == [False, True]


def test_the_clock_stands_still_while_no_pod_runs():
    ledger = Ledger(running_seconds=99)
    assert deadline.expires_at(ledger, 100) is None
    assert not deadline.is_exceeded(ledger, 100, at(10**6))
    assert deadline.is_exceeded(ledger, 99, at(0))


def test_a_job_without_a_limit_never_expires():
    ledger = Ledger(running_seconds=10**9, running_since=at(0))
    assert deadline.expires_at(ledger, None) is None
    assert not deadline.is_exceeded(ledger, None, at(10**6))


def test_a_reset_gives_the_whole_limit_again_and_starts_no_clock():
    running = Ledger(running_seconds=70, running_since=at(0))
    idle = Ledger(running_seconds=100)
    deadline.reset(running, at(500))
    deadline.reset(idle, at(500))
    assert deadline.expires_at(running, 100) == at(600)
    assert not deadline.is_exceeded(idle, 100, at(10**6))
