"""This module converts LLaMA-Factory's data sets, which a file names and `dataset_info.json` describes."""

import json
import os
from pathlib import PurePosixPath

from lorakeet import Failure, Reason
from lorakeet.base import Json
from lorakeet_cli.importing import rows
from lorakeet_cli.importing.locations import Locations, read_limited
from lorakeet_cli.importing.notes import Fate
from lorakeet_cli.importing.settings import Known, Settings

_INDEX = "dataset_info.json"
_MAX_INDEX_BYTES = 16 << 20
_REMOTE = "REMOTE:"
_USUAL_PIXELS = 768 * 768
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
# A stage reads these of an entry's columns as these fields, beside the prompt and the response.
_FEEDBACK = {"dpo": {"chosen": "chosen", "rejected": "rejected"}, "kto": {"kto_tag": "desirable"}}
_TAGS = {"user": "user", "assistant": "assistant", "system": "system", "observation": "tool", "function": "call"}
_KNOWN = (
    Known(Fate.INERT, "ms_hub_url om_hub_url file_name file_sha1 script_url", "the rows are read from another source"),
)
_KNOWN_COLUMNS = (
    Known(Fate.BLOCKING, "videos audios", rows.NO_MEDIA),
    Known(Fate.LOST, "images", "plain text has no images here; use `stage: sft`, with a prompt and a response"),
    Known(Fate.LOST, "kto_tag", "all answers count as good; leave out the others with `where`"),
    Known(Fate.INERT, "prompt query response history messages system tools chosen rejected", "not read there either"),
)


class Catalogue:
    """A catalogue turns the names of data sets into a manifest's data sets."""

    def __init__(self, config: Settings, locations: Locations, stage: str) -> None:
        self._config = config
        self._locations = locations
        self._stage = stage
        self._folder = "data"
        self._index: Json | None = None
        if isinstance(config.peek("dataset_dir"), dict):
            self._index = config.take("dataset_dir")
        else:
            self._folder = config.text("dataset_dir") or "data"
            if self._folder != "ONLINE" and not self._folder.startswith(_REMOTE):
                self._index = self._read_index()

    def _read_index(self) -> Json:
        if not (file := self._locations.find(f"{self._folder}/{_INDEX}")):
            fix = "run the command where LLaMA-Factory ran, or set dataset_dir to that file's folder"
            raise Failure(Reason.INVALID_DATASET, f"there is no {_INDEX} under dataset_dir (`data` if unset); {fix}")
        self._locations.note_if_elsewhere(self._config, "dataset_dir", self._folder, file.parent)
        if not self._folder.startswith(("/", "~")):
            self._folder = os.path.relpath(file.parent)
        try:
            index = json.loads(read_limited(file, _MAX_INDEX_BYTES))
        except (ValueError, RecursionError) as error:
            raise Failure(Reason.INVALID_DATASET, f"{file} is not valid JSON: {error}") from None
        if not isinstance(index, dict):
            raise Failure(Reason.INVALID_DATASET, f"{file} must hold an object with a key for each data set")
        return index

    def datasets(self, key: str) -> list[Json]:
        """Returns the data sets that a setting names."""
        names = self._config.texts(key, commas=True)
        rows.require_few(self._config, key, len(names))
        return [dataset for name in names for dataset in self._convert(key, name)]

    def _convert(self, key: str, name: str) -> list[Json]:
        config = self._config
        limits = [config.whole("max_samples", least=1)]
        if self._folder.startswith(_REMOTE):
            why = (
                f"its {_INDEX} is on the Hub, so each `uri` is a guess from the name; download that file and its data, "
                "set dataset_dir to their folder, and import again"
            )
            config.note(Fate.BLOCKING, "dataset_dir", why)
            return [{"uri": f"hf://{self._folder.removeprefix(_REMOTE)}/{name}.*", "limit": limits[0]}]
        if self._index is not None and name not in self._index:
            raise Failure(
                Reason.INVALID_DATASET, f"{key} names {config.name(name)}, which {_INDEX} lacks; add it there"
            )
        entry = config.nested({"hf_hub_url": name} if self._index is None else self._index[name], config.name(name))
        ranking = entry.flag("ranking")
        if ranking and self._stage != "dpo":
            raise entry.wrong("ranking", "is true, so its rows are pairs; set `stage: dpo`, or name another data set")
        if not ranking and self._stage == "dpo":
            raise entry.wrong("ranking", f"is not true, and `stage: dpo` needs pairs; set it in {_INDEX}")
        if count := entry.whole("num_samples"):
            why = "`limit` takes the first rows, where these are drawn at random and repeated if they are too few"
            entry.note(Fate.CHANGED, "num_samples", why)
            limits.append(count)
        uri, is_folder = self._source(entry)
        subset = entry.text("subset") if is_folder else None
        datasets = [rows.in_source(uri, is_folder, part, subset) for part in rows.splits(entry, "split")]
        reading = self._reading(entry)
        if reading.get("columns", {}).get("images"):
            reading["images"] = self._images(entry)
        for dataset in datasets:
            limit = min(filter(None, [*limits, dataset.get("limit")]), default=None)
            if limit and (weight := dataset.get("weight")):  # The share is taken of the rows within the limit.
                limit = round(limit / weight)
            dataset |= {"limit": limit} | reading
        entry.finish(_KNOWN)
        return datasets

    def _images(self, entry: Settings) -> Json:
        """Returns the `images` of an entry that has some."""
        config = self._config
        media = config.text("media_dir")
        if file := entry.peek("file_name"):
            path = str(PurePosixPath(self._folder, str(file)))
            found = self._locations.find(path)
            start = self._locations.find(media or self._folder)
            if found and (found if found.is_dir() else found.parent).resolve() != (start and start.resolve()):
                why = (
                    "images' paths start at media_dir there, which is dataset_dir if unset, and at the data file's "
                    "folder here; move the data file there, or change the paths"
                )
                entry.note(Fate.BLOCKING, "file_name", why)
        elif media:
            config.note(Fate.LOST, "media_dir", "images' paths start at the data file's folder here")
        most = config.whole("image_max_pixels", least=rows.LEAST_PIXELS)
        return {"maxPixels": config.or_default("image_max_pixels", most, _USUAL_PIXELS)}

    def _source(self, entry: Settings) -> tuple[str, bool]:
        """Returns an entry's URI, and whether that has splits."""
        if repository := entry.text("hf_hub_url"):
            uri = self._locations.local_or_hub(entry, "hf_hub_url", repository)
            return "/".join(filter(None, (uri, entry.text("folder")))), True
        for key in ("ms_hub_url", "om_hub_url", "script_url"):
            if name := entry.text(key):
                why = "Lorakeet reads neither ModelScope, Modelers nor loading scripts; save the rows, and set `uri`"
                entry.note(Fate.BLOCKING, key, why)
                return PurePosixPath(name.partition("?")[0]).name or "data", False
        if address := entry.text("cloud_file_name"):
            return self._locations.local(entry, "cloud_file_name", address), False
        if not (file := entry.text("file_name")):
            raise entry.wrong("file_name", f"is not set in {_INDEX}; set it, or hf_hub_url")
        path = str(PurePosixPath(self._folder, file))
        uri = self._locations.local(entry, "file_name", path)
        found = self._locations.find(path)
        # All files of a folder are read there, whatever splits their names speak of.
        return f"{uri}/*" if found and found.is_dir() else uri, False

    def _reading(self, entry: Settings) -> Json:
        formatting = entry.text("formatting") or "alpaca"
        if formatting not in ("alpaca", "sharegpt", "openai"):
            raise entry.wrong("formatting", "must be alpaca, sharegpt or openai")
        # Where an entry has `columns`, those that it leaves out are not read.
        usual = {} if entry.peek("columns") else _ALPACA | {"messages": "conversations"}
        columns = entry.section("columns")

        def named(*fields: str) -> Json:
            return {field: columns.text(field) or usual.get(field) for field in fields}

        feedback = {}
        for key, field in _FEEDBACK.get(self._stage, {}).items():
            if not (name := columns.text(key)):
                raise columns.wrong(key, f"is not set in {_INDEX}, and `stage: {self._stage}` needs it; set it")
            feedback[field] = name
        if formatting != "alpaca":
            reading = self._conversation(entry, named("messages", "system", "tools") | feedback)
        elif self._stage == "pt":
            reading = _text(columns, named("prompt", "query"))
        else:
            answers = feedback if self._stage == "dpo" else {"completion": named("response")["response"]} | feedback
            reading = self._pair(columns, named("prompt", "query", "system", "history", "tools"), answers)
        if self._stage != "pt" and (images := columns.text("images")):
            reading["columns"] = reading.get("columns", {}) | {"images": images}
        columns.finish(_KNOWN_COLUMNS)
        return reading

    def _conversation(self, entry: Settings, names: Json) -> Json:
        tags = entry.section("tags")
        for meaning in ("role", "content"):
            rows.check_turn_key(tags, f"{meaning}_tag", meaning)
        for tag, role in _TAGS.items():
            rows.check_role(tags, f"{tag}_tag", role)
        tags.finish()
        self._without_default_system()
        return {"columns": names}

    def _pair(self, columns: Settings, names: Json, answers: Json) -> Json:
        """Returns how to read Alpaca's rows. `answers` has the column of each field that follows the prompt."""
        if not all(answers.values()) or not (names["prompt"] or names["query"]):
            missing = "prompt" if all(answers.values()) else "response"
            raise columns.wrong(missing, f"is not set in {_INDEX}; set it, or `stage: pt` for plain text")
        if names["history"] or names["tools"]:
            self._without_default_system()
            return {"columns": _columns_with_history(columns, names, answers)}
        usual = self._config.text("default_system")
        system = usual and rows.literal(usual)
        if names["system"]:
            own = rows.column(names["system"])
            system = f"{{% if {own} %}}{rows.printed(own)}{{% else %}}{system or ''}{{% endif %}}"
        parts = {field: rows.printed(rows.column(name)) for field, name in answers.items()}
        return {"template": {"system": system, "prompt": _joined(names)} | parts}

    def _without_default_system(self) -> None:
        why = "conversations get no system prompt but their own here; add it to the data"
        self._config.note_if_set(Fate.LOST, "default_system", why)


def _joined(names: Json) -> str:
    """Returns Jinja for the prompt and the query, with a line break between them where both have a text."""
    given = [rows.column(names[field]) for field in ("prompt", "query") if names[field]]
    if len(given) == 1:
        return rows.printed(given[0])
    return rows.printed(f"[{given[0]}, {given[1]} | default('')] | select | join('\\n')")


def _text(columns: Settings, names: Json) -> Json:
    if not names["prompt"]:
        raise columns.wrong("prompt", f"is not set in {_INDEX}; name the column with the text")
    return {"template": {"text": _joined(names)}} if names["query"] else {"columns": {"text": names["prompt"]}}


def _columns_with_history(columns: Settings, names: Json, answers: Json) -> Json:
    """Returns the `columns` for rows with earlier turns or tools, which a template cannot give."""
    if names["history"] and names["history"].lower() != "history":
        columns.note(Fate.LOST, "history", "earlier turns are read from a column named history; rename it")
    others = answers | {"system": names["system"], "tools": names["tools"]}
    if (names["prompt"], names["query"], answers.get("completion", "output")) == tuple(_ALPACA.values()):
        columns.note(Fate.CHANGED, "query", "a blank line joins it to the prompt, in place of a line break")
        return others | {"completion": None}
    if names["prompt"] and names["query"]:
        columns.note(Fate.LOST, "query", "beside history or tools, name the columns instruction, input and output")
    return {"prompt": names["prompt"] or names["query"]} | others
