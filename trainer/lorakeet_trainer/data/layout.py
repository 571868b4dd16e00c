"""This module picks a data set's files out of a folder or Hub repository, and accounts for all the others."""

import glob
import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet_trainer.data.file_names import (
    EXTENSIONS,
    base_name,
    format_of,
    is_hidden,
    is_metadata,
    matches,
    uncompressed,
)

# These may hold rows or settings, so they are left out with a warning.
_SETTINGS = re.compile(r"(config|readme|licen[cs]e|notice|requirements)\.json")
# A file with such a name may be an archive or a notice beside the data, so it never gets a folder refused.
_NOTICE = re.compile(r"(readme|licen[cs]e|notice|requirements)(\.\w+)?")
_DOUBTFUL = re.compile(rf"{_NOTICE.pattern}|.*\.(bz2|xz|zstd?)")
# These keys of a card's configuration choose files, or say what the readers find out for themselves.
_CARD_KEYS = {
    *("config_name", "default", "data_dir", "data_files"),
    *("description", "version", "features", "sep", "delimiter"),
}


@dataclass
class Choice:
    """A choice is the files to read, in order. A file that is neither here nor in `elsewhere` needs a warning."""

    files: list[str]
    elsewhere: set[str] = field(default_factory=set)  # These belong to another split or subset, or miss a glob.
    settings: Json = field(default_factory=dict)  # A card gives the data set these fields.
    warnings: dict[str, str] = field(default_factory=dict)  # Each has its reason as the key.

    def under(self, prefix: str) -> "Choice":
        """Returns the same choice, as seen from the folder that holds `prefix`."""
        files = [prefix + path for path in self.files]
        return Choice(files, {prefix + path for path in self.elsewhere}, self.settings, self.warnings)


def choose_by_glob(dataset: Dataset, pattern: str, paths: list[str]) -> Choice:
    """Returns the files that match. One that misses only by its case, compression or depth needs a warning."""
    files = [path for path in paths if matches(pattern, path) and not is_hidden(path)]
    if dataset.format in ("auto", "document") and pattern.endswith("*"):
        files = [path for path in files if not is_metadata(path) or format_of(path) not in (None, "document")]
    files = [path for path in files if not base_name(path).startswith("~$")]  # Excel has the workbook open.
    near = (pattern.lower(), f"{pattern.lower()}/**")
    missed = {path for path in paths if not any(matches(p, uncompressed(path).lower()) for p in near)}
    originals = set(map(uncompressed, files))
    copies = {path for path in paths if uncompressed(path) in originals}
    return Choice(files, (missed | copies) - set(files))


def choose_files(dataset: Dataset, paths: list[str], read: Callable[[str], str]) -> Choice:
    """Returns the files of the data set's subset and split, or raises LookupError with a message for the user."""
    from lorakeet_trainer.data import hub_rules  # The library takes a second to import, which one file does not need.

    if configs := hub_rules.card_configs(*(read(p) if p in paths else "" for p in ("README.md", ".huggingface.yaml"))):
        subset = dataset.subset or hub_rules.default_config(configs)
        _require("subset", subset, list(configs))
        return _from_card(dataset, configs[subset], list(configs.values()), paths)
    prefix = ""
    if dataset.subset:
        _require("subset", dataset.subset, sorted({path.split("/")[0] for path in paths if "/" in path}))
        prefix = f"{dataset.subset}/"
    elsewhere = {path for path in paths if not path.startswith(prefix)}
    if f"{prefix}dataset_dict.json" in paths:
        split = dataset.split or "train"
        _require("split", split, splits := json.loads(read(f"{prefix}dataset_dict.json"))["splits"])
        others = tuple(f"{prefix}{name}/" for name in splits if name != split)
        elsewhere |= {path for path in paths if path.startswith(others)}
        prefix += f"{split}/"
    below = _below(prefix, paths)
    if {"state.json", "dataset_info.json"} <= set(below):
        # Only the listed files count, because the folder may also hold the cache files of earlier `map` calls.
        listed = [file["filename"] for file in json.loads(read(f"{prefix}state.json"))["_data_files"]]
        choice = Choice(listed, {path for path in below if re.fullmatch(r"state\.json|cache-\w+\.arrow", path)})
    else:
        choice = _by_name(dataset, below)
    choice = choice.under(prefix)
    choice.elsewhere |= elsewhere
    return choice


def _below(prefix: str, paths: list[str]) -> list[str]:
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def _require(field: str, wanted: str, present: list[str]) -> None:
    if wanted not in present:
        raise LookupError(f"there is no {field} {wanted!r}; set `{field}` to one of: {', '.join(present) or '(none)'}")


def _by_name(dataset: Dataset, paths: list[str]) -> Choice:
    """Returns the split's files in a folder that has no card."""
    paths = [p for p in paths if not (is_hidden(p) or is_metadata(p) or _SETTINGS.fullmatch(base_name(p)))]
    sure = [path for path in paths if not _DOUBTFUL.fullmatch(base_name(path))]
    # Compressors such as zstd leave the original beside their copy.
    originals = set(map(uncompressed, sure))
    paths = sorted({*sure, *(path for path in paths if uncompressed(path) not in originals)})
    sure = _of_format(dataset, sure)
    if kinds := {_kind(path) for path in sure} - {"xlsx", "document"}:
        paths = [path for path in paths if _kind(path) in kinds or dataset.format != "auto"]
    try:
        return _of_split(dataset, _of_format(dataset, paths))
    except LookupError:
        with suppress(LookupError):
            return _of_split(dataset, sure)
        raise


def _kind(path: str) -> str:
    return str(format_of(path)).replace("jsonl", "json")


def _of_format(dataset: Dataset, paths: list[str]) -> list[str]:
    """Returns the files that hold rows. A workbook or a document beside other data is taken for a note on it."""
    if dataset.format != "auto":
        wanted = ("document", "text") if dataset.format == "document" else (dataset.format,)
        files = [path for path in paths if format_of(path) in wanted]
        return paths if all(_NOTICE.fullmatch(base_name(path)) for path in files) else files
    for notes in (("xlsx", "document"), ("document",), ()):
        if files := [path for path in paths if format_of(path) not in (None, *notes)]:
            break
    return files


def _of_split(dataset: Dataset, paths: list[str]) -> Choice:
    """Returns the split's files, going by their names."""
    from lorakeet_trainer.data.hub_rules import SPLIT_WORDS, Listing, named_for

    if not paths:
        raise LookupError(f"it holds no data file; their names end in {', '.join(EXTENSIONS)}, or set `format`")
    if dataset.format == "auto" and len(kinds := sorted(set(map(_kind, paths)))) > 1:
        raise LookupError(f"it holds files of several formats ({', '.join(kinds)}); set `format`, or use a glob")
    split = dataset.split or "train"
    documents = (format_of(paths[0]) if dataset.format == "auto" else dataset.format) == "document"
    if documents and not dataset.split and not any(re.search(r"(^|/)train[./]", path) for path in paths):
        return Choice(paths)  # A manual's pages on testing and evaluation are not splits.
    named = named_for({split: [split]} | SPLIT_WORDS, paths)
    shards = Listing(paths).shards()
    homes = Counter(path for name in SPLIT_WORDS for path in named[name])
    # Guessing would either train on test data or silently leave data out.
    unsure = [path for path in paths if homes[path] != 1 and split in SPLIT_WORDS]
    if not homes and split == "train" and len(shards) < 2:
        return Choice(paths)
    sharded = {path for files in shards.values() for path in files}
    if unsure and sharded.issuperset(paths):
        named = shards
        unsure = []
    _require("split", split, [name for name, files in (shards | named).items() if files])
    if unsure:
        raise LookupError(
            f"its files are named by split, but {unsure[0]} is not in exactly one; rename it or use a glob"
        )
    choice = Choice(named[split], sharded.union(homes))
    if len(joined := [name for name, files in shards.items() if set(files) & set(choice.files)]) > 1:
        fix = "to read one of them, use a glob"
        choice.warnings["SplitsJoined"] = f"the splits {', '.join(joined)} are all read as {split!r}; {fix}"
    return choice


def _from_card(dataset: Dataset, config: Json, configs: list[Json], paths: list[str]) -> Choice:
    """Returns the split's files, going by one of the configurations in the data set's card."""
    from lorakeet_trainer.data.hub_rules import Listing, card_files, card_patterns

    def patterns_of(config: Json) -> dict[str, list[str]]:
        splits = card_patterns(config) if config.get("data_files") else {"": ["**"]}
        folder = glob.escape(_data_dir(config))
        return {split: [folder + pattern for pattern in patterns] for split, patterns in splits.items()}

    listing = Listing(paths)
    if config.get("data_files"):
        splits = patterns_of(config)
        _require("split", dataset.split or "train", list(splits))
        files = card_files(listing, splits.pop(dataset.split or "train"))
        files = [path for path in files if not is_hidden(path.rpartition("/")[2])] or files
        if dataset.format == "auto":
            files = [path for path in files if format_of(path) not in (None, "document")] or files
        choice = Choice(files)
    else:
        splits = {}
        choice = _by_name(dataset, _below(_data_dir(config), paths)).under(_data_dir(config))
    others = list(splits.values())
    for other in configs:
        if other is not config:
            with suppress(LookupError):  # A fault in another subset does not stop this one.
                others += patterns_of(other).values()
    choice.elsewhere |= {path for patterns in others for pattern in patterns for path in listing.resolve(pattern)}
    _add_card_settings(choice, dataset, {key: value for key, value in config.items() if key not in _CARD_KEYS})
    return choice


def _data_dir(config: Json) -> str:
    folder = posixpath.normpath(str(config.get("data_dir") or "").strip("/"))
    return "" if folder == "." else f"{folder}/"


def _add_card_settings(choice: Choice, dataset: Dataset, settings: Json) -> None:
    """Takes over what a card says about reading its files, and warns of what has no counterpart here."""
    if (key := settings.pop("field", None)) and not dataset.json_key:
        choice.settings["json_key"] = str(key)
    if settings.get("sample_by") in ("line", "document"):
        whole = settings.pop("sample_by") == "document"
        choice.settings |= {"format": "document"} if whole and dataset.format == "auto" else {}
    if settings:
        names = ", ".join(map(str, settings))
        choice.warnings["CardSettingIgnored"] = f"its README.md sets {names}, which is not applied; see `preview`"
