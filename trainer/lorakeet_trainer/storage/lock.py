"""This module keeps two writers of one folder apart, with nothing but the store's create-only put.

A writer holds the claim with the highest number, and rewrites it every few seconds. Once a claim has stood still for
a while, its writer is taken for dead, and the next one creates the next number. No two clocks are ever compared.
"""

import copy
import itertools
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lorakeet.errors import Failure, Reason
from lorakeet.uris import SecretRef
from lorakeet_trainer.storage.store import LONG_PATIENCE, SHORT_PATIENCE, Store, StoreUnavailable

LOCK = ".lorakeet-lock-"
BEAT_SECONDS = 5.0
# A waiter counts the looks that the store has answered, so an outage that silences both sides ends no claim.
_LOOKS_FOR_A_BEAT = 5
_SILENT_BEATS = 12


class LockLost(StoreUnavailable):
    """Another writer has taken this one for dead."""


class Lock:
    """A lock is one writer's claim on a folder."""

    def __init__(self, store: Store, work: str) -> None:
        self._store = store
        self._work = work
        self._owner = f"{work} {uuid.uuid4().hex} "
        self._number = 0

    def through(self, store: Store) -> "Lock":
        """Returns the same claim, reached with another client."""
        twin = copy.copy(self)
        twin._store = store
        return twin

    def ensure_held(self) -> None:
        """Raises LockLost if this writer may write no more."""
        if not self._claim(self._number).startswith(self._owner) or self._store.exists(f"{LOCK}{self._number + 1}"):
            raise LockLost(f"another job has taken over publishing to {self._store.uri}")

    def _claim(self, number: int) -> str:
        return (self._store.read(f"{LOCK}{number}") or b"").decode(errors="replace")

    def _highest(self) -> int:
        found = (re.fullmatch(rf"{re.escape(LOCK)}([0-9]+)", entry.path) for entry in self._store.list())
        return max((int(match[1]) for match in found if match), default=0)

    def acquire(self, tell: Callable[[str], None]) -> None:
        while True:
            last = self._highest()
            seen = self._claim(last) if last else ""
            if last and not seen.startswith(f"{self._work} "):
                tell(f"waiting for another job that publishes to {self._store.uri}")
                if (dead := self._wait(last)) is None:
                    continue
                seen = dead
            if not self._store.create(f"{LOCK}{last + 1}", self._owner.encode()):
                continue
            # Numbers are used again after a release, so a slow writer may have jumped in beside a living one.
            if self._highest() == last + 1 and (not last or self._claim(last) == seen):
                self._number = last + 1
                return
            self._store.delete(f"{LOCK}{last + 1}")

    def _wait(self, number: int) -> str | None:
        """Returns a claim once it is dead, or None once it is gone."""
        seen = None
        unchanged = 0
        while unchanged < _SILENT_BEATS * _LOOKS_FOR_A_BEAT:
            if (claim := self._store.read(f"{LOCK}{number}")) is None:
                return None
            unchanged = unchanged + 1 if claim == seen else 0
            seen = claim
            time.sleep(BEAT_SECONDS / _LOOKS_FOR_A_BEAT)
        return (seen or b"").decode(errors="replace")

    def beat_until(self, done: threading.Event) -> None:
        for beat in itertools.count():
            if done.wait(BEAT_SECONDS):
                return
            # The writer finds out for itself that the store is down, or that the lock is lost.
            with suppress(Failure, StoreUnavailable):
                self.ensure_held()
                self._store.write(f"{LOCK}{self._number}", f"{self._owner}{beat}".encode())

    def release(self) -> None:
        """Removes this claim and then the dead ones, which keep others waiting until they are gone."""
        self.ensure_held()
        for number in range(self._number, 0, -1):
            self._store.delete(f"{LOCK}{number}")


@contextmanager
def locked(uri: str, secret: SecretRef | None, work: str, tell: Callable[[str], None]) -> Iterator[Lock]:
    """Waits for the folder, and holds it. `work` names what is to be written.

    A claim for the same work is taken over at once: it is that of an attempt that was killed, and has the same bytes.
    """
    lock = Lock(Store(uri, Reason.OUTPUT_NOT_WRITABLE, LONG_PATIENCE, secret), work)
    lock.acquire(tell)
    # A writer that has given up on the store must not wait as long again for a beat or for the release.
    hasty = lock.through(Store(uri, Reason.OUTPUT_NOT_WRITABLE, SHORT_PATIENCE, secret))
    done = threading.Event()
    beating = threading.Thread(target=hasty.beat_until, args=[done], daemon=True)
    beating.start()
    try:
        yield lock
    finally:
        done.set()
        beating.join()
        with suppress(Failure, StoreUnavailable):
            hasty.release()
