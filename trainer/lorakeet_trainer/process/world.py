"""The processes that train together. With one, nothing here touches torch.distributed."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Long, because ranks wait for one another through downloads. Noticing a hang is the launcher's job.
_TIMEOUT = timedelta(hours=12)


class PeerLost(Exception):
    """Another rank has gone away."""


@dataclass
class World:
    node: int = 0
    nodes: int = 1
    local_rank: int = 0
    local_size: int = 1
    _store: Any = None
    _group: Any = None
    _stop_at: float | None = None

    @property
    def rank(self) -> int:
        return self.node * self.local_size + self.local_rank

    @property
    def size(self) -> int:
        return self.nodes * self.local_size

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.local_rank) if torch.cuda.is_available() else torch.device("cpu")

    def connect(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.size > 1:
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._store = dist.TCPStore(address, port, self.size, self.rank == 0, _TIMEOUT)
            backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
            with self.watching_peers():
                dist.init_process_group(
                    backend, store=self._store, rank=self.rank, world_size=self.size, timeout=_TIMEOUT
                )
                # NCCL takes its buffers at the first call. Later, torch's cache may have filled the GPU.
                self.reduce(torch.zeros(1, device=self.device))

    def keep_one_for_each_node(self) -> bool:
        """For `split`, where one process drives all of a node's GPUs. Returns whether this is that process."""
        if self.local_size > 1:
            self._group = dist.new_group(list(range(0, self.size, self.local_size)), timeout=_TIMEOUT)
            self.barrier(everyone=True)
        kept, self.local_size = self.local_rank == 0, 1
        return kept

    @contextmanager
    def watching_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # gloo raises the plain kind.
            if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
                raise PeerLost(str(error).partition("\n")[0]) from None
            raise

    def reduce(self, tensor: Tensor, operation: Any = None) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, operation or dist.ReduceOp.SUM, self._group)
        return tensor

    def least(self, value: float) -> float:
        return self.reduce(torch.tensor([value], dtype=torch.float64), dist.ReduceOp.MIN).item()

    def barrier(self, everyone: bool = False) -> None:
        if self.size > 1:
            dist.all_reduce(torch.zeros(1), group=None if everyone else self._group)

    def share(self, content: bytes) -> bytes:
        """The first rank's content, on every rank."""
        if self.size == 1:
            return content
        size = int(self.reduce(torch.tensor([len(content) if self.rank == 0 else 0])).item())
        buffer = bytearray(content) if self.rank == 0 else bytearray(size)
        if size:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self._group)
        return bytes(buffer)

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._stop_at = self._stop_at or time.monotonic()

    def seconds_since_stop(self) -> float | None:
        """Also passes the request between ranks, so that one in a long step hears of it before the step's end."""
        if self._store and self._stop_at:
            self._store.set("stop", "1")
        elif self._store and self._store.check(["stop"]):
            self.request_stop()
        return None if self._stop_at is None else time.monotonic() - self._stop_at
