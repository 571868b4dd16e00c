"""Copies an adapter or a merged model to a stable place, and removes what an earlier copy left there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, errors

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.operating import Publication
from lorakeet.uris import join_uri, split_uri
from lorakeet_trainer.storage.hub import hub_client, hub_errors
from lorakeet_trainer.storage.run_folder import File, Stored, check_output
from lorakeet_trainer.storage.store import LONG_PATIENCE, Store, file_digest

RECORD = "lorakeet-published.json"
_CONFIGS = {"adapter": "adapter_config.json", "merged": "config.json"}
# Beside a merged model, a loader would take these instead.
_SHADOWING = ("adapter_config.json", "model.safetensors", "model.safetensors.index.json")


class Published(Stored):
    """Which of a place's files are Lorakeet's."""

    run_id: str = ""
    files: dict[str, File] = {}  # noqa: RUF012
    unsettled: list[str] = []  # noqa: RUF012  # being written or removed


@dataclass(frozen=True)
class Bundle:
    """Files in a folder of the run."""

    run_id: str
    store: Store
    folder: str
    files: dict[str, File]
    scratch: Path

    @contextmanager
    def fetched(self, name: str) -> Iterator[Path]:
        try:
            path = self.store.fetch(f"{self.folder}/{name}", self.scratch)
            if file_digest(path) != self.files[name].sha256:
                fix = "restore it, or delete its folder and run the job again"
                uri = join_uri(self.store.uri, self.folder, name)
                raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{uri} has changed since it was written; {fix}")
            yield path
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)


def check_places(spec: Spec, write: bool) -> None:
    for place in spec.output.publish:
        if _same(place.uri, spec.model.uri):
            raise Failure(Reason.INVALID_SPEC, f"output.publish names the base model {place.uri}; publish elsewhere")
        if split_uri(place.uri)[0] != "hf":
            check_output(place.uri, place.secret_ref, write)
            continue
        if _repository(place).count("/") != 1:
            raise Failure(Reason.INVALID_SPEC, f"cannot publish to {place.uri}; write hf://<owner>/<name>")
        with hub_errors(place.uri, None, Reason.OUTPUT_NOT_WRITABLE):
            try:
                who = hub_client(place.secret_ref).whoami()
            except (errors.LocalTokenNotFoundError, ValueError):
                who = None
        if not who or who.get("auth", {}).get("accessToken", {}).get("role") == "read":
            fix = "set HF_TOKEN (in a pod: pod.envFrom or secretRef) to one"
            raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"publishing to {place.uri} needs a token that may write; {fix}")


def _same(one: str, other: str) -> bool:
    return os.path.normpath(one) == os.path.normpath(other)


def _repository(place: Publication) -> str:
    return place.uri.removeprefix("hf://").strip("/")


def publish(bundle: Bundle, place: Publication) -> None:
    (_to_hub if split_uri(place.uri)[0] == "hf" else _to_store)(bundle, place)


def _differences(
    bundle: Bundle, place: Publication, before: Published, sizes: dict[str, int]
) -> tuple[list[str], list[str]]:
    """The files to write, with the configuration last, and those to remove."""
    own = {*before.files, *before.unsettled} & sizes.keys()
    foreign = sizes.keys() - own - bundle.files.keys()
    if place.content == "merged" and (shadows := foreign.intersection(_SHADOWING)):
        problem = f"{place.uri} holds a {min(shadows)} that Lorakeet did not write, and loaders would take that instead"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; remove it, or publish elsewhere")
    changed = [
        name
        for name, file in bundle.files.items()
        if (before.files.get(name) != file or sizes.get(name) != file.size)
        and (name != "README.md" or name in own or name not in sizes)  # somebody's own model card stays
    ]
    stale, config = sorted(own - bundle.files.keys()), _CONFIGS[place.content]
    return [*(name for name in changed if name != config), config] if changed or stale else [], stale


def _record(bundle: Bundle, before: Published, changed: list[str]) -> Published:
    files = {name: file for name, file in bundle.files.items() if name in changed or name in before.files}
    return Published(run_id=bundle.run_id, files=files)


def _to_store(bundle: Bundle, place: Publication) -> None:
    store = Store(place.uri, Reason.OUTPUT_NOT_WRITABLE, LONG_PATIENCE, place.secret_ref)
    before = Published.parse(store.read(RECORD), join_uri(place.uri, RECORD)) or Published()
    changed, stale = _differences(bundle, place, before, {entry.path: entry.size for entry in store.list()})
    if changed:
        settled = {name: file for name, file in before.files.items() if name not in changed + stale}
        store.write(RECORD, Published(files=settled, unsettled=changed + stale).to_bytes())
        # With no configuration there meanwhile, nobody loads a mixture of two runs.
        for name in [changed[-1], *sorted(stale, key=lambda name: name not in _CONFIGS.values())]:
            store.delete(name)
        for name in changed:
            with bundle.fetched(name) as path:
                store.write(name, path)
    if (after := _record(bundle, before, changed)) != before:
        store.write(RECORD, after.to_bytes())


def _to_hub(bundle: Bundle, place: Publication) -> None:
    """One commit, so a reader sees the old files or the new."""
    hub, repo = hub_client(place.secret_ref), _repository(place)
    with hub_errors(place.uri, None, Reason.OUTPUT_NOT_WRITABLE):
        hub.create_repo(repo, private=True, exist_ok=True)
        sizes = {entry.path: getattr(entry, "size", 0) for entry in hub.list_repo_tree(repo)}
        stored = Path(hub.hf_hub_download(repo, RECORD, local_dir=bundle.scratch)) if RECORD in sizes else None
        before = Published.parse(stored.read_bytes() if stored else None, join_uri(place.uri, RECORD)) or Published()
        changed, stale = _differences(bundle, place, before, sizes)
        if (after := _record(bundle, before, changed)) == before and not changed:
            return
        operations: list[CommitOperationAdd | CommitOperationDelete] = [CommitOperationDelete(name) for name in stale]
        for name in changed:
            with bundle.fetched(name) as path:
                # A large file goes up now, so that the disk holds one at a time. The others travel in the commit.
                hub.preupload_lfs_files(repo, [addition := CommitOperationAdd(name, path)], free_memory=True)
                if addition.path_or_fileobj != b"":
                    addition = CommitOperationAdd(name, path.read_bytes())
            operations.append(addition)
        operations.append(CommitOperationAdd(RECORD, after.to_bytes()))
        hub.create_commit(repo, operations, commit_message=f"Publish {bundle.run_id}")
