"""This module chooses a grader that suits a data set's answers, for `lorakeet init`."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.output import Output
from lorakeet.scoring import Grader
from lorakeet_trainer.data.reasoning import THINK, without_reasoning
from lorakeet_trainer.data.rows import raw_rows
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.scoring.graders import expected_problem
from lorakeet_trainer.scoring.graders.rouge import words

# A list such as 1,2 and a code such as 007 are no numbers: `number` would take 5,2 and 7 for them.
_NUMBER = r"[-$€£]?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?%?\.?"
_AFTER_REASONING = f"(?s)(?:.*{THINK.closing})?(.*)"
_LABEL_WORDS = 4
_LABEL_PARTS = 12  # These are words as ROUGE counts them: `a_b` has two, and Chinese one for each character.
_LABEL_CHARACTERS = 60
_LONG_ANSWER_TOKENS = 64
_ROWS_OF_LONG_ANSWERS = 50


def _is_json(answer: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(answer), dict | list)
    return False


def _is_label(answer: str) -> bool:
    short = len(answer) <= _LABEL_CHARACTERS and len(answer.split()) <= _LABEL_WORDS
    return short and len(words(answer)) <= _LABEL_PARTS


# The first of these that suits every answer is taken.
_SUITS: dict[tuple[str, str], Callable[[str], object]] = {
    ("accuracy", "number"): lambda answer: re.fullmatch(rf"(?s)(.*####\s*)?{_NUMBER}", answer),
    ("accuracy", "json"): _is_json,
    ("accuracy", "exactMatch"): _is_label,
    ("overlap", "rougeL"): lambda _: True,
}


def propose_scoring(dataset: Dataset, output: Output, most_targets: int) -> Json | None:
    """Returns `scoring` for a data set that has passed the check, or None if some of its rows have no answer."""
    left = {Grader.model_validate({"name": name, "type": kind}): suits for (name, kind), suits in _SUITS.items()}
    has_calls = False
    has_reasoning = False
    has_empty = False
    for answer in _last_answers(dataset, output):
        if answer is None:
            return None
        has_calls = has_calls or "tool_calls" in answer
        text = without_reasoning(answer["content"]).strip()
        has_reasoning = has_reasoning or THINK.closing in answer["content"]
        has_empty = has_empty or not text
        left = {grader: suits for grader, suits in left.items() if suits(text) and not expected_problem(grader, text)}
    graders = [{"name": "calls", "type": "toolCall"}] if has_calls else [one.dump(exclude_unset=True) for one in left]
    if not graders:
        return None
    # Scoring removes reasoning only where the model's template knows it. `extract` needs an answer after it.
    if has_reasoning and not has_calls and not has_empty:
        graders[0]["extract"] = _AFTER_REASONING
    # Long answers take long to generate, and fewer of them still give a steady mean.
    limit = {"limit": _ROWS_OF_LONG_ANSWERS} if most_targets > _LONG_ANSWER_TOKENS else {}
    return {"graders": graders[:1], "maxNewTokens": 16 * (most_targets // 16 + 1)} | limit


def _last_answers(dataset: Dataset, output: Output) -> Iterator[Json | None]:
    reader = RowReader(dataset, lambda *_: None)
    with closing(raw_rows(dataset, output, reader.is_header, set(), lambda *_: None)) as rows:
        for _, row in rows:
            turns = reversed(reader.read(row).messages)
            yield next((turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0), None)
