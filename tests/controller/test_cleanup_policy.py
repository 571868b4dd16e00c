from datetime import UTC, datetime, timedelta

import pytest

from lorakeet.status import Ledger
from lorakeet_operator.children import Children
from lorakeet_operator.names import job_name
from lorakeet_operator.policies import cleanup
from tests.support.simulation import Simulation

FINISHED = datetime(2030, 1, 1, tzinfo=UTC)
ENDED = [("check", 1), *(("train", number) for number in range(1, 6))]
OPEN = ("train", 6)


def jobs(numbered):
    return [{"metadata": {"name": job_name("job", "u", stage, number)}} for stage, number in numbered]


@pytest.mark.parametrize(
    ("completion_time", "ttl", "age", "removed"),
    [
        (None, 0, 10**6, [("train", 1), ("train", 2)]),
        (FINISHED, None, 10**6, [("train", 1), ("train", 2)]),
        (FINISHED, 60, 59, [("train", 1), ("train", 2)]),
        (FINISHED, 60, 60, ENDED),
        (FINISHED, 0, 0, ENDED),
    ],
)
def test_three_ended_jobs_of_a_stage_stay_until_the_ttl_and_the_open_one_after_it(completion_time, ttl, age, removed):
    ledger = Ledger(settled={"check": 1, "train": 5})
    children = Children({"name": "job", "uid": "u"}, jobs([*ENDED, OPEN]), [], ledger)
    expiry = cleanup.expires_at(completion_time, ttl)
    assert cleanup.surplus_jobs(children, expiry, FINISHED + timedelta(seconds=age)) == jobs(removed)


def test_no_job_is_removed_before_its_ending_is_in_the_stored_status():
    world = Simulation()
    world.edit(ttlSecondsAfterFinished=0)
    world.advance()
    world.end("check", 2)
    world.job_controller()
    first = world.reconcile()
    assert (first.status.phase, first.delete) == ("Failed", [])
    assert len(world.reconcile().delete) == 1
