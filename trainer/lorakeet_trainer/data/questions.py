"""This module turns held-out rows into questions: a prompt as a server would render it, and the expected answer."""

import heapq
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lorakeet.errors import Failure, Reason
from lorakeet.scoring import Scoring
from lorakeet_trainer.data.encode import EncodedRow, Tokens
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.images import IMAGE
from lorakeet_trainer.data.markers import MARKER
from lorakeet_trainer.data.sequence import Placed, Sequence
from lorakeet_trainer.data.token_files import TokenFile
from lorakeet_trainer.data.vocabulary import Vocabulary
from lorakeet_trainer.storage.questions import Question, QuestionImage

Notify = Callable[[str, str], None]


@dataclass(frozen=True)
class Asked:
    """A question, with what only the check needs of its row."""

    question: Question
    row: EncodedRow
    own_answer: list[int]
    """The tokens that training would teach as the row's last answer."""
    images: tuple[Placed, ...] = ()


class Sample:
    """Keeps a random sample of the rows that it is given. A higher limit only adds to what a lower one keeps."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._draw = random.Random(0).random
        self._count = 0
        self._kept: list[tuple[float, int, EncodedRow]] = []

    def add(self, row: EncodedRow) -> None:
        self._count += 1
        keep = heapq.heappush if len(self._kept) < self._limit else heapq.heappushpop
        keep(self._kept, (self._draw(), self._count, row))

    def rows(self) -> list[EncodedRow]:
        """Returns the sample in the data's order."""
        return [row for _, _, row in sorted(self._kept, key=lambda entry: entry[1])]


def ask(
    rows: list[EncodedRow], scoring: Scoring, vocabulary: Vocabulary, max_length: int, notify: Notify
) -> list[Asked]:
    """Returns the question of each row that has one, and warns of the other rows."""
    with_columns = any(grader.reads_rows for grader in scoring.graders)
    asked = []
    left_out: dict[str, list[str]] = {}
    for row in rows:
        try:
            one = asked_of(row, vocabulary, with_columns)
            if len(one.question.ids) >= max_length:
                raise BadRow(f"the prompt fills all {max_length} tokens (training.maxLength)")
        except BadRow as error:
            left_out.setdefault(str(error), []).append(row.where)
            continue
        asked.append(one)
    causes = "; ".join(f"{len(places)} where {cause}, first {places[0]}" for cause, places in left_out.items())
    if not asked:
        raise Failure(Reason.INVALID_DATASET, f"scoring has no evaluation row that it can ask: {causes}")
    if causes:
        notify("RowsNotScored", f"evaluation rows that are not scored: {causes}")
    if long := [one for one in asked if len(one.own_answer) > scoring.max_new_tokens + 1]:
        cause = f"{len(long)} of {len(asked)} expected answers are over {scoring.max_new_tokens} tokens"
        fix = f"raise scoring.maxNewTokens to {max(len(one.own_answer) for one in long)}"
        notify("AnswersCutOff", f"{cause}, first {long[0].row.where}, so a right answer would be cut off; {fix}")
    return asked


def asked_of(row: EncodedRow, vocabulary: Vocabulary, with_columns: bool) -> Asked:
    """Returns a row's question, or raises BadRow."""
    one = _asked(row, vocabulary)
    if not one.question.ids:
        raise BadRow("the prompt is empty")
    if with_columns:
        # A table may hold dates, decimals and numbers that JSON has no spelling for.
        one.question.row = json.loads(json.dumps(row.draft.columns, default=str), parse_constant=lambda _: None)
    if row.draft.row.unanswered:
        one.question.expected = None
        return replace(one, own_answer=[])
    return one


def _asked(row: EncodedRow, vocabulary: Vocabulary) -> Asked:
    parsed = row.draft.row
    encoder = row.encoder.of_answers
    whole = encoder.encode(encoder.draft(parsed))
    end = whole.mask.rfind(1) + 1
    start = whole.mask.rfind(0, 0, end) + 1
    own_answer = whole.ids[start:end]
    if parsed.kind == "tokens":
        if start < 2:
            raise BadRow("no labels tell a prompt from its answer")
        prompt = vocabulary.tokenizer.decode(whole.ids[:start])
        expected = vocabulary.tokenizer.decode(own_answer, skip_special_tokens=True)
        return Asked(Question(ids=whole.ids[:start], prompt=prompt, expected=expected), row, own_answer)
    if parsed.kind == "text":
        lead = encoder.prompt(parsed)
        rest = vocabulary.without_eos(parsed.text.rpartition(encoder.marker)[2]) if encoder.marker else None
        question = Question(ids=encoder.encode(lead).ids, prompt=lead.text, expected=rest)
        return Asked(question, row, own_answer if encoder.marker else [])

    answers = (at for at, turn in enumerate(parsed.messages) if turn["role"] == "assistant" and turn.get("weight") != 0)
    *history, answer = parsed.messages[: max(answers) + 1]
    if not history:
        raise BadRow("nothing comes before the answer")
    lead = encoder.prompt(replace(parsed, messages=[*history, answer]), as_served=True)
    tags = encoder.reasoning_tags(parsed)
    turns = (f"{turn['role']}: {turn['content']}" for turn in history)
    prompt = "\n\n".join(turns) if len(history) > 1 else history[0]["content"]
    tokens = encoder.encode(lead)
    images = [
        QuestionImage(sha256=one.digest, size=one.size, start=start, end=end) for one, start, end in tokens.images
    ]
    question = Question(
        ids=tokens.ids,
        images=images or None,
        prompt=prompt.replace(IMAGE, MARKER) if images else prompt,
        expected=vocabulary.without_eos(tags.split(answer)[1] if tags else answer["content"]),
        may_call=bool(parsed.tools or "tool_calls" in answer),
    )
    if tags:
        question.reasoning_begins = "" if lead.text.rstrip().endswith(tags.opening) else tags.opening
        question.reasoning_ends = tags.closing
    if "tool_calls" in answer:
        calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in answer["tool_calls"]]
        question.expected = json.dumps(calls, ensure_ascii=False, default=str)
    return Asked(question, row, own_answer, tokens.images)


def answer_text(question: Question, ids: list[int], vocabulary: Vocabulary, stop_ids: list[int]) -> str:
    """Returns generated tokens as a server would: without the stop token, the reasoning and the special tokens.

    Special tokens stay where a tool may be called, since they mark the calls.
    """
    tokenizer = vocabulary.tokenizer
    ids = ids[:-1] if ids and ids[-1] in stop_ids else ids
    text = tokenizer.decode(ids)
    if question.reasoning_ends and question.reasoning_ends in text:
        ids = tokenizer.encode(text.rpartition(question.reasoning_ends)[2].lstrip(), add_special_tokens=False)
    elif question.reasoning_begins is not None and question.reasoning_begins in text:
        return ""  # The reasoning was cut off, so no answer was given.
    return tokenizer.decode(ids, skip_special_tokens=not question.may_call)


def warn_of_leaks(asked: list[Asked], training: TokenFile, notify: Notify) -> None:
    """Warns of the rows whose tokens and images are also those of a training example."""

    def key_of(row: Tokens | Sequence) -> tuple[bytes | str, ...]:
        return np.asarray(row.ids, np.int64).tobytes(), *(one.image.digest for one in row.images)

    rows = [one.row.examples[0] for one in asked]
    alike = training.of_lengths([len(row.ids) for row in rows])
    trained = set(map(key_of, rows)).intersection(key_of(training[int(index)].sequences[0]) for index in alike)
    if leaked := [one.row.where for one, row in zip(asked, rows, strict=True) if key_of(row) in trained]:
        cause = f"{len(leaked)} of {len(asked)} scored rows are also in the training data, first {leaked[0]}"
        notify("EvaluatedOnTrainingData", f"{cause}, so the scores are too high; remove the repeated rows")
