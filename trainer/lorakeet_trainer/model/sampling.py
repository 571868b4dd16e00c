"""Samples answers from a model whose attention is packed. A prompt is computed once, and ended answers drop out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorakeet_trainer.device import Device
from lorakeet_trainer.model.draws import Draws
from lorakeet_trainer.model.generation import Sampling
from lorakeet_trainer.model.layers.answer_cache import AnswerCache

log = logging.getLogger(__name__)

# It takes whole sequences, and gives the logits after the last token of each.
LastLogits = Callable[[list[NDArray[np.int64]], AnswerCache | None], Tensor]
# It takes a row of tokens above a row of their positions, one for each answer, and gives the logits after them.
NextLogits = Callable[[Tensor, AnswerCache], Tensor]

FEWEST_REPLAYS = 8  # Recording takes as long as a few passes.
MOST_REPLAYS = 256  # The next recording then leaves out the answers that have ended.


@dataclass
class _Recording:
    """A pass that can be replayed some more times, each with new values in its inputs."""

    replay: Callable[[], Tensor]
    inputs: Tensor
    passes_left: int


class _NextTokens:
    """Runs the passes that have one token of each open answer.

    A GPU finishes such a pass several times faster than the host can launch it, so there it is replayed if it may be.
    """

    def __init__(self, next_logits: NextLogits, cache: AnswerCache, device: Device, may_record: bool) -> None:
        self._next_logits = next_logits
        self._cache = cache
        self._device = device
        self._may_record = may_record
        self._recording: _Recording | None = None

    def logits(self, tokens: list[int], positions: list[int], passes_left: int) -> Tensor:
        inputs = self._device.send(np.array([tokens, positions]))
        if self._recording and not self._recording.passes_left:
            self._recording = None
        if self._may_record and not self._recording and passes_left >= FEWEST_REPLAYS:
            self._record(inputs.clone(), min(passes_left, MOST_REPLAYS))
        if recording := self._recording:
            recording.passes_left -= 1
            recording.inputs[:, : len(tokens)] = inputs
            return recording.replay()[: len(tokens)]
        self._cache.hold(len(tokens), 1)
        return self._next_logits(inputs, self._cache)

    def _record(self, inputs: Tensor, passes: int) -> None:
        self._cache.hold(inputs.shape[1], passes)
        if replay := self._device.recorded(partial(self._next_logits, inputs, self._cache)):
            self._recording = _Recording(replay, inputs, passes)
        else:
            self._may_record = False
            _say_once("this model makes the host wait for the GPU, so sampling cannot use CUDA graphs and is slower")


@lru_cache
def _say_once(message: str) -> None:
    log.info("%s", message)


def sample(
    last_logits: LastLogits,
    next_logits: NextLogits,
    prompts: list[list[int]],
    sampling: Sampling,
    device: Device,
    replays: bool,
) -> list[list[int]]:
    """Returns each prompt's answer. A stop token is its last. `replays` says whether passes may be CUDA graphs."""
    assert sampling.seeds
    draws = Draws(sampling.seeds)
    limits = [min(sampling.max_new_tokens, sampling.max_length - len(prompt)) for prompt in prompts]
    distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    groups = np.array([distinct[tuple(prompt)] for prompt in prompts])
    starts = np.cumsum([0, *map(len, distinct)])[groups]
    cache = AnswerCache(starts.tolist(), list(map(len, prompts)), int(max(limits)), device)
    logits = last_logits([np.array(prompt) for prompt in distinct], cache)[device.send(groups)]
    next_tokens = _NextTokens(next_logits, cache, device, replays)

    answers: list[list[int]] = [[] for _ in prompts]
    live = list(range(len(prompts)))
    while True:
        for answer, token in zip(live, draws.tokens(logits, live).tolist() if live else (), strict=True):
            answers[answer].append(token)
        goes_on = not sampling.goes_on or sampling.goes_on()
        rows = _staying([goes_on and _is_open(answers[one], limits[one], sampling.stop_ids) for one in live])
        live = [live[row] for row in rows]
        if not sampling.on_any_rank(bool(live)):
            return answers
        if live:
            cache.advance(rows)
            positions = [len(prompts[one]) + len(answers[one]) - 1 for one in live]
            passes_left = max(int(limits[one]) - len(answers[one]) for one in live)
            logits = next_tokens.logits([answers[one][-1] for one in live], positions, passes_left)
        else:
            last_logits([np.zeros(1, np.int64)], None)  # Every rank must take part in gathering sharded weights.


def _is_open(answer: list[int], limit: float, stop_ids: list[int]) -> bool:
    return len(answer) < limit and answer[-1] not in stop_ids


def _staying(stays: list[bool]) -> list[int]:
    """Returns the rows that stay, with the last of them in the places of those that go, so that few are moved."""
    count = sum(stays)
    last = (row for row in range(count, len(stays)) if stays[row])
    return [row if stays[row] else next(last) for row in range(count)]
