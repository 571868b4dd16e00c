"""This module finds the variables of a URI's own Secret, which a pod gets under a prefix."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from lorakeet.uris import SecretRef

_CLOUDS = ("AWS_", "GOOGLE_", "AZURE_")
# These say where a store is, and not who asks. Each is inherited unless the Secret has its own.
_LOCATIONS = (
    "AWS_ENDPOINT",
    "AWS_(DEFAULT_)?REGION",
    "AWS_METADATA_ENDPOINT",
    "AWS_VIRTUAL_HOSTED",
    "GOOGLE_BASE_URL",
    "AZURE_(STORAGE_)?ENDPOINT",
    "AZURE_STORAGE_ACCOUNT_NAME",
)


def variables_of(secret: SecretRef | None) -> dict[str, str]:
    """Returns a Secret's variables without their prefix. Outside a pod there are none."""
    if not secret:
        return {}
    # A Secret made with `echo` or from a file ends in a line break, which no header may hold.
    found = ((name, value.strip()) for name, value in os.environ.items() if name.startswith(secret.prefix))
    return {name.removeprefix(secret.prefix): value for name, value in found}


@contextmanager
def only_credentials_of(secret: SecretRef | None) -> Iterator[None]:
    """Replaces the process's cloud credentials with the Secret's, while a store's client reads the environment.

    Passing it the values would not do: it would still add the pod's session token or workload identity to them.
    """
    if not (own := {name: value for name, value in variables_of(secret).items() if name.startswith(_CLOUDS)}):
        yield
        return
    inherited = [pattern for pattern in _LOCATIONS if not any(re.match(pattern, name) for name in own)]
    others = [name for name in os.environ if name.startswith(_CLOUDS) and not any(re.match(p, name) for p in inherited)]
    hidden = {name: os.environ.pop(name) for name in others}
    os.environ.update(own)
    try:
        yield
    finally:
        for name in own:
            del os.environ[name]
        os.environ.update(hidden)
