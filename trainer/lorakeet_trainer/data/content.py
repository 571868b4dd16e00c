"""This module reads a turn's content, which may be a list of parts as OpenAI, Anthropic, Vertex or Bedrock has it."""

import json
from dataclasses import dataclass, field
from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.flags import take_trained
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
        *("image", "images", "img", "imageurl", "imageurls", "imagepath", "imagepaths", "imagefile", "pixelvalues"),
        *("video", "videos", "videourl", "videopath", "audio", "audios", "audiourl", "audiopath"),
        *("inputimage", "inputaudio", "inlinedata", "filedata"),
    )
)


@dataclass(slots=True)
class Content:
    """This holds a turn's parts, sorted by what they are."""

    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)  # Each is a message with the role `tool`.
    trained: bool | None = None  # The parts may all have a flag that says so.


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
    if media := next((name for name in part.among(MEDIA) if part.take(name)), None):
        stated = stated if spelling in MEDIA else media
    if media or spelling not in _KIND_OF:
        found = f"of type {stated!r}" if stated else f"with the keys {', '.join(map(repr, part.rest()))}"
        raise BadRow(f"{what} has content {found}; only text can be trained on")
    kind = _KIND_OF[spelling]
    if kind == "text" and isinstance(part.rest().get("thought"), bool) and part.take("thought"):
        kind = "reasoning"
    if kind == "text":
        content.text += as_text(part.take("text", "value", "content", "refusal"), f"a text part of {what}")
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


def _reasoning(value: Any, what: str, unused: Unused) -> str:
    """Returns a part's reasoning. Bedrock wraps it in objects, and Mistral in a list of text parts."""
    if isinstance(value, list):
        return read_content(value, "user", what, unused).text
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
        text = read_content(blocks, "user", what, unused).text
    else:
        output = result.take("response") if output is None else output
        text = read_content("" if output is None else output, "tool", what, unused).text
    links = {"name": result.take("name"), "tool_call_id": result.take("tooluseid", "toolcallid", "id")}
    unused.keys(
        {key: value for key, value in result.rest().items() if value not in (False, "success")}, "a tool result"
    )
    return {"role": "tool", "content": text} | {key: value for key, value in links.items() if value}
