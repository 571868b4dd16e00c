"""What happens when a fast path that should have worked does not."""

import os
from collections.abc import Callable

Notify = Callable[[str, str], None]
NO_FALLBACK_VARIABLE = "LORAKEET_NO_FALLBACK"


def fall_back(notify: Notify, reason: str, consequence: str, error: Exception) -> None:
    """Warns that the work goes on in a lesser way, or raises `error` where fallbacks are forbidden, as in tests."""
    if os.environ.get(NO_FALLBACK_VARIABLE):
        raise error
    cause = str(error).strip().partition("\n")[0]
    notify(reason, f"{consequence}: {cause}")
