"""What SIGTERM and Ctrl-C do."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPS = (signal.SIGTERM, signal.SIGINT)


class Interrupted(BaseException):
    """A stop came when there was nothing to save."""


@contextmanager
def on_stop(action: Callable[[], None]) -> Iterator[None]:
    before = [signal.signal(number, lambda *_: action()) for number in _STOPS]
    try:
        yield
    finally:
        for number, handler in zip(_STOPS, before, strict=True):
            signal.signal(number, handler)


def interrupt() -> None:
    raise Interrupted


def exit_now(code: int) -> None:
    """Ends the process without waiting for download threads, or for a process group whose other ranks are gone."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)
