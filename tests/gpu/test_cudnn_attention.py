"""Long sequences in cuDNN's attention. The null GPU has no cuDNN, so there the plain formula stands in for it."""

import random
from dataclasses import replace

import pytest
import torch

from hack.nullgpu import driver
from lorakeet_trainer import compat
from lorakeet_trainer.device import Gpu
from lorakeet_trainer.model.layers import cudnn_attention
from lorakeet_trainer.model.layers.cudnn_attention import planned_length
from tests.gpu.machines import ONE_GPU, needs_real_gpu
from tests.gpu.reference import NO_ROUTING, assert_steps_agree, random_examples
from tests.support.attention import DTYPES, Case, assert_as_eager

pytestmark = pytest.mark.gpu

USED = "and cuDNN's for long examples"
SHAPE = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05}


def scores_of(query, key, scale):
    key = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    causal = torch.ones(query.shape[2], query.shape[2], device=query.device).tril().log()
    return query.float() @ key.mT * (scale or query.shape[3] ** -0.5) + causal


def plain_forward(query, key, value, scale):
    scores = scores_of(query, key, scale)
    output = scores.softmax(3) @ value.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    return output.to(query.dtype), scores.logsumexp(3, keepdim=True)


def plain_backward(gradient, query, key, value, output, lse, scale):
    """Like the kernel, it trusts the output and the log-sum-exp."""
    weights = (scores_of(query, key, scale) - lse).exp()
    keys, values = (one.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for one in (key, value))
    dy = gradient.float()
    d_scores = weights * (dy @ values.mT - (dy * output).sum(3, keepdim=True)) * (scale or query.shape[3] ** -0.5)
    grouped = (one.unflatten(1, (key.shape[1], -1)).sum(2) for one in (d_scores.mT @ query.float(), weights.mT @ dy))
    return [one.to(query.dtype) for one in (d_scores @ keys, *grouped)]


@pytest.fixture
def calls(monkeypatch):
    """Makes 100 tokens long for four heads of 64. Returns the sequences and the length of each call of the kernel."""
    if driver.is_loaded():
        monkeypatch.setattr(Gpu, "has_cudnn_attention", lambda *_: True)
        monkeypatch.setattr(compat, "cudnn_attention", torch.autocast("cuda", enabled=False)(plain_forward))
        monkeypatch.setattr(compat, "cudnn_attention_backward", plain_backward)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("cuDNN's attention is used only on Hopper")
    monkeypatch.setattr(cudnn_attention, "LEAST_WORK", 4 * 64 * 100**2)
    seen, kernel = [], compat.cudnn_attention

    def watched(query, *others):
        seen.append((len(query), query.shape[2]))
        return kernel(query, *others)

    monkeypatch.setattr(compat, "cudnn_attention", watched)
    return seen


def row_of(*lengths, **changes):
    return replace(Case(lengths, group=2, size=64, value_size=64, scale=0.2, cudnn=True), **changes)


def test_few_lengths_are_planned_and_they_waste_little():
    planned = {length: planned_length(length) for length in range(1536, 2**17 + 1)}
    assert all(length <= longer <= 1.085 * length and longer % 128 == 0 for length, longer in planned.items())
    assert all(planned[longer] == longer for longer in planned.values())
    assert len(set(planned.values())) == 5 + 16 * 6


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (row_of(256, 256), [(2, 256)]),
        (row_of(130, 130), [(1, 256), (1, 256)]),
        (row_of(3, 99, 128, 128, 7, 101), [(2, 128), (1, 128)]),
        (row_of(200, 140, 40, window=140), [(1, 256)]),
        (row_of(99, 99), []),
        (row_of(200, value_size=32), []),
    ],
)
def test_the_sequences_that_it_takes(calls, case, expected):
    assert_as_eager(case, "cuda", torch.float16, flash=True)
    assert calls == expected


@pytest.mark.parametrize("seed", range(16))
def test_it_equals_eager_attention(calls, seed):
    draw = random.Random(seed)
    lengths = [draw.choice([128, 256, draw.randint(1, 300)]) for _ in range(draw.randint(0, 3))]
    lengths.insert(draw.randint(0, len(lengths)), draw.randint(200, 280))
    size = draw.choice([64, 128, 256])
    case = Case(
        tuple(lengths),
        *draw.choice([(1, 1), (2, 1), (1, 7), (2, 4)]),
        size=size,
        value_size=size,
        window=draw.choice([None, 280]),
        scale=1.5 * size**-0.5,
        cudnn=True,
        **{name: draw.random() < 0.4 for name in ("sinks", "in_parts", "recomputed")},
    )
    assert_as_eager(case, "cuda", DTYPES[1 + seed % 2], flash=True)
    assert calls


def test_a_sequence_gets_exactly_nothing_from_the_neighbour_that_fills_it_up(calls):
    case = row_of(130, 90)
    inputs = case.inputs("cuda", torch.bfloat16)
    gradients = torch.autograd.grad(case.ours(*inputs, flash=True)[:, 130:].sum(), inputs)
    assert calls == [(1, 256)]
    assert all(one[:, :, 130:].any() and not one[:, :, :130].any() for one in gradients)


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [
        ("llama", {}),
        ("gpt_oss", {"activationCheckpointing": "always"}),
        pytest.param("llama", {"compile": "always", "microBatchTokens": 450}, marks=needs_real_gpu),
    ],
)
def test_steps_agree(project, calls, kind, runtime):
    base = project.models(kind, **SHAPE, **NO_ROUTING.get(kind, {}))
    rows = random_examples(300, 129, 256, 40, 2)
    ran = assert_steps_agree(project, base, examples=rows, model={"dtype": "float16"}, runtime=runtime)
    assert USED in ran.log and {(1, 384), (1, 256)} <= set(calls)


@pytest.mark.parametrize(("attention", "longest"), [("flash", 300), ("auto", 99)])
def test_it_is_left_alone_on_request_and_where_no_example_is_long(project, calls, attention, longest):
    spec = {"model": {"dtype": "float16"}, "runtime": {"attention": attention}}
    ran = assert_steps_agree(project, project.models(**SHAPE), examples=random_examples(longest, 5), **spec)
    assert "using flash attention" in ran.log and USED not in ran.log and not calls


def test_a_kernel_that_would_mix_neighbours_is_not_used(project, calls, monkeypatch):
    monkeypatch.setattr(cudnn_attention, "_NO_WEIGHT", 0.0)
    monkeypatch.delenv("LORAKEET_NO_FALLBACK")
    spec = {"model": {"dtype": "float16"}, "flags": ONE_GPU, "examples": random_examples(300, 5)}
    log = assert_steps_agree(project, project.models(**SHAPE), **spec).log
    assert "cuDNN's attention does not work here" in log and USED not in log
