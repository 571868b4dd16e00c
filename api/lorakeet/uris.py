"""This module defines and parses the URIs that a job reads and writes."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from lorakeet.base import Name, Rule, SpecModel, digest

PVC_ROOT = PurePosixPath("/mnt/lorakeet/pvc")
CACHE_VARIABLE = "LORAKEET_MODEL_CACHE"  # It names a folder that keeps models from object stores.
STORE_SCHEMES = ("s3", "gs", "az", "pvc")
REVISION_NEEDS_HUB = Rule(
    "!has(self.revision) || self.uri.startsWith('hf://')",
    lambda source: not source.revision or source.uri.startswith("hf://"),
    "revision needs an hf:// uri",
)


def _uri_type(*schemes: str) -> tuple[Any, ...]:
    """Returns the annotations for a field that takes a path, or a URI with one of these schemes."""
    # No "@" may come before the first slash, so a URI holds no password. A path has no colon in its first part.
    pattern = rf"^(({'|'.join(schemes)})://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$"
    message = (
        f"must be a path or start with {', '.join(s + '://' for s in schemes)}, in lower case; "
        "credentials belong in environment variables"
    )

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(message)
        return value

    extra: dict[str, Any] = {"x-rule": {"pattern": pattern, "message": message}}
    return Field(min_length=1, max_length=4096, json_schema_extra=extra), AfterValidator(check)


_MODEL = _uri_type("hf", *STORE_SCHEMES)
_DATA = _uri_type("hf", "https", *STORE_SCHEMES)
_OUTPUT = _uri_type(*STORE_SCHEMES)
ModelUri = Annotated[str, _MODEL[0], _MODEL[1]]
DataUri = Annotated[str, _DATA[0], _DATA[1]]
OutputUri = Annotated[str, _OUTPUT[0], _OUTPUT[1]]


class SecretRef(SpecModel):
    name: Name
    """A Secret in the job's namespace."""

    @property
    def prefix(self) -> str:
        """Returns the prefix of the Secret's keys in a pod's environment, which keeps libraries from finding them."""
        return f"LORAKEET_SECRET_{digest(self.name)[:8].upper()}_"


def split_uri(uri: str) -> tuple[str, str, str]:
    """Returns a URI's scheme, its bucket or claim, and its path.

    The first two are empty for a plain path. Nothing is percent-decoded.
    """
    match = re.fullmatch(r"([a-z0-9]+)://([^/]+)/?(.*)", uri)
    return (match[1], match[2], match[3]) if match else ("", "", uri)


def join_uri(uri: str, *parts: str) -> str:
    """Returns the URI of a path below a folder's URI."""
    return "/".join([uri.rstrip("/"), *parts])


def without_query(text: str) -> str:
    """Drops the query of every web address in the text: in a presigned address it is the credential."""
    return re.sub(r"(https?://[^\s?]+)\?[^\s'\"]*", r"\1", text)
