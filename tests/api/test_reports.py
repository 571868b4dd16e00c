import json

from hypothesis import given
from hypothesis import strategies as st

from lorakeet.base import as_quantity, quantity_value
from lorakeet.reports import REPORT_PREFIX, Notice, Report
from lorakeet.status import short_duration
from tests.support import reports


@given(st.text(max_size=3), st.integers(0, 1000), st.integers(0, 30))
def test_any_outcome_fits_a_termination_message(piece, repeats, notices):
    text = piece * repeats
    report = Report.model_validate(
        reports.checked(message=text, notices=[{"reason": "A", "message": text[:1000]}] * notices)
    )
    message = report.to_termination_message()
    parsed = Report.parse(message)
    assert len(message.encode()) <= 4096 and parsed.footprint == report.footprint
    assert parsed.notices + report.notices[: parsed.unlisted] == report.notices
    assert text.startswith(parsed.message.removesuffix("..."))


def test_a_report_with_many_warnings_keeps_to_what_an_older_operator_takes():
    report = Report(notices=[Notice(reason="A", message=str(number)) for number in range(12)])
    assert Report.parse(report.to_termination_message()) == report
    assert len(json.loads(report.to_termination_message())["notices"]) == 8


def test_each_reason_gets_into_a_termination_message_before_any_gets_in_twice():
    notices = [Notice(reason=reason, message=f"{number:0200}") for reason in "ABC" for number in range(20)]
    parsed = Report.parse(Report(notices=notices, unlisted=5).to_termination_message())
    assert [notice.reason for notice in parsed.notices[:6]] == list("ABCABC")
    assert parsed.warnings("the log")[-1].message == f"{65 - len(parsed.notices)} more warnings are in the log"


def test_the_last_valid_report_in_a_log_counts():
    lines = ['{"activity": "old"}', '{"activity": "new"}', '{"progress": {"step": -1}}', '{"activity": "cut']
    log = "".join(f"{REPORT_PREFIX}{line}\nother output\n" for line in lines)
    assert Report.last_in(log).activity == "new" and Report.last_in("other output") is None


def test_quantities_and_durations():
    assert [quantity_value(text) for text in ("500m", "2", "1.5Gi", "1G", "3k")] == [0.5, 2, 1.5 * 2**30, 1e9, 3000]
    assert [as_quantity(size) for size in (1, 2**30 + 1, 10.5 * 2**30)] == ["1Mi", "1025Mi", "11Gi"]
    assert [short_duration(seconds) for seconds in (0, 200, 18_720, 183_600)] == ["0s", "3m20s", "5h12m", "2d3h"]
