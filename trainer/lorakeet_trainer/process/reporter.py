"""Holds a stage's state, and passes it on when it changes."""

import logging
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lorakeet.errors import Failure
from lorakeet.reports import Report
from lorakeet.status import MAX_MESSAGE_LENGTH, MAX_NOTICE_LENGTH, Notice
from lorakeet_trainer.process.redaction import RedactingFormatter, printable, redact

log = logging.getLogger(__name__)

_MOST_LOGGED_FOR_A_REASON = 1000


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
        self._warned: defaultdict[str, set[str]] = defaultdict(set)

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
        """Logs and reports each distinct warning once. A repeat costs only a look-up, so every row may call this."""
        warned = self._warned[reason]
        if message in warned or len(warned) > _MOST_LOGGED_FOR_A_REASON:
            return
        warned.add(message)
        if len(warned) > _MOST_LOGGED_FOR_A_REASON:
            message = f"there are over {_MOST_LOGGED_FOR_A_REASON:,} {reason} warnings, and the rest are not shown"
        log.warning("warning: %s", message)
        self.report.warn(Notice(reason=reason, message=safe(message, MAX_NOTICE_LENGTH)))
        self.beat()

    def fail(self, failure: Failure) -> None:
        self.report.failure = failure.reason
        self.report.message = safe(failure.message, MAX_MESSAGE_LENGTH)
