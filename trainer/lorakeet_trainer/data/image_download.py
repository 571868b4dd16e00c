"""This module downloads one image from the web. It sends no credentials, and no error shows an address's query."""

import re
import time
import urllib.error
import urllib.request
from http.client import HTTPException, IncompleteRead, InvalidURL
from urllib.parse import quote

from lorakeet.uris import split_query
from lorakeet_trainer.data.decoding import MAX_BYTES, TOO_MANY_BYTES
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.storage.store import StoreUnavailable

SILENCE_SECONDS = 20.0
TOTAL_SECONDS = 120.0


class Refused(Exception):
    """The server has answered that it will not give the file, and would do so again."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the server answered {status}")
        self.status = status


def _opener() -> urllib.request.OpenerDirector:
    """Returns a client that a redirect can lead only to another web address."""
    request = urllib.request
    opener = request.OpenerDirector()
    opener.addheaders = [("User-Agent", "lorakeet")]
    for handler in (
        *(request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler(), request.UnknownHandler()),
        *(request.HTTPRedirectHandler(), request.HTTPDefaultErrorHandler(), request.HTTPErrorProcessor()),
    ):
        opener.add_handler(handler)
    return opener


def download_image(url: str) -> bytes:
    """Returns the file at an address. What a later try may mend raises StoreUnavailable, so that no row is skipped."""
    if re.match(r"\w+://[^/?#]*@", url):
        raise BadRow("the address has a login in it, and none is sent; use a public or a presigned address")
    shown = split_query(url)[0][:300]
    fix = "if it stays so, leave the row out"
    try:
        return _body(quote(url, safe="%/:?#[]@!$&'()*+,;="))
    except urllib.error.HTTPError as error:
        error.close()
        if error.code >= 500 or error.code in (408, 429):
            raise StoreUnavailable(f"{shown} answered {error.code}; {fix}") from None
        raise Refused(error.code) from None
    except (InvalidURL, ValueError):
        raise BadRow("this is not a valid web address; correct it") from None
    except (OSError, HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, str):
            raise BadRow("this does not lead to an http or https address with a host; correct it") from None
        # The text of an error in the protocol can quote the request.
        said = cause if isinstance(cause, OSError) else type(cause).__name__
        raise StoreUnavailable(f"cannot download {shown}: {said}; {fix}") from None


def _body(url: str) -> bytes:
    deadline = time.monotonic() + TOTAL_SECONDS
    body = bytearray()
    with _opener().open(url, timeout=SILENCE_SECONDS) as response:
        while len(body) + (response.length or 0) <= MAX_BYTES:
            if not (chunk := response.read1(1 << 20)):
                if response.length:
                    raise IncompleteRead(b"")
                return bytes(body)
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {TOTAL_SECONDS:.0f} seconds")
            body += chunk
    raise BadRow(TOO_MANY_BYTES)
