"""A pod's warnings on their way to Events and the status."""

import pytest

from lorakeet.reports import Notice, Report
from tests.support.simulation import Simulation


def notices(count, reason="ColumnIgnored"):
    return [Notice(reason=reason, message=f"column {number}") for number in range(count)]


def end(world, stage, code, raised):
    """Ends the stage's pod with these warnings, and returns the warning Events that follow."""
    world.advance()
    world.end(stage, code)
    state = world.pods[-1]["status"]["containerStatuses"][0]["state"]["terminated"]
    state["message"] = Report.parse(state["message"]).model_copy(update={"notices": raised}).to_termination_message()
    world.job_controller()
    events = [event for _ in range(2) for event in world.reconcile().events]
    kinds = {"MoreWarnings", *(notice.reason for notice in raised)}
    return [Notice(reason=event.reason, message=event.message) for event in events if event.reason in kinds]


@pytest.mark.parametrize("code", [0, 2], ids=["passed", "failed"])
def test_a_ninth_warning_and_a_second_for_a_reason_become_events_and_status(code):
    world = Simulation()
    assert end(world, "check", code, notices(12)) == notices(12) == world.reconcile().status.warnings
    world.edit(lora={"rank": 8})
    assert world.reconcile().status.warnings is None


def test_a_later_attempt_announces_only_what_is_new():
    world = Simulation()
    end(world, "check", 0, [])
    assert end(world, "train", 75, notices(1)) == notices(1)
    assert end(world, "train", 0, notices(2)) == notices(2)[1:]


def test_warnings_without_room_are_counted():
    world = Simulation()
    for stage, reason in (("check", "ColumnIgnored"), ("train", "SlowPath")):
        *listed, rest = end(world, stage, 0, notices(100, reason))
        name = next(job["metadata"]["name"] for job in world.jobs if stage in job["metadata"]["name"])
        assert rest.message == f"{100 - len(listed)} more warnings are in the log of Job {name}"
        assert rest in world.reconcile().status.warnings
