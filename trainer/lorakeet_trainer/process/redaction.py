"""Keeps credentials out of logs, reports and stored files."""

import logging
import os
import re
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from lorakeet.job import Spec
from lorakeet.uris import split_query, without_queries_in

_SECRET_NAME = re.compile(r"(^|_)(SECRET|PASSWORD|TOKEN|KEY|KEY_ID|CONNECTION_STRING|\.DOCKERCONFIGJSON)$")
_SHORTEST_SECRET = 8  # A shorter value, such as "true", would blank out ordinary words.
_SHORTEST_SIGNATURE = 16  # A query's shorter values are dates, formats and the like.
# A library may quote a path without its host, from an address that a redirect gave it.
_SIGNING_PARAMETER = re.compile(r"([?&;][\w-]*(sig|signature|token|credential|key)=)[^&\s]+", re.IGNORECASE)
_concealed: dict[str, str] = {}


def conceal_query(uri: str) -> None:
    """Has `redact` remove this URI's query and fragment from now on, also where a library quotes or re-encodes a part.

    No pattern can do that, since a text does not show where an address with a space or a quote in it ends.
    """
    query = split_query(uri)[1]
    values = [pair.split("=", 1)[-1] for pair in re.split("[&#]", query[1:])]
    replacements = {value: "<hidden>" for value in values if len(value) >= _SHORTEST_SIGNATURE}
    if len(query) >= _SHORTEST_SECRET:
        replacements[query] = ""
    for secret, replacement in replacements.items():
        for text in (secret, secret.replace(" ", "%20"), unquote(secret), unquote_plus(secret)):
            forms = (text, repr(text)[1:-1], quote(text), quote(text, safe=""), quote_plus(text))
            _concealed.update(dict.fromkeys(forms, replacement))


def conceal_queries(spec: Spec) -> None:
    """Conceals the query of each of a job's URIs. A process calls this as soon as it has the job."""
    server = spec.tracking.mlflow.tracking_uri if spec.tracking.mlflow else None
    targets = [spec.output.uri, *(target.uri for target in spec.output.publish)]
    judges = [judge.url for judge in spec.judges]
    for uri in (*spec.input_uris(), *targets, *judges, server or os.environ.get("MLFLOW_TRACKING_URI", "")):
        conceal_query(uri)


def redact(text: str) -> str:
    """Removes credentials. Every outgoing text passes through here, as libraries quote requests in their errors."""
    for secret in sorted(_concealed, key=len, reverse=True):
        text = text.replace(secret, _concealed[secret])
    for name, value in os.environ.items():
        if len(value.strip()) >= _SHORTEST_SECRET and _SECRET_NAME.search(name.upper()):
            text = text.replace(value.strip(), f"<{name}>")
    text = _SIGNING_PARAMETER.sub(r"\1<hidden>", without_queries_in(text))
    return re.sub(r"://[^/\s]+@", "://", text)


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


def printable(text: str) -> str:
    """Shows control characters instead of letting a terminal obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
