"""The audit compares the cache with the API server now and then, to mend what a watch missed and to find dead ones."""

import asyncio
import logging

from lorakeet.job import PLURAL
from lorakeet_operator.cache import WATCHED
from lorakeet_operator.cluster import Cluster
from lorakeet_operator.controller import Controller
from lorakeet_operator.names import UID_LABEL
from lorakeet_operator.settings import Settings

log = logging.getLogger(__name__)


class Audit:
    def __init__(self, cluster: Cluster, controller: Controller, settings: Settings) -> None:
        self._cluster = cluster
        self._controller = controller
        self._settings = settings
        self._behind: dict[str, set[tuple[str, str | None]]] = {}
        self.dead_watches: set[str] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._settings.audit_seconds)
            for plural in WATCHED:
                try:
                    await self._compare(plural)
                except Exception as error:  # A restart would not bring the API server back.
                    log.warning("could not list %s: %r", plural, error)
                    self._behind.pop(plural, None)

    async def _compare(self, plural: str) -> None:
        cached = self._controller.cache.all(plural)
        selector = {} if plural == PLURAL else {"labelSelector": UID_LABEL}
        listed = {}
        for namespace in self._settings.namespaces or [""]:
            for item in await self._cluster.items(plural, namespace, True, **selector):
                listed[item["metadata"]["uid"]] = item["metadata"]["resourceVersion"]
        # kopf lists again after a broken watch, but says nothing about what was deleted meanwhile.
        for uid in cached.keys() - listed.keys():
            self._controller.notice(plural, cached[uid], deleted=True)
        versions = {uid: item["metadata"]["resourceVersion"] for uid, item in cached.items()}
        behind = {(uid, versions.get(uid)) for uid, version in listed.items() if versions.get(uid) != version}
        # A watch is dead when an object is out of date at two audits, with no news of it in between.
        if behind & self._behind.get(plural, set()):
            log.error("the watch on %s has stopped delivering changes", plural)
            self.dead_watches.add(plural)
        else:
            self.dead_watches.discard(plural)
        self._behind[plural] = behind
