"""Each manifest in examples/recipes trains on a GPU to the losses that it has on the CPU."""

import pytest
import yaml

from hack.nullgpu import driver
from tests.gpu.machines import GPUS
from tests.gpu.reference import TOLERANCES
from tests.support.manifests import merged

pytest.importorskip("datasets")
from tests.support.recipes import RECIPES, with_stand_ins

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)]


def on_both(project, on_cpu, path, changes, processes=1):
    """Returns a recipe's run on the GPU and its run on the CPU."""
    base, job = with_stand_ins(project, path)
    job["spec"].pop("tracking", None)
    job["spec"]["model"].pop("revision", None)
    job["spec"] = merged(merged(job["spec"], changes), {"model": {"uri": str(base)}})

    def manifest(output):
        return project.write("recipe.yaml", yaml.safe_dump(merged(job, {"spec": {"output": {"uri": output}}})))

    gpu = project.cli("run", manifest("gpu"), "--json", "--processes", processes)
    assert gpu.code == 0 and "device: CPU" not in gpu.log, gpu.log
    cpu = on_cpu(project.cli, "run", manifest("cpu"), "--json")
    assert cpu.code == 0 and "device: CPU" in cpu.log, cpu.log
    return gpu, cpu


def test_in_float32(project, on_cpu, path):
    """Dropout is off, as a GPU draws other numbers. The rate is raised, so that four steps move the loss."""
    training = {"learningRate": 0.003, "scheduler": "constant"}
    if not driver.is_loaded():
        training["optimizer"] = "adamw"  # With 8-bit state, a real card's losses drift from the CPU's.
    if "warmupSteps" in path.read_text():
        training["warmupSteps"] = 1
    changes = {"model": {"dtype": "float32"}, "lora": {"dropout": 0}, "training": training}
    gpu, cpu = on_both(project, on_cpu, path, changes, min(GPUS, 2) if path.stem == "gemma-multi-gpu" else 1)
    assert cpu.series("loss")[0] - cpu.series("loss")[-1] > 0.01
    for key in ("loss", "evalLoss"):
        assert gpu.series(key) == pytest.approx(cpu.series(key), abs=1e-3)


@pytest.mark.long
def test_in_its_own_precision(project, on_cpu, path):
    gpu, cpu = on_both(project, on_cpu, path, {})
    for key in ("loss", "evalLoss"):
        assert gpu.series(key) == pytest.approx(cpu.series(key), rel=TOLERANCES["bfloat16"] / 10)
    assert all(tensor.any() for name, tensor in gpu.weights.items() if "lora_B" in name)
