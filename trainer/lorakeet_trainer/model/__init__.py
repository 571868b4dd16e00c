"""Finding, loading, placing and running the base model."""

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


_import_bitsandbytes_offline()
