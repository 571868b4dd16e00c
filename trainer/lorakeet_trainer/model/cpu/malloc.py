"""When host memory goes back to the system: at once while a model loads, never while it trains. Linux only."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: 0


def release_mapped(files: set[str]) -> None:
    """What was read of a mapped file would count as this process's memory until the file is closed."""
    maps = Path("/proc/self/maps")
    for line in maps.read_text().splitlines() if maps.exists() else ():
        if line.split(maxsplit=5)[-1] in files:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@contextmanager
def tensors_outside_the_heap() -> Iterator[None]:
    """In glibc's heap, the holes that quantizing leaves between the weights take as much as quantizing saves."""
    _mallopt(_M_MMAP_MAX, 1 << 16)
    _mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    try:
        yield
    finally:
        # The most that glibc would have raised them to by itself.
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def keep_freed_memory() -> None:
    """For training on a CPU, where every micro-batch would otherwise fault all its activations' pages in again."""
    _mallopt(_M_MMAP_MAX, 0)
    _mallopt(_M_TRIM_THRESHOLD, -1)
    _mallopt(_M_TOP_PAD, 64 << 20)  # the size of a thread's heaps, which are unmapped when they are larger and empty
