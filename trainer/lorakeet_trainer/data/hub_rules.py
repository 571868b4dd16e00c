"""This module asks the `datasets` library which files a card's pattern or a split's name stands for.

The library sees only a list of names. So it needs no credentials, opens no file and makes no request, and it gives the
same answer for a local folder, an object store and the Hub.
"""

import posixpath
import re
from glob import has_magic
from typing import Any

import fsspec
import yaml
from datasets import DownloadConfig, data_files
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from lorakeet.base import Json

SPLIT_WORDS = {str(split): words for split, words in data_files.SPLIT_KEYWORDS.items()}
_PROTOCOL = "lorakeetlisting"
_ROOT = f"{_PROTOCOL}://root/"


class _Names(fsspec.AbstractFileSystem):
    """This file system has files' names, and no content."""

    protocol = _PROTOCOL
    cachable = False

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__()
        self._names = names

    def find(self, path: str, **_: Any) -> Json:
        return {name: {"type": "file"} for name in self._names if name.startswith(path)}

    def info(self, path: str, **_: Any) -> Json:
        if path not in self._names:
            raise FileNotFoundError(path)
        return {"type": "file"}


fsspec.register_implementation(_PROTOCOL, _Names)


class Listing:
    """A listing is the paths in a folder, as the library is shown them."""

    def __init__(self, paths: list[str]) -> None:
        names = frozenset(f"root/{path}" for path in paths)
        self._options = DownloadConfig(storage_options={_PROTOCOL: {"names": names}})

    def resolve(self, pattern: str) -> list[str]:
        """Returns the files that a pattern stands for, in name order. No pattern leads out of the listing."""
        if "::" in pattern:  # The library would open what follows it, which may be any address.
            return []
        # fsspec refuses a double star that is only a part of a name.
        pattern = re.sub(r"(?<=[^/*])\*{2,}|\*{2,}(?=[^/*])", "*", posixpath.normpath(pattern))
        try:
            found = data_files.resolve_pattern(_ROOT + pattern, "", download_config=self._options)
        except FileNotFoundError:
            return []
        return [path.removeprefix(_ROOT) for path in found]

    def shards(self) -> dict[str, list[str]]:
        """Returns the files of each split, where they are named as `push_to_hub` names them. Any name is a split."""
        try:
            splits = data_files.get_data_patterns(_ROOT, self._options)
        except (ValueError, FileNotFoundError):  # The library takes no split with a hyphen in its name.
            return {}
        sharded = data_files.SPLIT_PATTERN_SHARDED.format
        return {name: self.resolve(found[0]) for name, found in splits.items() if found == [sharded(split=name)]}


def named_for(splits: dict[str, list[str]], paths: list[str]) -> dict[str, list[str]]:
    """Returns for each split the files that have one of its words in their name or in a folder's.

    The library would take `Test.csv` and `split=test/a.csv` for training data, so it is shown plain spellings. It
    would also drop `train_more.csv` where there is a folder `train`, so both kinds of its patterns are tried.
    """
    # The number keeps two files apart whose plain spellings are the same.
    plain = {f"{index}/{_plain(path)}": path for index, path in enumerate(paths)}
    patterns = data_files.KEYWORDS_IN_DIR_NAME_BASE_PATTERNS + data_files.KEYWORDS_IN_FILENAME_BASE_PATTERNS
    listing = Listing(list(plain))
    named = {}
    for split, words in splits.items():
        wanted = [f"*/{p.format(keyword=_plain(w), sep=data_files.NON_WORDS_CHARS)}" for w in words for p in patterns]
        named[split] = sorted({plain[name] for pattern in wanted for name in listing.resolve(pattern)})
    return named


def _plain(name: str) -> str:
    """Spells a name in lower case, with each character that the library does not take for a separator as a number."""
    return re.sub(r"[^a-z0-9/]", lambda found: f"-{ord(found[0])}-", name.lower())


def card_configs(readme: str, standalone: str) -> MetadataConfigs:
    """Returns the configurations in a data set's README.md, or in the `.huggingface.yaml` that overrides it."""
    front = REGEX_YAML_BLOCK.search(readme)
    metadata: Json = {}
    for text, where in ((front[2] if front else "", "at the top of its README.md"), (standalone, "in its YAML file")):
        try:
            fields = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            raise LookupError(f"the metadata {where} is not valid YAML; use a glob instead") from None
        metadata |= fields if isinstance(fields, dict) else {}
    configs = metadata["configs"] if isinstance(metadata.get("configs"), list) else []
    return MetadataConfigs({str(c.get("config_name", "default")): c for c in configs if isinstance(c, dict)})


def default_config(configs: MetadataConfigs) -> str:
    """Returns the name of the configuration that is read where `subset` is unset."""
    marked = [name for name, config in configs.items() if config.get("default")]
    return marked[0] if marked else configs.get_default_config_name() or "default"


def card_patterns(config: Json) -> dict[str, list[str]]:
    """Returns the patterns that a configuration gives for each split."""
    try:
        splits = data_files.sanitize_patterns(config["data_files"])
    except (ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise LookupError(f"the `data_files` in its README.md are not valid ({cause}); use a glob instead") from None
    return {split: list(map(str, patterns)) for split, patterns in splits.items()}


def card_files(listing: Listing, patterns: list[str]) -> list[str]:
    """Returns the files of a card's patterns, in the card's order. As in the library, only a glob may match nothing."""
    found = [listing.resolve(pattern) for pattern in patterns]
    empty = [pattern for pattern, files in zip(patterns, found, strict=True) if not files]
    if missing := [pattern for pattern in empty if not has_magic(pattern)] if any(found) else empty:
        raise LookupError(f"its README.md lists {', '.join(missing)}, which matches no file; use a glob instead")
    return [path for files in found for path in files]
