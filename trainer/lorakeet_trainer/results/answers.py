"""What the model answers to a few held-out prompts, before training and after."""

import numpy as np

from lorakeet_trainer.data.expansion import with_markers
from lorakeet_trainer.data.sequence import Sequence
from lorakeet_trainer.data.token_files import TokenFile
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.fallback import Notify, fall_back
from lorakeet_trainer.model.generation import Sampling
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.results.thumbnails import thumbnails_of
from lorakeet_trainer.storage.run_folder import SampleAnswer

_PROMPTS = 3
_CANDIDATES = 300
_LONGEST_PROMPT_TOKENS = 1024
_LONGEST_ANSWER_TOKENS = 128
_SECONDS = 20  # This limits each of the two rounds, as the GPUs are still held.


def sample_answers(
    config: RunConfig, policy: Policy, adapter: Adapter, data: TokenFile, notify: Notify
) -> list[SampleAnswer]:
    """Returns the answers for the report, or none if generating fails."""
    if not (questions := _questions(config, data)):
        return []
    prompts = [prompt for prompt, _ in questions]
    longest = config.spec.grpo.max_new_tokens if config.spec.grpo else max(len(answer) for _, answer in questions)
    room = config.inputs.max_length - max(map(len, prompts))
    sampling = Sampling(config.plan.stop_ids, max(min(2 * longest, _LONGEST_ANSWER_TOKENS, room), 1), _SECONDS)
    try:
        after = policy.generate(prompts, adapter, sampling)
        with adapter.at_start() as untrained:
            before = policy.generate(prompts, untrained, sampling)
    except Exception as error:  # Whatever it is, it must not cost the adapter.
        fall_back(notify, "NoSampleAnswers", "the report has no answers, because generating them failed", error)
        return []
    tokenizer = config.inputs.vocabulary.tokenizer

    def ended(ids: list[int]) -> str:
        stop = next((at for at, token in enumerate(ids) if token in sampling.stop_ids), None)
        return tokenizer.decode(ids[:stop]) + (" […]" if stop is None else "")

    return [
        SampleAnswer(
            prompt=with_markers(prompt, tokenizer.decode),
            thumbnails=thumbnails_of(prompt),
            expected=ended(expected),
            before=ended(first.targets.tolist()),
            after=ended(last.targets.tolist()),
        )
        for (prompt, expected), first, last in zip(questions, before, after, strict=True)
    ]


def _questions(config: RunConfig, data: TokenFile) -> list[tuple[Sequence, list[int]]]:
    """Returns a few prompts, each with its last answer. A text that is all targets is divided in the middle."""
    found = []
    for index in range(min(len(data), _CANDIDATES)):
        example = data[index]
        sequence = example.sequences[0]
        if config.spec.grpo:
            expected = config.inputs.vocabulary.tokenizer.encode(
                example.fields.get("expected", ""), add_special_tokens=False
            )
            question = sequence, expected + config.plan.stop_ids[:1]
        else:
            end = int(np.flatnonzero(sequence.is_target)[-1]) + 1
            start = int(np.flatnonzero(~sequence.is_target[:end])[-1]) + 1
            start = start if start > 1 else min(max(end // 2, 1), 64)
            question = sequence.head(start), sequence.ids[start:end].tolist()
        words = len(question[0]) - sum(one.end - one.start for one in question[0].images)
        if words <= _LONGEST_PROMPT_TOKENS and example.fields.get("desirable", True):
            found.append(question)
    return found[:: max(len(found) // _PROMPTS, 1)][:_PROMPTS]
