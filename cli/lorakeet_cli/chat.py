"""`lorakeet chat`: asks a finished run. Each line of standard input is a prompt."""

import logging
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO

from lorakeet import Failure, FineTuneJob, Reason
from lorakeet.base import Json
from lorakeet_cli.changes import changes_since
from lorakeet_trainer.conversation import Conversation, Question, find_run, read_images, read_question
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.values import parse_json
from lorakeet_trainer.process.redaction import printable
from lorakeet_trainer.process.signals import on_ctrl_c

log = logging.getLogger(__name__)

_ROW_EXAMPLE = """--row '{"column": "value"}'"""


def chat(job: FineTuneJob, arguments: Namespace, out: IO[str]) -> int:
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise Failure(Reason.INVALID_DATASET, "--prompt is empty; give a text, or leave it out to read standard input")
    row = None if arguments.row is None else _parse_row(arguments.row)
    run, result = find_run(job, arguments.run)
    images = read_images(result, arguments.image)
    question = None if row is None else read_question(result, row, arguments.system, "--row", images)
    typing = sys.stdin.isatty() and not arguments.prompt
    print(f"Loading {run.run_id}", file=sys.stderr)
    if changes := changes_since(result, job.spec):
        flags = " with these --set flags" if arguments.set else ""
        fix = "" if arguments.run else f"; use `lorakeet run`{flags} to train that"
        if fix and job.spec.scoring and job.spec.scoring.gate:
            fix += ", or if it failed its gate, find it with `lorakeet runs` and name it with --run"
        cause = f"the answers come from {run.run_id}, and {arguments.file}{flags} now describes another run"
        log.warning("warning: %s: %s%s", cause, ", ".join(changes), fix)
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
        conversation = Conversation(
            job, run, result, arguments.system, Path(scratch), question.row.images if question else images
        )
        if not question and (form := conversation.prompt_template):
            fix = f"write your prompts in that form, or have it filled in with {_ROW_EXAMPLE}"
            print(f"It was trained with the template {form!r}; {fix}.", file=sys.stderr)

        def answer(asked: str | Question) -> None:
            for name in ("adapter", "base") if arguments.base else ("adapter",):
                if arguments.base:
                    print(f"--- {name}", file=out, flush=True)
                try:
                    conversation.answer(asked, arguments.max_tokens, arguments.temperature, show, name == "base")
                finally:
                    print(file=out, flush=True)

        def show(piece: str) -> None:
            print(printable(piece), end="", file=out, flush=True)

        if question:
            answer(question)
            return 0
        # Where someone types, Ctrl-C ends the answer and not the chat.
        with on_ctrl_c(_cancel) if typing else nullcontext():
            for text in _typed() if typing else [arguments.prompt] if arguments.prompt else sys.stdin:
                if text.strip() == "/new":
                    conversation.forget()
                elif text.strip():
                    try:
                        answer(text.rstrip("\r\n"))
                    except (Failure, KeyboardInterrupt) as error:
                        if not typing:
                            raise
                        print(error, file=sys.stderr)
    return 0


def _parse_row(text: str) -> Json:
    try:
        row = parse_json(text.removeprefix("\ufeff"))
    except BadRow as error:
        raise Failure(Reason.INVALID_DATASET, f"--row: {error}; write it as in {_ROW_EXAMPLE}") from None
    if not isinstance(row, dict):
        raise Failure(Reason.INVALID_DATASET, f"--row: the row is not an object; write it as in {_ROW_EXAMPLE}")
    return row


def _cancel() -> None:
    raise KeyboardInterrupt


def _typed() -> Iterator[str]:
    print("Type a prompt. /new forgets the conversation, and Ctrl-D ends it.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while (text := input("\n> ")).strip() not in ("/exit", "/quit"):
            yield text
    print(file=sys.stderr)
