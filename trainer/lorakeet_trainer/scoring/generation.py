"""Generates answers to many prompts, in batches that are shared out between the ranks."""

import gc
import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from lorakeet.errors import Failure, Reason
from lorakeet.memory import Footprint
from lorakeet_trainer.data.sequence import Sequence, as_prompt
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.draws import Seed
from lorakeet_trainer.model.footprint import cache_bytes
from lorakeet_trainer.model.generation import Sampling
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.process.world import World

_Asked = tuple[Sequence, Seed]  # The seed is empty for a greedy answer.
_MOST_ROWS = {True: 128, False: 32}  # A batch has at most this many on a GPU, and on a CPU.
_MOST_PADDING = 0.25  # A batch's shortest prompt is at most this much shorter than its longest, or by `_FEW_TOKENS`.
_FEW_TOKENS = 32
_MOST_PACKED_ROWS = {True: 1024, False: 128}  # Answers that have ended cost nothing there, so batches are larger.


@dataclass(frozen=True)
class Limits:
    new_tokens: int
    positions: float
    """The model takes no longer sequence."""
    padded_up_to: float
    """A sequence that may grow longer than this shares a batch only with prompts of its own length."""
    rows: int
    tokens: float
    """A batch's prompts and answers together have at most this many, unless it is a single row."""
    most_padding: float = _MOST_PADDING


def padded_token_bytes(config: RunConfig, footprint: Footprint, longest_prompt: int) -> float:
    """Returns the memory that each token of a batch takes in transformers' own generation."""
    scores = (footprint.attention_scores + footprint.attention_mask) * longest_prompt
    return cache_bytes(config, footprint) + footprint.block_activations + (footprint.image_activations or 0) + scores


def batches_of(lengths: list[int], limits: Limits) -> list[list[int]]:
    """Returns the positions of each batch's prompts. The longest come first, so that a lack of memory shows early."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        batch = batches[-1] if batches else []
        width = lengths[batch[0]] if batch else 0
        end = width + limits.new_tokens
        may_pad = end <= min(limits.padded_up_to, limits.positions)
        padding = max(width * limits.most_padding, _FEW_TOKENS) if may_pad else 0
        has_room = len(batch) < limits.rows and (len(batch) + 1) * end <= limits.tokens
        if batch and has_room and width - lengths[index] <= padding:
            batch.append(index)
        else:
            batches.append([index])
    return batches


@dataclass(frozen=True)
class Generator:
    """Every rank must make the same calls with the same prompts."""

    policy: Policy
    world: World
    stop_ids: list[int]
    new_tokens: int
    positions: float
    room: float
    """A batch's prompts and answers may have this many tokens together, which is the same on every rank."""
    beat: Callable[[], None]

    def answers(
        self, prompts: list[Sequence], adapter: Adapter | None, seeds: list[Seed] | None = None
    ) -> list[list[int]] | None:
        """Returns each prompt's answer, on every rank. It returns None if a stop was requested before the end.

        The answers are greedy, unless each prompt has a seed.
        """
        world = self.world
        asked = list(zip(prompts, seeds or [[]] * len(prompts), strict=True))
        batches = batches_of(list(map(len, prompts)), self._limits(len(prompts), bool(seeds)))
        found: list[tuple[int, list[int]]] = []
        for start in range(0, len(batches), world.size):
            if not world.least(self._goes_on()):
                return None
            if start + world.rank < len(batches):
                batch = batches[start + world.rank]
                found += zip(batch, self._answer([asked[index] for index in batch], adapter), strict=True)
            elif self.policy.sharded:
                # Every rank must take part in gathering the weights.
                self._generate([(as_prompt(prompts[0].ids[-1:]), asked[0][1])], adapter)
        if not world.least(self._goes_on()):
            return None
        shares = (json.loads(share) for share in world.gather(json.dumps(found).encode()))
        return [answer for _, answer in sorted(itertools.chain(*shares))]

    def _limits(self, count: int, samples: bool) -> Limits:
        policy = self.policy
        share = -(-count // self.world.size)
        on_gpu = policy.device.has_own_memory
        if samples and policy.samples_packed:
            rows = min(_MOST_PACKED_ROWS[on_gpu], share)
            return Limits(int(min(self.new_tokens, self.positions)), math.inf, math.inf, rows, self.room, 1)
        padded_up_to = policy.long_from - 1 if self.world.least(policy.abilities.ignores_padding) else 0
        return Limits(self.new_tokens, self.positions, padded_up_to, min(_MOST_ROWS[on_gpu], share), self.room)

    def _goes_on(self) -> bool:
        self.beat()
        return self.world.seconds_since_stop() is None

    def _answer(self, prompts: list[_Asked], adapter: Adapter | None) -> Iterator[list[int]]:
        """Yields a batch's answers. A batch that runs out of memory is halved."""
        try:
            yield from self._generate(prompts, adapter)
            return
        except torch.OutOfMemoryError:
            pass  # It is handled below, once the traceback has let go of the tensors.
        if len(prompts) == 1 or self.policy.sharded:
            prompt, seed = prompts[0]
            cause = f"the GPU ran out of memory while answering a prompt of {len(prompt)} tokens"
            fix = f"lower {'method.grpo' if seed else 'scoring'}.maxNewTokens, or use a larger GPU"
            raise Failure(Reason.OUT_OF_MEMORY, f"{cause}; {fix}")
        gc.collect()
        self.policy.device.release_cache()
        middle = len(prompts) // 2
        for half in (prompts[:middle], prompts[middle:]):
            yield from self._answer(half, adapter)

    def _generate(self, prompts: list[_Asked], adapter: Adapter | None) -> list[list[int]]:
        policy = self.policy
        seeds = [seed for _, seed in prompts if seed]
        sampling = Sampling(
            self.stop_ids,
            self.new_tokens,
            goes_on=self._goes_on,
            use_cache=bool(seeds and policy.samples_packed) or policy.abilities.caches,
            seeds=seeds or None,
            max_length=self.positions,
            on_any_rank=(lambda own: not self.world.least(not own)) if policy.sharded else bool,
        )
        sequences = policy.generate([prompt for prompt, _ in prompts], adapter, sampling)
        return [sequence.targets.tolist() for sequence in sequences]
