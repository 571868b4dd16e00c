"""The tests of the CUDA path, which `make test-gpu` runs on a real card or on the null GPU."""

import gc
import os

import pytest
import torch

import tests.support.models  # noqa: F401  (It imports bitsandbytes without the network, before any test does.)
from hack.nullgpu import driver
from tests.gpu.machines import GPUS, other_machine


def pytest_report_header():
    if driver.is_loaded():
        return f"GPU: {GPUS} null GPUs, which run torch's CUDA code and take their numbers from the CPU"
    return f"GPU: {GPUS} real, {torch.cuda.get_device_name()}" if GPUS else "GPU: none"


@pytest.fixture(scope="session", autouse=True)
def cuda():
    """Skips the tests where torch finds no GPU, or fails them if that is where `make test-gpu` runs."""
    if not GPUS:
        give_up = pytest.fail if os.environ.get("LORAKEET_REQUIRE_GPU") else pytest.skip
        give_up(f"torch {torch.__version__} finds no CUDA device")


@pytest.fixture(autouse=True)
def fresh_card():
    """Undoes what a run in this process has done to torch, so that each test starts as a new process would."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.fixture(scope="session")
def on_cpu():
    """`on_cpu(function, *args)` makes the call in a process that sees no GPU."""
    with other_machine(CUDA_VISIBLE_DEVICES="") as call:
        yield call
