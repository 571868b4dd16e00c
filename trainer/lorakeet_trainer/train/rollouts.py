"""Samples a group of answers to each prompt, and has the rewards grade them."""

import json
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from lorakeet.errors import Failure, Reason
from lorakeet.memory import activation_bytes
from lorakeet.micro_batching import most_logits
from lorakeet_trainer.data.questions import answer_text
from lorakeet_trainer.data.sequence import Example, Sequence, answered
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.footprint import cache_bytes
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.results.thumbnails import thumbnails_of
from lorakeet_trainer.scoring.generation import Generator, padded_token_bytes
from lorakeet_trainer.scoring.graders import Case, grade
from lorakeet_trainer.scoring.graders.case import quoted_end
from lorakeet_trainer.storage.metrics import MetricsRow
from lorakeet_trainer.storage.questions import Question
from lorakeet_trainer.storage.run_folder import Rollout
from lorakeet_trainer.train.engine import Abandoned
from lorakeet_trainer.train.fitting import Fit
from lorakeet_trainer.train.schedule import Schedule

_LOGIT_COPIES = 6  # Drawing a token holds up to three float32 copies of logits that may be 16-bit.
_SHOWN_CHARACTERS = 2000
_WATCHED_STEPS = 10


@dataclass(frozen=True)
class Group:
    """The answers to one prompt."""

    sequences: list[Sequence]
    grades: dict[str, NDArray[np.float64]]
    """This has each reward's numbers, by its name."""
    rewards: NDArray[np.float64]
    """These are their weighted sums."""
    cut_off: int


class Rollouts:
    """Every rank makes the same calls, and gets the same groups. It raises `Abandoned` if a stop is requested."""

    def __init__(self, config: RunConfig, fit: Fit, policy: Policy, world: World, reporter: Reporter) -> None:
        assert config.spec.grpo
        self._settings = config.spec.grpo
        self._config = config
        self._fit = fit
        self._policy = policy
        self._world = world
        self._reporter = reporter
        self._total = Schedule(config.spec.training, config.plan.data.examples).total

    def of(self, examples: list[Example], adapter: Adapter) -> list[Group]:
        """Returns a group for each stored prompt, for the adapter's next step or for an evaluation."""
        size = self._settings.generations
        stops = self._config.plan.stop_ids
        origins = [example.origin for example in examples if example.origin]
        # Every evaluation draws the same random numbers, so that it differs from the last only by what was learnt.
        step = 0 if examples[0].is_held_out else adapter.state.step + 1
        seeds = [[self._config.spec.training.seed, step, one.position, copy] for one in origins for copy in range(size)]
        prompts = [example.sequences[0] for example in examples]
        questions = [Question(ids=example.sequences[0].ids.tolist(), **example.fields) for example in examples]
        asked = [question for question in questions for _ in range(size)]
        # Sampling and training take their turns in the same memory, with tensors of very different sizes.
        self._policy.device.release_cache()
        answers = self._generator().answers([prompt for prompt in prompts for _ in range(size)], adapter, seeds)
        self._policy.device.release_cache()
        if answers is None:
            raise Abandoned
        vocabulary = self._config.inputs.vocabulary
        texts = [answer_text(one, ids, vocabulary, stops) for one, ids in zip(asked, answers, strict=True)]
        grades = self._grades([Case(q.prompt, text, q.expected, q.row) for q, text in zip(asked, texts, strict=True)])
        rewards = sum(reward.weight * grades[reward.name] for reward in self._settings.rewards) + np.zeros(len(asked))
        if step == 1 or (step and 10 * step // self._total != 10 * (step - 1) // self._total):
            _keep_for_the_report(
                adapter, step, questions[0].prompt, thumbnails_of(prompts[0]), texts[:size], rewards[:size]
            )
        return [
            Group(
                [answered(prompt, ids) for ids in answers[at : at + size]],
                {name: values[at : at + size] for name, values in grades.items()},
                rewards[at : at + size],
                sum(ids[-1] not in stops for ids in answers[at : at + size]),
            )
            for at, prompt in zip(range(0, len(asked), size), prompts, strict=True)
        ]

    def _generator(self) -> Generator:
        """Returns one that takes the memory which was planned for the step's activations.

        Going by the memory that is free would let the batches, and so the rounding, differ after a resume.
        """
        config = self._config
        footprint = self._fit.footprint
        micro_batching = self._fit.placement.micro_batching
        on_gpu = self._policy.device.has_own_memory
        logits = most_logits(config.spec, footprint, micro_batching.tiled, on_gpu)
        memory = activation_bytes(footprint, micro_batching, config.spec.runtime.attention, logits)
        new_tokens = self._settings.max_new_tokens
        if self._policy.samples_packed:
            each = cache_bytes(config, footprint) + footprint.block_activations / self._settings.generations
        else:
            each = padded_token_bytes(config, footprint, config.plan.longest_tokens)
        each += _LOGIT_COPIES * footprint.logits / (config.plan.data.tokens / config.plan.data.examples + new_tokens)
        limits = (new_tokens, config.inputs.max_length, memory / each)
        self._policy.arrange(self._fit.micro_batching)
        return Generator(self._policy, self._world, config.plan.stop_ids, *limits, self._reporter.beat)

    def _grades(self, cases: list[Case]) -> dict[str, NDArray[np.float64]]:
        """Has each rank grade a share of the cases. What ends the grading on one rank is raised on all."""
        world = self._world
        own = cases[world.rank :: world.size]

        def named(index: int) -> str:
            return f"an answer to the prompt {quoted_end(own[index].prompt)}"

        try:
            found: object = [grade(reward, own, self._beat, named) for reward in self._settings.rewards]
        except Failure as failure:
            found = failure.message
        except Abandoned:
            found = None
        shares = [json.loads(share) for share in world.gather(json.dumps(found).encode())]
        if None in shares:
            raise Abandoned
        grades = np.empty((len(self._settings.rewards), len(cases)))
        for rank, share in enumerate(shares):
            if isinstance(share, str):
                raise Failure(Reason.SCORING_FAILED, f"method.grpo.rewards: {share}")
            grades[:, rank :: world.size] = share
        return {reward.name: values for reward, values in zip(self._settings.rewards, grades, strict=True)}

    def _beat(self) -> None:
        self._reporter.beat()
        if self._world.seconds_since_stop() is not None:
            raise Abandoned


def _keep_for_the_report(
    adapter: Adapter,
    step: int,
    prompt: str,
    thumbnails: list[str] | None,
    texts: list[str],
    rewards: NDArray[np.float64],
) -> None:
    best = int(rewards.argmax())
    worst = len(rewards) - 1 - int(rewards[::-1].argmin())
    rollout = Rollout(
        step=step,
        prompt=prompt[-_SHOWN_CHARACTERS:],
        best=texts[best][:_SHOWN_CHARACTERS],
        best_reward=rewards[best],
        worst=texts[worst][:_SHOWN_CHARACTERS],
        worst_reward=rewards[worst],
        thumbnails=thumbnails,
    )
    adapter.state.rollouts = [*(one for one in adapter.state.rollouts or () if one.step < step), rollout]


def sampling_problems(metrics: list[MetricsRow], total: int) -> dict[str, str]:
    """Returns a warning, by its reason, for what has kept the latest steps from teaching much."""
    recent = [row for row in metrics[-_WATCHED_STEPS:] if "noSignal" in row]
    problems = {}
    if len(recent) < min(_WATCHED_STEPS, total):
        return {}
    if fmean(row["noSignal"] for row in recent) >= 0.9:
        problems["NoRewardSignal"] = (
            "for nearly every prompt, all answers have had the same reward for some steps, which teaches nothing; "
            "unless the task is learnt, add a reward that gives partial credit, raise method.grpo.generations or "
            "temperature, or start from a supervised adapter with lora.initFrom"
        )
    if fmean(row["cutOff"] for row in recent) > 0.5:
        problems["SamplesCutOff"] = (
            "most sampled answers have been cut off for some steps, and are graded as they are; raise "
            "method.grpo.maxNewTokens or training.maxLength, or ask for shorter answers"
        )
    return problems
