"""This module streams a job's data sets as tokenized examples, and counts what was truncated or left out."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.uris import without_query
from lorakeet_trainer.data.encode import Draft, EncodedRow, Encoder, Tokens
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.mixing import copies, hold_out
from lorakeet_trainer.data.parsing import Parsing
from lorakeet_trainer.data.questions import Asked, Sample, asked_of
from lorakeet_trainer.data.token_rows import unpacked
from lorakeet_trainer.data.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 1 << 18
_IMAGE_BYTES_A_CHARACTER = 32  # So a batch holds about 8 MiB of images.


class TemplateChanged(Exception):
    """The first image has brought another chat template, so the rows before it need a new pass."""


class Pipeline:
    """A pipeline makes one pass over a job's data. Its counts are complete once `examples` has ended."""

    def __init__(
        self,
        spec: Spec,
        vocabulary: Vocabulary,
        max_length: int,
        notify: Callable[[str, str], None],
        batch: int = 256,
        on_prompt: Callable[[Asked], None] = lambda _: None,
    ) -> None:
        """Under GRPO, `on_prompt` is called for each row that is kept."""
        self._on_prompt = on_prompt
        self._spec = spec
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._notify = notify
        self._batch = batch
        self.skipped: Counter[str] = Counter()  # Rows are counted by cause.
        self.truncated = 0
        self.scored = Sample(spec.scoring.limit) if spec.scoring else None
        self.first_kind: str | None = None
        self.has_images = False
        self._stray: str | None = None  # This is the first row that has the model's image token, and no image.
        self._files: set[str] = set()  # These have been read so far.
        self._first: dict[str, str] = {}  # It says where each cause was first met.

    def examples(self) -> Iterator[tuple[bool, Tokens]]:
        """Yields the examples in file order, each with whether it is for evaluation."""
        evaluation = self._spec.evaluation
        yield from self._mixed(self._spec.datasets, evaluation.fraction)
        trained_on = self._files
        self._files = set()
        yield from ((True, tokens) for _, tokens in self._mixed(evaluation.datasets, None, evaluated=True))
        if both := trained_on & self._files:
            self._notify(
                "EvaluatedOnTrainingData", f"{min(both)} is trained and evaluated on; in a folder, set `split`"
            )
        if self.skipped:
            self._notify("RowsSkipped", f"rows skipped: {self._skips(self.skipped)}")
        if self.truncated:
            fix = "to keep them whole, raise training.maxLength, maxPromptLength or maxCompletionLength"
            self._notify("RowsTruncated", f"rows truncated: {self.truncated}, first {self._first['truncated']}; {fix}")

    def _mixed(
        self, datasets: list[Dataset], fraction: float | None, evaluated: bool = False
    ) -> Iterator[tuple[bool, Tokens]]:
        """Holds out a fraction of the data sets' rows, and repeats or thins the others by their data set's weight."""
        seed = self._spec.training.seed
        counts = [copies(dataset.weight, f"{seed} {index}") for index, dataset in enumerate(datasets)]
        used: dict[int, int] = {}
        rows = ((index, row) for index, dataset in enumerate(datasets) for row in self._rows(dataset))
        for held, (index, row) in hold_out(rows, fraction, seed):
            count = 1 if held else next(counts[index])
            if not held:
                used[index] = used.get(index, 0) + count
            # A bad answer is not one to expect.
            if self.scored and count and (held or evaluated) and row.draft.row.desirable is not False:
                self.scored.add(row)
            yield from ((held, tokens) for tokens in row.examples * count)
        for dataset in (datasets[index] for index, count in used.items() if not count):
            message = f"{without_query(dataset.uri)}: `weight: {dataset.weight}` leaves none of its rows; raise it"
            raise Failure(Reason.INVALID_DATASET, message)

    def _skips(self, counts: Counter[str]) -> str:
        return "; ".join(f"{count} {cause}, first {self._first[cause]}" for cause, count in counts.items())

    def _skip(self, cause: str, where: str) -> None:
        self.skipped[cause] += 1
        self._first.setdefault(cause, where)

    def _invalid(self, dataset: Dataset, where: str, error: BadRow) -> None:
        if dataset.on_invalid == "fail":
            raise Failure(Reason.INVALID_DATASET, f"{where}: {error}") from None
        self._skip("invalid", f"{where} ({error})")

    def _rows(self, dataset: Dataset) -> Iterator[EncodedRow]:
        """Yields each usable row."""
        parsing = Parsing(self._spec, dataset, self._vocabulary.blindness, self._files, self._notify)
        encoder = Encoder(self._vocabulary, dataset, self._notify)
        before = self.skipped.copy()
        usable = False
        encoded = self._encoded(encoder, self._batches(self._drafts(dataset, parsing, encoder)))
        for where, draft, tokens in encoded:
            row = EncodedRow(where, draft, encoder, [tokens])
            if draft.row.rejected:
                pieces = self._pair(dataset, row, *next(encoded)[1:])  # Its worse answer comes next.
            elif self._spec.grpo:
                pieces = self._prompt(dataset, row)
            else:
                pieces = self._fit(dataset, where, draft, tokens)
            if pieces:
                usable = True
                self._note_images(where, pieces)
                if draft.shortened:
                    self.truncated += 1
                    self._first.setdefault("truncated", where)
                yield row._replace(examples=pieces)
        uri = without_query(dataset.uri)
        left_out = parsing.left_out
        if dataset.where:
            log.info("%s: `where` leaves out %d rows", uri, left_out)
        if not usable:
            causes = self._skips(self.skipped - before) or (left_out and f"`where` is false for all {left_out}")
            raise Failure(
                Reason.INVALID_DATASET, f"{uri} has no usable row: {causes}" if causes else f"{uri} has no rows"
            )
        for field in parsing.reader.unseen:
            message = f"{uri}: no row has the column {getattr(dataset.columns, field)!r} that `columns` names"
            raise Failure(Reason.INVALID_DATASET, message)

    def _note_images(self, where: str, examples: list[Tokens]) -> None:
        """Refuses a text with the model's image token in a job with images, whose features would go to that token."""
        image_id = self._vocabulary.image_id
        for tokens in (one for example in examples for one in (example, example.rejected) if one):
            self.has_images |= bool(tokens.images)
            if image_id is not None and not (self._stray or tokens.images) and image_id in tokens.ids:
                self._stray = where
        if self._stray and self.has_images:
            token = self._vocabulary.backend.id_to_token(image_id)
            cause = f"{self._stray}: the text has {token!r}, the model's token for an image, and the row has no image"
            raise Failure(Reason.INVALID_DATASET, f"{cause}; remove the token, or add the image")

    def _encoded(
        self, encoder: Encoder, batches: Iterator[list[tuple[str, Draft]]]
    ) -> Iterator[tuple[str, Draft, Tokens]]:
        """Tokenizes each batch while the next is being read, which the tokenizer can do without Python's lock."""
        waiting: deque[tuple[list[tuple[str, Draft]], Future[list[Any]]]] = deque()
        ahead = 1 if self._batch > 1 else 0
        with ThreadPoolExecutor(1) as pool:
            for batch in itertools.chain(batches, [[]] * ahead):
                waiting.append((batch, pool.submit(encoder.tokenize, [draft for _, draft in batch])))
                if len(waiting) > ahead:
                    ready, encodings = waiting.popleft()
                    for (where, draft), encoding in zip(ready, encodings.result(), strict=True):
                        yield where, draft, encoder.tokens(draft, encoding)

    def _batches(self, drafts: Iterator[tuple[str, Draft]]) -> Iterator[list[tuple[str, Draft]]]:
        batch = []
        size = 0
        for where, draft in drafts:
            batch.append((where, draft))
            size += len(draft.text) + len(draft.row.ids)
            size += sum(len(image.read()) for image in draft.row.images) // _IMAGE_BYTES_A_CHARACTER
            if len(batch) >= self._batch or size >= _BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
        yield batch

    def _drafts(self, dataset: Dataset, parsing: Parsing, encoder: Encoder) -> Iterator[tuple[str, Draft]]:
        with closing(parsing.rows()) as rows:
            for where, columns, parsed in rows:
                try:
                    if isinstance(parsed, BadRow):
                        raise parsed
                    if parsed.images and self._vocabulary.take_image_templates():
                        raise TemplateChanged
                    self.first_kind = self.first_kind or ("plain" if parsed.is_plain else parsed.kind)
                    sequences = [parsed, parsed.rejected] if parsed.rejected else unpacked(parsed)
                    if self._spec.method and (parsed.starts or sequences[-1].starts):
                        raise BadRow("the row packs several sequences, and a method needs one; unpack them")
                    yield from [(where, encoder.draft(sequence, columns)) for sequence in sequences]
                except BadRow as error:
                    self._invalid(dataset, where, error)

    def _fit(self, dataset: Dataset, where: str, draft: Draft, tokens: Tokens) -> list[Tokens]:
        """Applies `onTooLong` to a row, and returns its examples. It returns none for a row that is skipped."""
        if 1 not in tokens.mask:
            self._skip("with an empty answer", where)
            return []
        if self._spec.method:
            end = tokens.mask.rfind(1) + 1
            verdict = None if draft.row.desirable is None else {"desirable": draft.row.desirable}
            tokens = replace(tokens.head(end), fields=verdict)
        limit = self._max_length
        pieces = [tokens]
        if len(tokens.ids) > limit:
            action = dataset.on_too_long
            if action == "auto":
                action = "split" if draft.row.kind == "text" and not dataset.response_marker else "truncate"
            if action == "split" and tokens.images:
                action = "truncate"  # A later piece would answer without seeing the image.
            if action == "fail":
                fix = "raise training.maxLength, or set onTooLong to truncate, split or skip"
                fix = "lower images.maxPixels, " * bool(tokens.images) + fix
                raise Failure(
                    Reason.INVALID_DATASET, f"{where}: {len(tokens.ids)} tokens, over the limit of {limit}; {fix}"
                )
            if action == "skip":
                self._skip(f"over {limit} tokens ({_limits_of(tokens)})", where)
                return []
            pieces = self._split(tokens) if action == "split" else [tokens.head(limit)]
            if not (pieces := [piece for piece in pieces if 1 in piece.mask]):
                self._skip(f"whose prompt fills all {limit} tokens ({_limits_of(tokens)})", where)
                return []
            draft.shortened |= action == "truncate"
        return pieces

    def _pair(self, dataset: Dataset, row: EncodedRow, draft: Draft, tokens: Tokens) -> list[Tokens]:
        """Returns the examples of a row with two answers, given the draft and the tokens of the rejected one."""
        chosen = self._fit(dataset, row.where, row.draft, row.examples[0])
        if not (rejected := chosen and self._fit(dataset, row.where, draft, tokens)):
            return []
        row.draft.shortened |= draft.shortened
        if chosen[0].ids == rejected[0].ids:
            first, second = ((one.messages, one.text, one.ids) for one in (row.draft.row, draft.row))
            is_by_cutting = row.draft.shortened and first != second
            self._skip(f"whose answers are identical{' once truncated' * is_by_cutting}", row.where)
            return []
        return chosen + rejected if self._spec.kto else [replace(chosen[0], rejected=rejected[0])]

    def _prompt(self, dataset: Dataset, row: EncodedRow) -> list[Tokens]:
        """Returns the example of a row whose answers are to be sampled. A prompt is never truncated."""
        assert self._spec.grpo
        if 1 not in row.examples[0].mask:
            self._skip("with an empty answer", row.where)
            return []
        try:
            asked = asked_of(row, self._vocabulary, any(reward.reads_rows for reward in self._spec.grpo.rewards))
        except BadRow as error:
            self._invalid(dataset, row.where, error)
            return []
        ids = asked.question.ids
        if len(ids) >= self._max_length:
            cause = f"prompt fills all {self._max_length} tokens ({_limits_of(row.examples[0])})"
            if dataset.on_too_long == "fail":
                raise Failure(Reason.INVALID_DATASET, f"{row.where}: the {cause}; raise that, or set onTooLong to skip")
            self._skip(f"whose {cause}", row.where)
            return []
        self._on_prompt(asked)
        fields = asked.question.dump(exclude={"ids", "images"}, exclude_defaults=True)
        return [Tokens(ids, bytearray(len(ids)), fields=fields, images=asked.images)]

    def _split(self, tokens: Tokens) -> list[Tokens]:
        """Splits a long row into pieces that fit.

        Each piece starts with BOS where the model uses one, or else with the last token of the piece before. Either
        way its first token is only context, so no target is lost.
        """
        pieces = []
        step = self._max_length - 1
        for at in range(1, len(tokens.ids), step):
            first = self._vocabulary.bos_id if self._vocabulary.adds_bos and at > 1 else tokens.ids[at - 1]
            pieces.append(Tokens([first, *tokens.ids[at : at + step]], bytearray(1) + tokens.mask[at : at + step]))
        return pieces


def _limits_of(tokens: Tokens) -> str:
    """Returns the settings that decide whether a row fits."""
    return "training.maxLength; images.maxPixels may save tokens" if tokens.images else "training.maxLength"
