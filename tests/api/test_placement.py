"""An 8B model in 16 bits (14 GB of blocks, 2.1 GB besides) on various hardware."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet import Failure
from lorakeet.manifest import parse_job
from lorakeet.memory import Footprint
from lorakeet.placement import GIB, Hardware, estimate, place
from lorakeet.reserves import free_on
from tests.support.manifests import manifest
from tests.support.reports import FOOTPRINT

MODEL = Footprint.model_validate(FOOTPRINT)
SIZES = [MODEL.largest_block] * MODEL.block_count


def placed(gpus, gpu_gib, nodes=1, host_gib=64, **runtime):
    return place(
        parse_job(manifest(runtime=runtime)).spec, MODEL, SIZES, Hardware(nodes, gpus, gpu_gib * GIB, host_gib * GIB)
    )


def test_auto_takes_the_fastest_that_fits():
    assert placed(4, 80).strategy == "replicate"
    assert placed(4, 16).strategy == placed(1, 16, nodes=4).strategy == "shard"
    assert placed(2, 10, offload="cpu").strategy == "split"


def test_layers_are_recomputed_only_as_memory_demands():
    cuts = [placed(1, gib).cut for gib in (140, 48, 24, 20)]
    assert [cut.tokens for cut in cuts] == [8192, 4096, 2048, 2048]
    assert cuts[0].recomputed == cuts[1].recomputed == 0 < cuts[2].recomputed < cuts[3].recomputed <= 32


def test_split_gives_each_gpu_a_run_of_layers_and_the_first_fewer():
    devices = [device for device, _ in placed(4, 80, strategy="split").blocks]
    assert devices == sorted(devices) and [devices.count(device) for device in range(4)] == [4, 10, 9, 9]


@given(st.integers(3, 20), st.integers(0, 16), st.integers(1, 4))
def test_offload_respects_the_caps_and_fills_faster_memory_first(gpu_cap, cpu_cap, gpus):
    caps = {"gpu": f"{gpu_cap}G", "cpu": f"{cpu_cap}G"}
    blocks = placed(gpus, 80, strategy="split", offload="disk", maxMemory=caps).blocks
    homes = [home for _, home in blocks]
    for device in range(gpus):
        used = blocks.count((device, "device")) * SIZES[0] + (0 if device else MODEL.other_weights)
        assert used <= gpu_cap * 1e9
        assert used + SIZES[0] > gpu_cap * 1e9 or all(home == "device" for at, home in blocks if at == device)
    assert homes.count("cpu") * SIZES[0] <= cpu_cap * 1e9
    assert "disk" not in homes or (homes.count("cpu") + 1) * SIZES[0] > cpu_cap * 1e9


@pytest.mark.parametrize(
    "runtime", [{"maxMemory": {"gpu": "8G"}}, {"offload": "cpu", "maxMemory": {"gpu": "8G", "cpu": "1G"}}]
)
def test_caps_that_cannot_be_kept_are_refused(runtime):
    with pytest.raises(Failure, match="do not fit in runtime"):
        placed(1, 80, **runtime)


def test_a_gpu_of_the_estimated_size_holds_the_model():
    gpu = free_on(estimate(parse_job(manifest()).spec, MODEL)[0])
    assert {home for _, home in placed(1, gpu / GIB + 0.01, offload="cpu").blocks} == {"device"}
    assert "cpu" in {home for _, home in placed(1, gpu / GIB - 0.5, offload="cpu").blocks}
