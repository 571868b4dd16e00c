"""This module finds the files that a data set's URI stands for, and brings them here one at a time."""

import json
import posixpath
import re
import shutil
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from lorakeet.data import Dataset, Format
from lorakeet.errors import Failure, Reason
from lorakeet.output import Output
from lorakeet.uris import join_uri, split_uri, without_query
from lorakeet_trainer.data.file_names import EXTENSIONS, format_of, is_hidden, is_image, is_metadata, matches
from lorakeet_trainer.data.image_places import ReadImage, read_in_bucket, read_local, read_on_hub, read_on_web
from lorakeet_trainer.data.layout import Choice, choose_by_glob, choose_files
from lorakeet_trainer.data.left_out import mention, warn
from lorakeet_trainer.data.own_files import output_folders, own_files
from lorakeet_trainer.storage.hub_data import HubData
from lorakeet_trainer.storage.store import Store, StoreUnavailable, local_path, room_in


@dataclass(frozen=True)
class DataFile:
    """A data file is one file of a data set, wherever it is stored."""

    name: str  # Errors show this name.
    path: str  # Warnings show this shorter one, below the data set's folder.
    format: Format
    dataset: Dataset  # This includes what the data set's card says about reading it.
    fetch: Callable[[Path], Path]  # It takes a scratch folder, and returns a local file.
    read_image: ReadImage  # It reads an image that one of the file's rows names.


@dataclass(frozen=True)
class _Folder:
    """This is a folder in a store, on the Hub or on the web. `inside` is a file in it, a glob, or empty."""

    uri: str
    inside: str
    is_file: Callable[[str], bool]
    list: Callable[[], list[str]]
    fetch: Callable[[str, Path], Path]
    read_image: Callable[[str, str], bytes | None]  # It takes a folder in this one, and a path from there or a URI.
    local: Path | None = None


def data_files(dataset: Dataset, output: Output, scratch: Path, notify: Callable[[str, str], None]) -> list[DataFile]:
    """Returns the files of a data set in the order in which they are read, and names those that it leaves out."""
    scheme = split_uri(dataset.uri)[0]
    folder = {"https": _web, "hf": _hub}.get(scheme, _store)(dataset)
    shown = without_query(dataset.uri)
    if folder.inside and (dataset.subset or dataset.split):
        raise _invalid(f"{shown}: `split` and `subset` choose inside a folder or Hub data set; remove them here")
    if folder.inside and folder.is_file(folder.inside):
        return [_data_file(dataset, folder, folder.inside)]

    def read(path: str) -> str:
        return _fetch(folder, path, scratch).read_text("utf-8-sig", "replace")

    found = folder.list()
    if not found and not folder.inside:
        raise _invalid(f"there is no file or folder at {shown}; check the path and its letter case")
    mention(shown, "images, which are read where a row names them", list(filter(is_image, found)))
    found = [path for path in found if not is_image(path)]
    outputs = output_folders(folder.uri, output)
    own = own_files(found, read) | {f"{prefix}latest.json" for prefix in outputs if prefix}.intersection(found)
    mention(shown, "files that Lorakeet wrote, which are not data", sorted(own))
    found = [path for path in found if path not in own]
    outside = [path for path in found if not path.startswith(tuple(filter(None, outputs)))]
    # The data itself may be kept in the output folder.
    wanted = (path for path in outside if matches(folder.inside or "**", path) and not is_hidden(path))
    holds_data = any((format_of(path) or dataset.format != "auto") and not is_metadata(path) for path in wanted)
    choice = _choose(dataset, folder, outside if holds_data else found, read)
    if folder.inside:
        choice.elsewhere |= choose_by_glob(dataset, folder.inside, found).elsewhere
    dataset = dataset.model_copy(update=choice.settings)
    files = [_data_file(dataset, folder, path) for path in choice.files]
    _account_for(shown, found, choice, notify)
    if not folder.inside and (columns := _partition_columns(choice.files)):
        warn(notify, "PartitionIgnored", shown, columns)
    return files


def _choose(dataset: Dataset, folder: _Folder, paths: list[str], read: Callable[[str], str]) -> Choice:
    shown = without_query(dataset.uri)
    try:
        choice = choose_by_glob(dataset, folder.inside, paths) if folder.inside else choose_files(dataset, paths, read)
    except (LookupError, json.JSONDecodeError) as error:
        _refuse_dead_links(folder, [path for path in paths if format_of(path) and not is_hidden(path)])
        raise _invalid(f"{shown}: {error}") from None
    if not choice.files:
        raise _invalid(f"no file matches {shown}; check the path and its letter case")
    _refuse_dead_links(folder, choice.files)
    return choice


def _refuse_dead_links(folder: _Folder, paths: list[str]) -> None:
    for path in paths:
        if folder.local and (link := folder.local / path).is_symlink() and not link.exists():
            raise _invalid(f"{link} is a link to {link.readlink()}, which does not exist; mend the link, or remove it")


def _account_for(shown: str, paths: list[str], choice: Choice, notify: Callable[[str, str], None]) -> None:
    """Warns of each file that might have been data, and logs the others."""
    left = sorted(set(paths) - set(choice.files))
    mention(shown, "files outside this split, subset or glob", [path for path in left if path in choice.elsewhere])
    left = [path for path in left if path not in choice.elsewhere]
    # A license.txt among other text files may be one of them.
    prose = {format_of(path) for path in choice.files} & {"text", "document"}
    usual = {p for p in left if is_hidden(p) or p == "README.md" or (is_metadata(p) and format_of(p) not in prose)}
    mention(shown, "files that are not data", sorted(usual))
    if ignored := [path for path in left if path not in usual]:
        # Files with a data format come first, in case the warning has no room for all.
        warn(notify, "FileIgnored", shown, sorted(ignored, key=lambda path: not format_of(path)))
    for reason, message in choice.warnings.items():
        notify(reason, f"{shown}: {message}")


def _partition_columns(paths: list[str]) -> list[str]:
    """Returns the columns that pandas or Spark has moved out of the files and into folders such as `label=spam`."""
    return sorted({name for path in paths for name in re.findall(r"([^/=]+)=[^/]*/", path)} - {"split"})


def _data_file(dataset: Dataset, folder: _Folder, path: str) -> DataFile:
    name = join_uri(folder.uri, path)
    form = format_of(path) if dataset.format == "auto" else dataset.format
    if not form:
        raise _invalid(f"{name}: cannot tell the format; set `format`, or save it as one of {', '.join(EXTENSIONS)}")
    if dataset.json_key and form != "json":
        raise _invalid(f"{name}: `jsonKey` is for JSON files, and this is read as {form}; set `format: json`")
    if dataset.sheet and form != "xlsx":
        raise _invalid(f"{name}: `sheet` is for Excel workbooks, and this is read as {form}; remove it")
    read_image = partial(folder.read_image, posixpath.dirname(path))
    return DataFile(name, path, form, dataset, partial(_fetch, folder, path), read_image)


def _fetch(folder: _Folder, path: str, scratch: Path) -> Path:
    _refuse_dead_links(folder, [path])
    with room_in(scratch):
        return folder.fetch(path, scratch)


def _invalid(message: str) -> Failure:
    return Failure(Reason.INVALID_DATASET, message)


def _split_glob(path: str) -> tuple[str, str]:
    """Returns the folders before the first wildcard, and the rest, which is empty where there is no wildcard."""
    match = re.fullmatch(r"((?:[^*?[]*/)?)([^/]*[*?[].*)", path)
    return (match[1], match[2]) if match else (path, "")


def _store(dataset: Dataset) -> _Folder:
    opened = partial(Store, reason=Reason.INVALID_DATASET, secret=dataset.secret_ref)
    parent, slash, last = dataset.uri.rpartition("/")
    local = local_path(dataset.uri)
    if local:
        exact = local.is_file() or (local.is_symlink() and not local.exists())
    else:
        exact = bool(last and split_uri(dataset.uri)[2]) and opened(parent).exists(last)
    if exact:
        folder = parent + slash
        inside = last
    else:
        folder, inside = (dataset.uri, "") if local and local.is_dir() else _split_glob(dataset.uri)
    store = opened(folder or ".")
    scheme, name, prefix = split_uri(store.uri)
    bucket = cache(lambda: opened(f"{scheme}://{name}"))
    root = store.local and store.local.resolve()

    def read_image(below: str, location: str) -> bytes | None:
        if root:
            return read_local(root, below, location)
        return read_in_bucket(bucket(), posixpath.join(prefix, below), location)

    return _Folder(store.uri, inside, lambda _: exact, store.names, store.fetch, read_image, store.local)


def _hub(dataset: Dataset) -> _Folder:
    parts = dataset.uri.removeprefix("hf://").removeprefix("datasets/").strip("/").split("/")
    repo = "/".join(parts[:2])
    path = "/".join(parts[2:])
    data = HubData(dataset, repo)
    folder, inside = ("", path) if path in data.files else _split_glob(path)
    prefix = f"{folder.rstrip('/')}/" if folder else ""

    def fetch(name: str, scratch: Path) -> Path:
        return data.fetch(prefix + name, scratch)

    files = frozenset(data.files)

    def read_image(below: str, location: str) -> bytes | None:
        return read_on_hub(data, repo, files, prefix + below, location)

    below = [file.removeprefix(prefix) for file in data.files if file.startswith(prefix)]
    return _Folder(f"hf://{repo}/{prefix}", inside, below.__contains__, lambda: below, fetch, read_image)


def _web(dataset: Dataset) -> _Folder:
    shown = without_query(dataset.uri)

    # obstore is not used here, because its HTTP store cannot carry a presigned address's query.
    def fetch(name: str, scratch: Path) -> Path:
        target = scratch / f"download{Path(name).suffix}"
        try:
            with urllib.request.urlopen(dataset.uri.replace(" ", "%20"), timeout=60) as response:
                if response.headers.get_content_type() == "text/html":
                    raise _invalid(f"{shown} is a web page; use the address of the raw file")
                with room_in(scratch), target.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if response.length:
                    raise StoreUnavailable(f"the download of {shown} ended early")
        except urllib.error.HTTPError as error:
            message = f"{shown} answered {error.code} {error.reason}"
            if error.code >= 500 or error.code == 429:
                raise StoreUnavailable(message) from None
            reason = Reason.ACCESS_DENIED if error.code in (401, 403) else Reason.INVALID_DATASET
            raise Failure(reason, f"{message}; check the address, and that it has not expired") from None
        except UnicodeError:
            raise _invalid(f"{shown} has characters outside ASCII; percent-encode them") from None
        except (OSError, HTTPException) as error:
            raise StoreUnavailable(f"cannot download {shown}: {error}") from None
        return target

    def read_image(_: str, location: str) -> bytes | None:
        return read_on_web(dataset.uri, location)

    address = urlsplit(dataset.uri)
    folder, _, name = address.path.rpartition("/")
    return _Folder(f"https://{address.netloc}{folder}", name or "?", lambda _: True, list, fetch, read_image)
