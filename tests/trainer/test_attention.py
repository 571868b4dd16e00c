"""Packed attention on the CPU, with soft caps, sinks and windows, against transformers' eager attention."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorakeet_trainer.compat import TorchDispatchMode
from lorakeet_trainer.device import host
from lorakeet_trainer.model.layers.attention import choose_attention
from lorakeet_trainer.model.layers.heads import heads_in_parts
from lorakeet_trainer.model.layers.tiled_attention import CPU_TILE, TileSize
from tests.models.examine import compare, token_rows, train
from tests.support.attention import (
    DTYPES,
    Case,
    assert_all_close,
    assert_as_eager,
    assert_drops_the_same_weights_in_both_passes,
    drawn,
    small_tiles,
    with_gradients,
)
from tests.support.models import load_plain, make_config
from tests.support.project import jsonl

IN_TILES = [Case(cap=0.7), Case(sinks=True), Case(window=9)]


@pytest.mark.parametrize("seed", range(45))
def test_it_equals_eager_attention(monkeypatch, seed):
    case, size = drawn(seed)
    monkeypatch.setattr(host(), "has_bfloat16", seed % 2 == 0)
    with small_tiles(size):
        assert_as_eager(case, dtype=DTYPES[seed % 3])


@pytest.mark.parametrize("case", IN_TILES)
def test_the_cap_the_sinks_and_the_window_of_these_tests_matter(case):
    inputs = case.inputs()
    plain = Case().ours(*inputs[:3])
    assert (case.ours(*inputs) - plain).norm() > 0.2 * plain.norm()


@pytest.mark.parametrize("case", IN_TILES[:2])
def test_lengths_around_the_edges_of_real_tiles(case):
    edge = CPU_TILE.queries
    assert_as_eager(replace(case, lengths=(edge, edge + 1, edge - 1, 2), window=edge - 1))


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("case", IN_TILES)
def test_dropout(case, recomputed):
    with small_tiles(TileSize(16, 3000)):
        assert_drops_the_same_weights_in_both_passes(replace(case, recomputed=recomputed))


def test_scores_without_a_cap_are_told_apart_in_bfloat16(monkeypatch):
    """An offset on the keys, as Qwen2's bias gives, makes scores in the hundreds."""
    monkeypatch.setattr(host(), "has_bfloat16", True)
    case = Case(window=9)
    query, key, value = (one.detach() for one in case.inputs(dtype=torch.bfloat16))
    key[..., 0] += 500
    with small_tiles(TileSize(16, 3000)):
        ours = case.ours(query, key, value)
    assert_all_close([ours.double()], [case.theirs(query.double(), key.double(), value.double())], torch.bfloat16)


def test_threads_do_not_disturb_each_other():
    def results(case):
        inputs = case.inputs()
        return with_gradients(case.ours(*inputs), inputs)

    with small_tiles(TileSize(5, 300)), ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(results, IN_TILES)), list(map(results, IN_TILES)))


class Sizes(TorchDispatchMode):
    """Finds the largest tensor that an operation gives, and counts the values that go through a softmax."""

    largest = scores = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
            self.scores += result.numel() * (operation is torch.ops.aten._softmax.default)
        return result


@pytest.mark.parametrize(
    ("lengths", "change", "share"),
    [((2100,), {"cap": 1.0}, 0.55), ((70,) * 30, {"cap": 1.0}, 0.1), ((2100,), {"window": 100}, 0.12)],
)
def test_a_long_row_keeps_no_scores_and_skips_hidden_keys(lengths, change, share):
    case = Case(lengths, groups=1, group=2, **change)
    inputs, kept = case.inputs(), []
    with Sizes() as sizes, torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda x: x):
        output = case.ours(*inputs)
        assert 0 < sizes.scores < share * 2 * 2100**2
        output.sum().backward()
    assert sizes.largest <= CPU_TILE.scores
    assert sum(one.numel() for one in kept) == sum(one.numel() for one in inputs)


def test_each_head_is_in_one_part_with_its_own_keys():
    for groups, group, most in torch.cartesian_prod(torch.arange(1, 6), torch.arange(1, 8), torch.arange(12)).tolist():
        pairs = []
        for part in heads_in_parts(groups * group, groups, most):
            heads, keys = range(groups * group)[part.queries], range(groups)[part.keys]
            assert 0 < len(heads) <= max(most, 1)
            pairs += [(head, keys[index * len(keys) // len(heads)]) for index, head in enumerate(heads)]
        assert pairs == [(head, head // group) for head in range(groups * group)]


@pytest.mark.parametrize(
    ("kind", "wanted", "used", "warns"),
    [
        ("gemma2", "auto", "tiled attention without padding", False),
        ("gemma2", "sdpa", "tiled attention without padding", True),
        ("gpt_oss", "flash", "tiled attention without padding", True),
        ("gpt_oss", "eager", "the model's eager attention", False),
    ],
)
def test_what_runtime_attention_stands_for(caplog, kind, wanted, used, warns):
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(make_config(kind))
    assert str(choose_attention(wanted, skeleton, 64, host(), torch.float32, print)).startswith(used)
    assert (f"runtime.attention is {wanted}" in caplog.text) == warns


@pytest.mark.slow
def test_sinks_that_are_trained_get_the_gradient_of_plain_transformers(project):
    base = project.models("gpt_oss")
    project.write("rows.jsonl", jsonl(token_rows()))
    seen = train(project, base, lora={"targetModules": ["q_proj"], "modulesToSave": ["layers.1.self_attn"]})
    assert seen.policy.attention.packed and any(name.endswith("sinks") for name in seen.gradients)
    compare(seen, load_plain(base))
