"""The operator under load, against a real API server and Job controller. No pod runs."""

import asyncio
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import peak_host_bytes
from hack.control_plane import eventually
from lorakeet.base import Json
from lorakeet.job import PLURAL
from lorakeet_operator.cluster import Cluster
from tests.support.kube import Operator, started_control_plane
from tests.support.manifests import manifest

JOBS, OTHER_PODS, IDLE_SECONDS = 1000, 5000, 30


def create_all(documents: list[Json], namespace: str) -> None:
    async def create() -> None:
        cluster, waiting = await Cluster.connect(), iter(documents)

        async def worker() -> None:
            for document in waiting:
                await cluster.create(document | {"metadata": document["metadata"] | {"namespace": namespace}})

        await asyncio.gather(*(worker() for _ in range(20)))
        await cluster.close()

    asyncio.run(create())


def served(kube: Any, resource: str, verbs: str, code: str = r"\d+") -> int:
    """Requests that the API server has answered, by its own count."""
    pattern = rf'^apiserver_request_total{{code="{code}".*resource="(?:{resource})".*verb="(?:{verbs})".*}} (\d+)$'
    return sum(map(int, re.findall(pattern, kube("get", "--raw", "/metrics"), re.MULTILINE)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, started_control_plane(Path(folder)) as kube:
        os.environ["KUBECONFIG"] = str(kube.kubeconfig)
        with Operator(kube, "bench").running() as running:
            process = psutil.Process(running.pid)

            def mebibytes() -> str:
                return f"{process.memory_info().rss / 2**20:.0f} MiB"

            create_all([manifest("warm-up", suspend=True)], "default")
            kube.until("warm-up", phase="Suspended")
            before = mebibytes()
            pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "c", "image": "other"}]}}
            create_all([pod | {"metadata": {"name": f"other-{n}"}} for n in range(OTHER_PODS)], "default")
            print(f"Memory before and after {OTHER_PODS:,} unrelated pods: {before}, {mebibytes()}")

            started = time.monotonic()
            create_all([manifest(f"job-{n}") for n in range(JOBS)], "default")
            eventually(lambda: time.sleep(1) or served(kube, "jobs", "POST", "201") >= JOBS, 600)  # type: ignore[func-returns-value]
            print(f"From the first of {JOBS:,} FineTuneJobs to the last first Job: {time.monotonic() - started:.0f} s")

            eventually(lambda: time.sleep(5) or served(kube, "pods", "POST", "201") >= OTHER_PODS + JOBS, 600)  # type: ignore[func-returns-value]
            time.sleep(10)
            # The Job controller writes only the status of Jobs, which is a PUT.
            counts = []
            for pause in (IDLE_SECONDS, 0):
                counts.append(served(kube, PLURAL, "PUT|PATCH") + served(kube, "jobs|services", "POST|DELETE"))
                time.sleep(pause)
            print(f"Writes in {IDLE_SECONDS} s while nothing changes: {counts[1] - counts[0]}")
            print(f"Peak memory: {peak_host_bytes(running.pid) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
