"""This module picks a split's files out of a folder or Hub data set, as the Hub and `save_to_disk` lay them out."""

import fnmatch
import json
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import yaml

from lorakeet.data import Dataset, Format

EXTENSIONS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
}
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_DATA = re.compile(r"(readme|license|licence|notice|requirements)(\.\w+)?|(dataset_infos?|config)\.json|~\$.*")


def format_of(path: str) -> Format | None:
    """Returns the format that a file's name implies, if it implies one."""
    return EXTENSIONS.get(PurePosixPath(path.lower().removesuffix(".gz")).suffix)


def matching(pattern: str, paths: list[str]) -> list[str]:
    """Returns the paths that match a glob. `*` stays inside a name, `**` crosses folders, and no hidden file counts."""

    def matches(wanted: list[str], parts: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted and not parts
        if wanted[0] == "**":
            return len(wanted) == 1 or any(matches(wanted[1:], parts[skip:]) for skip in range(len(parts)))
        return fnmatch.fnmatchcase(parts[0], wanted[0]) and matches(wanted[1:], parts[1:])

    return [path for path in paths if not _hidden(path) and matches(pattern.split("/"), path.split("/"))]


def _hidden(path: str) -> bool:
    return any(part.startswith((".", "__")) or part == "_SUCCESS" for part in path.split("/"))


def choose_files(dataset: Dataset, paths: list[str], read: Callable[[str], str]) -> list[str]:
    """Returns the files of the data set's subset and split, or raises LookupError with a message for the user."""
    if "README.md" in paths and (configs := _card_configs(read("README.md"))):
        return _from_card(dataset, configs, paths)
    prefix = ""
    if dataset.subset:
        _require("subset", dataset.subset, sorted({path.split("/")[0] for path in paths if "/" in path}))
        prefix = f"{dataset.subset}/"
    if f"{prefix}dataset_dict.json" in paths:
        split = dataset.split or "train"
        _require("split", split, json.loads(read(f"{prefix}dataset_dict.json"))["splits"])
        prefix += f"{split}/"
    if {f"{prefix}state.json", f"{prefix}dataset_info.json"} <= set(paths):
        # Only the listed files count, because the folder may also hold the cache files of earlier `map` calls.
        return [prefix + file["filename"] for file in json.loads(read(f"{prefix}state.json"))["_data_files"]]
    below = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    return [prefix + path for path in _by_name(dataset, below)]


def _require(field: str, wanted: str, present: list[str]) -> None:
    if wanted not in present:
        raise LookupError(f"there is no {field} {wanted!r}; set `{field}` to one of: {', '.join(present) or '(none)'}")


def _by_name(dataset: Dataset, paths: list[str]) -> list[str]:
    """Returns the split's files, going by the words in their names."""
    paths = [path for path in paths if not _hidden(path) and not _NOT_DATA.fullmatch(path.split("/")[-1].lower())]
    if dataset.format == "auto":
        paths = [path for path in paths if format_of(path)]
        if len(forms := sorted({str(format_of(path)).removesuffix("l") for path in paths})) > 1:
            raise LookupError(f"it holds files of several formats ({', '.join(forms)}); set `format`, or use a glob")
    else:
        paths = [path for path in paths if format_of(path) == dataset.format] or paths
    if not paths:
        raise LookupError(f"it holds no data file; their names end in {', '.join(EXTENSIONS)}, or set `format`")
    split = dataset.split or "train"
    words = _SPLIT_WORDS | {split: _SPLIT_WORDS.get(split, (split,))}
    named = {name: [path for path in paths if _has_word(path, spellings)] for name, spellings in words.items()}
    present = [name for name, files in named.items() if files]
    if not present and split == "train":
        return paths
    _require("split", split, present)
    # Guessing would either train on test data or silently leave data out.
    if unsure := [p for p in paths if sum(p in named[name] for name in _SPLIT_WORDS) != 1 and split in _SPLIT_WORDS]:
        raise LookupError(
            f"its files are named by split, but {unsure[0]} is not in exactly one; rename it or use a glob"
        )
    return named[split]


def _has_word(path: str, words: tuple[str, ...]) -> bool:
    return any(re.search(rf"(^|[^a-z]){re.escape(word.lower())}[^a-z]", path.lower()) for word in words)


def _card_configs(card: str) -> list[dict[str, Any]]:
    front = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    try:
        metadata = yaml.safe_load(front[1]) if front else None
    except yaml.YAMLError:
        raise LookupError("the metadata at the top of its README.md is not valid YAML; use a glob instead") from None
    configs = metadata.get("configs") if isinstance(metadata, dict) else None
    return [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []


def _from_card(dataset: Dataset, configs: list[dict[str, Any]], paths: list[str]) -> list[str]:
    """Returns the split's files, going by the configurations in the data set's card."""
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    default = next((name for name, config in by_name.items() if config.get("default") or len(configs) == 1), "default")
    subset = dataset.subset or default
    _require("subset", subset, list(by_name))
    config = by_name[subset]
    prefix = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    below = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    if not (files := config.get("data_files")):
        return [prefix + path for path in _by_name(dataset, below)]
    split_entries = isinstance(files, list) and isinstance(files[0], dict)
    splits = {str(entry["split"]): entry["path"] for entry in files} if split_entries else {"train": files}
    _require("split", dataset.split or "train", list(splits))
    patterns = splits[dataset.split or "train"]
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not (found := [prefix + path for pattern in patterns for path in matching(pattern.removeprefix("./"), below)]):
        raise LookupError(f"its README.md lists {', '.join(patterns)}, which matches no file")
    return found
