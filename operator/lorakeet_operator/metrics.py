"""This module serves Prometheus metrics. Those about jobs are read from their statuses, so a restart loses nothing."""

from collections import Counter as Tally
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet.job import PLURAL
from lorakeet.status import Ledger, Phase, utc_now
from lorakeet_operator.cache import Cache
from lorakeet_operator.reconcile import stored_status

# The label is not `job`, because Prometheus gives that one to the target.
_LABELS = ["namespace", "name"]
_PROGRESS = {
    "step": "Optimizer steps done.",
    "total_steps": "Optimizer steps planned.",
    "loss": "The last step's loss.",
    "eval_loss": "The last evaluation's loss.",
    "tokens_per_second": "Training speed over recent steps, while the job runs.",
    "seconds_remaining": "Training time left, while the job runs.",
}


class _Jobs(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        progress = {
            key: GaugeMetricFamily(f"lorakeet_job_{key}", text, labels=_LABELS) for key, text in _PROGRESS.items()
        }
        gpu_time = CounterMetricFamily("lorakeet_job_gpu_seconds", "GPUs held, times seconds.", labels=_LABELS)
        restarts = CounterMetricFamily("lorakeet_job_restarts", "Stages started again.", labels=_LABELS)
        phases: Tally[str] = Tally()
        for resource in self._cache.all(PLURAL).values():
            status = stored_status(resource)
            labels = [resource["metadata"][label] for label in _LABELS]
            phases[status.phase or "Checking"] += 1
            ledger = status.ledger or Ledger()
            held = max((utc_now() - ledger.gpus_since).total_seconds(), 0) if ledger.gpus_since else 0
            gpu_time.add_metric(labels, ledger.gpu_seconds + ledger.gpus_held * held)
            restarts.add_metric(labels, status.restarts)
            for key, family in progress.items():
                value = getattr(status.progress, key, None)
                if value is not None and (status.phase == "Running" or "second" not in key):
                    family.add_metric(labels, value)
        jobs = GaugeMetricFamily("lorakeet_jobs", "FineTuneJobs in each phase.", labels=["phase"])
        for phase in get_args(Phase):
            jobs.add_metric([phase], phases[phase])
        yield from (jobs, gpu_time, restarts, *progress.values())


class Metrics:
    def __init__(self, cache: Cache) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.errors = Counter("lorakeet_reconcile_errors", "Passes over a job that failed.", registry=registry)
        self.seconds = Histogram("lorakeet_reconcile_seconds", "How long a pass over a job took.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(_Jobs(cache))

    @asynccontextmanager
    async def served(self, host: str, port: int | None) -> AsyncIterator[None]:
        """Serves `/metrics` while the context lasts. It runs on the event loop, which alone touches the cache."""
        application = web.Application()
        application.router.add_get("/metrics", make_aiohttp_handler(self.registry))
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        try:
            if port:
                await web.TCPSite(runner, host, port).start()
            yield
        finally:
            await runner.cleanup()
