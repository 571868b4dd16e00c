"""Generation for a batch of prompts, through transformers' own `generate`."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from lorakeet_trainer.data.sequence import as_prompt
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.batches import padded
from lorakeet_trainer.model.draws import Draws, Seed
from lorakeet_trainer.model.families import family_of

log = logging.getLogger(__name__)

# Padding may change a row's logits by this share of their norm, which is what rounding does in each type.
_ROUNDING = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.06}


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and when generation stops."""

    stop_ids: list[int]
    max_new_tokens: int
    max_seconds: float | None = None
    goes_on: Callable[[], bool] | None = None
    """This is asked after each token."""
    use_cache: bool = True
    seeds: list[Seed] | None = None
    """With one of these for each prompt, tokens are drawn from the policy. Without, the likeliest is taken."""
    max_length: float = math.inf
    """This limits a prompt and its answer together."""
    on_any_rank: Callable[[bool], bool] = bool
    """This says whether something is true on any of the ranks that share the weights."""


@dataclass(frozen=True)
class Abilities:
    """What a model's own `generate` can do."""

    caches: bool
    ignores_padding: bool
    """Prompts of different lengths can be answered together."""


def _left_padded(prompts: list[list[int]], device: Device) -> dict[str, torch.Tensor]:
    batch = padded(list(map(as_prompt, prompts)), device, on_the_left=True)
    return {"input_ids": device.send(batch.ids), **batch.inputs}


@torch.no_grad()
def generate(
    model: Any, inputs: dict[str, Any], sampling: Sampling, temperature: float, sharded: bool, barred: list[int]
) -> list[list[int]]:
    """Returns each prompt's answer. A stop token is its last, and a `barred` token is never in it."""
    rows, width = inputs["input_ids"].shape
    settings = GenerationConfig(
        do_sample=False,
        num_beams=1,
        max_new_tokens=int(min(sampling.max_new_tokens, sampling.max_length - width)),
        max_time=sampling.max_seconds,
        eos_token_id=sampling.stop_ids,
        pad_token_id=sampling.stop_ids[0],
        use_cache=sampling.use_cache,
        suppress_tokens=barred or None,
    )

    def is_stopped(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return ids.new_full((len(ids),), bool(sampling.goes_on and not sampling.goes_on()), dtype=torch.bool)

    draws = Draws(sampling.seeds or [])

    def leave_the_drawn(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        tokens = draws.tokens(logits / temperature, range(rows))
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    with _without_own_settings(model) if sampling.seeds else nullcontext():
        output = model.generate(
            **inputs,
            generation_config=settings,
            logits_processor=LogitsProcessorList([leave_the_drawn] if sampling.seeds else []),
            stopping_criteria=StoppingCriteriaList([is_stopped]),
            synced_gpus=sharded,
        )
    return [
        answer[: next((at + 1 for at, token in enumerate(answer) if token in sampling.stop_ids), None)]
        for answer in output[:, width:].tolist()
    ]


@contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """Hides a model's repetition penalty and the like. With them, the samples would not be those of the policy."""
    own = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own


def try_generating(model: Any, dtype: torch.dtype, device: Device, sharded: bool) -> Abilities:
    family = family_of(model.config)
    try:
        abilities = Abilities(True, _ignores_padding(model, dtype, device, sharded, caches=True))
    except (AttributeError, IndexError, ValueError) as error:
        log.warning("transformers cannot keep a cache for this model (%r), so generating is slow", error)
        abilities = Abilities(False, _ignores_padding(model, dtype, device, sharded, caches=False))
    return abilities if family.takes_padding and family.takes_left_padding else Abilities(abilities.caches, False)


@torch.no_grad()
def _ignores_padding(model: Any, dtype: torch.dtype, device: Device, sharded: bool, caches: bool) -> bool:
    """Says whether a short prompt has the same logits alone and beside a longer one.

    Some recurrent layers take no mask, and some models count positions from the start of the padding.
    """
    settings = GenerationConfig(
        do_sample=False,
        num_beams=1,
        max_new_tokens=2,
        min_new_tokens=2,
        pad_token_id=0,
        use_cache=caches,
        output_logits=True,
        return_dict_in_generate=True,
    )
    short = list(range(10, 14))
    found = [
        model.generate(**_left_padded(prompts, device), generation_config=settings, synced_gpus=sharded)
        for prompts in ([short], [short, list(range(10, 30))])
    ]
    # The second token's logits compare only if rounding has not changed the first token.
    steps = 2 if found[0].sequences[0, -2] == found[1].sequences[0, -2] else 1
    alone, padded = (torch.stack([logits[0] for logits in one.logits[:steps]]).nan_to_num(0, 0, 0) for one in found)
    return bool((alone - padded).norm() <= _ROUNDING[dtype] * (alone - alone.mean()).norm())
