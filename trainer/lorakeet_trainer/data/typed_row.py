"""This module reads a row that someone asks a model about. It is read as in training, and need not have its answer."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lorakeet.base import Json
from lorakeet.data import Columns, Dataset, Template
from lorakeet.errors import Failure
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.image_loading import load, named, with_loaded
from lorakeet_trainer.data.image_places import read_local
from lorakeet_trainer.data.image_sources import Source
from lorakeet_trainer.data.images import Image
from lorakeet_trainer.data.markers import placed
from lorakeet_trainer.data.parsed_row import STAND_IN, ParsedRow
from lorakeet_trainer.data.prompt_rows import PromptReader
from lorakeet_trainer.data.row_template import RowJinja
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.data.text_rows import Fields, read_text_row
from lorakeet_trainer.data.unused import Unused
from lorakeet_trainer.data.values import folded


def read_typed_row(
    dataset: Dataset,
    row: Json,
    notify: Callable[[str, str], None],
    has_method: bool = False,
    images: Sequence[Image] = (),
) -> ParsedRow:
    """Returns the row with a stand-in for its last answer, or raises BadRow.

    The `images` go to the row's markers and image parts, or else before its last user turn.
    """
    marker = dataset.response_marker
    given = {Source(str(number), image.read()): image for number, image in enumerate(images)}
    if dataset.template:
        parsed = _by_template(dataset.template, marker, row)
        if dataset.columns.images:
            RowReader(dataset, notify).take_images(row, [], parsed)
        parsed = placed(parsed, list(given)) if parsed.sources or given else parsed
    elif has_method:
        # Only the prompt is wanted, so the row's answers and its verdict may be there or not.
        fields = {"prompt", "system", "messages", "tools", "text", "images"}
        columns = Columns.model_validate(dataset.columns.model_dump(by_alias=True, include=fields))
        prompts = dataset.model_copy(update={"columns": columns})
        parsed = PromptReader(prompts, notify, lambda _: True).read(row, list(given))
    else:
        parsed = _by_columns(dataset, row, notify, list(given))
    if parsed.kind == "text":
        prompt = parsed.text.rsplit(marker, 1)[0] if marker else parsed.text
        if not prompt.strip():
            raise BadRow("the text is empty")
        return replace(parsed, text=f"{prompt}{marker}{STAND_IN}" if marker else prompt)
    asked = parsed.messages[:-1] if parsed.messages and parsed.messages[-1]["role"] == "assistant" else parsed.messages
    if all(message["role"] == "system" for message in asked):
        raise BadRow("the conversation has no turn to answer")
    loaded = [given.get(one) or _load(one, number, dataset) for number, one in enumerate(parsed.sources, start=1)]
    return with_loaded(replace(parsed, messages=[*asked, {"role": "assistant", "content": STAND_IN}]), loaded)


def _load(source: Source, number: int, dataset: Dataset) -> Image:
    """Loads an image that the row names. Whoever typed the row may name any file, from the working directory."""
    try:
        return load(source, partial(read_local, None, ""), dataset.images)
    except BadRow as error:
        from_here = BadRow(str(error).replace("the data file's folder", "the working directory"))
        raise named(from_here, source, number) from None


def _by_columns(dataset: Dataset, row: Json, notify: Callable[[str, str], None], added: list[Source]) -> ParsedRow:
    reader = RowReader(dataset, notify)
    given = {name: value for name, value in row.items() if value is not None}
    answers = {"pair": dataset.columns.completion or "completion", "instruction": "output"}
    shape = reader.shape_of([*given, *answers.values()])
    if shape == "tokens":
        raise BadRow("a row of token ids cannot be asked; give its text as a prompt")
    if not shape:
        column = dataset.columns.prompt or dataset.columns.messages or dataset.columns.text
        needed = repr(column) if column else "'prompt'" if dataset.columns.completion else None
        present = ", ".join(map(repr, given)) or "no value"
        raise BadRow(f"it needs the column {needed or 'prompt, instruction, messages or text'}, and has {present}")
    if reader.shape_of(list(given)) != shape:
        given[answers[shape]] = STAND_IN
    parsed = reader.read(given, added)
    reader.report()
    return parsed


def _by_template(template: Template, marker: str | None, row: Json) -> ParsedRow:
    if template.text:
        return ParsedRow("text", text=_text_before_answer(template.text, marker, row))
    parts = template.dump(include={"system", "prompt"})
    values = {part: RowJinja(source, f"template.{part}").render(row) for part, source in parts.items()}
    values["completion"] = STAND_IN
    return read_text_row("pair", Fields(values, {part: part for part in values}, Unused(), literal=True))


def _text_before_answer(source: str, marker: str | None, row: Json) -> str:
    """Renders a template of the whole text as far as the row's columns reach, if all that is left is the answer."""
    whole = RowJinja(source, "template.text")
    try:
        return whole.render(row)
    except BadRow:
        for tag in reversed(list(re.finditer(r"\{[{%](-?)", source))):
            # A start that ends inside a block does not compile, and one that needs a missing column does not render.
            with suppress(Failure, BadRow):
                head = source[: tag.start()]
                start = RowJinja(head.rstrip() if tag[1] else head, "template.text")
                text = start.render(row)
                if marker and marker in text and marker not in source[tag.start() :]:
                    return text
                if not marker and start.columns and not (whole.columns - start.columns) & set(map(folded, row)):
                    return text.rstrip(" ")  # A space belongs to the answer's first token.
                break
        raise
