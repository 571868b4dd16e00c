"""The Python side of driver.c: what it has counted in this process, and its switches."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Counter = Literal["launches", "waits", "pageable", "pinned", "peer", "contexts"]

_library = ctypes.CDLL(None)


def is_loaded() -> bool:
    """Returns whether this process runs on the null GPU."""
    return hasattr(_library, "nullgpu_dry")


def read(counter: Counter) -> int:
    """Returns one of the counters that driver.c describes."""
    return ctypes.c_long.in_dll(_library, f"nullgpu_{counter}").value


def contexts() -> set[int]:
    """Returns the devices on which this process has opened a context."""
    bits = read("contexts")
    return {device for device in range(bits.bit_length()) if bits >> device & 1}


def set_capacity(size: int) -> None:
    """Gives each card this many bytes. Zero goes back to NULLGPU_MIB."""
    ctypes.c_long.in_dll(_library, "nullgpu_cap").value = size


def count_wait() -> None:
    """Counts one wait of the host for a device."""
    _library.cudaDeviceSynchronize()


@contextmanager
def dry_run() -> Iterator[None]:
    """Makes this thread's copies and fills do nothing, as its kernels do."""
    _library.nullgpu_dry(1)
    try:
        yield
    finally:
        _library.nullgpu_dry(0)
