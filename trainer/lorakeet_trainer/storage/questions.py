"""What the check stores for scoring, and the answers and grades that later stages keep beside it."""

import json
from functools import cached_property

from lorakeet.base import Json, Model, digest
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.storage.run_folder import RUN_AGAIN, Plan, RunFolder, Stored

QUESTIONS = "scoring/questions.json"
QUESTION_IMAGES = "scoring/images"
BASE = "base"  # This stands where an adapter's digest would, for the answers of the base model.


class QuestionImage(Model):
    """An image of a prompt, and the run of tokens that stands for it."""

    sha256: str
    size: tuple[int, int]
    start: int
    end: int

    @property
    def path(self) -> str:
        """Returns where a run keeps the image's file. Unlike the tokens, it stays, so that it can be scored again."""
        return f"{QUESTION_IMAGES}/{self.sha256}"


class Question(Model):
    ids: list[int]
    """The prompt's tokens."""
    images: list[QuestionImage] | None = None
    prompt: str
    """The prompt as people read it."""
    expected: str | None = None
    row: Json = {}  # noqa: RUF012
    """The row's columns, where a grader may read them."""
    reasoning_ends: str | None = None
    """The tag after which a reasoning model's answer begins."""
    reasoning_begins: str | None = None
    """The tag that opens the reasoning. It is empty where the prompt has opened it."""
    may_call: bool = False
    """Whether the answer may be a call of a tool."""


class Questions(Stored):
    """The content of `scoring/questions.json`. It has its own copy of the plan, as a finished run keeps none."""

    plan: Plan
    questions: list[Question]
    decoding: str
    """A hash of the base model's settings for generation, which a run's id does not cover."""
    incomparable: str | None = None
    """The published run, if the check has found that it is on another base."""

    def to_bytes(self) -> bytes:
        return json.dumps(self.dump(), separators=(",", ":")).encode()

    @classmethod
    def of(cls, run: RunFolder) -> "Questions":
        if not (found := run.read(QUESTIONS, cls)):
            raise Failure(Reason.INVALID_DATASET, f"{QUESTIONS} under {run.store.uri} is gone or damaged; {RUN_AGAIN}")
        return found

    @cached_property
    def prompts_digest(self) -> str:
        """Returns a hash of all that decides the answers here, besides the model and their length."""
        asked = [[one.ids, one.reasoning_begins, one.reasoning_ends, one.may_call] for one in self.questions]
        images = [[image.dump() for image in one.images] for one in self.questions if one.images]
        return digest([self.plan.stop_ids, self.decoding, asked, *images])

    @cached_property
    def rows_digest(self) -> str:
        """Returns a hash of what graders see besides the answers."""
        return digest([[question.prompt, question.expected, question.row] for question in self.questions])

    def answers_file(self, author: str, max_new_tokens: int) -> str:
        """Returns where a run keeps the answers of the adapter with this digest, or those of `BASE`."""
        return f"scoring/answers-{digest([author, self.prompts_digest, max_new_tokens])[:16]}.json"


class Answers(Stored):
    texts: list[str]
    cut_off: int
    """This many had not ended at the limit."""
    base: str
    """The model that they were generated on, with its type and quantization."""


class Grades(Stored):
    values: list[float]
