"""The sampler and the sharing of prompts, against plain transformers one sequence at a time."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_trainer.data.sequence import answered, as_prompt
from lorakeet_trainer.model.draws import Draws
from lorakeet_trainer.model.generation import Sampling
from lorakeet_trainer.model.layers.shared_prompts import shared_places
from lorakeet_trainer.train.micro_batches import runs_of
from tests.support.marks import long_except
from tests.support.methods import recipe
from tests.support.models import ARCHITECTURES
from tests.support.policies import assert_same_gradients, load, plain_logprobs, plain_peft
from tests.support.sampling import STOPS, plain_sample, prompts_of, tokens_computed

KINDS = long_except(["llama", "gemma2", "gpt_oss", "gpt2", "qwen3_next"], sorted(set(ARCHITECTURES) - {"phi3"}))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_samples_is_what_each_seed_gives_alone(project, kind):
    spec = recipe(project, "grpo", {"temperature": 0.6}, kind)
    path = spec["base"] / "generation_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"repetition_penalty": 3.0, "top_k": 1, "do_sample": True})
    )
    loaded = load(project, **spec)
    lengths = (13, 3, 8) if loaded.policy.samples_packed or loaded.policy.abilities.ignores_padding else (8, 8, 8)
    prompts = [prompt for prompt in prompts_of(*lengths) for _ in range(3)]
    seeds = [[7, number] for number in range(len(prompts))]
    found = loaded.policy.generate(list(map(as_prompt, prompts)), loaded.adapter, Sampling(STOPS, 12, seeds=seeds))
    plain = plain_peft(spec["base"], loaded.adapter).eval()
    expected = [plain_sample(plain, prompt, seed, 0.6, 12) for prompt, seed in zip(prompts, seeds, strict=True)]
    assert [sequence.targets.tolist() for sequence in found] == expected
    assert len(set(map(len, expected))) > 1 and len(set(map(tuple, expected))) > 6


def test_sampling_computes_each_prompt_once_and_no_answer_past_its_end_or_the_longest_row(project):
    loaded = load(project, **recipe(project, "grpo"))
    counts = tokens_computed(loaded.policy)
    prompts = [prompt for prompt in prompts_of(20, 5) for _ in range(4)]
    sampling = Sampling(STOPS, 12, seeds=[[number] for number in range(8)], max_length=23)
    lengths = [
        len(one.targets) for one in loaded.policy.generate(list(map(as_prompt, prompts)), loaded.adapter, sampling)
    ]
    assert max(lengths[:4]) == 3 < max(lengths[4:])
    assert counts == [25, *(sum(length > step for length in lengths) for step in range(1, max(lengths)))]


@pytest.mark.parametrize("kind", KINDS)
def test_answers_that_share_their_prompt_have_the_logprobs_and_gradients_of_separate_ones(project, kind):
    spec = recipe(project, "dpo", kind=kind)
    loaded = load(project, **spec)
    counts = tokens_computed(loaded.policy)
    first, second = prompts_of(15, 9)
    # Two answers begin alike, and one is all that another begins with.
    answers = [(first, [200, 201, 202]), (first, [200, 210] * 5), (second, [220, 221]), (second, [220])]
    batch = [answered(as_prompt(prompt), answer) for prompt, answer in answers]
    found = loaded.policy.logprobs(batch, loaded.adapter)
    assert counts == [15 + 3 + 9 + 9 + 2 if loaded.policy.attention.packed else 4 * 25]
    plain = plain_peft(spec["base"], loaded.adapter)
    expected = [plain_logprobs(plain, sequence) for sequence in batch]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for logprobs in (found, expected):
        sum(weight * one.sum() for weight, one in zip((1, -2, 3, 0.5), logprobs, strict=True)).backward()
    assert_same_gradients(loaded.adapter, plain)


@pytest.mark.parametrize("size", [1, 7, 9, 50])
def test_tokens_are_drawn_with_the_softmaxs_probabilities(size):
    logits = 2 * torch.randn(size, generator=torch.Generator().manual_seed(size))
    logits[1:3] = -torch.inf
    count = 4000
    draws = Draws([[number] for number in range(100)])
    tokens = torch.cat([draws.tokens(logits.expand(100, -1), range(100)) for _ in range(count // 100)])
    expected = logits.softmax(0)
    found = tokens.bincount(minlength=size) / count
    assert ((found - expected).abs() <= 4.5 * (expected * (1 - expected) / count).sqrt() + (expected > 0) / count).all()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6))
def test_tokens_share_a_place_only_if_all_up_to_them_is_alike(sequences):
    sequences = [[5] * 8 + ids for ids in sequences]
    places = shared_places([np.array(ids) for ids in sequences])
    if len(sequences) == 1:
        assert places is None
        return
    histories = [tuple(ids[: at + 1]) for ids in sequences for at in range(len(ids))]
    assert len(set(zip(places, histories, strict=True))) == len(set(places)) == places.max() + 1
    assert places.max() < len(histories) - 8 * (len(sequences) - 1)


@given(st.lists(st.integers(1, 20), max_size=12), st.integers(0, 40))
def test_runs_cover_all_in_order_and_are_as_long_as_fits(lengths, most):
    runs = [lengths[run] for run in runs_of(lengths, most)]
    assert [length for run in runs for length in run] == lengths
    assert all(sum(run) <= most or len(run) == 1 for run in runs)
    assert all(sum(run) + following[0] > most for run, following in zip(runs, runs[1:], strict=False))  # noqa: RUF007
