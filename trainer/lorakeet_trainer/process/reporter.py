"""Holds a stage's state, and passes it on when it changes."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lorakeet.errors import Failure
from lorakeet.reports import MAX_NOTICES, Notice, Report
from lorakeet.status import MAX_MESSAGE_LENGTH
from lorakeet_trainer.process.redaction import RedactingFormatter, printable, redact

log = logging.getLogger(__name__)


def log_to_stderr(prefix: str = "", level: int = logging.INFO) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(RedactingFormatter(f"%(asctime)s {prefix}%(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("lorakeet_trainer").setLevel(level)


def safe(text: str, limit: int) -> str:
    return printable(redact(text))[:limit]


class Reporter:
    def __init__(self, publish: Callable[[Report], None] = lambda _: None) -> None:
        self.report = Report()
        self._publish = publish

    def beat(self) -> None:
        """Says that work is going on. A pod's trainer that stays silent for too long is ended."""
        self._publish(self.report)

    def activity(self, text: str) -> None:
        log.info("%s", text)
        self.report.activity = safe(text, 200)
        self.beat()

    @contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        """Keeps the heartbeat going through a wait for another pod, which its own launcher watches."""
        self.activity(text)
        done = threading.Event()

        def keep_beating() -> None:
            while not done.wait(2):
                self.beat()

        thread = threading.Thread(target=keep_beating, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def notify(self, reason: str, message: str) -> None:
        """Warns once for each reason."""
        if len(self.report.notices) < MAX_NOTICES and all(notice.reason != reason for notice in self.report.notices):
            log.warning("warning: %s", message)
            self.report.notices.append(Notice(reason=reason, message=safe(message, 1000)))
            self.beat()

    def fail(self, failure: Failure) -> None:
        self.report.failure = failure.reason
        self.report.message = safe(failure.message, MAX_MESSAGE_LENGTH)
