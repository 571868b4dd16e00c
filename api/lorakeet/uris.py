"""This module defines and parses the URIs that a job reads and writes."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AfterValidator, Field

from lorakeet.base import Name, Rule, SpecModel, digest

PVC_ROOT = PurePosixPath("/mnt/lorakeet/pvc")
CACHE_VARIABLE = "LORAKEET_MODEL_CACHE"  # It names a folder that keeps models from object stores.
CACHE_LIMIT_VARIABLE = "LORAKEET_CACHE_MAX_BYTES"
STORE_SCHEMES = ("s3", "gs", "az", "pvc")
REVISION_NEEDS_HUB = Rule(
    "!has(self.revision) || self.uri.startsWith('hf://')",
    lambda source: not source.revision or source.uri.startswith("hf://"),
    "revision needs an hf:// uri",
)
# This is the grammar of the OCI distribution specification, with a tag that may be left out.
_PART = "[a-z0-9]+(([.]|__?|-+)[a-z0-9]+)*"
IMAGE_URI = f"^oci://[A-Za-z0-9.-]+(:[0-9]{{1,5}})?(/{_PART})+(:[A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}})?$"
_HUB_PAGE = re.compile(
    r"(https?://)?(www\.)?(huggingface|hf)\.co/(datasets/)?+(?P<repo>[\w.-]+(/(?!(tree|blob|resolve)/)[\w.-]+)?)"
    r"(/viewer(/.*)?|/(tree|blob)/(?P<revision>[^/]+)(?P<path>/.*)?)?"
)
_HUB_NAME = re.compile(r"(datasets/)?\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_IMAGE_NAME = re.compile(r"(?:^|/)([\w-]+(\.[\w-]+)+(/[\w.-]+)+:\w[\w.-]*)$", re.ASCII)
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|xlsx|txt|md|gz|zst|bz2|xz|zip)$", re.IGNORECASE)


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
            raise ValueError(message + (hub_hint(value) if "hf" in schemes else ""))
        return value

    extra: dict[str, Any] = {"x-rule": {"pattern": pattern, "message": message}}
    return Field(min_length=1, max_length=4096, json_schema_extra=extra), AfterValidator(check)


_MODEL = _uri_type("hf", *STORE_SCHEMES)
_DATA = _uri_type("hf", "https", *STORE_SCHEMES)
_OUTPUT = _uri_type(*STORE_SCHEMES)
_TARGET = _uri_type("hf", "oci", *STORE_SCHEMES)
ModelUri = Annotated[str, _MODEL[0], _MODEL[1]]
DataUri = Annotated[str, _DATA[0], _DATA[1]]
OutputUri = Annotated[str, _OUTPUT[0], _OUTPUT[1]]
TargetUri = Annotated[str, _TARGET[0], _TARGET[1]]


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


def split_image(uri: str) -> tuple[str, str, str]:
    """Returns the registry, the repository and the tag of an `oci://` URI. The tag may be empty."""
    _, registry, name = split_uri(uri)
    repository, _, tag = name.partition(":")
    return registry, repository, tag


def join_uri(uri: str, *parts: str) -> str:
    """Returns the URI of a path below a folder's URI."""
    return "/".join([uri.rstrip("/"), *parts])


def split_query(uri: str) -> tuple[str, str]:
    """Returns a URI without its query and fragment, and those two with their leading `?` or `#`.

    Outside a web address both signs belong to names and globs, so there a query is only what starts as `?name=`.
    """
    web = re.match(r"\s*https?://", uri, re.IGNORECASE)
    start = re.search(r"[?#]" if web else r"\?[\w.-]+=", uri)
    return (uri[: start.start()], uri[start.start() :]) if start else (uri, "")


def without_query(text: str) -> str:
    """Returns a URI without its query and fragment: in a presigned address they are the credential.

    Given a sentence that has web addresses inside it, it does what `without_queries_in` does.
    """
    is_sentence = not split_uri(text)[0] and re.search("https?://", text)
    return without_queries_in(text) if is_sentence else split_query(text)[0]


def without_queries_in(text: str) -> str:
    """Drops the query of every web address in a text, where white space has to be taken as an address's end."""
    return re.sub(r"""(https?://[^\s?]+)\?\S*?(?=['")>,]*(\s|$))""", r"\1", text, flags=re.IGNORECASE)


def without_queries(document: Any) -> Any:
    """Returns a copy of a spec's JSON in which no URI has a query."""
    if isinstance(document, list):
        return [without_queries(item) for item in document]
    if isinstance(document, dict):
        return {key: _without_queries_under(key, value) for key, value in document.items()}
    return document


def _without_queries_under(key: str, value: Any) -> Any:
    if key == "chatTemplateArgs":  # Users choose the keys inside it, and `chat` needs their values whole.
        return value
    if key == "judge" and isinstance(value, dict) and "url" in value:
        return value | {"url": without_query(value["url"])}
    return without_query(value) if key in ("uri", "trackingUri") else without_queries(value)


def image_hint(uri: str) -> str:
    """Returns the end of a message, for a path that ends like an image's name with its tag. Or it is empty."""
    found = not split_uri(uri)[0] and _IMAGE_NAME.search(uri)
    return f"; if that is an image, write `uri: oci://{found[1]}`" if found else ""


def hub_hint(uri: str) -> str:
    """Returns the end of an error's message, for a URI that looks like a name or a page on the Hub. Or it is empty."""
    given = without_query(uri).rstrip("/")
    if page := _HUB_PAGE.fullmatch(given):
        fix = f"uri: hf://{page['repo']}{unquote(page['path'] or '')}"
        revision = f" and `revision: {unquote(page['revision'])}`" if page["revision"] not in (None, "main") else ""
        return f"; that is a page of the Hugging Face Hub, so write `{fix}`{revision}"
    if _HUB_NAME.fullmatch(given) and not _DATA_FILE.search(given):
        return f"; if {given} is a name on the Hugging Face Hub, write `uri: hf://{given}`"
    return ""
