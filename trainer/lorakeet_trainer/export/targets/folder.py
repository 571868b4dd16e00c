"""This target is a folder, in an object store or on a file system."""

import uuid
from collections.abc import Callable
from pathlib import Path

from lorakeet.base import digest
from lorakeet.errors import Reason
from lorakeet.output import Publication
from lorakeet_trainer.export.bundle import CONFIGS, Bundle
from lorakeet_trainer.export.targets.record import RECORD, Holdings, Planner, Published, Update, version_differs
from lorakeet_trainer.storage.lock import LOCK, Lock, LockLost, locked
from lorakeet_trainer.storage.run_folder import check_output, stored_digest
from lorakeet_trainer.storage.store import LONG_PATIENCE, Store


def check(target: Publication, write: bool) -> str | None:
    """Raises a Failure if the folder cannot be written. Returns a warning if it cannot keep two jobs apart."""
    if not check_output(target.uri, target.secret_ref, write):
        return None
    cause = f"the store of {target.uri} ignores conditional writes (If-None-Match)"
    return f"{cause}, so two jobs that begin to publish there at once could mix their files; give each its own target"


def _store(target: Publication) -> Store:
    return Store(target.uri, Reason.OUTPUT_NOT_WRITABLE, LONG_PATIENCE, target.secret_ref)


def holdings(target: Publication, scratch: Path) -> Holdings:
    store = _store(target)
    sizes = {entry.path: entry.size for entry in store.list()}
    return Holdings(target.uri, store.read(RECORD), sizes, lambda name: stored_digest(store, name))


def publish(bundle: Bundle, target: Publication, plan: Planner, tell: Callable[[str], None], scratch: Path) -> None:
    """Brings the folder up to date, once no other job is writing to it."""
    store = _store(target)
    if target.versioned and (held := holdings(target, scratch)).record.run_id:
        _check_version(bundle, held)
        return
    touched: list[str] = []
    foreign: set[str] = set()
    work = digest(Published(run_id=bundle.run.run_id, files=bundle.files).dump())
    try:
        with locked(target.uri, target.secret_ref, work, tell) as lock:
            held = holdings(target, scratch)
            if target.versioned and held.is_loadable:
                # An attempt was killed before its very last write, and a server may have loaded the version since.
                _check_version(bundle, held)
                own = {name: file for name, file in bundle.files.items() if held.has(name, file)}
                store.write(RECORD, Published(run_id=bundle.run.run_id, files=own).to_bytes())
            elif update := plan(held):
                foreign = held.sizes.keys() - {*update.after.files, *update.remove}
                _replace(bundle, store, update, lock, touched, scratch)
    except LockLost:
        if touched:
            _undo_late_change(target, touched[-1], foreign, tell, scratch)
        raise


def _check_version(bundle: Bundle, held: Holdings) -> None:
    if differing := [name for name, file in bundle.served_files.items() if not held.has(name, file)]:
        raise version_differs(held.uri, f" ({', '.join(differing[:8])})")


def _replace(bundle: Bundle, store: Store, update: Update, lock: Lock, touched: list[str], scratch: Path) -> None:
    """Replaces the folder's files. It has no configuration meanwhile, so nobody loads a mixture of two runs."""

    def change(name: str, content: bytes | Path | None) -> None:
        lock.ensure_held()
        touched.append(name)
        if content is None:
            store.delete(name)
        else:
            store.write(name, content)

    if update.write:
        unsettled = update.write + update.remove
        settled = {name: file for name, file in update.before.files.items() if name not in unsettled}
        change(RECORD, Published(files=settled, unsettled=unsettled).to_bytes())
        # The folder may have held another format, whose configuration must go early too.
        for name in [bundle.config, *sorted(update.remove, key=lambda name: name not in CONFIGS)]:
            change(name, None)
        for name in update.write:
            with bundle.fetched(name, scratch) as path:
                change(name, path)
    change(RECORD, update.after.to_bytes())
    lock.ensure_held()


def _undo_late_change(
    target: Publication, name: str, foreign: set[str], tell: Callable[[str], None], scratch: Path
) -> None:
    """Deals with this job's last change, which may have been so slow that it has landed among another job's files.

    A mixture loses its configuration. If the other job's record is gone, all that it may have written is unsettled.
    """
    store = _store(target)
    with locked(target.uri, target.secret_ref, uuid.uuid4().hex, tell):
        held = holdings(target, scratch)
        record = held.record
        is_as_recorded = held.is_own(name, thorough=True) if name in record.files else name not in held.sizes
        configs = []
        doubtful = []
        if name == RECORD:
            present = {other for other in held.sizes.keys() - foreign if not other.startswith((RECORD, LOCK))}
            doubtful = [other for other in sorted(present) if not held.is_own(other, thorough=True)]
        elif not is_as_recorded:
            configs = [config for config in CONFIGS if config in record.files or config == name]
            doubtful = [*configs, name]
        if doubtful:
            unsettled = list(dict.fromkeys([*record.unsettled, *doubtful]))
            settled = {other: file for other, file in record.files.items() if other not in unsettled}
            store.write(RECORD, Published(files=settled, unsettled=unsettled).to_bytes())
        for config in configs:
            store.delete(config)
