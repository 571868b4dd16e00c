"""Fetches what no watch delivers, within one budget of calls: reports from pods' logs, and warning Events."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from lorakeet.base import Json
from lorakeet.reports import Report
from lorakeet_operator import attempt
from lorakeet_operator.cache import Cache, Family
from lorakeet_operator.cluster import Cluster

log = logging.getLogger(__name__)

_CALLS_A_SECOND = 20
_SECONDS = {"log": 3, "events": 6}


@dataclass
class _Wish:
    about: Json
    due: float


class Poller:
    def __init__(self, cluster: Cluster, cache: Cache, changed: Callable[[str], None]) -> None:
        self._cluster, self._cache, self._changed = cluster, cache, changed
        self._wishes: dict[tuple[str, str], _Wish] = {}

    def want(self, uid: str, follow: Json | None, suspect: Json | None) -> None:
        for kind, about in (("log", follow), ("events", suspect)):
            if not about:
                self._wishes.pop((uid, kind), None)
            else:
                self._wishes.setdefault((uid, kind), _Wish(about, time.monotonic() + _SECONDS[kind])).about = about

    async def run(self) -> None:
        async with asyncio.TaskGroup() as calls:
            while True:
                await asyncio.sleep(0.5)
                now = time.monotonic()
                # The longest overdue first: with many jobs, each is simply asked less often.
                due = sorted((wish.due, key) for key, wish in self._wishes.items() if wish.due <= now)
                for _, key in due[: _CALLS_A_SECOND // 2]:
                    self._wishes[key].due = float("inf")
                    calls.create_task(self._poll(*key, self._wishes[key]))

    async def _poll(self, uid: str, kind: str, wish: _Wish) -> None:
        try:
            if not (family := self._cache.families.get(uid)):
                self._wishes.pop((uid, kind), None)
            elif await (self._read_log if kind == "log" else self._read_events)(family, wish.about):
                self._changed(uid)
        except Exception as error:  # a node may be unreachable, and the next poll may do better
            log.debug("could not read the %s of %s: %r", kind, wish.about["metadata"]["name"], error)
        wish.due = time.monotonic() + _SECONDS[kind]

    async def _read_log(self, family: Family, pod: Json) -> bool:
        report, job_uid = Report.last_in(await self._cluster.log_tail(pod)), attempt.job_uid_of(pod)
        current = family.objects["pods"].get(pod["metadata"]["uid"])
        # The pod may have ended meanwhile, and its outcome is newer.
        if not (report and job_uid and current and attempt.running_since(current)) or report == family.reports.get(
            job_uid
        ):
            return False
        family.reports[job_uid] = report
        return True

    async def _read_events(self, family: Family, about: Json) -> bool:
        warning, uid = await self._cluster.newest_warning(about), about["metadata"]["uid"]
        if not warning or warning == family.warnings.get(uid):
            return False
        family.warnings[uid] = warning
        return True
