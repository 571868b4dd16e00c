"""One process of a stage, as the launcher starts it. It leaves its state in a file and its verdict in its exit code."""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from lorakeet.errors import Failure
from lorakeet.reports import EXIT_INTERRUPTED, EXIT_PEER_LOST, Report, Task
from lorakeet_trainer.process.redaction import conceal_queries
from lorakeet_trainer.process.reporter import Reporter, log_to_stderr, safe
from lorakeet_trainer.process.signals import exit_now
from lorakeet_trainer.process.startup import import_libraries
from lorakeet_trainer.storage.store import StoreUnavailable

log = logging.getLogger("lorakeet_trainer.process.worker")


class ReportFile:
    """The file through which the launcher sees a worker's state."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written_at = 0.0
        self._activity = ""

    def publish(self, report: Report) -> None:
        if time.monotonic() - self._written_at > 0.2 or (report.activity or "") != self._activity:
            self.write(report)

    def write(self, report: Report) -> None:
        self._written_at = time.monotonic()
        self._activity = report.activity or ""
        draft = self._path.with_suffix(".new")
        draft.write_text(report.to_json(), encoding="utf-8")
        draft.replace(self._path)


def _run(stage: str, task: Task, position: list[int], reporter: Reporter, scratch: Path) -> int:
    # The imports are here so that a broken image is reported like any other crash.
    import_libraries()

    if stage == "check":
        from lorakeet_trainer.check import check

        check(task.job, reporter, scratch)
        return 0

    assert task.run_id
    if stage == "export":
        from lorakeet_trainer.export.stage import export

        export(task.job.spec, task.run_id, reporter, scratch, task.job.metadata.namespace)
        return 0

    if stage == "score":
        from lorakeet_trainer.scoring.stage import score

        score(task.job.spec, task.run_id, reporter, scratch)
        return 0

    from lorakeet_trainer.process.world import PeerLost, World
    from lorakeet_trainer.train.stage import require_devices, train

    require_devices(task.job.spec.resources.gpu_count, reporter)
    try:
        return 0 if train(task.job.spec, task.run_id, World(*position), reporter, scratch) else EXIT_INTERRUPTED
    except PeerLost as error:
        log.error("lost the connection to another rank: %s", error)
        return EXIT_PEER_LOST


def _end_with_parent() -> None:
    """Ends this process when the launcher, which holds the other end of standard input, has gone."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    stage = sys.argv[1]
    scratch = Path(sys.argv[2])
    position = [int(number) for number in sys.argv[3:]]
    node, _, local_rank, local_size = position
    rank = node * local_size + local_rank
    log_to_stderr(f"[rank {rank}] " if rank else "", logging.WARNING if local_rank else logging.INFO)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    file = ReportFile(scratch / f"report-{local_rank}.json")
    reporter = Reporter(file.publish)
    # Until the loop takes over, a stop simply kills: there is nothing to save, and Python's handlers would not run
    # while torch waits for another rank.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    task = Task.model_validate_json((scratch / "task.json").read_bytes())
    conceal_queries(task.job.spec)
    try:
        code = _run(stage, task, position, reporter, scratch)
    except Failure as failure:
        failure.suggest_hub(task.job.spec.input_uris())
        reporter.fail(failure)
        code = failure.exit_code
    except StoreUnavailable as error:
        log.error("%s", error)
        reporter.report.message = safe(str(error), 1000)
        # The check has shown that the address is right, so this is an outage, which costs no retry.
        code = EXIT_INTERRUPTED if stage == "train" else 1
    except Exception as error:
        log.exception("unexpected error")
        reporter.report.message = safe(f"{type(error).__name__}: {error}", 1000)
        code = 1
    file.write(reporter.report)
    exit_now(code)


if __name__ == "__main__":
    main()
