"""No warning is lost in silence between the code that raises it and the user."""

import json

from lorakeet.status import Notice, Status, utc_now
from lorakeet_cli.main import main
from lorakeet_trainer.process.reporter import Reporter
from tests.support.project import jsonl


def test_each_distinct_warning_is_logged_and_reported_once(caplog):
    reporter = Reporter()
    raised = [(f"Reason{letter}", f"{letter} {number}") for letter in "ABCDEFGHIJ" for number in range(2)]
    for reason, message in raised * 3:
        reporter.notify(reason, message)
    assert [(notice.reason, notice.message) for notice in reporter.report.warnings("the log")] == raised
    assert caplog.messages == [f"warning: {message}" for _, message in raised]


def test_a_flood_is_bounded_and_counted_and_hides_no_other_reason(caplog):
    reporter = Reporter()
    for number in range(50_000):
        reporter.notify("FileIgnored", f"file {number}")
    reporter.notify("RowsSkipped", "2 rows")
    assert len(caplog.messages) == 1002 and "over 1,000 FileIgnored warnings" in caplog.messages[-2]
    messages = [notice.message for notice in reporter.report.warnings("the log")]
    assert messages == [*(f"file {number}" for number in range(20)), "2 rows", "981 more warnings are in the log"]


def test_two_data_sets_warn_for_the_same_reason(project):
    for column in ("answer", "response"):
        project.write(f"{column}.jsonl", jsonl([{"text": "red bird", column: "sings"}]))
    ran = project.check(datasets=[{"uri": "answer.jsonl"}, {"uri": "response.jsonl"}])
    first, second = (warning["message"] for warning in ran.status["warnings"] if warning["reason"] == "ColumnIgnored")
    assert "'answer'" in first and "'response'" in second and first in ran.log and second in ran.log


def test_watch_prints_each_warning_once(tmp_path, monkeypatch, capsys):
    """A stand-in for kubectl answers with a running job, and then with the same job finished."""
    status = Status(observed_generation=1)
    for phase in ("Running", "Succeeded"):
        status.warn(Notice(reason="ColumnIgnored", message=f"seen while {phase}"))
        status.enter(phase, phase, "", utc_now())
        (tmp_path / phase).write_text(json.dumps({"metadata": {"generation": 1}, "status": status.dump()}))
    (tmp_path / "kubectl").write_text(f"#!/bin/sh\ncd '{tmp_path}' && cat Running && cp Succeeded Running\n")
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("lorakeet_cli.watch._POLL_SECONDS", 0)
    assert main(["watch", "job"]) == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert warnings == ["warning: seen while Running", "warning: seen while Succeeded"]
