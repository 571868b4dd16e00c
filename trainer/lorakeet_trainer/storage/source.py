"""This module finds a stored model's files, fetches them, and identifies their content."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants, errors, get_cached_repo_tree

from lorakeet.base import digest
from lorakeet.errors import Failure, Reason
from lorakeet.recipe import Pretrained
from lorakeet.uris import CACHE_VARIABLE
from lorakeet_trainer.storage.cache import Lease, hub_folder, writing_to
from lorakeet_trainer.storage.hub import hub_client
from lorakeet_trainer.storage.hub_errors import hub_errors
from lorakeet_trainer.storage.store import SHORT_PATIENCE, Store, file_digest

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_SAMPLE_BYTES = 4096
NAMED_TEMPLATES = "additional_chat_templates"
USABLE_FORMATS = (
    "use the 16-bit model that it was made from, with model.quantization: nf4 to save memory, or a release of it in "
    "safetensors with bitsandbytes, FP8 or MXFP4 weights"
)


def _is_own(path: str) -> bool:
    """Returns whether a file belongs to the model itself, and not to another that is kept in a subfolder."""
    return path.rpartition("/")[0] in ("", NAMED_TEMPLATES)


class Source:
    """A source is a model or adapter on the Hub or in a store. Opening it fetches all but its weights to `folder`.

    The model cache does not evict it for as long as this object lives.
    """

    def __init__(
        self, spec: Pretrained, scratch: Path, required: str | None = "config.json", commit: str | None = None
    ) -> None:
        self.uri = spec.uri
        self.commit = None
        self._scratch = scratch
        self._repo = spec.uri.removeprefix("hf://").strip("/") if spec.uri.startswith("hf://") else None
        if required == "config.json" and self.uri.lower().endswith(".gguf"):
            raise self._gguf_refusal()
        if self._repo:
            self._hub = hub_client(spec.secret_ref)
            self._lease = Lease(hub_folder(self._repo), self.uri)
            patterns = [f"*{suffix}" for suffix in _SMALL]
            revision = commit or self._pinned(spec.revision, required or "config.json")
            self.folder = self._snapshot(revision, patterns, ignore=["*/*"])
            self.commit = self.folder.name
            if not (constants.HF_HUB_OFFLINE or self._is_listed()) and len(list(self.folder.iterdir())) < 2:
                # Only the file that pinned the commit is here, so the listing's own error is the one to show.
                with hub_errors(self.uri, spec.revision, Reason.MODEL_NOT_FOUND):
                    list(self._hub.list_repo_tree(self._repo, revision=self.commit))
                self._snapshot(self.commit, patterns, ignore=["*/*"])
            if required and not (self.folder / required).exists():
                self._refuse_gguf()
                self._explain_absence(required)
            # The client warns when no file matches, so the files that are here already are named too.
            here = [path.name for path in self.folder.glob("*") if path.name.endswith(_SMALL)]
            self.fetch([*here, f"{NAMED_TEMPLATES}/*.jinja"])
        else:
            self._store = Store(spec.uri, Reason.MODEL_NOT_FOUND, SHORT_PATIENCE, spec.secret_ref)
            self._entries = {entry.path: entry for entry in self._store.list()}
            self.folder = self._store.local or self._cache_folder() or scratch
            self._lease = Lease(self.folder, self.uri)
            self.fetch([path for path in self._entries if _is_own(path) and path.endswith(_SMALL)])
        if required and not (self.folder / required).exists():
            self._refuse_gguf()
            adapter = (self.folder / "adapter_config.json").exists()
            fix = "it is an adapter, which goes in lora.initFrom" if adapter else "give the folder that holds it"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{spec.uri} has no {required}; {fix}")

    def _gguf_refusal(self) -> Failure:
        return Failure(Reason.MODEL_NOT_FOUND, f"{self.uri} is in GGUF, which cannot be trained on; {USABLE_FORMATS}")

    def _refuse_gguf(self) -> None:
        """Raises a Failure if a source that lacks a file has GGUF files instead."""
        if not self._repo:
            names = list(self._entries)
        else:
            files = get_cached_repo_tree(self._repo, revision=self.commit) if self._is_listed() else []
            names = [file.path for file in files]
        if any(name.lower().endswith(".gguf") for name in names):
            raise self._gguf_refusal()

    def _cache_folder(self) -> Path | None:
        """Returns the model's folder in the cluster's cache, if there is a cache.

        It is named after the listing, so a changed model is another entry, and only who may list a model finds it.
        """
        if not (cache := os.environ.get(CACHE_VARIABLE)):
            return None
        files = [(entry.path, entry.size, entry.etag) for entry in self._entries.values() if _is_own(entry.path)]
        return Path(cache, digest([self.uri.rstrip("/"), files])[:24])

    def _pinned(self, revision: str | None, name: str) -> str | None:
        """Returns the commit that a file of the revision comes from, or the revision if it has no such file.

        transformers finds the commit in this way too. A mirror may describe a repository by one that it does not hold.
        """
        assert self._repo
        with (
            self._lease.downloading(None),
            hub_errors(self.uri, revision, Reason.MODEL_NOT_FOUND),
            suppress(errors.EntryNotFoundError),
        ):
            return Path(self._hub.hf_hub_download(self._repo, name, revision=revision)).parent.name
        return revision

    def _snapshot(self, revision: str | None, patterns: list[str], ignore: list[str] | None = None) -> Path:
        assert self._repo
        options = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": ignore}
        sizes = {}
        if self._lease.limited and not constants.HF_HUB_OFFLINE:
            # Where the Hub does not answer, the download below finds the files in the cache or gives the reason.
            with hub_errors(self.uri, revision, Reason.MODEL_NOT_FOUND), suppress(errors.DryRunError):
                files = self._hub.snapshot_download(self._repo, dry_run=True, **options)  # type: ignore[call-overload]
                sizes = {Path(file.local_path): file.file_size or 0 for file in files if file.will_download}
        with self._lease.downloading(sizes), hub_errors(self.uri, revision, Reason.MODEL_NOT_FOUND):
            return Path(self._hub.snapshot_download(self._repo, **options))  # type: ignore[call-overload]

    def _is_listed(self) -> bool:
        """Returns whether the cache has the commit's listing.

        Where the Hub fails to give one, the library passes off whatever the cache holds as the whole snapshot.
        """
        assert self._repo
        with suppress(errors.CachedRepoTreeNotFoundError):
            return bool(get_cached_repo_tree(self._repo, revision=self.commit))
        return False

    def _explain_absence(self, name: str) -> None:
        """Asks for one missing file by name, and raises the Hub's own reason, such as a gate, if it has one."""
        assert self._repo
        with self._lease.downloading({}), hub_errors(f"{self.uri}/{name}", None, Reason.MODEL_NOT_FOUND):
            self._hub.hf_hub_download(self._repo, name, revision=self.commit)

    def has(self, name: str) -> bool:
        """Returns whether the source has a file, fetched or not."""
        if not self._repo:
            return name in self._entries
        if (self.folder / name).exists() or constants.HF_HUB_OFFLINE:
            return (self.folder / name).exists()
        with hub_errors(self.uri, self.commit, Reason.MODEL_NOT_FOUND):
            return self._hub.file_exists(self._repo, name, revision=self.commit)

    def fetch(self, names: list[str]) -> None:
        """Brings the files to `folder`."""
        if self._repo:
            self._snapshot(self.commit, names)
            absent = [name for name in names if "*" not in name and not (self.folder / name).exists()]
            if absent and not self._is_listed():
                for name in absent:
                    self._explain_absence(name)
        else:
            sizes = {self.folder / name: self._entries[name].size for name in names if name in self._entries}
            with self._lease.downloading(sizes), ThreadPoolExecutor(8) as pool:
                list(pool.map(self._fetch_once, names))

    def _fetch_once(self, name: str) -> None:
        """Fetches a file unless it is here. Other ranks, and in the cache other jobs, may be fetching or reading it."""
        path = self.folder / name
        shared = self.folder != self._scratch
        if not path.exists():
            with FileLock(path.with_name(f"{path.name}.lock")) if shared and not self._store.local else nullcontext():
                if not path.exists():
                    # A pod that was killed may have left parts behind.
                    for left in path.parent.glob(f"{path.name}.*.part") if shared else ():
                        left.unlink(missing_ok=True)
                    self._store.fetch(name, self.folder)

    @contextmanager
    def borrowed(self, name: str) -> Iterator[Path]:
        """Lends one file, which takes up no room afterwards unless it was here before."""
        if (self.folder / name).exists():
            yield self.folder / name
            return
        with tempfile.TemporaryDirectory(dir=self._scratch.parent) as folder:
            with writing_to(self._scratch.parent, self.uri):
                if self._repo:
                    with hub_errors(self.uri, self.commit, Reason.MODEL_NOT_FOUND):
                        path = Path(self._hub.hf_hub_download(self._repo, name, revision=self.commit, local_dir=folder))
                else:
                    path = self._store.fetch(name, Path(folder))
            yield path

    def weight_files(self) -> list[str]:
        """Returns the names of the safetensors files, or raises a Failure if any is missing."""
        if self.has(_WEIGHTS):
            return [_WEIGHTS]
        if not (self.folder / _INDEX).exists():
            if self._repo and constants.HF_HUB_OFFLINE:
                self._explain_absence(_WEIGHTS)
            self._refuse_gguf()
            problem = f"{self.uri} has no safetensors weights, and .bin files are pickles, which can run code"
            fix = "use a release in safetensors, or load the model and save it again with `save_pretrained`"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; {fix}")
        try:
            names = sorted(set(json.loads((self.folder / _INDEX).read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError):
            raise Failure(Reason.MODEL_NOT_FOUND, f"{self.uri}/{_INDEX} is damaged; copy it again") from None
        if missing := [name for name in names if not self._repo and name not in self._entries]:
            raise Failure(Reason.MODEL_NOT_FOUND, f"{self.uri} lacks {missing[0]}; copy the whole model again")
        return names

    def fingerprint(self) -> str:
        """Returns a hash that changes with the model's content. It does not read all of the weights."""
        if self.commit:
            return self.commit
        weights = {name: self._weights_identity(name) for name in self.weight_files()}
        code = {path.name: file_digest(path) for path in self.folder.glob("*.py")}
        return digest([json.loads((self.folder / "config.json").read_bytes()), weights, code])

    def _weights_identity(self, name: str) -> list[object]:
        """Returns a weight file's header, with its ETag or a hash of samples. It refuses a file that is cut short."""
        size = self._entries[name].size
        try:
            length = int.from_bytes(self._store.read_range(name, 0, 8), "little") if size > 8 else size
            header = json.loads(self._store.read_range(name, 8, length) if 0 < length < min(size - 8, 1 << 27) else "")
            ranges = sorted(tensor["data_offsets"] for key, tensor in header.items() if key != "__metadata__")
            whole = 8 + length + ranges[-1][1] == size
        except (ValueError, LookupError, TypeError, AttributeError):
            whole = False
        if not whole:
            fix = "copy it again (in a git clone: `git lfs pull`)"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{self.uri}/{name} is not a whole safetensors file; {fix}")
        if not self._store.local:
            return [header, self._entries[name].etag]
        # A file system has no ETag that survives a copy, so sample each tensor's start, middle and end.
        samples = hashlib.sha256()
        with (self.folder / name).open("rb") as file:
            for start, end in ranges:
                for at in (start, (start + end) // 2, max(start, end - _SAMPLE_BYTES)):
                    samples.update(os.pread(file.fileno(), _SAMPLE_BYTES, 8 + length + at))
        return [header, samples.hexdigest()]

    @property
    def public_name(self) -> str:
        """Returns the name that `from_pretrained` takes, or the URI where there is none."""
        return self._repo or self.uri
