"""This module reads a turn's content, which may be a list of parts as OpenAI, Anthropic, Vertex or Bedrock has it."""

import json
from dataclasses import dataclass, field
from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.flags import take_trained
from lorakeet_trainer.data.image_sources import IMAGE_NAMES, not_trainable, take_source
from lorakeet_trainer.data.markers import Pieces, Slot, outside_user_turn
from lorakeet_trainer.data.tools import read_calls
from lorakeet_trainer.data.unused import Unused
from lorakeet_trainer.data.values import Keys, as_object, as_text, key_name

# A part says what it is by its `type`, or in Vertex and Bedrock by its key.
_KINDS = {
    "text": ("text", "inputtext", "outputtext", "refusal"),
    "reasoning": ("thinking", "reasoning", "reasoningcontent"),
    "call": ("tooluse", "toolcall", "functioncall"),
    "result": ("toolresult", "functionresponse"),
}
_KIND_OF = {spelling: kind for kind, spellings in _KINDS.items() for spelling in spellings}
MEDIA = frozenset(
    (
        *IMAGE_NAMES,
        *("video", "videos", "videourl", "videopath", "audio", "audios", "audiourl", "audiopath"),
        *("pixelvalues", "inputaudio", "inlinedata", "filedata"),
    )
)
_IMAGE_PARTS = frozenset((*IMAGE_NAMES, "inlinedata", "filedata"))


def medium_of(name: str) -> str | None:
    """Returns "audio" or "video" where the `key_name` of a column, a key or a part's type says so."""
    return next((medium for medium in ("audio", "video") if medium in name), None)


@dataclass(slots=True)
class Content:
    """This holds a turn's parts, sorted by what they are."""

    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)  # Each is a message with the role `tool`.
    trained: bool | None = None  # The parts may all have a flag that says so.
    pieces: Pieces = field(default_factory=list)  # These are the texts and the images, in order.

    @property
    def has_images(self) -> bool:
        return any(isinstance(piece, Slot) for piece in self.pieces)


def read_content(value: Any, role: str, what: str, unused: Unused) -> Content:
    """Reads the content of a turn with this role. `what` names the turn in errors."""
    if role == "tool" and isinstance(value, dict | list) and not _are_parts(value):
        return Content(_as_json(value))
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return Content(as_text(value, f"the content of {what}"))
    content = Content()
    flags = set()
    for part in map(Keys, value):
        flags.add(take_trained(part, role, what, unused))
        _add(content, part, role, what, unused)
        unused.keys(part.rest(), "a content part")
    if False in flags and len(flags) > 1:
        raise BadRow(f"{what} trains only some of its parts, and a turn is trained whole; remove the parts' flags")
    content.trained = False if False in flags else None
    return content


def _are_parts(value: Json | list[Any]) -> bool:
    """Tells content parts from a tool's own output, which is often a list of objects too."""
    if not (value and isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return False
    kinds = [key_name(str(part.get("type"))) for part in value]
    for kind, part in zip(kinds, value, strict=True):
        embedded = isinstance(part.get("source"), dict) or part.keys() & {"data", "image", "image_url", "input_audio"}
        if kind in MEDIA and (len(part) == 1 or embedded):
            return True
    if _KIND_OF.get(kinds[0]) == "text":
        return "text" in value[0] or value[0].keys() == {"type", "value"}
    return any(name in _KINDS["result"] for name in (kinds[0], *map(key_name, value[0])))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _add(content: Content, part: Keys, role: str, what: str, unused: Unused) -> None:
    """Adds a part to the content, and takes the keys that it used out of the part."""
    stated = part.take("type")
    spelling = key_name(str(stated)) if stated else next((name for name in _KIND_OF if name in part), "")
    if spelling in _IMAGE_PARTS or (not spelling and part.among(_IMAGE_PARTS)):
        content.pieces.append(_slot(part, role, what, unused))
        return
    media = next((name for name in part.among(MEDIA) if part.take(name)), None)
    if media or spelling not in _KIND_OF:
        if medium := medium_of(media or spelling):
            raise not_trainable(what, medium)
        if media and spelling in _KIND_OF:
            raise BadRow(f"{what} has {media!r} inside a part that is only text; give the image a part of its own")
        found = f"of type {stated or media!r}" if stated or media else f"with the keys {_listed(part)}"
        raise BadRow(f"{what} has content {found}; only text and images can be trained on")
    kind = _KIND_OF[spelling]
    if kind == "text" and isinstance(part.rest().get("thought"), bool) and part.take("thought"):
        kind = "reasoning"
    if kind == "text":
        text = as_text(part.take("text", "value", "content", "refusal"), f"a text part of {what}")
        content.text += text
        content.pieces.append(text)
    elif kind == "reasoning" and role == "assistant":
        content.reasoning += _reasoning(part.take(spelling, "text", "value"), what, unused)
    elif kind == "reasoning":
        unused.keys({spelling: part.take(spelling, "text", "value")}, f"a {role} turn")
    elif (kind == "call") != (role == "assistant"):
        raise BadRow(f"{what} has a tool {kind} and the role {role}; the assistant makes calls, and others answer")
    elif kind == "call":
        content.calls += read_calls(part.take(spelling, "value") or part.take_all(), what, unused)
    else:
        body = part.take(spelling) or part.take_all()
        content.results.append(_result(Keys(as_object(body, f"a tool result in {what}")), what, unused))


def _listed(part: Keys) -> str:
    return ", ".join(map(repr, part.rest()))


def _slot(part: Keys, role: str, what: str, unused: Unused) -> Slot:
    """Takes an image out of a part. One that holds none stands for an image of the row's column."""
    source = take_source(part, what, unused)
    if role != "user":
        raise outside_user_turn(what)
    number = part.take("index")
    return Slot(source, number if isinstance(number, int) and not source else None)


def _only_text(parts: list[Any], what: str, unused: Unused) -> str:
    """Returns the text of the parts inside reasoning or a tool's result."""
    content = read_content(parts, "user", what, unused)
    if content.has_images:
        raise outside_user_turn(f"the reasoning or a tool result in {what}")
    return content.text


def _reasoning(value: Any, what: str, unused: Unused) -> str:
    """Returns a part's reasoning. Bedrock wraps it in objects, and Mistral in a list of text parts."""
    if isinstance(value, list):
        return _only_text(value, what, unused)
    if isinstance(value, dict):
        keys = Keys(value)
        text = _reasoning(keys.take("reasoningtext", "text"), what, unused)
        unused.keys(keys.rest(), "a content part")
        return text
    return "" if value is None else as_text(value, f"the reasoning of {what}")


def _result(result: Keys, what: str, unused: Unused) -> Json:
    """Returns a tool result that came as a part, as a message of its own."""
    output = result.take("content")
    if isinstance(output, list) and all(isinstance(block, dict) for block in output):
        blocks = [{"text": _as_json(block["json"])} if block.keys() == {"json"} else block for block in output]
        text = _only_text(blocks, what, unused)
    else:
        output = result.take("response") if output is None else output
        text = read_content("" if output is None else output, "tool", what, unused).text
    links = {"name": result.take("name"), "tool_call_id": result.take("tooluseid", "toolcallid", "id")}
    unused.keys(
        {key: value for key, value in result.rest().items() if value not in (False, "success")}, "a tool result"
    )
    return {"role": "tool", "content": text} | {key: value for key, value in links.items() if value}
