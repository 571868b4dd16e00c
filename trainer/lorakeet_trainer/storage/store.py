"""This module reads and writes a folder of files, in an object store or on a file system."""

import builtins
import hashlib
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import LocalStore

from lorakeet.errors import Failure, Reason
from lorakeet.uris import PVC_ROOT, SecretRef, join_uri, split_uri
from lorakeet_trainer.storage.clients import open_client
from lorakeet_trainer.storage.credentials import client_variables, variables_of
from lorakeet_trainer.storage.download import download
from lorakeet_trainer.storage.store_errors import NO_ROOM, Access, explain, explain_local, is_panic
from lorakeet_trainer.storage.store_errors import StoreFull as StoreFull
from lorakeet_trainer.storage.store_errors import StoreUnavailable as StoreUnavailable
from lorakeet_trainer.storage.volume import create_file

# A request is retried for this long. The check should answer quickly, and training should sit out an outage.
SHORT_PATIENCE = timedelta(seconds=12)
LONG_PATIENCE = timedelta(minutes=4)

_NOT_FOUND = (FileNotFoundError, exceptions.NotFoundError)
_CLIENT_ERRORS = (exceptions.BaseError, OSError, ValueError, NotImplementedError)


@dataclass(frozen=True)
class Entry:
    """An entry is one file in a listing."""

    path: str
    size: int
    etag: str | None = None


def local_path(uri: str) -> Path | None:
    """Returns where a URI is on this machine, or None if it is remote."""
    scheme, claim, path = split_uri(uri)
    if scheme != "pvc":
        return None if scheme else Path(path)
    mount = Path(PVC_ROOT, claim)
    if not mount.is_dir():
        raise Failure(Reason.INVALID_SPEC, f"{uri}: pvc:// works only in a pod; on this machine, give a path")
    return mount / path.lstrip("/")


def part_bytes(size: int) -> int:
    """Returns the size of each part in a file's upload. S3 takes 10,000 parts at most, of 5 MiB at least."""
    return max(5, math.ceil(size / 10_000 / 2**20)) * 2**20


def file_digest(path: Path) -> str:
    """Returns a file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stream_digest(chunks: Iterable[bytes]) -> str:
    """Returns the SHA-256 of a content that comes in pieces, in hexadecimal."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def room_in(scratch: Path) -> Iterator[None]:
    """Turns a scratch disk that is full into a Failure."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        fix = "free some space, or set TMPDIR to a folder on a larger disk"
        message = f"the scratch disk is full at {scratch} ({error.strerror}); {fix}"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, message) from None


class Store:
    """A store is the folder at one URI. Its failures carry `reason`, which says if it is a model, data or an output."""

    def __init__(
        self, uri: str, reason: Reason, patience: timedelta = SHORT_PATIENCE, secret: SecretRef | None = None
    ) -> None:
        self.uri = uri
        self._reason = reason
        scheme, bucket, prefix = split_uri(uri)
        self.local = local_path(uri)
        where = f"in the Secret {secret.name}" if secret and variables_of(secret) else "in a pod: pod.envFrom"
        self._access = Access(scheme, where, client_variables(secret))
        with self._explained(""):
            if self.local:
                # The client is rooted at the top, because the folder need not exist before the first write.
                self._store: Any = LocalStore()
                prefix = str(self.local.resolve())
            else:
                self._store = open_client(self._access, bucket, patience)
        self._prefix = prefix.strip("/")

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}".strip("/")

    def list(self, folder: str = "") -> list[Entry]:
        """Returns every file below the folder, sorted, with paths relative to it."""
        key = self._key(folder)
        with self._explained(folder):
            found = [meta for page in self._store.list(key or None) for meta in page]
        entries = [Entry(meta["path"].removeprefix(key).lstrip("/"), meta["size"], meta["e_tag"]) for meta in found]
        return sorted((entry for entry in entries if entry.path), key=lambda entry: entry.path)

    def folders(self) -> builtins.list[str]:
        """Returns the names of the folders at the top, sorted, without listing what is in them."""
        with self._explained(""):
            if self.local:  # The client would refuse the whole folder for one link that forms a loop.
                paths = self.local.iterdir() if self.local.exists() else ()
                return sorted(path.name for path in paths if os.path.isdir(path))  # noqa: PTH112
            found = self._store.list_with_delimiter(self._prefix or None)["common_prefixes"]
        return sorted(path.rpartition("/")[2] for path in found)

    def names(self) -> builtins.list[str]:
        """Returns every file's path, sorted. Unlike `list`, it includes dead links, and no marker of a folder."""
        paths = {entry.path for entry in self.list()}  # This refuses links that form a loop.
        if self.local:
            found = (Path(top, name) for top, _, names in os.walk(self.local, followlinks=True) for name in names)
            # Opening a pipe would wait for ever.
            paths |= {str(path.relative_to(self.local)) for path in found if path.is_file() or not path.exists()}
        return sorted(paths - {path[:at] for path in paths for at, sign in enumerate(path) if sign == "/"})

    def exists(self, path: str) -> bool:
        with self._explained(path):
            try:
                self._store.head(self._key(path))
            except _NOT_FOUND:
                return False
            except exceptions.BaseError as error:
                if re.search("status code: 40[013]", str(error)):
                    # The answer to a HEAD has no body, and only a body says why a request was refused.
                    with suppress(*_NOT_FOUND):
                        self._store.get(self._key(path))
                raise
        return True

    def read(self, path: str) -> bytes | None:
        """Returns a file's content, or None if there is no such file."""
        with self._explained(path):
            try:
                return self._content(path, {})
            except _NOT_FOUND:
                return None

    def read_start(self, path: str, length: int) -> bytes | None:
        """Returns up to `length` bytes of a file, which may be shorter or empty, or None if there is no such file."""
        content = bytearray()
        with self._explained(path):
            try:
                for chunk in download(self._store, self._key(path), {}):
                    content += chunk
                    if len(content) >= length:
                        break
            except _NOT_FOUND:
                return None
        return bytes(content[:length])

    def read_range(self, path: str, start: int, length: int) -> bytes:
        with self._explained(path):
            return self._content(path, {"range": (start, start + length)})

    def _content(self, path: str, options: dict[str, Any]) -> bytes:
        if self.local:
            return bytes(self._store.get(self._key(path), options=options).bytes())
        return b"".join(download(self._store, self._key(path), options))

    def fetch(self, path: str, scratch: Path) -> Path:
        """Returns a local file with that content: the file itself where it is local, or else a copy under `scratch`."""
        if self.local:
            return self.local / path
        target = scratch / path
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}.part")  # A file that exists must be whole.
        try:
            with draft.open("wb") as file:
                file.writelines(self.chunks(path))
            return draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def chunks(self, path: str) -> Iterator[bytes]:
        """Yields a file's content in pieces."""
        with self._explained(path):
            if self.local:
                with (self.local / path).open("rb") as file:
                    yield from iter(lambda: file.read(2**20), b"")
            else:
                yield from download(self._store, self._key(path), {})

    def write(self, path: str, content: bytes | Path) -> None:
        with self._explained(path):
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            self._store.put(self._key(path), content, chunk_size=part_bytes(size))

    def create(self, path: str, content: bytes) -> bool:
        """Writes only if nothing is there, in one atomic step. Returns whether it wrote."""
        with self._explained(path):
            if self.local:
                return create_file(Path("/", self._key(path)), content)
            try:
                self._store.put(self._key(path), content, mode="create")
            except exceptions.AlreadyExistsError:
                return False
        return True

    def delete(self, path: str) -> None:
        """Deletes a file if it exists."""
        with self._explained(path):
            try:
                self._store.delete(self._key(path))
            except _NOT_FOUND:
                return

    def delete_folder(self, folder: str) -> None:
        for entry in self.list(folder):
            self.delete(f"{folder}/{entry.path}")
        if self.local:
            # Listings hide empty folders, and the parts of writes that a kill cut short.
            shutil.rmtree(self.local / folder, ignore_errors=True)

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, _CLIENT_ERRORS) and not is_panic(error):
                raise
            uri = join_uri(self.uri, path) if path else self.uri
            if self.local:
                raise explain_local(error, uri, self._reason) from None
            raise explain(error, uri, self._reason, self._access) from None
