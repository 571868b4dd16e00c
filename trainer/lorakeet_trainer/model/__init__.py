"""Finding, loading, placing and running the base model."""

import gc
import logging
import sys


def _import_bitsandbytes_offline() -> None:
    """On a CPU with AVX512-BF16, importing bitsandbytes asks the Hub for an inference kernel that training never uses.

    With `kernels` hidden it does without. This must come before peft, which imports bitsandbytes itself.
    """
    present = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if present:
            sys.modules["kernels"] = present


def _import_libraries() -> None:
    """Their objects live to the end, and the collector would spend a sixth of the start-up walking them."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        _import_bitsandbytes_offline()
        import peft  # noqa: F401
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


_import_libraries()
