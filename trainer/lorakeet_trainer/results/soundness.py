"""Tells an adapter that may be shipped from one that is not finite, or was never trained."""

import re
from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from lorakeet_trainer.model.finite import is_finite
from lorakeet_trainer.storage.run_folder import ADAPTER_FILE, Result

NOT_FINITE = "has weights that are infinite or NaN"
UNTRAINED = "is still zero, so it changes nothing"
# peft starts one matrix of each pair at zero, and these are their names in a checkpoint and in an adapter's file.
_STARTS_AT_ZERO = re.compile(r"\.lora_(B|embedding_A)\b")


def flaw_of(tensors: Iterable[tuple[str, Tensor]], may_be_untrained: bool) -> str | None:
    """Returns why these weights must not be shipped, or None if they may be."""
    trained = False
    for name, tensor in tensors:
        if not is_finite(tensor):
            return NOT_FINITE
        trained = trained or bool(_STARTS_AT_ZERO.search(name) and tensor.any())
    return None if trained or may_be_untrained else UNTRAINED


def stored_flaw(result: Result, adapter: Path) -> str | None:
    """Returns the flaw of a finished run's fetched adapter. Earlier releases stored adapters without looking."""
    chosen = result.spec["evaluation"].get("keepBest", False) and result.training.best_step == 0
    with safe_open(adapter / Path(ADAPTER_FILE).name, "pt") as opened:
        return flaw_of(((name, opened.get_tensor(name)) for name in opened.offset_keys()), chosen)
