"""This module puts a row's images in their places: at its `<image>` markers and image parts, or before its text."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.image_sources import Source
from lorakeet_trainer.data.images import IMAGE
from lorakeet_trainer.data.parsed_row import ParsedRow

MARKER = "<image>"
MAX_IMAGES = 256
# Until its images are placed, a message with image parts has this key, for the list of its texts and slots.
PIECES = "pieces"
# A line break beside a marker only sets it apart, which the chat template does in its own way.
_MARKER = re.compile(rf"(?:\r?\n)?{MARKER}(?:\r?\n)?")


class Slot(NamedTuple):
    """A slot is a place for an image. One without a source is filled from the row's column."""

    source: Source | None = None
    number: int | None = None  # A part may say which of the column's images it means, counting from 0.


Pieces = list[str | Slot]


def with_images(text: str, count: int) -> str:
    """Returns a text with `IMAGE` at its markers, or else at its start. Without images, it stays as it is."""
    if not count:
        return text
    return _text_of(filled([text], [Source("")] * count, "the message"))


def filled(pieces: Pieces, sources: list[Source], what: str) -> Pieces:
    """Returns the pieces of one turn with images of its own, which go to its open slots or else to its start."""
    pieces = _split(pieces)
    slots = _open_slots(pieces)
    if not slots:
        return [*map(Slot, sources), *pieces]
    chosen = iter(_assigned(slots, sources, what))
    return [Slot(next(chosen)) if _is_open(piece) else piece for piece in pieces]


def has_parts(parsed: ParsedRow) -> bool:
    """Returns whether a row that is not placed yet has an image part."""
    for message in parsed.messages:
        if PIECES in message:
            return True
    return parsed.rejected is not None and has_parts(parsed.rejected)


def has_marker(parsed: ParsedRow) -> bool:
    """Returns whether a row has a marker that is still text."""
    for message in parsed.messages:
        if MARKER in message["content"]:
            return True
    return MARKER in parsed.text or (parsed.rejected is not None and has_marker(parsed.rejected))


def placed(parsed: ParsedRow, added: Sequence[Source] = ()) -> ParsedRow:
    """Returns the row with `IMAGE` for each image, and their sources in that order. It comes with its column's.

    Where no slot is open, the column's images go before the first user turn, and the `added` ones before the last.
    """
    if parsed.kind in ("text", "tokens"):
        what = "plain text" if parsed.kind == "text" else "token ids"
        fix = 'make them with a `template`, as in {prompt: "Describe the image.", completion: "{{ text }}"}'
        raise BadRow(f"a row with images needs a prompt and an answer, and this one is {what}; {fix}")
    turns = [_split(message.get(PIECES) or [message["content"]]) for message in parsed.messages]
    is_placed = any(
        len(pieces) > 1 for one, pieces in zip(parsed.messages, turns, strict=True) if one["role"] == "user"
    )
    for message, pieces in zip(parsed.messages, turns, strict=True):
        if message["role"] != "user" and len(pieces) > 1:
            if not is_placed:
                raise outside_user_turn(f"a turn with the role {message['role']}", f"the marker {MARKER}")
            pieces[:] = [message["content"].replace(IMAGE, "")]  # The images have their places, so this is a word.
    _fill(turns, [message["role"] for message in parsed.messages], parsed.sources, added)
    sources = _sources(turns)
    if len(sources) > MAX_IMAGES:
        raise BadRow(f"the row has {len(sources)} images, over the limit of {MAX_IMAGES}; split it into several rows")
    rejected = parsed.rejected and placed(replace(parsed.rejected, sources=parsed.sources), added)
    if rejected and rejected.sources != sources:
        raise BadRow("the chosen and the rejected conversation have different images; a pair needs one prompt")
    return replace(
        parsed,
        messages=[_message(message, pieces) for message, pieces in zip(parsed.messages, turns, strict=True)],
        tools=_without_sentinel(parsed.tools),
        template_args=_without_sentinel(parsed.template_args),
        sources=sources,
        rejected=rejected,
    )


def outside_user_turn(what: str, found: str = "an image") -> BadRow:
    """Returns the error for an image in a turn of the system, the assistant or a tool."""
    return BadRow(f"{what} has {found}, and only text can be trained on there; images belong in user turns")


def _fill(turns: list[Pieces], roles: list[str], column: list[Source], added: Sequence[Source]) -> None:
    """Gives each of the images a slot in the turns."""
    if slots := [slot for pieces in turns for slot in _open_slots(pieces)]:
        chosen = iter(_assigned(slots, [*column, *added], "the row"))
        turns[:] = [[Slot(next(chosen)) if _is_open(piece) else piece for piece in pieces] for pieces in turns]
        return
    own = _sources(turns)
    if own and column and column != own:  # Some data sets list the parts' images once more.
        cause = f"the row has {_counted(len(own), 'image')} in its turns, and {len(column)} that differ in its column"
        raise BadRow(f"{cause}; keep one of the two, or mark a place for each of the column's with {MARKER}")
    users = [pieces for pieces, role in zip(turns, roles, strict=True) if role == "user"]
    if not users:
        raise BadRow("the row has images, and no user turn to put them in; add one")
    users[-1][:0] = map(Slot, added)
    users[0][:0] = map(Slot, [] if own else column)


def _assigned(slots: list[Slot], sources: list[Source], what: str) -> list[Source]:
    """Returns the image of each open slot."""
    if {slot.number for slot in slots} == set(range(len(sources))):
        return [sources[slot.number or 0] for slot in slots]
    if len(slots) != len(sources):
        found = f"{_counted(len(slots), 'place')} for an image ({MARKER} markers or image parts)"
        fix = "give one image for each" if sources else "put them in an `images` column, or name it in `columns.images`"
        raise BadRow(f"{what} has {found} and {_counted(len(sources), 'image')}; {fix}")
    return sources


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _split(pieces: Pieces) -> Pieces:
    """Returns the pieces with an open slot in place of each marker."""
    split: Pieces = []
    for piece in pieces:
        first, *others = _MARKER.split(piece.replace(IMAGE, "")) if isinstance(piece, str) else [piece]
        split.append(first)
        for text in others:
            split += [Slot(), text]
    return split


def _is_open(piece: str | Slot) -> bool:
    return isinstance(piece, Slot) and not piece.source


def _open_slots(pieces: Pieces) -> list[Slot]:
    return [piece for piece in pieces if isinstance(piece, Slot) and not piece.source]


def _sources(turns: list[Pieces]) -> list[Source]:
    return [piece.source for pieces in turns for piece in pieces if isinstance(piece, Slot) and piece.source]


def _text_of(pieces: Pieces) -> str:
    return "".join(piece if isinstance(piece, str) else IMAGE for piece in pieces)


def _message(message: Json, pieces: Pieces) -> Json:
    kept = {key: _without_sentinel(value) for key, value in message.items() if key != PIECES}
    return kept | {"content": _text_of(pieces)}


def _without_sentinel(value: Any) -> Any:
    """Removes the `IMAGE` characters that a row's own text has, since each would be taken for an image."""
    if isinstance(value, dict):
        return {_without_sentinel(key): _without_sentinel(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_sentinel, value))
    return value.replace(IMAGE, "") if isinstance(value, str) else value
