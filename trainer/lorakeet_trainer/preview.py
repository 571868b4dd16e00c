"""This module shows the first training examples, exactly as the check would store them."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lorakeet.job import Spec
from lorakeet_trainer.data.encode import Tokens
from lorakeet_trainer.data.pipeline import Pipeline, TemplateChanged
from lorakeet_trainer.data.sequence import Placed
from lorakeet_trainer.data.token_rows import IGNORED
from lorakeet_trainer.data.vocabulary import Vocabulary
from lorakeet_trainer.model.inputs import open_inputs
from lorakeet_trainer.process.reporter import Reporter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preview:
    """A preview is one example, as tokens and as text."""

    input_ids: list[int]
    labels: list[int]
    pieces: list[tuple[bool, str]]  # The text comes in runs, each with whether it is trained.
    rejected: "Preview | None" = None  # Under DPO, the fields above are the chosen answer's.
    desirable: bool | None = None  # KTO has this.
    expected: str | None = None  # Under GRPO, the rewards are given this.
    images: tuple[Placed, ...] = ()  # In `pieces`, a short note stands for each one's tokens.


def preview(spec: Spec, count: int, scratch: Path) -> Iterator[Preview]:
    """Yields the first `count` training examples."""
    inputs = open_inputs(spec, scratch)
    notify = Reporter().notify
    shown = 0

    def remaining() -> Iterator[Tokens]:
        # Rows are read one at a time, so that a fault further down does not hide the rows before it.
        pipeline = Pipeline(spec, inputs.vocabulary, inputs.max_length, notify, batch=1)
        return itertools.islice((tokens for held, tokens in pipeline.examples() if not held), shown, count)

    try:
        for tokens in remaining():
            shown += 1
            yield _shown(tokens, inputs.vocabulary)
    except TemplateChanged:
        log.warning("warning: the examples so far are trained under the processor's chat template, like the next ones")
        yield from (_shown(tokens, inputs.vocabulary) for tokens in remaining())


def _shown(tokens: Tokens, vocabulary: Vocabulary) -> Preview:
    labels = [token if target else IGNORED for token, target in zip(tokens.ids, tokens.mask, strict=True)]
    kinds: list[int | Placed] = list(tokens.mask)
    for one in tokens.images:
        kinds[one.start : one.end] = [one] * (one.end - one.start)
    pieces = []
    end = 0
    shown = 0
    for kind, run in itertools.groupby(kinds):
        # The text is decoded from its start, because a run on its own could lose its leading space.
        end += len(list(run))
        text = vocabulary.backend.decode(tokens.ids[:end], skip_special_tokens=False)
        if isinstance(kind, Placed):
            width, height = kind.image.size
            pieces.append((False, f"<image: {width}×{height} pixels, {kind.end - kind.start} tokens>"))
        else:
            pieces.append((bool(kind), text[shown:]))
        shown = len(text)
    fields = tokens.fields or {}
    rejected = _shown(tokens.rejected, vocabulary) if tokens.rejected else None
    return Preview(tokens.ids, labels, pieces, rejected, fields.get("desirable"), fields.get("expected"), tokens.images)
