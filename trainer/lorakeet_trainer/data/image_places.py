"""This module finds the file that a row's path or URI names, and lets none lead out of the data set's own place."""

import errno
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote

from lorakeet.errors import Failure, Reason
from lorakeet.uris import PVC_ROOT, join_uri, split_query, split_uri
from lorakeet_trainer.data.decoding import MAX_BYTES
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.image_download import Refused, download_image
from lorakeet_trainer.storage.hub_data import HubData
from lorakeet_trainer.storage.store import Store, room_in
from lorakeet_trainer.storage.store_errors import explain_local

# It takes a path or a URI, and returns the file's bytes, or None if there is no such file. Of a file that is over the
# limit, it returns only enough to show that.
ReadImage = Callable[[str], bytes | None]

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_LONGEST_KEY = 1024


def read_image(location: str, read: ReadImage, may_fetch: bool) -> bytes:
    """Returns the bytes that a row names, or raises BadRow. An outage is no fault of the row, and raises as it does."""
    if re.match(r"https?://", location, re.IGNORECASE):
        if not may_fetch:
            raise BadRow(
                "a row's URL is downloaded only with `images.fetch`; add to the data set: images: {fetch: true}"
            )
        try:
            return download_image(location)
        except Refused as error:
            raise BadRow(f"{error}; check the address, and that it needs no login and has not expired") from None
    if re.search(r"[\0-\x1f\x7f\ud800-\udfff]", location):
        raise BadRow("this is no path, since it has a control character; give the image's path")
    content = read(location)
    if content is None and "\\" in location and not _URI.match(location):
        content = read(location.replace("\\", "/"))
    if content is None:
        raise BadRow("there is no such image file; give its path from the data file's folder, in the same letter case")
    return content


def _outside(place: str) -> BadRow:
    return BadRow(f"the image is outside {place}; move it there, and give its path from the data file's folder")


def read_local(root: Path | None, folder: str, location: str) -> bytes | None:
    """Reads a file by its path from a folder in `root`. With no root, it may be anywhere."""
    scheme, claim, inside = split_uri(location)
    if scheme == "pvc":
        location = str(PVC_ROOT / claim / inside)
    elif location.startswith("file://"):
        location = unquote(re.sub("^file://(localhost(?=/))?", "", location)).replace("\0", "")
    elif _URI.match(location):
        raise _outside(f"the data set's folder, {root}" if root else "this machine")
    path = Path(os.path.realpath(Path(root or "", folder, location)))
    if root and not path.is_relative_to(root):
        cause = f"the image is outside the data set's folder, {root}, once links are followed"
        raise BadRow(f"{cause}; copy it there, or make `uri` a folder or a glob that starts above both")
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            return None
        with path.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
    except OSError as error:
        if error.errno in _NO_FILE:
            return None
        raise explain_local(error, str(path), Reason.INVALID_DATASET) from None


def _key(root: str, folder: str, location: str) -> str:
    """Returns the path below `root` that a location stands for, seen from a folder in it."""
    is_uri = location.startswith(f"{root}/")
    key = posixpath.normpath(location.removeprefix(f"{root}/") if is_uri else posixpath.join(folder, location))
    if key.partition("/")[0] in ("", "..") or (_URI.match(location) and not is_uri):
        raise _outside(root)
    return key


def read_in_bucket(bucket: Store, folder: str, location: str) -> bytes | None:
    """Reads an object of the data set's bucket."""
    key = _key(bucket.uri, folder, location)
    return None if key == "." or len(key.encode()) > _LONGEST_KEY else bucket.read_start(key, MAX_BYTES + 1)


def read_on_hub(data: HubData, repo: str, files: frozenset[str], folder: str, location: str) -> bytes | None:
    """Reads a file of the data set's repository, at the commit that its rows are read from."""
    key = _key(f"hf://{repo}", folder, re.sub("^hf://datasets/", "hf://", location))
    if key not in files:
        return None
    with tempfile.TemporaryDirectory() as scratch, room_in(Path(scratch)):
        return read_local(None, "", str(data.fetch(key, Path(scratch))))


def read_on_web(uri: str, location: str) -> bytes | None:
    """Reads a file in the folder of the data file at `uri`. It gets the same query, which may sign a whole folder."""
    address, query = split_query(uri)
    root = address.rpartition("/")[0]
    url = join_uri(root, quote(_key(root, "", location)))
    try:
        return download_image(url + query)
    except Refused as error:
        if error.status in (404, 410):
            return None
        reason = Reason.ACCESS_DENIED if error.status in (401, 403) else Reason.INVALID_DATASET
        raise Failure(reason, f"{url}: {error}; the data set's address must give access to its images too") from None
