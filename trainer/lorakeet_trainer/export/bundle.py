"""This module defines the bundle, which is all that a target knows of a format."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.uris import join_uri
from lorakeet_trainer.storage.run_folder import File, RunFolder
from lorakeet_trainer.storage.store import file_digest

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
MODELFILE = "Modelfile"
MODEL_CARD = "README.md"
CONFIGS = (ADAPTER_CONFIG, MODEL_CONFIG, MODELFILE)


@dataclass(frozen=True)
class Bundle:
    """A bundle is the files of one format, in a folder of the run."""

    run: RunFolder
    folder: str
    files: dict[str, File]
    config: str
    """Loaders take a folder only if it has this file, so a target writes it last."""
    shadowed_by: tuple[str, ...] = ()
    """Loaders would take one of these files instead of the bundle, if it lay beside it."""

    @property
    def served_files(self) -> dict[str, File]:
        """Returns the files that decide what a server answers, which are all but the model card."""
        return {name: file for name, file in self.files.items() if name != MODEL_CARD}

    @contextmanager
    def fetched(self, name: str, scratch: Path) -> Iterator[Path]:
        """Lends a local copy of one file, whose digest has been checked. It removes `scratch` afterwards."""
        store = self.run.store
        try:
            path = store.fetch(f"{self.folder}/{name}", scratch)
            if file_digest(path) != self.files[name].sha256:
                raise self._changed(name)
            yield path
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yields one file in pieces, and raises a Failure at its end if its digest is wrong."""
        digest = hashlib.sha256()
        for chunk in self.run.store.chunks(f"{self.folder}/{name}"):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != self.files[name].sha256:
            raise self._changed(name)

    def _changed(self, name: str) -> Failure:
        uri = join_uri(self.run.store.uri, self.folder, name)
        fix = "restore it, or delete its folder and run the job again"
        return Failure(Reason.OUTPUT_NOT_WRITABLE, f"{uri} has changed since it was written; {fix}")
