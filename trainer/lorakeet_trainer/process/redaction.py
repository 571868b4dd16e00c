"""Keeps credentials out of logs, reports and stored files."""

import logging
import os
import re

from lorakeet.uris import without_query

_SECRET_NAME = re.compile(r"(^|_)(SECRET|PASSWORD|TOKEN|KEY|KEY_ID|CONNECTION_STRING)$")
_SHORTEST_SECRET = 8  # A shorter value, such as "true", would blank out ordinary words.


def redact(text: str) -> str:
    """Removes credentials. Every outgoing text passes through here, as libraries quote requests in their errors."""
    for name, value in os.environ.items():
        if len(value.strip()) >= _SHORTEST_SECRET and _SECRET_NAME.search(name.upper()):
            text = text.replace(value.strip(), f"<{name}>")
    return re.sub(r"(https?://)[^/\s@]+@", r"\1", without_query(text))


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


def printable(text: str) -> str:
    """Shows control characters instead of letting a terminal obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
