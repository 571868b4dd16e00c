"""This target is a model repository on the Hugging Face Hub."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors

from lorakeet.errors import Failure, Reason
from lorakeet.output import Publication
from lorakeet_trainer.export.bundle import Bundle
from lorakeet_trainer.export.targets.record import RECORD, Holdings, Planner
from lorakeet_trainer.storage.hub import hub_client
from lorakeet_trainer.storage.hub_errors import hub_errors
from lorakeet_trainer.storage.store import StoreUnavailable, file_digest, room_in

UPLOAD_SECONDS = 900.0  # A file's upload may take this long, on top of the time for its size at the slowest rate.
_SLOWEST_RATE = 100_000  # This is in bytes a second.


def _repository(target: Publication) -> str:
    return target.uri.removeprefix("hf://").strip("/")


def check(target: Publication, write: bool) -> None:
    """Raises a Failure unless the URI names a repository, and the token may write. It never writes anything."""
    if _repository(target).count("/") != 1:
        raise Failure(Reason.INVALID_SPEC, f"cannot publish to {target.uri}; write hf://<owner>/<name>")
    with hub_errors(target.uri, None, Reason.OUTPUT_NOT_WRITABLE):
        try:
            who = hub_client(target.secret_ref).whoami()
        except (errors.LocalTokenNotFoundError, ValueError):
            who = None
    if not who or who.get("auth", {}).get("accessToken", {}).get("role") == "read":
        fix = "set HF_TOKEN (in a pod: pod.envFrom or secretRef) to one"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"publishing to {target.uri} needs a token that may write; {fix}")


def holdings(target: Publication, scratch: Path, commit: str | None = None) -> Holdings:
    hub = hub_client(target.secret_ref)
    repo = _repository(target)
    with hub_errors(target.uri, None, Reason.OUTPUT_NOT_WRITABLE):
        tree = hub.list_repo_tree(repo, recursive=True, revision=commit) if hub.repo_exists(repo) else []
        files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def downloaded(name: str) -> Path:
        with room_in(scratch), hub_errors(target.uri, None, Reason.OUTPUT_NOT_WRITABLE):
            return Path(hub.hf_hub_download(repo, name, revision=commit, local_dir=scratch, force_download=True))

    def digest_of(name: str) -> str:
        large = files[name].lfs
        return large.sha256 if large else file_digest(downloaded(name))

    record = downloaded(RECORD).read_bytes() if RECORD in files else None
    return Holdings(target.uri, record, {name: file.size for name, file in files.items()}, digest_of)


def _upload(hub: HfApi, repo: str, addition: CommitOperationAdd) -> None:
    """Uploads a large file, or gives up at a deadline. Xet may send a file's last request without any time-out."""
    seconds = UPLOAD_SECONDS + addition.upload_info.size / _SLOWEST_RATE
    outcome: Future[None] = Future()

    def send() -> None:
        try:
            hub.preupload_lfs_files(repo, [addition], free_memory=True)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    # An executor's thread would keep the process from ending.
    threading.Thread(target=send, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise StoreUnavailable(f"the Hub did not take {addition.path_in_repo} for hf://{repo} in {seconds:.0f} seconds")
    outcome.result()


def publish(bundle: Bundle, target: Publication, plan: Planner, tell: Callable[[str], None], scratch: Path) -> None:
    """Replaces the repository's files in one commit, which the Hub refuses if another has come in between."""
    hub = hub_client(target.secret_ref)
    repo = _repository(target)
    with room_in(scratch), hub_errors(target.uri, None, Reason.OUTPUT_NOT_WRITABLE):
        hub.create_repo(repo, private=True, exist_ok=True)
        parent = hub.repo_info(repo).sha
    if not (update := plan(holdings(target, scratch, parent))):
        return
    with room_in(scratch), hub_errors(target.uri, None, Reason.OUTPUT_NOT_WRITABLE):
        operations: list[CommitOperationAdd | CommitOperationDelete] = [*map(CommitOperationDelete, update.remove)]
        for name in update.write:
            with bundle.fetched(name, scratch) as path:
                addition = CommitOperationAdd(name, path)
                # A large file goes up now, so that the disk holds one at a time. The others travel in the commit.
                _upload(hub, repo, addition)
                if addition.path_or_fileobj != b"":
                    addition = CommitOperationAdd(name, path.read_bytes())
            operations.append(addition)
        operations.append(CommitOperationAdd(RECORD, update.after.to_bytes()))
        try:
            hub.create_commit(repo, operations, commit_message=f"Publish {bundle.run.run_id}", parent_commit=parent)
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (409, 412):
                raise
            raise StoreUnavailable(f"{target.uri} got another commit while this job was publishing to it") from None
