"""This target is a folder, in an object store or on a file system."""

from pathlib import Path

from lorakeet.errors import Reason
from lorakeet.output import Publication
from lorakeet_trainer.export.bundle import ADAPTER_CONFIG, MODEL_CONFIG, Bundle
from lorakeet_trainer.export.targets.record import RECORD, Holdings, Published, Update
from lorakeet_trainer.storage.run_folder import check_output, stored_digest
from lorakeet_trainer.storage.store import LONG_PATIENCE, Store


def check(target: Publication, write: bool) -> None:
    """Raises a Failure if the folder cannot be written."""
    check_output(target.uri, target.secret_ref, write)


def _store(target: Publication) -> Store:
    return Store(target.uri, Reason.OUTPUT_NOT_WRITABLE, LONG_PATIENCE, target.secret_ref)


def holdings(target: Publication, scratch: Path) -> Holdings:
    store = _store(target)
    sizes = {entry.path: entry.size for entry in store.list()}
    return Holdings(target.uri, store.read(RECORD), sizes, lambda name: stored_digest(store, name))


def publish(bundle: Bundle, target: Publication, update: Update, scratch: Path) -> None:
    """Replaces the folder's files. It has no configuration meanwhile, so nobody loads a mixture of two runs."""
    store = _store(target)
    if update.write:
        unsettled = update.write + update.remove
        settled = {name: file for name, file in update.before.files.items() if name not in unsettled}
        store.write(RECORD, Published(files=settled, unsettled=unsettled).to_bytes())
        # The folder may have held another format, whose configuration must go early too.
        configs_first = sorted(update.remove, key=lambda name: name not in (ADAPTER_CONFIG, MODEL_CONFIG))
        for name in [bundle.config, *configs_first]:
            store.delete(name)
        for name in update.write:
            with bundle.fetched(name, scratch) as path:
                store.write(name, path)
    store.write(RECORD, update.after.to_bytes())
