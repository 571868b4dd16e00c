"""Azure's blob store on Azurite, and a stand-in for Cloud Storage's XML API. Each fixture is an empty folder's URI."""

import base64
import hashlib
import hmac
import itertools
import subprocess
import urllib.request
import uuid
from email.utils import formatdate
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest

from tests.support.servers import web_server

AZURE_KEY = base64.b64encode(b"the-test-account-key").decode()


def _create_container(endpoint):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{k}:{v}" for k, v in headers.items()), "/account/account/test", "restype:container"]
    signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), "\n".join(lines).encode(), "sha256"))
    headers["Authorization"] = f"SharedKey account:{signature.decode()}"
    try:
        return urllib.request.urlopen(
            urllib.request.Request(f"{endpoint}/test?restype=container", None, headers, method="PUT")
        )
    except OSError as error:
        # As it starts, Azurite may also take a connection and then reset it.
        if not isinstance(getattr(error, "reason", error), ConnectionError):
            raise


@pytest.fixture(scope="session")
def azurite_server(tmp_path_factory):
    from hack.control_plane import eventually, free_port, running
    from hack.tools import azurite

    folder, port = tmp_path_factory.mktemp("azurite"), free_port()
    command = [
        *azurite(),
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        str(port),
        "--location",
        folder,
        "--disableTelemetry",
    ]
    with running(command, folder / "log", env={"AZURITE_ACCOUNTS": f"account:{AZURE_KEY}"}, stdin=subprocess.DEVNULL):
        endpoint = f"http://127.0.0.1:{port}/account"
        eventually(lambda: _create_container(endpoint), 90, (folder / "log").read_text)
        yield endpoint


@pytest.fixture
def azure(azurite_server, monkeypatch):
    for name, value in {"ENDPOINT": azurite_server, "ACCOUNT_NAME": "account", "ACCOUNT_KEY": AZURE_KEY}.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    return f"az://test/{uuid.uuid4().hex}"


def _xml(root, inside):
    return 200, {}, f"<?xml version='1.0' encoding='UTF-8'?><{root}>{inside}</{root}>".encode()


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class CloudStorage:
    """One bucket, `test`. Listings come in small pages, to make the client follow them."""

    def __init__(self):
        self._objects, self._parts, self._generations = {}, {}, itertools.count(1)

    def respond(self, request):
        address = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(address.query, keep_blank_values=True).items()}
        bucket, _, key = unquote(address.path)[1:].partition("/")
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if request.headers.get("Authorization") != "Bearer the-test-token":
            return 403, {}, b""
        if bucket != "test":
            return 404, {}, b""
        if not key:
            return self._list(query)
        if "uploads" in query:
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{uuid.uuid4().hex}</UploadId>")
        if "partNumber" in query:
            self._parts[query["uploadId"], query["partNumber"]] = body
            return 200, {"ETag": _etag(body)}, b""
        if request.command == "POST":
            numbers = ElementTree.fromstring(body).iterfind(".//{*}PartNumber")
            self._objects[key] = b"".join(self._parts.pop((query["uploadId"], number.text)) for number in numbers)
            return _xml("CompleteMultipartUploadResult", f"<ETag>{_etag(self._objects[key])}</ETag>")
        if request.command == "PUT":
            if request.headers.get("x-goog-if-generation-match") == "0" and key in self._objects:
                return 412, {}, b""
            self._objects[key] = body
            return 200, {"ETag": _etag(body), "x-goog-generation": next(self._generations)}, b""
        if key not in self._objects:  # for a delete too, unlike S3
            return 404, {}, b""
        if request.command == "DELETE":
            del self._objects[key]
            return 204, {}, b""
        content = self._objects[key]
        headers = {"ETag": _etag(content), "Last-Modified": formatdate(0, usegmt=True)}
        if span := request.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            last = min(last, len(content) - 1)
            return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]
        return 200, headers, content

    def _list(self, query):
        after, prefix = query.get("continuation-token", ""), query.get("prefix", "")
        found = sorted(item for item in self._objects.copy().items() if item[0].startswith(prefix) and item[0] > after)
        page = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size><ETag>{_etag(content)}</ETag>"
            "<LastModified>1970-01-01T00:00:00.000Z</LastModified></Contents>"
            for key, content in found[:4]
        )
        more = f"<NextContinuationToken>{escape(found[3][0])}</NextContinuationToken>" if len(found) > 4 else ""
        return _xml("ListBucketResult", page + more)


@pytest.fixture
def gcs(monkeypatch):
    with web_server(CloudStorage().respond) as address:
        monkeypatch.setenv("GOOGLE_BASE_URL", address)
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "the-test-token")
        yield "gs://test/folder"
