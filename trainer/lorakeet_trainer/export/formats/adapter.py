"""The `adapter` format is the PEFT adapter that training has written."""

from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet_trainer.export.bundle import ADAPTER_CONFIG, RUN_AGAIN, Bundle
from lorakeet_trainer.storage.run_folder import ADAPTER_FILE, File, Result, RunFolder


def adapter_bundle(run: RunFolder, result: Result, adapter: Path) -> Bundle:
    """Returns the files in the fetched `adapter` folder as they are now, since people edit the model card."""
    files = {path.name: File.of(path) for path in sorted(adapter.iterdir()) if path.is_file()}
    if files[Path(ADAPTER_FILE).name].sha256 != result.adapter_sha256:
        problem = f"the adapter under {run.store.uri} is damaged"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; delete it and {RUN_AGAIN}")
    return Bundle(run, "adapter", files, ADAPTER_CONFIG)
