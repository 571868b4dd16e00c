"""Compares packed attention with transformers' own eager attention, in float64 and one sequence at a time."""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from lorakeet_trainer.model.layers import packed_attention as packed
from lorakeet_trainer.model.layers import tiled_attention as tiled

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = list(TOLERANCES)


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...] = (37, 1, 20)
    groups: int = 2
    group: int = 3
    size: int = 16
    value_size: int = 16
    window: int | None = None
    cap: float | None = None
    sinks: bool = False
    scale: float = 0.4
    in_parts: bool = False
    recomputed: bool = False
    cudnn: bool = False

    def inputs(self, device="cpu", dtype=torch.float32):
        """The queries, keys and values, and the sinks if there are any, laid out as a model has them."""
        draw = torch.Generator().manual_seed(0)
        heads = self.groups * self.group
        shapes = [(heads, self.size), (self.groups, self.size), (self.groups, self.value_size)]
        tensors = [torch.randn(1, sum(self.lengths), *shape, generator=draw).transpose(1, 2) for shape in shapes]
        tensors += [2 + torch.randn(heads, generator=draw)] * self.sinks
        return [one.to(device, dtype).requires_grad_() for one in tensors]

    def ours(self, query, key, value, sinks=None, flash=False, dropout=0.0):
        edges = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=query.device) if flash else None
        options = {"scaling": self.scale, "sliding_window": self.window, "softcap": self.cap, "s_aux": sinks}
        packing = packed.Packing(
            list(self.lengths), edges, self.in_parts, host_edges=edges.cpu() if self.cudnn else None
        )
        options |= {"packing": packing, "dropout": dropout}
        arguments = (nn.Module(), query, key, value, None)
        if self.recomputed:
            return checkpoint(packed.packed_attention, *arguments, use_reentrant=False, **options)[0]
        return packed.packed_attention(*arguments, **options)[0]

    def theirs(self, query, key, value, sinks=None):
        module = SimpleNamespace(num_key_value_groups=self.group, sinks=sinks, training=False)
        eager = (modeling_gpt_oss if self.sinks else modeling_gemma2).eager_attention_forward
        outputs = []
        for q, k, v in zip(*(one.split(self.lengths, dim=2) for one in (query, key, value)), strict=True):
            behind = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
            mask = ((behind >= 0) & (behind < (self.window or q.shape[2]))).double().log()
            outputs.append(eager(module, q, k, v, mask, scaling=self.scale, softcap=self.cap)[0])
        return torch.cat(outputs, dim=1)


def drawn(seed):
    """Returns a random case and size of tiles. No model has a cap and sinks, so transformers has no such reference."""
    draw = random.Random(seed)
    case = Case(
        lengths=tuple(draw.randint(1, 40) for _ in range(draw.randint(1, 4))),
        groups=draw.choice([1, 2, 3, 9]),
        group=draw.choice([1, 2, 7]),
        value_size=draw.choice([16, 8]),
        window=draw.choice([None, draw.randint(1, 24)]),
        in_parts=draw.random() < 0.5,
        recomputed=draw.random() < 0.5,
        **draw.choice([{}, {}, {"cap": 0.7}, {"cap": 4.0}, {"sinks": True}, {"sinks": True}]),
    )
    return case, tiled.TileSize(draw.choice([5, 16, 64]), draw.choice([1000, 5000, 100_000]))


@contextmanager
def small_tiles(size):
    """Makes a few dozen tokens cross the edges of tiles, and count as too long for a window's mask."""
    with mock.patch.multiple(tiled, GPU_TILE=size, CPU_TILE=size), mock.patch.object(packed, "_LONGEST_MASK", 24):
        yield


def with_gradients(output, inputs):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(output, inputs, upstream.to(output.device, output.dtype))
    return [one.detach().cpu().double() for one in (output, *gradients)]


def assert_all_close(ours, theirs, dtype):
    # A query that sees one key has no gradient, so there the error is measured against the output.
    floor = 0.3 * theirs[0].norm()
    for name, one, other in zip(("output", "query", "key", "value", "sinks"), ours, theirs, strict=False):
        assert one.shape == other.shape, name
        assert (one - other).norm() <= TOLERANCES[dtype] * max(other.norm(), floor), f"the {name} differs"


def assert_as_eager(case, device="cpu", dtype=torch.float32, flash=False):
    inputs = case.inputs(device, dtype)
    output = case.ours(*inputs, flash=flash)
    assert output.dtype == dtype
    exact = [one.detach().cpu().double().requires_grad_() for one in inputs]
    assert_all_close(with_gradients(output, inputs), with_gradients(case.theirs(*exact), exact), dtype)


def assert_drops_the_same_weights_in_both_passes(case, device="cpu", dtype=torch.float32):
    """With a one-hot value for each token, the output is the weights, which shows those that were dropped."""
    inputs = case.inputs(device, dtype)
    tokens = sum(case.lengths)
    one_hot = torch.eye(tokens).expand(1, case.groups, -1, -1)
    inputs[2] = one_hot.to(device, dtype).contiguous().requires_grad_()
    torch.manual_seed(0)
    output = case.ours(*inputs, dropout=0.25)
    torch.rand(3, device=device)  # Later layers draw numbers too.
    state = torch.get_rng_state()
    ours = with_gradients(output, inputs)
    assert torch.equal(state, torch.get_rng_state())

    query, key, value, *sinks = exact = [one.detach().cpu().double().requires_grad_() for one in inputs]
    weights = case.theirs(query, key, one_hot.double(), *sinks)
    kept = ours[0] != 0
    assert 0.7 < kept.sum() / (weights != 0).sum() < 0.8
    expected = (weights * kept / 0.75).transpose(1, 2) @ value.repeat_interleave(case.group, dim=1)
    assert_all_close(ours, with_gradients(expected.transpose(1, 2), exact), dtype)
