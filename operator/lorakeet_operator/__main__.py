"""This is the operator's process. kopf keeps the watches and serves the health probe.

Only `on.event` handlers are used: kopf's other kinds add a finalizer or write to the resource.
"""

import asyncio
import logging
import os
from typing import Any

import kopf

from lorakeet.job import GROUP, PLURAL, VERSION
from lorakeet.version import __version__
from lorakeet_operator.audit import Audit
from lorakeet_operator.cluster import Cluster
from lorakeet_operator.controller import Controller
from lorakeet_operator.names import UID_LABEL
from lorakeet_operator.settings import SETTINGS_VARIABLE, Settings

log = logging.getLogger("lorakeet_operator")

_CHILDREN = (("batch", "v1", "jobs"), ("", "v1", "pods"))


def _registry(controller: Controller, audit: Audit) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def on_event(*, event: Any, resource: kopf.Resource, **_: Any) -> None:
        controller.notice(resource.plural, event["object"], deleted=event["type"] == "DELETED")

    for selector in ((GROUP, VERSION, PLURAL), *_CHILDREN):
        kopf.on.event(*selector, registry=registry)(on_event)

    @kopf.on.login(registry=registry)
    async def login(**arguments: Any) -> Any:
        in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ
        return (kopf.login_with_service_account if in_cluster else kopf.login_with_kubeconfig)(**arguments)

    @kopf.on.probe(registry=registry, errors=kopf.ErrorsMode.PERMANENT)
    async def watches(**_: Any) -> str:
        if audit.dead_watches:
            raise kopf.PermanentError(f"dead watches: {', '.join(sorted(audit.dead_watches))}")
        return "alive"

    return registry


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Scanning would need to watch CRDs and namespaces.
    settings.watching.server_timeout = 600
    settings.watching.client_timeout = 660
    settings.watching.chunk_size = 250
    settings.queueing.idle_timeout = 0.5  # An idle worker holds its object's whole body.
    for selector in _CHILDREN:
        # The server filters, because a handler's own filter would still stream every pod in the cluster.
        settings.watching.label_selectors[selector] = UID_LABEL
    return settings


async def serve(settings: Settings) -> None:
    log.info("Lorakeet %s, watching %s", __version__, ", ".join(settings.namespaces) or "all namespaces")
    cluster = await Cluster.connect()
    controller = Controller(cluster, settings)
    audit = Audit(cluster, controller, settings)
    # A task that fails ends the group, and so the process.
    async with controller.metrics.served(settings.health_host, settings.metrics_port), asyncio.TaskGroup() as group:
        tasks = [group.create_task(controller.run()), group.create_task(audit.run())]
        await kopf.operator(
            registry=_registry(controller, audit),
            settings=_kopf_settings(),
            standalone=True,
            clusterwide=not settings.namespaces,
            namespaces=settings.namespaces,
            liveness_endpoint=f"http://{settings.health_host}:{settings.health_port}/healthz",
        )
        for task in tasks:
            task.cancel()
    await cluster.close()


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    asyncio.run(serve(Settings.model_validate_json(os.environ[SETTINGS_VARIABLE])))


if __name__ == "__main__":
    main()
