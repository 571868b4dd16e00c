"""Brings the next offloaded matrix to its device while the one before it is multiplied."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

Read = Callable[[], Tensor]  # returns a matrix's stored bytes, in host memory


class Prefetcher:
    """For one device. It learns the order as it goes: the last two matrices tell the forward pass from the backward."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1, "prefetch")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._followers: dict[tuple[Read | None, Read | None], Read] = {}
        self._last: tuple[Read | None, Read | None] = (None, None)
        self._ahead: dict[Read, Future[Tensor]] = {}

    def get(self, read: Read) -> Tensor:
        arrival = self._ahead.get(read) or self._thread.submit(self._bring, read)
        self._followers[self._last], self._last = read, (self._last[1], read)
        guess = self._followers.get(self._last)
        self._ahead = {guess: self._thread.submit(self._bring, guess)} if guess else {}
        data = arrival.result()
        if self._stream:
            # Or its memory could go to the next copy while a queued product still reads it.
            data.record_stream(torch.cuda.current_stream(self._device))
        return data

    def _bring(self, read: Read) -> Tensor:
        if not self._stream:
            return read()
        with torch.cuda.stream(self._stream):
            return read().to(self._device)  # waits for this stream alone
