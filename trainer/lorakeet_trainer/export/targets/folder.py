"""This target is a folder, in an object store or on a file system."""

from pathlib import Path

from lorakeet.errors import Reason
from lorakeet.operating import Publication
from lorakeet_trainer.export.bundle import ADAPTER_CONFIG, MODEL_CONFIG, Bundle
from lorakeet_trainer.export.targets.record import RECORD, Published, plan_update
from lorakeet_trainer.storage.run_folder import check_output
from lorakeet_trainer.storage.store import LONG_PATIENCE, Store


def check(target: Publication, write: bool) -> None:
    """Raises a Failure if the folder cannot be written."""
    check_output(target.uri, target.secret_ref, write)


def publish(bundle: Bundle, target: Publication, scratch: Path) -> None:
    """Replaces the folder's files. It has no configuration meanwhile, so nobody loads a mixture of two runs."""
    store = Store(target.uri, Reason.OUTPUT_NOT_WRITABLE, LONG_PATIENCE, target.secret_ref)
    update = plan_update(bundle, target.uri, store.read(RECORD), {entry.path: entry.size for entry in store.list()})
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
    if update.after != update.before:
        store.write(RECORD, update.after.to_bytes())
