"""This module has what the data sets of both trainers share: splits, turns, and Jinja over a row."""

import json
import re

from lorakeet.base import Json
from lorakeet_cli.importing.notes import Fate
from lorakeet_cli.importing.settings import Settings

NO_MEDIA = "Lorakeet trains on text and images; leave out the data with audio or video"
OWN_PROCESSOR = "the model's processor has its own settings here, and `images.maxPixels` caps the resolution"
FROZEN_VISION = "the vision tower and the projector are frozen here; to adapt them, match them in `lora.targetPattern`"
LEAST_PIXELS = 1024
_MOST_DATASETS = 32
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d{1,12}(?:\.\d{1,12})?%?)?:(-?\d{1,12}(?:\.\d{1,12})?%?)?\])?")
# These are Jinja's own words, and the name of the whole row.
_RESERVED = re.compile(
    "row|self|loop|true|false|none|and|or|not|in|is|if|else|range|dict|lipsum|cycler|joiner|namespace", re.IGNORECASE
)
_TURN_KEYS = {"role": ("role", "from"), "content": ("content", "value")}
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}


def column(name: str) -> str:
    """Returns the Jinja expression for a column."""
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not _RESERVED.fullmatch(name):
        return name
    return f"row[{json.dumps(name, ensure_ascii=False)}]"


def printed(expression: str) -> str:
    return f"{{{{ {expression} }}}}"


def literal(text: str) -> str:
    """Returns Jinja that prints exactly this text, whatever stands before and after it."""
    # Jinja reads a brace as the start of a tag, and turns a carriage return into a line feed.
    return re.sub(r"\{(?=[{%#]|\Z)|\r", lambda match: printed(json.dumps(match[0])), text)


def require_few(settings: Settings, key: str, count: int) -> None:
    """Refuses more data sets than a job can have, before the files of each are looked for."""
    if count > _MOST_DATASETS:
        fix = "put their files in one folder, and name that"
        raise settings.wrong(key, f"gives {count:,} data sets, and a job can have {_MOST_DATASETS}; {fix}")


def splits(settings: Settings, key: str) -> list[Json]:
    """Returns the `split`, `limit` and `weight` of each part of a split such as `train[:10%]+test[:100]`."""
    parts = []
    for part in re.sub(r"\s", "", settings.text(key) or "train").split("+"):
        if not (match := _SPLIT.fullmatch(part)):
            raise settings.wrong(key, "must be a split's name, with or without a slice such as [:100] or [:10%]")
        parts.append({"split": match[1]} | _slice(settings, key, match[2], match[3]))
    require_few(settings, key, len(parts))
    return parts


def _slice(settings: Settings, key: str, start: str | None, stop: str | None) -> Json:
    if "%" in f"{start}{stop}":
        first, last = (float(edge.rstrip("%")) for edge in (start or "0", stop or "100"))
        share = (last + 100 * (last < 0) - first - 100 * (first < 0)) / 100
        if not 0 < share <= 1:
            raise settings.wrong(key, "must have a slice of more than 0% and at most 100%")
        if share == 1:
            return {}
        why = "`weight` takes as large a share of the rows, but at random and after the hold-out"
        settings.note(Fate.CHANGED, key, why)
        return {"weight": round(share, 9)}
    first, last = (int(float(edge or 0)) for edge in (start, stop))
    if not first and not stop:
        return {}
    if last <= first or (first < 0 < last):
        settings.note(Fate.LOST, key, "Lorakeet cannot leave out rows by position, so the whole split is used")
        return {}
    if first:
        settings.note(Fate.CHANGED, key, "`limit` takes as many rows, but from the start of the split")
    return {"limit": last - first}


def in_source(uri: str, is_folder: bool, part: Json, subset: str | None = None) -> Json:
    """Returns a data set for one part of a source. Only a folder or a repository has splits and subsets."""
    split = part["split"] if is_folder and part["split"] != "train" else None
    return {"uri": uri, "subset": subset} | part | {"split": split}


def check_turn_key(settings: Settings, key: str, meaning: str) -> None:
    """Accounts for a setting that names the key with a turn's role or content."""
    if (name := settings.text(key)) and name.lower() not in _TURN_KEYS[meaning]:
        why = f"Lorakeet reads a turn's {meaning} from {' or '.join(_TURN_KEYS[meaning])}; rename the key in the data"
        settings.note(Fate.BLOCKING, key, why)


def check_role(settings: Settings, key: str, role: str) -> None:
    """Accounts for a setting that says how the data spells a role."""
    if any(name.lower() not in _ROLES[role] for name in settings.texts(key)):
        why = f"Lorakeet knows this role as {', '.join(_ROLES[role])}; rename it in the data"
        settings.note(Fate.BLOCKING, key, why)
