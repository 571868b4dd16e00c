"""A stand-in for CUDA graphs. Like a real one, it repeats the recorded operations on the same memory, and no Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_recording: list["Graph"] = []


class Graph:
    """Takes the place of `torch.cuda.CUDAGraph`. Under `shapes` no operation has numbers, and so none is kept."""

    def __init__(self) -> None:
        self.operations: list[Callable[[], None]] = []

    def replay(self) -> None:
        for operation in self.operations:
            operation()


def recording() -> Graph | None:
    """Returns the graph that is being recorded, if there is one."""
    return _recording[-1] if _recording else None


def install(torch: Any) -> None:
    @contextmanager
    def record(graph: Graph, **_: Any) -> Iterator[None]:
        _recording.append(graph)
        torch.cuda.set_sync_debug_mode("error")  # A real recording fails when the host waits for the GPU.
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
            _recording.pop()

    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = record
