"""This module turns the runs that `output.keepRuns` has removed into Events."""

from lorakeet.base import digest
from lorakeet.reports import Report, run_id
from lorakeet_operator import reasons
from lorakeet_operator.passes import Pass

_RUNS_IN_AN_EVENT = 12  # An Event's message holds 1,024 characters.


def _key(report: Report) -> str:
    return digest(report.removed)[:8]


def announce(this: Pass, report: Report) -> None:
    """Names the runs that an export has removed, in as many Events as it takes."""
    if not report.removed:
        return
    names = [run_id(this.metadata["name"], run_hash) for run_hash in report.removed]
    if (more := (report.removed_count or 0) - len(names)) > 0:
        names.append(f"and {more:,} more, which are in the export's log")
    for at in range(0, len(names), _RUNS_IN_AN_EVENT):
        listed = ", ".join(names[at : at + _RUNS_IN_AN_EVENT])
        this.announce("Normal", reasons.RUNS_REMOVED, f"output.keepRuns has removed {listed}")
    if not report.exported:
        seen = set(map(_key, this.observed.reports.values()))
        this.ledger.stated_removals = [*(key for key in this.ledger.stated_removals or () if key in seen), _key(report)]


def announce_of_stopped_exports(this: Pass) -> None:
    """Announces what was removed by exports whose Jobs were deleted. Every later pass sees their outcomes again."""
    jobs = {job["metadata"]["uid"] for job in this.observed.jobs}
    for key, report in this.observed.reports.items():
        if not (key in jobs or report.exported or _key(report) in (this.ledger.stated_removals or ())):
            announce(this, report)
