"""Tiles, and activations and weights that wait in host memory."""

import gc

import pytest
import torch

from hack.nullgpu import driver
from lorakeet_trainer.model import transfers
from lorakeet_trainer.model.layers.blocks import Recomputable
from lorakeet_trainer.model.layers.mixins import mix_in
from lorakeet_trainer.model.transfers import HostPages
from tests.gpu.machines import ONE_GPU, TWO_GPUS, needs_null_gpu, needs_two_gpus
from tests.gpu.reference import assert_steps_agree, random_examples
from tests.support.marks import long
from tests.support.tiles import small_tiles

pytestmark = pytest.mark.gpu

LEAN = {"tiling": "always", "activationCheckpointing": "always", "activationOffload": "always"}
OFFLOADED = {"offload": "cpu", "maxMemory": {"gpu": "1Ki"}}


@pytest.mark.parametrize(
    ("kind", "model", "runtime"),
    [
        ("llama", {"dtype": "float16", "quantization": "nf4"}, OFFLOADED),
        ("gemma2", {}, OFFLOADED | {"pinnedMemory": False}),
        ("qwen3_moe", {}, {}),
    ],
)
def test_tiled_steps_with_offloaded_activations_agree(project, monkeypatch, kind, model, runtime):
    monkeypatch.setattr(transfers, "PAGE_BYTES", 4096)  # A tensor then spans several pages.
    with small_tiles(tokens=64, logits=16384):
        ran = assert_steps_agree(project, project.models(kind), model=model, runtime=LEAN | runtime)
    assert "in tiles, the inputs of 2 in host memory" in ran.log


@needs_two_gpus
@pytest.mark.parametrize("strategy", [long("shard"), "split"])
def test_activations_are_offloaded_on_two_gpus(project, strategy):
    """One row is longer than a tile, since other processes know nothing of `small_tiles`."""
    examples = random_examples(1100, 30)
    base = project.models(max_position_embeddings=2048)
    runtime = LEAN | {"strategy": strategy}
    ran = assert_steps_agree(project, base, TWO_GPUS, examples, runtime=runtime, training={"maxLength": 2048})
    assert "in tiles, the inputs of 2 in host memory" in ran.log


def test_an_offloaded_input_leaves_the_gpu_until_the_backward_pass():
    class Block(torch.nn.Module):
        def forward(self, hidden_states):
            return hidden_states.tanh()

    *blocks, last = (Block() for _ in range(4))
    for block in (*blocks, last):
        mix_in(block, Recomputable)
        vars(block).update(recomputed=True, host_pages=HostPages(pinned=True))
    x = torch.randn(256, 1024, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    y = last(hidden_states=torch.nn.Sequential(*blocks)(x))
    assert torch.cuda.memory_allocated() - before == y.nbytes
    expected = torch.autograd.grad(x.tanh().tanh().tanh().tanh().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_a_copy_that_is_dropped_is_waited_for_before_its_memory_is_freed(monkeypatch):
    held = []
    monkeypatch.setattr(transfers, "_after", lambda *_: held.append(torch.cuda.memory_allocated()))
    before = torch.cuda.memory_allocated()
    transfers.upload(HostPages(pinned=True).take(2**20), torch.device("cuda", 0))
    gc.collect()
    assert held == [before + 2**20] and torch.cuda.memory_allocated() == before


@needs_null_gpu
@pytest.mark.parametrize("pinned", [True, False])
def test_offloaded_weights_come_from_pinned_memory_with_no_wait(project, monkeypatch, pinned):
    """It watches the whole of each expansion, which includes the scales of nf4."""
    from lorakeet_trainer.model.weights.formats import StoredWeight

    totals = dict.fromkeys(("pinned", "pageable", "waits"), 0)
    expand = StoredWeight.expand

    def counted(weight):
        before = {name: driver.read(name) for name in totals}
        matrix = expand(weight)
        for name in totals:
            totals[name] += driver.read(name) - before[name]
        return matrix

    monkeypatch.setattr(StoredWeight, "expand", counted)
    runtime = OFFLOADED | {"pinnedMemory": pinned}
    project.run(*ONE_GPU, model={"quantization": "nf4"}, training={"maxSteps": 2}, runtime=runtime)
    assert {name for name, total in totals.items() if total} == {"pinned" if pinned else "pageable"}
