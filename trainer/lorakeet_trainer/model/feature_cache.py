"""Keeps what a frozen vision tower has made of each image, on a disk that a node's ranks share."""

import logging
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch

log = logging.getLogger(__name__)


class FeatureCache:
    """Takes the images that come first, until it is full. Every epoch has another order, so none is worth more."""

    def __init__(self, folder: Path, budget: float) -> None:
        """This rank may write `budget` bytes, and never more than half of what the disk has free."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._room = min(budget, shutil.disk_usage(folder).free / 2)

    def __contains__(self, key: str) -> bool:
        return (self._folder / key).exists()

    def read(self, key: str) -> Any:
        """Returns the tensors that were written under this key, in host memory."""
        return torch.load(self._folder / key, "cpu", weights_only=True)

    def write(self, key: str, tensors: Any) -> None:
        if self._room <= 0:
            return
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        try:
            with draft.open("wb") as file:
                torch.save(tensors, file)
            self._room -= draft.stat().st_size
            draft.replace(self._folder / key)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as either.
            log.warning("cannot keep more images' features, so the others are encoded each time: %s", error)
            self._room = 0
            draft.unlink(missing_ok=True)
