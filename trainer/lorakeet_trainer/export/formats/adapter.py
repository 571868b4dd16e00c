"""The `adapter` format is the PEFT adapter that training has written."""

from pathlib import Path

from lorakeet_trainer.export.bundle import ADAPTER_CONFIG, Bundle
from lorakeet_trainer.storage.run_folder import File, RunFolder
from lorakeet_trainer.storage.source import NAMED_TEMPLATES

# These are its files, apart from the tokenizer's and the model card.
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "generation_config.json")


def adapter_bundle(run: RunFolder, adapter: Path) -> Bundle:
    """Returns the files in the fetched `adapter` folder as they are now, since people edit the model card."""
    paths = sorted([*adapter.iterdir(), *adapter.glob(f"{NAMED_TEMPLATES}/*")])
    files = {path.relative_to(adapter).as_posix(): File.of(path) for path in paths if path.is_file()}
    return Bundle(run, "adapter", files, ADAPTER_CONFIG)
