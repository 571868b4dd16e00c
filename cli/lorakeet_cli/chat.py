"""`lorakeet chat`: asks a finished run. Each line of standard input is a prompt."""

import logging
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO

from lorakeet import Failure, FineTuneJob
from lorakeet_cli.changes import changes_since
from lorakeet_trainer.conversation import Conversation, find_run
from lorakeet_trainer.process.redaction import printable
from lorakeet_trainer.process.signals import on_ctrl_c

log = logging.getLogger(__name__)


def chat(job: FineTuneJob, arguments: Namespace, out: IO[str]) -> int:
    run, result = find_run(job, arguments.run)
    typing = sys.stdin.isatty() and not arguments.prompt
    print(f"Loading {run.run_id}", file=sys.stderr)
    if changes := changes_since(result, job.spec):
        fix = "" if arguments.run else "; use `lorakeet run` to train that"
        cause = f"the answers come from {run.run_id}, and {arguments.file} now describes another run"
        log.warning("warning: %s: %s%s", cause, ", ".join(changes), fix)
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
        conversation = Conversation(job, run, result, arguments.system, Path(scratch))
        if form := conversation.prompt_template:
            print(f"It was trained with the template {form!r}; write your prompts in that form.", file=sys.stderr)

        def answer(text: str) -> None:
            try:
                conversation.answer(text, arguments.max_tokens, arguments.temperature, show)
            finally:
                print(file=out, flush=True)

        def show(piece: str) -> None:
            print(printable(piece), end="", file=out, flush=True)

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


def _cancel() -> None:
    raise KeyboardInterrupt


def _typed() -> Iterator[str]:
    print("Type a prompt. /new forgets the conversation, and Ctrl-D ends it.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while (text := input("\n> ")).strip() not in ("/exit", "/quit"):
            yield text
    print(file=sys.stderr)
