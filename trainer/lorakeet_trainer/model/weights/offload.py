"""Keeps stored weights in host memory or on disk, and brings each to its device while the one before is multiplied."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lorakeet_trainer.device import Device

Read = Callable[[], Tensor]  # It returns a matrix's stored bytes, in host memory.


class Disk:
    """One nameless scratch file, which goes away with the process."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def put(self, data: Tensor) -> Read:
        offset = self._file.tell()
        self._file.write(data.cpu().numpy().data)
        self._file.flush()
        return partial(self._get, offset, data.nbytes)

    def _get(self, offset: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        view = data.numpy().data
        done = 0
        # One read returns at most 2 GiB.
        while done < size:
            done += os.preadv(self._file.fileno(), [view[done:]], offset + done)
        return data


class Prefetcher:
    """Brings matrices to one device, one ahead of their use.

    It learns the order as it goes: the last two matrices tell the forward pass from the backward pass.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._followers: dict[tuple[Read | None, Read | None], Read] = {}
        self._last: tuple[Read | None, Read | None] = (None, None)
        self._ahead: dict[Read, Future[Tensor]] = {}

    def get(self, read: Read) -> Tensor:
        arrival = self._ahead.get(read) or self._thread.submit(self._bring, read)
        self._followers[self._last] = read
        self._last = (self._last[1], read)
        guess = self._followers.get(self._last)
        self._ahead = {guess: self._thread.submit(self._bring, guess)} if guess else {}
        return self._device.adopt(arrival.result())

    def _bring(self, read: Read) -> Tensor:
        return self._device.copy_in_background(read())


class Offload:
    """Where a matrix's bytes wait: on `disk`, or in host memory if that is None."""

    def __init__(self, prefetcher: Prefetcher, disk: Disk | None) -> None:
        self.get = prefetcher.get
        self._disk = disk

    def put(self, data: Tensor) -> Read:
        if self._disk:
            return self._disk.put(data)
        held = data.cpu()
        return lambda: held

    def __str__(self) -> str:
        return "disk" if self._disk else "the host"
