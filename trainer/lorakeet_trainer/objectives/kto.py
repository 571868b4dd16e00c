"""Kahneman-Tversky optimization."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from lorakeet import method
from lorakeet_trainer.data.sequence import Example, Sequence
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.objectives.reference import reference_logprobs, with_references

if TYPE_CHECKING:
    from lorakeet_trainer.train.engine import Engine


@dataclass(frozen=True)
class Kto:
    """The mean over a step's rows of a loss that wants a good answer's gain above the KL term, and a bad one's below.

    The KL term is what answers to other prompts have gained. It is taken over the whole step, and has no gradient.
    """

    settings: method.Kto
    max_length: int
    metrics: tuple[str, ...] = ("rewardAccuracy", "rewardMargin")

    def prepare(self, examples: list[Example], engine: "Engine", adapter: Adapter) -> list[Example]:
        examples = with_references(examples, engine, adapter)
        rows = [example.sequences[0] for example in examples]
        if examples[0].is_held_out:
            # An evaluation goes in the file's order, where neighbours often answer the same prompt.
            rows = [rows[at] for at in np.random.RandomState(0).permutation(len(rows))]
        mismatched = [Example([self._mismatched(row, rows[at - 1])]) for at, row in enumerate(rows)]
        found = zip(reference_logprobs(mismatched, engine, adapter), engine.logprobs(adapter, mismatched), strict=True)
        kl = max(float(np.mean([(own - base).sum() for (base,), (own,) in found])), 0)
        counts = Counter(example.fields["desirable"] for example in examples)
        return [
            replace(
                example,
                fields=example.fields | {"class_share": counts[example.fields["desirable"]] / len(examples)},
                figures={"kl": kl},
            )
            for example in examples
        ]

    def _mismatched(self, asked: Sequence, answered: Sequence) -> Sequence:
        """Returns one row's prompt with another row's answer."""
        end, start = (int(one.is_target.argmax()) for one in (asked, answered))
        ids = np.append(asked.ids[:end], answered.ids[start:])
        is_target = np.append(asked.is_target[:end], answered.is_target[start:])
        images = [one for one in asked.images if one.end <= end]
        images += [one.moved(end - start) for one in answered.images if one.start >= start]
        return Sequence(ids, is_target, images=tuple(images)).head(self.max_length)

    def weight(self, example: Example) -> float:
        return 1

    def loss(self, example: Example, logprobs: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self.settings
        fields = example.fields
        sign, weight = (1, settings.desirable_weight) if fields["desirable"] else (-1, settings.undesirable_weight)
        gain = logprobs[0].sum() - fields["reference"][0]
        lead = sign * (gain - example.figures["kl"])
        # Over the step, this comes to the mean reward of the good answers less that of the bad ones.
        margin = sign * settings.beta / fields["class_share"] * gain
        return weight * (-settings.beta * lead).sigmoid(), {
            "rewardAccuracy": (lead > 0).float(),
            "rewardMargin": margin,
        }
