"""This module finds the files that a data set's URI stands for, and brings them here one at a time."""

import json
import re
import shutil
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from lorakeet.data import Dataset, Format
from lorakeet.errors import Failure, Reason
from lorakeet.uris import join_uri, split_uri, without_query
from lorakeet_trainer.data.layout import EXTENSIONS, choose_files, format_of, matching
from lorakeet_trainer.storage.hub import hub_client, hub_errors
from lorakeet_trainer.storage.store import Store, StoreUnavailable, local_path


@dataclass(frozen=True)
class DataFile:
    """A data file is one file of a data set, wherever it is stored."""

    name: str  # Messages show this name.
    format: Format
    fetch: Callable[[Path], Path]  # It takes a scratch folder, and returns a local file.


@dataclass(frozen=True)
class _Folder:
    """This is a folder in a store, on the Hub or on the web. `inside` is a file in it, a glob, or empty."""

    uri: str
    inside: str
    is_file: Callable[[str], bool]
    list: Callable[[], list[str]]
    fetch: Callable[[str, Path], Path]


def data_files(dataset: Dataset, scratch: Path) -> list[DataFile]:
    """Returns the files of a data set in the order in which they are read. It fetches none of them."""
    scheme = split_uri(dataset.uri)[0]
    folder = {"https": _web, "hf": _hub}.get(scheme, _store)(dataset)
    shown = without_query(dataset.uri)
    if folder.inside:
        if dataset.subset or dataset.split:
            raise _invalid(f"{shown}: `split` and `subset` choose inside a folder or Hub data set; remove them here")
        paths = [folder.inside] if folder.is_file(folder.inside) else matching(folder.inside, folder.list())
        if not paths:
            raise _invalid(f"no file matches {shown}; check the path and its letter case")
    elif not (found := folder.list()):
        raise _invalid(f"there is no file or folder at {shown}; check the path and its letter case")
    else:
        try:
            paths = choose_files(
                dataset, found, lambda path: folder.fetch(path, scratch).read_text("utf-8-sig", "replace")
            )
        except (LookupError, json.JSONDecodeError) as error:
            raise _invalid(f"{shown}: {error}") from None
    return [_data_file(dataset, folder, path) for path in paths]


def _data_file(dataset: Dataset, folder: _Folder, path: str) -> DataFile:
    name = join_uri(folder.uri, path)
    form = format_of(path) if dataset.format == "auto" else dataset.format
    if not form:
        raise _invalid(f"{name}: cannot tell the format; set `format`, or save it as one of {', '.join(EXTENSIONS)}")
    if dataset.json_key and form != "json":
        raise _invalid(f"{name}: `jsonKey` is for JSON files, and this is read as {form}; set `format: json`")
    return DataFile(name, form, lambda scratch: folder.fetch(path, scratch))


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
    exact = local.is_file() if local else bool(last and split_uri(dataset.uri)[2]) and opened(parent).exists(last)
    if exact:
        folder = parent + slash
        inside = last
    else:
        folder, inside = (dataset.uri, "") if local and local.is_dir() else _split_glob(dataset.uri)
    store = opened(folder or ".")
    return _Folder(store.uri, inside, lambda _: exact, lambda: [entry.path for entry in store.list()], store.fetch)


def _hub(dataset: Dataset) -> _Folder:
    parts = dataset.uri.removeprefix("hf://").removeprefix("datasets/").strip("/").split("/")
    repo = "/".join(parts[:2])
    path = "/".join(parts[2:])
    hub = hub_client(dataset.secret_ref)
    with hub_errors(dataset.uri, dataset.revision, Reason.INVALID_DATASET):
        info = hub.dataset_info(repo, revision=dataset.revision)
    files = sorted(sibling.rfilename for sibling in info.siblings or [])
    folder, inside = ("", path) if path in files else _split_glob(path)
    prefix = f"{folder.rstrip('/')}/" if folder else ""

    def fetch(name: str, scratch: Path) -> Path:
        with hub_errors(dataset.uri, dataset.revision, Reason.INVALID_DATASET):
            options = {"repo_type": "dataset", "revision": info.sha, "local_dir": scratch}
            return Path(hub.hf_hub_download(repo, prefix + name, **options))  # type: ignore[call-overload]

    below = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    return _Folder(f"hf://{repo}/{prefix}", inside, below.__contains__, lambda: below, fetch)


def _web(dataset: Dataset) -> _Folder:
    shown = without_query(dataset.uri)

    # obstore is not used here, because its HTTP store cannot carry a presigned address's query.
    def fetch(name: str, scratch: Path) -> Path:
        target = scratch / f"download{Path(name).suffix}"
        try:
            with urllib.request.urlopen(dataset.uri.replace(" ", "%20"), timeout=60) as response:
                if response.headers.get_content_type() == "text/html":
                    raise _invalid(f"{shown} is a web page; use the address of the raw file")
                with target.open("wb") as file:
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

    address = urlsplit(dataset.uri)
    folder, _, name = address.path.rpartition("/")
    return _Folder(f"https://{address.netloc}{folder}", name or "?", lambda _: True, list, fetch)
