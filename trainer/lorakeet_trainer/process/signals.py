"""What SIGTERM and Ctrl-C do."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_STOPS = (signal.SIGTERM, signal.SIGINT)
_REMINDER = signal.SIGUSR2
_REMINDER_SECONDS = 0.2


class Interrupted(BaseException):
    """A stop came when there was nothing to save."""


def hold_stops() -> None:
    """Keeps a stop waiting until the next `on_stop`. A container's first process would otherwise never get it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)


@contextmanager
def _handling(numbers: tuple[int, ...], action: Callable[[], None]) -> Iterator[None]:
    before = [signal.signal(number, lambda *_: action()) for number in numbers]
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def on_stop(action: Callable[[], None]) -> AbstractContextManager[None]:
    return _handling(_STOPS, action)


def on_ctrl_c(action: Callable[[], None]) -> AbstractContextManager[None]:
    return _handling((signal.SIGINT,), action)


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes a stop raise `Interrupted`, again and again until that has left the block.

    Once is not enough: Python drops an exception that is raised in a finalizer, and libraries catch it or wrap it.
    """
    asked = False
    left = threading.Event()
    own_thread = threading.get_ident()

    def stop() -> None:
        nonlocal asked
        asked = True
        raise Interrupted

    def stop_again() -> None:
        if not left.is_set() and not _is_interruption(sys.exception()):
            raise Interrupted

    def remind() -> None:
        while not left.wait(_REMINDER_SECONDS):
            if asked:
                signal.pthread_kill(own_thread, _REMINDER)

    reminder = threading.Thread(target=remind, daemon=True)
    with _handling((_REMINDER,), stop_again):
        reminder.start()
        try:
            with on_stop(stop):
                yield
        except Exception:
            if not asked:
                raise
            raise Interrupted from None
        finally:
            left.set()
            reminder.join()


def _is_interruption(error: BaseException | None) -> bool:
    """Returns whether an error in hand is a stop, or came up while cleaning up after one."""
    return error is not None and (isinstance(error, Interrupted) or _is_interruption(error.__context__))


def exit_now(code: int) -> None:
    """Ends the process without waiting for download threads, or for a process group whose other ranks are gone."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)
