"""What the trainer needs to know of the hardware. No other module asks whether it runs on CUDA."""

import ctypes
import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lorakeet.planning import allocator_limit
from lorakeet_trainer import compat
from lorakeet_trainer.model.cpu import malloc, short_attention, threads

T = TypeVar("T")


class Device(ABC):
    """One GPU, or the CPU."""

    has_own_memory: bool
    """This is true where its memory is separate from the host's."""
    process_group_backend: str
    logits_per_slice: int
    """This many logits are in float32 at a time."""

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def set_up(self) -> None:
        """Makes this the process's device. It must be called before the ranks connect."""

    @abstractmethod
    def free_memory(self) -> int | None:
        """Returns the bytes that are free for training, or None where the memory is the host's."""

    @abstractmethod
    def limit_memory(self, free: float) -> None:
        """Caps torch's allocator where `free` bytes are free. It would leave none for NCCL, cuBLAS and Triton."""

    @abstractmethod
    def begin_training(self) -> None:
        """Changes what suited loading to what suits many steps."""

    @abstractmethod
    def release_cache(self) -> None:
        """Gives back memory that was freed and is still held."""

    @abstractmethod
    def _fastest_dtype(self) -> torch.dtype: ...

    def choose_dtype(self, wanted: str) -> torch.dtype:
        """Returns the type that `model.dtype` stands for here."""
        return self._fastest_dtype() if wanted == "auto" else getattr(torch, wanted)

    def product_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the type in which matrices of `dtype` are multiplied."""
        return dtype

    def autocast(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return torch.autocast(self.torch_device.type, dtype, enabled=dtype != torch.float32)

    def has_flash_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        return False

    def has_cudnn_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        """Says whether cuDNN's attention is known to beat the flash kernel on long sequences."""
        return False

    def prefers_transposed(self, rows: int, dtype: torch.dtype) -> bool:
        """Says whether so many rows are multiplied faster with the weights on the left."""
        return False

    def has_grouped_kernel(self, dtype: torch.dtype) -> bool:
        """Says whether torch's grouped product runs without a wait of the host."""
        return True

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None
    ) -> Tensor:
        """Computes attention over one sequence, as (1, heads, tokens, size). With no mask it is causal."""

    def send(self, array: NDArray[Any]) -> Tensor:
        """Copies a small input to the device, without waiting for the work that is queued there."""
        return torch.from_numpy(array)

    def recorded(self, work: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        """Returns a function that repeats the work's kernels on the same memory with one call, or None if none can.

        The work must be safe to repeat, and must send nothing from the host.
        """
        return None

    def loading(self) -> AbstractContextManager[None]:
        """Returns a context in which the host memory of each tensor goes back to the system with the tensor."""
        return malloc.tensors_outside_the_heap()

    def release_files(self, files: set[str]) -> None:
        """Drops the pages that have been read of these mapped files."""
        malloc.release_mapped(files)

    @property
    def lanes(self) -> int:
        """Says how many micro-batches the device can run side by side."""
        return 1

    def run_lanes(self, work: Callable[[int], T], count: int) -> list[T]:
        """Calls `work` with each lane's number."""
        return [work(0)]


class Cpu(Device):
    has_own_memory = False
    process_group_backend = "gloo"
    logits_per_slice = 1 << 19  # This many stay in the cache.
    _last_lanes = 1

    def describe(self) -> str:
        return f"CPU with {torch.get_num_threads()} threads"

    def set_up(self) -> None:
        pass

    def free_memory(self) -> None:
        return None

    def limit_memory(self, free: float) -> None:
        pass

    def begin_training(self) -> None:
        malloc.keep_freed_memory()

    def release_cache(self) -> None:
        malloc.release_freed_memory()

    @cached_property
    def has_bfloat16(self) -> bool:
        return compat.cpu_has_bfloat16()

    def _fastest_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.has_bfloat16 else torch.float32

    def product_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # Emulated 16-bit products are up to 50 times slower than going through float32.
        return dtype if dtype == self._fastest_dtype() else torch.float32

    def prefers_transposed(self, rows: int, dtype: torch.dtype) -> bool:
        return rows <= 48 and dtype == torch.float32

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None
    ) -> Tensor:
        if mask is None and not dropout and short_attention.suits(query):
            return short_attention.short_attention(query, key, value, scale)
        return scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=True
        )

    @property
    def lanes(self) -> int:
        return torch.get_num_threads()

    def run_lanes(self, work: Callable[[int], T], count: int) -> list[T]:
        if count != self._last_lanes:
            # Each thread has a heap of its own, so what other threads have kept would only add to the peak.
            self.release_cache()
        self._last_lanes = count
        return [work(0)] if count == 1 else threads.side_by_side(work, count)


class Gpu(Device):
    has_own_memory = True
    process_group_backend = "cpu:gloo,cuda:nccl"
    logits_per_slice = 1 << 25  # This many take few launches.

    def describe(self) -> str:
        properties = torch.cuda.get_device_properties(self.torch_device)
        return f"{properties.name} with {properties.total_memory / 2**30:.0f} GiB"

    def set_up(self) -> None:
        torch.cuda.set_device(self.torch_device)
        # In sdpa, cuDNN plans again for each new shape, and nearly every micro-batch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # With this, waiting for a collective raises NCCL's errors, so that the first rank can save. Without it, a
        # watchdog thread aborts the process.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(self.torch_device)
        return torch.cuda.mem_get_info(self.torch_device)[0] + cached

    def limit_memory(self, free: float) -> None:
        limit = allocator_limit(torch.cuda.memory_allocated(self.torch_device) + free)
        total = torch.cuda.mem_get_info(self.torch_device)[1]
        torch.cuda.set_per_process_memory_fraction(limit / total, self.torch_device)

    def begin_training(self) -> None:
        self.release_cache()  # The blocks that loading left have sizes that no activation has.

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def _is_ampere_or_newer(self) -> bool:
        return torch.cuda.get_device_capability(self.torch_device) >= (8, 0)

    def _fastest_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._is_ampere_or_newer() else torch.float16

    def has_flash_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        return self._is_ampere_or_newer() and dtype != torch.float32 and head_size <= 256 and head_size % 8 == 0

    def has_cudnn_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        is_hopper = torch.cuda.get_device_capability(self.torch_device)[0] == 9 and not torch.version.hip
        return is_hopper and torch.backends.cudnn.enabled and dtype != torch.float32 and head_size in (64, 128, 256)

    def has_grouped_kernel(self, dtype: torch.dtype) -> bool:
        is_hopper_or_blackwell = torch.cuda.get_device_capability(self.torch_device)[0] in (9, 10)
        return dtype == torch.bfloat16 and is_hopper_or_blackwell and not torch.version.hip

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None
    ) -> Tensor:
        # Only the flash kernel takes grouped heads. The others would fall back to the quadratic one.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        return scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=mask is None, scale=scale)

    def send(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def recorded(self, work: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        # A first run lets the libraries set themselves up. A recording would fail on a wait, and spoil its stream.
        self._recording_stream.wait_stream(current := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._recording_stream):
                if _makes_the_host_wait(work):
                    return None
        finally:
            current.wait_stream(self._recording_stream)
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, stream=self._recording_stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    @cached_property
    def _recording_stream(self) -> torch.cuda.Stream:
        """Returns the one stream for recording, since cuBLAS keeps a workspace for each stream that it has met."""
        return torch.cuda.Stream(self.torch_device)


def _makes_the_host_wait(work: Callable[[], object]) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


@cache
def device_of(torch_device: torch.device) -> Device:
    """Returns the one `Device` that stands for a tensor's."""
    return Gpu(torch_device) if torch_device.type == "cuda" else Cpu(torch_device)


def host() -> Device:
    return device_of(torch.device("cpu"))


def device_of_rank(local_rank: int) -> Device:
    return device_of(torch.device("cuda", local_rank)) if usable_gpus() else host()


def has_gpu_build() -> bool:
    """Says whether this build of torch can drive a GPU at all."""
    return bool(torch.version.cuda or torch.version.hip)


def usable_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() and not _missing_kernels() else 0


def gpu_problem() -> str | None:
    """Says why this machine's GPUs cannot be used. Returns None if they can, or if there are none."""
    if torch.cuda.is_available():
        return _missing_kernels()
    if not (supported := _cuda_of_driver()):
        return None
    if not torch.version.cuda:
        return "this is the CPU build of torch; install its CUDA build"
    major = torch.version.cuda.partition(".")[0]
    release = f" ({_FIRST_DRIVER[major]} or newer)" if major in _FIRST_DRIVER else ""
    return (
        f"torch cannot start CUDA {torch.version.cuda} on the NVIDIA driver, which supports CUDA {supported}; "
        f"install and load a driver for CUDA {major}{release}"
    )


# The first driver release for each major version of CUDA.
_FIRST_DRIVER = {"12": 525, "13": 580}
# What `cuInit` returns from the library that is only for linking, and where no GPU is visible.
_STUB_LIBRARY = 34
_NO_DEVICE = 100


def _cuda_of_driver() -> str | None:
    """Returns the newest CUDA that the driver supports, or None where there is no driver or it shows no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (_STUB_LIBRARY, _NO_DEVICE) or not (status or count.value):
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _missing_kernels() -> str | None:
    """Names a GPU that is older than every architecture for which torch has kernels."""
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    oldest = divmod(min(built, default=0), 10)
    for index in range(torch.cuda.device_count()):
        if (own := torch.cuda.get_device_capability(index)) < oldest:
            return (
                f"the {torch.cuda.get_device_name(index)} has compute capability {own[0]}.{own[1]}, and this build "
                f"of torch has kernels only from {oldest[0]}.{oldest[1]} on; use a newer GPU, or a build for an "
                "older CUDA and driver"
            )
    return None
