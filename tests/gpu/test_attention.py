"""Packed attention on a GPU: its numbers against transformers' eager attention, its memory, and its one graph."""

import os
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch import nn

from lorakeet_trainer import compat
from lorakeet_trainer.model.layers.packed_attention import Packing, packed_attention
from lorakeet_trainer.model.layers.tiled_attention import GPU_TILE, TileSize
from tests.gpu.machines import ONE_GPU, needs_null_gpu, other_machine
from tests.gpu.reference import NO_ROUTING, assert_steps_agree
from tests.support.attention import (
    DTYPES,
    Case,
    assert_as_eager,
    assert_drops_the_same_weights_in_both_passes,
    drawn,
    small_tiles,
)

pytestmark = pytest.mark.gpu

FLOAT16 = {"dtype": "float16"}


def skip_without_flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or newer")


@pytest.fixture(autouse=True)
def without_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(False)


@pytest.mark.parametrize("seed", range(30))
def test_without_flash_it_equals_eager_attention(seed):
    case, size = drawn(seed)
    with small_tiles(size):
        assert_as_eager(case, "cuda", DTYPES[seed % 3])


@pytest.mark.parametrize("seed", range(48))
def test_with_flash_it_equals_eager_attention(seed):
    skip_without_flash()
    assert_as_eager(replace(drawn(seed)[0], cap=None), "cuda", DTYPES[1 + seed % 2], flash=True)


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("case", [Case(cap=0.7), Case(sinks=True, window=128, size=64, value_size=64, scale=0.2)])
def test_lengths_around_the_edges_of_real_tiles(case, flash):
    edge = GPU_TILE.queries
    assert_as_eager(replace(case, lengths=(edge + 1, edge - 1, 3), groups=1), "cuda", torch.float16, flash)


@pytest.mark.parametrize("case", [Case(cap=0.7), Case(sinks=True, in_parts=True, recomputed=True)])
def test_dropout(case):
    with small_tiles(TileSize(16, 3000)):
        assert_drops_the_same_weights_in_both_passes(case, "cuda", torch.float16)


@pytest.mark.parametrize(
    ("kind", "attention", "used"),
    [("gpt_oss", "flash", "flash"), ("gpt_oss", "sdpa", "tiled"), ("gemma2", "flash", "tiled")],
)
def test_steps_with_soft_caps_and_sinks_in_16_bits(project, kind, attention, used):
    skip_without_flash()
    base = project.models(kind, **NO_ROUTING.get(kind, {}))
    runtime = {"attention": attention, "activationCheckpointing": "always"}
    assert f"using {used} attention without" in assert_steps_agree(project, base, model=FLOAT16, runtime=runtime).log


def test_a_backward_kernel_that_would_lose_the_sinks_is_not_used(project, monkeypatch):
    skip_without_flash()
    backward = compat.varlen_attention_backward

    def with_its_own_lse(gradient, inputs, output, lse, edges, longest, scale, sides):
        options = {"scale": scale, "window_size": sides, "return_aux": torch.nn.attention.varlen.AuxRequest(lse=True)}
        options |= compat.VARLEN_GROUPED_HEADS
        _, own = compat.varlen_attn(*inputs, edges, edges, longest, longest, **options)
        return backward(gradient, inputs, output, own, edges, longest, scale, sides)

    monkeypatch.setattr(compat, "varlen_attention_backward", with_its_own_lse)
    monkeypatch.delenv("LORAKEET_NO_FALLBACK")
    assert "using flash attention" in project.run(*ONE_GPU, model=FLOAT16).log
    log = project.run(*ONE_GPU, base=project.models("gpt_oss"), model=FLOAT16).log
    assert "flash attention does not work on this GPU" in log and "using tiled attention" in log


@pytest.fixture(scope="module")
def without_values():
    """Makes calls as `nullgpu shapes` does, since numbers would take too long and keep torch from compiling."""
    variables = {"NULLGPU_VALUES": "", "NULLGPU_SHAPES": "1"} if os.environ.get("NULLGPU_VALUES") else {}
    with other_machine(**variables) as call:
        yield call


def edges_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def row(lengths, flash=True, tiled=False):
    """Returns queries, keys and values of Llama-3-8B's shape, and their packing."""
    options = {"device": "cuda", "dtype": torch.bfloat16}
    inputs = [torch.randn(1, sum(lengths), heads, 128, **options).transpose(1, 2) for heads in (32, 8, 8)]
    edges = edges_of(lengths).cuda() if flash else None
    return [one.requires_grad_() for one in inputs], Packing(lengths, edges, tiled)


def memory_in_queries(flash, **options):
    """Returns what is held between the passes, and the backward pass's peak, as multiples of the queries' size."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    inputs, packing = row([32768], flash, tiled=True)
    output = packed_attention(nn.Module(), *inputs, None, packing=packing, **options)[0].flatten(2).contiguous()
    kept = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(output, inputs, torch.ones_like(output))
    return kept / output.nbytes, torch.cuda.max_memory_allocated() / output.nbytes


@needs_null_gpu
@pytest.mark.parametrize(
    ("flash", "options", "most"), [(True, {}, 6.1), (False, {}, 6.1), (False, {"softcap": 50.0}, 8)]
)
def test_a_long_row_takes_little_besides_its_tensors_and_their_gradients(without_values, flash, options, most):
    """The inputs and the output are 2.5 times the queries, and so are their gradients."""
    kept, peak = without_values(memory_in_queries, flash, **options)
    assert 2.5 <= kept < 2.7 and 5 < peak < most


def graphs_after_each_row(cudnn):
    module = nn.Module()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def attend(query, key, value, packing):
        return packed_attention(module, query, key, value, None, packing=packing, scaling=0.1, sliding_window=64)[0]

    torch._dynamo.utils.counters.clear()
    counts = []
    for lengths in ([100, 50, 33], [2000, 20], [40]):
        inputs, packing = row(lengths)
        attend(*inputs, replace(packing, host_edges=edges_of(lengths)) if cudnn else packing).sum().backward()
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return counts


@pytest.mark.parametrize("cudnn", [False, True])
def test_one_graph_serves_any_sequences(without_values, cudnn):
    skip_without_flash()
    assert without_values(graphs_after_each_row, cudnn) == [1, 1, 1]
