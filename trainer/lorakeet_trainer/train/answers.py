"""What the model answers to a few held-out prompts, before training and after."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from transformers import GenerationConfig

from lorakeet_trainer.data.token_files import TokenFile, unpack
from lorakeet_trainer.train.engine import Engine

log = logging.getLogger(__name__)

_PROMPTS, _CANDIDATES = 3, 300
_LONGEST_PROMPT, _LONGEST_ANSWER = 1024, 128  # tokens
_SECONDS = 20  # for each of the two rounds, as the GPUs are still held


@dataclass(frozen=True)
class Answer:
    prompt: str
    expected: str
    before: str
    after: str


def _questions(tokens: TokenFile) -> list[tuple[list[int], list[int]]]:
    """Prompts, each with its last answer. A text that is all targets is cut in the middle."""
    found = []
    for index in range(min(len(tokens), _CANDIDATES)):
        ids, is_target = unpack(tokens[index])
        end = int(np.flatnonzero(is_target)[-1]) + 1
        start = int(np.flatnonzero(~is_target[:end])[-1]) + 1
        start = start if start > 1 else min(max(end // 2, 1), 64)
        if start <= _LONGEST_PROMPT:
            found.append((ids[:start].tolist(), ids[start:end].tolist()))
    return found[:: max(len(found) // _PROMPTS, 1)][:_PROMPTS]


class Examiner:
    """Made before the first step or a resume, while the adapter has its first values."""

    def __init__(self, engine: Engine, tokens: TokenFile, sharded: bool, scratch: Path) -> None:
        self._engine, self._tokens, self._sharded = engine, tokens, sharded
        self._first = scratch / "first-weights.safetensors"
        safetensors.torch.save_file(engine.optimizer.weights(), self._first)

    def answers(self, tokenizer: Any, stop_ids: list[int], max_length: int) -> list[Answer]:
        """With sharded weights every rank must call this."""
        if not (questions := _questions(self._tokens)):
            return []
        optimizer, prompts = self._engine.optimizer, [prompt for prompt, _ in questions]
        longest = max(len(answer) for _, answer in questions)
        count = max(min(2 * longest, _LONGEST_ANSWER, max_length - max(map(len, prompts))), 1)
        trained = optimizer.weights()
        try:
            after = self._generate(prompts, stop_ids, count)
            optimizer.load_weights(safetensors.torch.load_file(self._first))
            before = self._generate(prompts, stop_ids, count)
        except Exception as error:  # whatever it is, it must not cost the adapter
            log.warning("the report has no answers, because generating them failed: %s", error)
            return []
        finally:
            optimizer.load_weights(trained)

        def ended(ids: list[int]) -> str:
            stop = next((at for at, token in enumerate(ids) if token in stop_ids), None)
            return tokenizer.decode(ids[:stop]) + (" […]" if stop is None else "")

        return [
            Answer(tokenizer.decode(prompt), ended(expected), ended(first), ended(last))
            for (prompt, expected), first, last in zip(questions, before, after, strict=True)
        ]

    @torch.no_grad()
    def _generate(self, prompts: list[list[int]], stop_ids: list[int], count: int) -> list[list[int]]:
        forward, width = self._engine.forward, max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=forward.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        settings = GenerationConfig(
            do_sample=False, max_new_tokens=count, max_time=_SECONDS, eos_token_id=stop_ids, pad_token_id=stop_ids[0]
        )
        with forward.generating():
            output = forward.model.generate(
                input_ids=ids, attention_mask=mask, generation_config=settings, synced_gpus=self._sharded
            )
        return output[:, width:].tolist()
