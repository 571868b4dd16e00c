"""Watches a trainer's steps from outside, through torch's optimizer hook, on a real card or on the null GPU."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from hack.nullgpu import driver
from lorakeet.base import Json

_WARM_UP_STEPS = 2
_TIMED_STEPS = 3


@dataclass
class Result:
    """What one step of a job takes. Sizes are in bytes."""

    modelled: bool
    """Whether the times are modelled on the null GPU, and not measured."""
    failure: str = ""
    """Why the job did not run, if it did not."""
    out_of_memory: bool = False
    seconds: float = 0
    launches: int = 0
    """The number of kernels."""
    waits: int = 0
    """The number of times that the host waits for the GPU."""
    peak: int = 0
    """The most that the allocator has handed out, from the start of loading."""
    pinned: int = 0
    """The peak of the host memory that torch has pinned."""
    seconds_by_kind: dict[str, float] = field(default_factory=dict)
    """The parts of a modelled time."""
    profile: list[Json] = field(default_factory=list)
    """The fields of `roofline.Entry` for each operation. A real card gives its kernels, with no arithmetic or bytes."""


def steps_needed(modelled: bool) -> int:
    return _WARM_UP_STEPS + 1 + (0 if modelled else _TIMED_STEPS)


class Watcher:
    """Fills in a result as the steps end. The last step runs under a tool, after the peaks have been taken."""

    def __init__(self, modelled: bool) -> None:
        self.result = Result(modelled)
        self.steps_left = steps_needed(modelled)
        self._tool = ExitStack()

    def after_step(self, *_: object) -> None:
        self.steps_left -= 1
        if self.steps_left > 0:
            self._note_step()
        if self.steps_left == 1:
            self.result.peak = torch.cuda.max_memory_allocated()
            self.result.pinned = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
            self._start_tool()
        elif self.steps_left == 0:
            self._tool.close()
            self._read_tool()

    def _note_step(self) -> None:
        raise NotImplementedError

    def _start_tool(self) -> None:
        raise NotImplementedError

    def _read_tool(self) -> None:
        raise NotImplementedError


class NullWatcher(Watcher):
    """Takes the driver's counts of the second step, and models the time of the third, which must launch the same."""

    def __init__(self, rank: int) -> None:
        super().__init__(modelled=True)
        self._adapter_width = 3 * rank  # One product may serve the adapters of the query, the key and the value.
        self._totals = driver.Work(), 0

    def _note_step(self) -> None:
        work, waits = self._totals
        self._totals = driver.work(), driver.read("waits")
        self._work = self._totals[0].minus(work)
        self.result.launches = self._work.kernels
        self.result.waits = self._totals[1] - waits

    def _start_tool(self) -> None:
        from benchmarks.roofline import Roofline

        self._counter = self._tool.enter_context(Roofline(self._work, self._adapter_width))

    def _read_tool(self) -> None:
        self.result.seconds_by_kind = dict(self._counter.seconds)
        self.result.seconds = sum(self._counter.seconds.values())
        self.result.profile = [asdict(entry) for entry in self._counter.profile()]


class RealWatcher(Watcher):
    """Times the steps after the first two by the clock, and counts one more with torch's profiler."""

    def __init__(self) -> None:
        super().__init__(modelled=False)
        self._started = 0.0

    def _note_step(self) -> None:
        if self.steps_left in (_TIMED_STEPS + 1, 1):
            torch.cuda.synchronize()
            now = time.perf_counter()
            self.result.seconds = (now - self._started) / _TIMED_STEPS
            self._started = now

    def _start_tool(self) -> None:
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        self._profiler: Any = self._tool.enter_context(torch.profiler.profile(activities=activities))

    def _read_tool(self) -> None:
        # The profiler's own summary would take longer than all of the steps.
        counts: Counter[str] = Counter()
        nanoseconds: Counter[str] = Counter()
        for event in self._profiler.profiler.kineto_results.events():
            counts[name := event.name()] += 1
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                nanoseconds[name] += event.duration_ns()
        self.result.launches = sum(count for name, count in counts.items() if "LaunchKernel" in name)
        waits = sum(count for name, count in counts.items() if name.startswith("cu") and "Synchronize" in name)
        self.result.waits = max(0, waits - 1)  # The profiler itself waits as it stops.
        self.result.profile = [
            {"name": name, "launches": counts[name], "seconds": total / 1e9}
            for name, total in nanoseconds.most_common()
        ]
