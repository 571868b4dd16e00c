"""The sampler's passes, replayed as CUDA graphs, against plain peft on the CPU with one answer at a time."""

import copy

import pytest
import torch

from lorakeet_trainer.data.sequence import as_prompt
from lorakeet_trainer.model import sampling
from lorakeet_trainer.model.generation import Sampling
from tests.support.marks import long
from tests.support.methods import recipe
from tests.support.policies import load, plain_peft
from tests.support.sampling import STOPS, plain_sample, prompts_of, tokens_computed

pytestmark = pytest.mark.gpu

PROMPTS = [prompt for prompt in prompts_of(13, 3, 8) for _ in range(2)]
SEEDS = [[7, number] for number in range(len(PROMPTS))]


@pytest.fixture(autouse=True)
def short_recordings(monkeypatch):
    """With these, 12 new tokens take two recordings, and then one pass that is not worth recording."""
    monkeypatch.setattr(sampling, "FEWEST_REPLAYS", 2)
    monkeypatch.setattr(sampling, "MOST_REPLAYS", 5)


def sampled(loaded, stops=STOPS):
    found = loaded.policy.generate(list(map(as_prompt, PROMPTS)), loaded.adapter, Sampling(stops, 12, seeds=SEEDS))
    return [sequence.targets.tolist() for sequence in found]


def assert_as_plain_peft(project, kind, **spec):
    """Returns the number of tokens in each pass that ran the model's Python code, and the answers' lengths."""
    spec = recipe(project, "grpo", {}, kind, **spec)
    loaded = load(project, **spec)
    counts = tokens_computed(loaded.policy)
    found = sampled(loaded)
    # It is copied, because the trainer drops the pages that this process has mapped from the model's files.
    plain = copy.deepcopy(plain_peft(spec["base"], loaded.adapter)).eval()
    assert found == [plain_sample(plain, prompt, seed, 1, 12) for prompt, seed in zip(PROMPTS, SEEDS, strict=True)]
    lengths = sorted(map(len, found))
    assert lengths[0] < 6 and lengths[-1] > 7, "the answers must end both within the first recording and after it"
    return counts[1:], lengths


def open_after(lengths, tokens):
    return sum(length > tokens for length in lengths)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", long("qwen2"), long("gpt2")])
def test_replayed_passes_sample_the_same_and_a_new_recording_leaves_out_what_has_ended(project, kind):
    counts, lengths = assert_as_plain_peft(project, kind)
    first, second, last = (open_after(lengths, tokens) for tokens in (1, 6, 11))
    assert counts == [first, first, second, second, *[last] * bool(last)]


@pytest.mark.parametrize("runtime", [{"compile": "never"}, {"offload": "cpu", "maxMemory": {"gpu": "1Ki"}}])
def test_nothing_is_recorded_on_request_or_with_offloaded_weights(project, runtime):
    counts, lengths = assert_as_plain_peft(project, "llama", runtime=runtime)
    assert counts == [open_after(lengths, tokens) for tokens in range(1, max(lengths))]


def test_a_model_that_waits_for_the_gpu_is_tried_once_and_not_recorded(project):
    """In float32 there is no grouped kernel, so the host asks which experts were chosen."""
    counts, lengths = assert_as_plain_peft(project, "gpt_oss")
    assert counts == [open_after(lengths, tokens) for tokens in (1, *range(1, max(lengths)))]


def test_sampling_again_keeps_no_more_memory(project):
    loaded = load(project, **recipe(project, "grpo"))
    held = []
    for _ in range(3):
        sampled(loaded)
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert len(set(held)) == 1


def test_memory_that_runs_out_in_a_recording_can_be_tried_again(project):
    loaded = load(project, **recipe(project, "grpo"))
    expected = sampled(loaded)
    counts = tokens_computed(loaded.policy)

    def cramped(*_):
        if len(counts) == 3:  # The prompts' pass and the trial come first.
            torch.empty(1 << 50, device="cuda")

    with loaded.policy.blocks[1].register_forward_pre_hook(cramped), pytest.raises(torch.OutOfMemoryError):
        sampled(loaded)
    assert sampled(loaded) == expected
