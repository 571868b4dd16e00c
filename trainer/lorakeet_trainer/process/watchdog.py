"""This module tells whether a pod's trainer has stalled, from the files that its own work changes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from lorakeet.job import Spec
from lorakeet.recipe import Pretrained
from lorakeet.reports import Report
from lorakeet.uris import CACHE_VARIABLE, split_uri

TRACKERS_FOLDER = "tracking"  # A tracker's process goes on writing there while the trainer hangs.
_LOOKS = 10  # The files are looked at this often in `runtime.stallSeconds`.


class Watchdog:
    """A watchdog compares each look at the files with the last, since a volume's clock need not be the node's."""

    def __init__(self, spec: Spec, scratch: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds = spec.runtime.stall_seconds
        self._uris = [source.uri for source in spec.inputs() if isinstance(source, Pretrained)]
        self._scratch = scratch
        self._clock = clock
        self._seen: set[tuple[Path, int, int]] = set()
        self._active_at = clock()
        self._looked_at = clock()

    def stall(self, report: Callable[[], Report]) -> str | None:
        """Returns the message for a stall, if there is one. It is cheap to call often."""
        now = self._clock()
        if now - self._looked_at < self._seconds / _LOOKS:
            return None
        self._looked_at = now
        # All downloads come before the first report of progress.
        paths = [*self._own_files(), *(() if report().progress else self._downloads())]
        seen = set()
        for path in paths:
            with suppress(OSError):
                stat = path.stat()
                seen.add((path, stat.st_size, stat.st_mtime_ns))
        if seen - self._seen:
            self._active_at = now
        self._seen = seen
        if now - self._active_at <= self._seconds:
            return None
        return f"the trainer did nothing for {self._seconds} seconds (runtime.stallSeconds), and was ended"

    def _own_files(self) -> Iterator[Path]:
        for parent, folders, names in os.walk(self._scratch):
            folders[:] = [name for name in folders if name != TRACKERS_FOLDER]
            yield from (Path(parent, name) for name in names)

    def _downloads(self) -> Iterator[Path]:
        """Gives the unfinished downloads in the caches that this job may be making, or waiting for another to make."""
        for uri in self._uris:
            scheme = split_uri(uri)[0]
            if scheme == "hf":
                repository = uri.removeprefix("hf://").strip("/").replace("/", "--")
                yield from Path(constants.HF_HUB_CACHE, f"models--{repository}", "blobs").glob("*.incomplete")
            elif scheme not in ("", "pvc") and (cache := os.environ.get(CACHE_VARIABLE)):
                yield from Path(cache).glob("*/*.part")
