"""The policy and the engine, used as a new kind of training would use them, against plain transformers and peft."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import logsigmoid

from lorakeet.memory import MicroBatching
from lorakeet.recipe import Lora
from lorakeet_trainer.data.sequence import Example, as_prompt
from lorakeet_trainer.model.generation import Sampling
from tests.support.models import load_plain
from tests.support.policies import assert_same_gradients, disturbed, load, plain_logprobs, plain_peft, sequences

ON_DISK = {"offload": "disk", "maxMemory": {"cpu": "1Ki"}}


@pytest.mark.parametrize(
    ("kind", "runtime", "lora"),
    [
        ("llama", {}, {}),
        ("llama", ON_DISK, {"modulesToSave": ["lm_head"]}),
        ("gemma2", {"attention": "eager"}, {"dora": True}),
        ("gpt2", ON_DISK, {}),
    ],
)
def test_each_adapter_and_the_base_give_their_own_logprobs(project, kind, runtime, lora):
    base = project.models(kind)
    loaded = load(project, base=base, runtime=runtime, lora=lora)
    policy, first = loaded.policy, loaded.adapter
    targets = ["c_attn"] if kind == "gpt2" else ["q_proj", "down_proj"]
    second = disturbed(policy.add_adapter("second", Lora(rank=2, alpha=6, targetModules=targets, dora=kind == "gpt2")))
    assert not set(first.parameters.values()) & set(second.parameters.values())
    references = {None: load_plain(base), first: plain_peft(base, first), second: plain_peft(base, second)}
    batch = sequences(3)
    with torch.no_grad():
        for adapter in (first, None, second, None, first):
            expected = [plain_logprobs(references[adapter], sequence) for sequence in batch]
            torch.testing.assert_close(policy.logprobs(batch, adapter), expected, atol=1e-4, rtol=1e-4)


def test_a_backward_pass_goes_through_the_adapter_of_its_forward_pass(project):
    loaded = load(project)
    policy, first, batch = loaded.policy, loaded.adapter, sequences(2)
    second = disturbed(policy.add_adapter("second", Lora(rank=2)))
    policy.arrange(MicroBatching(1000, 2))
    total = torch.cat(policy.logprobs(batch, first)).sum()
    with torch.no_grad():
        policy.logprobs(batch, second)
        policy.logprobs(batch, None)
    total.backward()
    reference = plain_peft(project.models(), first)
    sum(plain_logprobs(reference, sequence).sum() for sequence in batch).backward()
    assert_same_gradients(first, reference)
    assert all(parameter.grad is None for parameter in second.parameters.values())


@torch.no_grad()
def test_pefts_own_switch_gives_the_base(project):
    loaded, batch = load(project), sequences(1)
    adapted = loaded.policy.logprobs(batch, loaded.adapter)[0]
    with loaded.policy.peft_model.disable_adapter():
        disabled = loaded.policy.logprobs(batch, loaded.adapter)[0]
    torch.testing.assert_close(disabled, plain_logprobs(load_plain(project.models()), batch[0]), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(adapted, disabled, atol=0.01)
    assert torch.equal(loaded.policy.logprobs(batch, loaded.adapter)[0], adapted)


def test_printing_the_model_shows_what_runs(project):
    model = load(project, model={"quantization": "nf4"}).policy.model
    for name in ("RecomputableLlamaDecoderLayer", "LoraLinear", "StoredLinear", "Nf4Weight", "FrozenLinear"):
        assert f"{name}(" in str(model)
    assert not [name for name, module in model.named_modules() if "forward" in vars(module)]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_batched_answers_are_those_of_plain_generate(project, kind):
    base = project.models(kind)
    loaded = load(project, base=base)
    prompts = [sequence.ids.tolist() for sequence in sequences(3)]
    for adapter, reference in ((loaded.adapter, plain_peft(base, loaded.adapter)), (None, load_plain(base))):

        def plain(prompt, stop, model=reference):
            options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": stop}
            return model.generate(input_ids=torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

        stop = plain(prompts[0], 1)[3]
        answers = loaded.policy.generate(list(map(as_prompt, prompts)), adapter, Sampling([stop], 8))
        assert [answer.targets.tolist() for answer in answers] == [plain(prompt, stop) for prompt in prompts]
        assert [answer.ids[~answer.is_target].tolist() for answer in answers] == prompts
        assert len(answers[0].targets) <= 4


class Preference:
    """A loss over pairs, with a reference, a weight for each row and a metric, of which the engine knows nothing."""

    metrics = ("margin",)

    def prepare(self, examples, engine, adapter):
        def with_reference(example):
            pairs = zip(example.sequences, engine.policy.logprobs(example.sequences, None), strict=True)
            return replace(example, sequences=[replace(one, values={"base": base.numpy()}) for one, base in pairs])

        return [with_reference(example) for example in examples]

    def weight(self, example):
        return example.fields["weight"]

    def loss(self, example, logprobs):
        chosen, rejected = (
            own.sum() - one.values["base"].sum() for own, one in zip(logprobs, example.sequences, strict=True)
        )
        margin = 0.1 * (chosen - rejected)
        return -logsigmoid(margin) * self.weight(example), {"margin": margin * self.weight(example)}


@pytest.mark.parametrize(("kind", "attention"), [("llama", "auto"), ("gemma2", "eager")])
@pytest.mark.parametrize("micro_batching", [MicroBatching(1000, 0), MicroBatching(1, 2)])
def test_a_new_objective_needs_no_change_to_the_engine(project, kind, attention, micro_batching):
    base = project.models(kind)
    loaded = load(project, base=base, runtime={"attention": attention})
    loaded.fit.micro_batching = micro_batching
    examples = [Example(sequences(2, seed), {"weight": seed + 1}) for seed in range(4)]
    metrics = loaded.engine.forward_backward(loaded.adapter, examples, Preference())

    adapted, untouched = plain_peft(base, loaded.adapter), load_plain(base).requires_grad_(False)
    gains = [[(plain_logprobs(adapted, s) - plain_logprobs(untouched, s)).sum() for s in e.sequences] for e in examples]
    margins = 0.1 * torch.stack([chosen - rejected for chosen, rejected in gains])
    shares = torch.tensor([1, 2, 3, 4]) / 10
    (loss := -logsigmoid(margins) @ shares).backward()
    assert metrics.loss == pytest.approx(loss.item(), abs=1e-4)
    assert metrics.others == {"margin": pytest.approx((margins @ shares).item(), abs=1e-4)}
    assert_same_gradients(loaded.adapter, adapted)


SIDE_EFFECTS = """
import gc, logging, os, sys, torch, transformers

def state():
    return (
        gc.isenabled(), gc.get_freeze_count(), torch.get_num_threads(), logging.getLogger("bitsandbytes").level,
        sys.modules.get("kernels", 1) is None, sorted(transformers.AttentionInterface()),
        [name for name in os.environ if name.startswith(("HF_", "TORCH_NCCL"))],
    )

before = state()
import lorakeet_trainer.conversation, lorakeet_trainer.local, lorakeet_trainer.pod, lorakeet_trainer.preview
assert state() == before, (before, state())
"""


@pytest.mark.slow
def test_importing_the_trainer_changes_no_setting():
    subprocess.run([sys.executable, "-c", SIDE_EFFECTS], check=True)
