from datetime import UTC, datetime

import pytest

from lorakeet import Failure, Reason
from lorakeet.status import Ledger
from lorakeet_operator.attempt import Ending
from lorakeet_operator.policies import retry

NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("kind", "without_progress", "progressed", "counts"),
    [
        ("crash", 0, True, True),
        ("interruption", 9, False, False),
        ("transient", 1, False, False),
        ("transient", 2, False, True),
        ("transient", 2, True, False),
    ],
)
def test_which_endings_use_a_retry(kind, without_progress, progressed, counts):
    ledger = Ledger(attempts_without_progress=without_progress)
    assert retry.count_crash(ledger, "train", Ending(kind), progressed, max_retries=3) == counts
    assert ledger.crashes == ({"train": 1} if counts else {})


def test_each_stage_has_its_own_retries_until_a_reset():
    ledger = Ledger()
    crash = Ending("crash", "exit code 139")
    assert retry.count_crash(ledger, "check", crash, False, max_retries=1)
    assert retry.count_crash(ledger, "train", crash, False, max_retries=1)
    retry.back_off(ledger, "train", crash, False, NOW)
    with pytest.raises(Failure, match=r"train stage crashed, and maxRetries \(1\) is used up: exit code 139") as raised:
        retry.count_crash(ledger, "train", crash, False, max_retries=1)
    assert raised.value.reason == Reason.RETRIES_EXHAUSTED
    retry.reset(ledger)
    assert ledger.dump() == Ledger().dump()


@pytest.mark.parametrize(
    ("stage", "kind", "expected"),
    [
        ("train", "crash", [0, 5, 15, 35, 75, 155, 300, 300]),
        ("check", "interruption", [0, 5, 15, 35, 75, 155, 300, 300]),
        ("check", "crash", [30, 60, 120, 240, 300, 300, 300, 300]),
        ("export", "crash", [30, 60, 120, 240, 300, 300, 300, 300]),
    ],
)
def test_the_delay_grows_to_five_minutes(stage, kind, expected):
    ledger = Ledger()
    delays = []
    for _ in expected:
        retry.back_off(ledger, stage, Ending(kind, "the cause"), False, NOW)
        delays.append((ledger.not_before - NOW).total_seconds())
    assert (delays, ledger.last_ending) == (expected, "the cause")


def test_progress_ends_the_delay():
    ledger = Ledger(attempts_without_progress=7)
    retry.back_off(ledger, "train", Ending("interruption"), True, NOW)
    assert (ledger.not_before, ledger.attempts_without_progress) == (NOW, 0)
