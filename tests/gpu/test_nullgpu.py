"""The null GPU refuses what a real one would, so that passing on it means something."""

import subprocess
from pathlib import Path

import pytest
import torch

from hack.nullgpu import driver
from tests.gpu.machines import needs_null_gpu

pytestmark = [pytest.mark.gpu, needs_null_gpu]

NULLGPU = Path(__file__).parents[2] / "hack/nullgpu/nullgpu"


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_tensors_on_two_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_a_card_holds_no_more_than_its_size():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


def test_kernels_and_waits_are_counted():
    numbers = torch.arange(3, device="cuda")
    launches = driver.read("launches")
    waits = driver.read("waits")
    doubled = numbers * 2
    assert (driver.read("launches"), driver.read("waits")) == (launches + 1, waits)
    assert doubled.tolist() == [0, 2, 4]
    assert driver.read("waits") == waits + 1


def test_a_tensor_prints_its_numbers():
    assert "1.5000" in repr(torch.full([2], 1.5, device="cuda"))


def test_shapes_pretends_to_have_the_host_memory_that_it_is_told(monkeypatch):
    monkeypatch.setenv("NULLGPU_HOST_MIB", "1000000")
    code = "import psutil; print(psutil.virtual_memory().available >> 20)"
    assert subprocess.check_output([NULLGPU, "shapes", "-c", code], text=True) == "1000000\n"
