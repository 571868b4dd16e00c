"""Supervised fine-tuning."""

from torch import Tensor

from lorakeet_trainer.data.sequence import Example


class Supervised:
    """The cross entropy, averaged over all target tokens of a step."""

    metrics: tuple[str, ...] = ()

    def prepare(self, examples: list[Example], engine: object, adapter: object) -> list[Example]:
        return examples

    def weight(self, example: Example) -> float:
        (sequence,) = example.sequences
        return int(sequence.is_target.sum())

    def loss(self, example: Example, logprobs: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return -logprobs[0].sum(), {}
