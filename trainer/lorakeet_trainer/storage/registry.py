"""This module pushes to a repository of an OCI registry, with the `oras` client.

Of a server's answer, only its status and its error codes are ever shown, because it can quote the request.
"""

import json
import logging
import re
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import oras.auth
import oras.container
import oras.defaults
import oras.provider
import oras.utils
import requests
from requests.adapters import HTTPAdapter

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet.uris import SecretRef, split_image
from lorakeet_trainer.storage.registry_login import AUTHORITY_KEY, api_host, login_for, tls_context
from lorakeet_trainer.storage.store import stream_digest
from lorakeet_trainer.storage.store_errors import Misconfigured, StoreUnavailable

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 15
T = TypeVar("T")


def canonical(document: Json) -> bytes:
    """Returns the one spelling of a document, whose digest is the document's name."""
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def digest_of(chunks: Iterable[bytes]) -> str:
    return f"sha256:{stream_digest(chunks)}"


@dataclass(frozen=True)
class Blob:
    """A blob is read anew for each request that sends it. Its length keeps the request from being chunked."""

    size: int
    chunks: Callable[[], Iterable[bytes]]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.chunks())


@dataclass(frozen=True)
class Tagged:
    """This is the manifest that a tag names."""

    digest: str
    annotations: dict[str, str]


class _Transport(HTTPAdapter):
    """This gives every request a time-out and the job's authorities, also the one with which `oras` gets a token."""

    def __init__(self, context: ssl.SSLContext, seconds: float) -> None:
        super().__init__()
        self._context = context
        self._seconds = seconds

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, pool | {"ssl_context": self._context}

    def send(self, request: Any, *arguments: Any, **options: Any) -> requests.Response:
        options["timeout"] = self._seconds
        response = super().send(request, *arguments, **options)
        if response.status_code >= 500 or response.status_code in (408, 429):
            raise requests.HTTPError(response=response)
        return response


class Repository(oras.provider.Registry):
    """A repository is the one that an `oci://` URI names. A request is retried until `patience` has passed."""

    def __init__(self, uri: str, patience: timedelta, secret: SecretRef | None, plain_http: bool) -> None:
        super().__init__(insecure=plain_http)
        registry, name, _ = split_image(uri)
        self._uri = uri
        self._host = api_host(registry)
        self._name = name
        self._patience = patience.total_seconds()
        self._login = login_for(registry, name, secret)
        self._authorization: dict[str, str] = {}
        self._has_credentials = False
        self.session.auth = lambda request: request  # Otherwise a .netrc file would replace the credentials.
        transport = _Transport(tls_context(secret), self._patience)
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, transport)

    def check_push(self) -> None:
        """Raises a Failure unless the registry lets an upload begin. It then asks to cancel the upload."""
        location = self._patiently(self._begin_upload)
        with suppress(requests.RequestException):  # Not every registry cancels, and each expires what is left.
            self.do_request(location, "DELETE")

    def tagged(self, tag: str) -> Tagged | None:
        """Returns the manifest that a tag names, if there is such a tag."""
        url = f"{self.prefix}://{self._image(tag).manifest_url()}"
        accepted = {"Accept": ", ".join(oras.defaults.default_manifest_accepted_media_types)}
        response = self._patiently(lambda: self.do_request(url, headers=accepted))
        if response.status_code == 404:
            return None
        self._expect(200, response, f"to show the tag {tag}")
        annotations = {}
        with suppress(ValueError, AttributeError, TypeError):
            annotations = dict(response.json().get("annotations") or {})
        return Tagged(digest_of([response.content]), annotations)

    def push_blob(self, digest: str, blob: Blob) -> None:
        """Streams a blob in one request, which every registry takes, unless it is there already."""

        def push() -> None:
            if not self.blob_exists({"digest": digest}, self._image()):
                url = oras.utils.append_url_params(self._begin_upload(), {"digest": digest})
                response = self.do_request(url, "PUT", blob, {"Content-Type": "application/octet-stream"})
                if response.status_code in (404, 416):  # The registry has lost the upload, as in a restart.
                    raise requests.HTTPError(response=response)
                self._expect(201, response, f"a layer of {blob.size:,} bytes")

        self._patiently(push)

    def push_manifest(self, tag: str, manifest: Json) -> None:
        """Moves a tag, in one step, to a manifest whose blobs are all there."""
        response = self._patiently(lambda: self.upload_manifest(manifest, self._image(tag)))
        self._expect(201, response, f"to move the tag {tag}")

    def do_request(
        self, url: str, method: str = "GET", data: Any = None, headers: Json | None = None, json: Json | None = None
    ) -> requests.Response:
        """Sends a request, and logs in if asked to. The library's own method never renews a token that has expired."""
        # An upload may go on at another server, for which the credentials are not meant.
        is_own = _origin(url) == _origin(f"{self.prefix}://{self._host}")

        def send() -> requests.Response:
            all_headers = (headers or {}) | (self._authorization if is_own else {})
            return self.session.request(method, url, data=canonical(json) if json else data, headers=all_headers)

        response = send()
        return send() if is_own and response.status_code in (401, 403) and self._log_in(response) else response

    def _log_in(self, refusal: requests.Response) -> bool:
        """Answers the registry's challenge, and returns whether there is anything new to send."""
        challenge = refusal.headers.get("WWW-Authenticate", "")
        scheme = challenge.partition(" ")[0].lower()
        wants_token = scheme == "bearer"
        if wants_token and not re.search(f'realm="(https|{self.prefix})://', challenge):
            problem = f"the registry of {self._uri} names no token server that has TLS"
            raise Misconfigured(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; correct the realm in its configuration")
        # Some registries hide a repository that is yet to be made from a token that may only pull.
        refusal.headers["WWW-Authenticate"] = challenge.replace(':pull"', ':pull,push"')
        login = self._login
        backend = oras.auth.get_auth_backend("token" if wants_token else "basic", self.session)
        if login.user:
            backend.set_basic_auth(login.user, login.password)
        elif login.helper:
            path, server = login.helper
            image = self._image()
            image.registry = server
            backend.load_configs(image, [str(path)])
        self._has_credentials = hasattr(backend, "_basic_auth")
        if not (wants_token or (scheme == "basic" and self._has_credentials)):
            return False
        self._authorization, found = backend.authenticate_request(refusal, {})
        return found

    def _image(self, tag: str = "") -> Any:
        # The library's parser would take a host with no dot in it for a part of the repository's name.
        image = oras.container.Container("image", self._host)
        image.repository = self._name
        image.tag = tag
        return image

    def _begin_upload(self) -> str:
        """Returns the address to which a blob may be sent."""
        url = f"{self.prefix}://{self._image().upload_blob_url()}"
        response = self.do_request(url, "POST")
        self._expect(202, response, "to begin an upload")
        return urljoin(response.url, response.headers.get("Location", ""))

    def _expect(self, status: int, response: requests.Response, what: str) -> None:
        if response.status_code == status:
            return
        answer = f"the registry of {self._uri} refuses {what} ({_in_short(response)})"
        login = self._login
        if response.status_code in (401, 403):
            if login.user or self._has_credentials:
                fix = f"check that the credentials in {login.source} may push there, and the repository's quota"
            else:
                fix = f"{login.source} has no credentials for it; name a Secret of type kubernetes.io/dockerconfigjson "
                fix += "in secretRef, or outside a cluster run `docker login`"
            raise Failure(Reason.ACCESS_DENIED, f"{answer}; {fix}")
        fixes = {
            404: "check the name, and create the repository if the registry does not make one on a push",
            405: "the registry is read-only or a mirror, so publish to another",
            413: "raise the limit on a request's size, in the registry and in any proxy before it",
        }
        fix = fixes.get(response.status_code, "check the name, and the registry's rules for tags and uploads")
        if response.status_code == 400 and "HTTPS" in response.text:
            fix = "it expects TLS, so remove plainHttp"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{answer}; {fix}")

    def _patiently(self, request: Callable[[], T]) -> T:
        """Repeats requests through an outage."""
        patience = self._patience
        pause = 0.25
        while True:
            began = time.monotonic()
            try:
                return request()
            except requests.RequestException as error:
                self._refuse_wrong_tls(error)
                # An upload may go well for longer than the whole patience before it is cut.
                patience -= min(time.monotonic() - began, self._patience / 3) + pause
                cause = type(error).__name__ if error.response is None else _in_short(error.response)
                if patience < 0:
                    problem = f"cannot reach the registry of {self._uri} ({cause})"
                    raise StoreUnavailable(f"{problem}; check its name, and that it is up") from None
                log.info("the registry of %s is unavailable (%s), and is tried again", self._uri, cause)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _refuse_wrong_tls(self, error: Exception) -> None:
        if found := re.search(r"certificate verify failed: ([^(]+)", str(error)):
            problem = f"the certificate of the registry of {self._uri} is not trusted ({found[1].strip()})"
            fix = f"put its authority under {AUTHORITY_KEY} in the Secret of secretRef, or name it in SSL_CERT_FILE"
            if re.search("mismatch|expired|not yet valid", found[1]):
                fix = "check the registry's name, the certificate and the clock"
            raise Misconfigured(Reason.ACCESS_DENIED, f"{problem}; {fix}") from None
        if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|record layer failure", str(error)):
            problem = f"the registry of {self._uri} does not speak TLS"
            fix = "if that is intended, set `plainHttp: true` on that entry of output.publish"
            raise Misconfigured(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; {fix}") from None


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _in_short(response: requests.Response) -> str:
    codes = []
    with suppress(ValueError, LookupError, TypeError):
        codes = [error["code"] for error in response.json()["errors"] if re.fullmatch("[A-Z_]{1,40}", error["code"])]
    return " ".join([f"HTTP {response.status_code}", *codes[:3]])
