"""Each way in which a store can refuse is named with its fix, and no setting makes the client panic."""

import base64
import os
import resource
import subprocess
from contextlib import contextmanager
from datetime import timedelta

import pytest

from lorakeet import Failure, Reason
from lorakeet_trainer.storage.clients import _retries
from lorakeet_trainer.storage.store import Store, StoreFull, StoreUnavailable, part_bytes
from lorakeet_trainer.storage.store_errors import Misconfigured
from tests.support.servers import forward, web_server

ENDPOINTS = {"s3": "AWS_ENDPOINT_URL", "azure": "AZURE_STORAGE_ENDPOINT", "gcs": "GOOGLE_BASE_URL"}
IMPATIENT = _retries(timedelta())


def store(uri):
    return Store(uri, Reason.OUTPUT_NOT_WRITABLE, timedelta(milliseconds=50))


def error_of(uri, kind=Failure, call=lambda store: store.write("file", b"1")):
    with pytest.raises((Failure, StoreUnavailable)) as caught:
        call(store(uri))
    assert caught.type is kind, caught.value
    assert "hush" not in str(caught.value)
    return str(caught.value)


def works(uri):
    store(uri).write("file", b"content")
    return store(uri).read("file") == b"content"


@pytest.mark.parametrize(
    ("cloud", "name", "value", "cause"),
    [
        ("s3", "AWS_ACCESS_KEY_ID", "hush", "does not know the key id; correct AWS_ACCESS_KEY_ID"),
        ("s3", "AWS_SECRET_ACCESS_KEY", "hush", "secret key is wrong; correct AWS_SECRET_ACCESS_KEY"),
        ("s3", "AWS_SESSION_TOKEN", "hush", "AWS_SESSION_TOKEN"),
        ("azure", "AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"hush").decode(), "correct AZURE_STORAGE_ACCOUNT_KEY"),
    ],
)
def test_wrong_credentials_are_named_by_every_call(cloud, name, value, cause, request, monkeypatch):
    uri = request.getfixturevalue(cloud)
    monkeypatch.setenv(name, value)
    for call in (Store.exists, Store.read, Store.list, Store.delete, lambda store, path: store.create(path, b"")):
        assert cause in error_of(uri, call=lambda store, call=call: call(store, "file"))


def test_a_skewed_clock_is_named(s3, s3_server, monkeypatch):
    with web_server(lambda request: forward(request, s3_server, {"x-amz-date": "20200101T000000Z"})) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        assert "synchronize them with NTP" in error_of(s3)


@contextmanager
def answering(monkeypatch, cloud, status, body):
    """Yields the URI of a store that gives one answer to every request."""

    def respond(request):
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        return status, {}, body.encode()

    with web_server(respond) as address:
        monkeypatch.setenv(ENDPOINTS[cloud], address)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_BEARER_TOKEN"):
            monkeypatch.setenv(name, "hush")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
        monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", "sig=hush")
        yield {"s3": "s3", "azure": "az", "gcs": "gs"}[cloud] + "://test/folder"


@pytest.mark.parametrize(
    ("cloud", "status", "code", "words", "kind", "cause"),
    [
        ("s3", 301, "PermanentRedirect", "", Failure, "in another region; set AWS_REGION"),
        ("s3", 400, "AuthorizationHeaderMalformed", "the region 'a' is wrong; expecting 'eu-1'", Failure, "N to eu-1 "),
        ("s3", 400, "ExpiredToken", "", Failure, "has expired; renew AWS_SESSION_TOKEN"),
        ("s3", 400, "InvalidToken", "", Failure, "wrong or has expired; renew AWS_SESSION_TOKEN"),
        ("s3", 403, "AccessDenied", "<Key>QuotaExceeded</Key>", Failure, "grant it to these credentials"),
        ("s3", 400, "XMinioAdminBucketQuotaExceeded", "", StoreFull, "is full"),
        ("s3", 403, "QuotaExceeded", "", StoreFull, "raise its quota"),
        ("s3", 507, "XMinioStorageFull", "", StoreFull, "is full"),
        ("s3", 429, "QuotaExceeded", "", StoreUnavailable, "answers 429"),
        ("s3", 400, "Throttling", "AssumeRoleWithWebIdentity", StoreUnavailable, "answers 400 Throttling"),
        ("s3", 503, "ServiceUnavailable", "InvalidRegion", StoreUnavailable, "answers 503"),
        ("azure", 429, "temporarily_unavailable", "AADSTS90055", StoreUnavailable, "answers 429"),
        ("s3", 500, "InternalError", "", StoreUnavailable, "answers 500 InternalError"),
        ("s3", 501, "NotImplemented", "", Misconfigured, "conditional writes"),
        ("s3", 400, "InvalidRequest", "", Failure, "400 InvalidRequest"),
        ("gcs", 401, "AuthenticationRequired", "", Failure, "renew GOOGLE_BEARER_TOKEN"),
        ("azure", 403, "AuthenticationFailed", "Request date header too old", Failure, "clocks"),
        ("azure", 403, "AuthenticationFailed", "not valid in the specified time frame", Failure, "has expired"),
        ("azure", 403, "AuthenticationFailed", "failed to authenticate the request", Failure, "AZURE_STORAGE_SAS_KEY"),
    ],
)
def test_answers_that_only_other_servers_give(cloud, status, code, words, kind, cause, monkeypatch):
    body = f"<Error><Code>{code}</Code><Message>{words}</Message><Token-0>hush</Token-0></Error>"
    with answering(monkeypatch, cloud, status, body) as uri:
        assert cause in error_of(uri, kind)
        assert cause in error_of(uri, kind, Store.list)


def test_a_write_that_gets_a_bare_500_may_have_met_a_full_store(monkeypatch):
    with answering(monkeypatch, "s3", 500, "<Error><Code>InternalError</Code></Error>") as uri:
        assert "full or over their quota" in error_of(uri, StoreUnavailable)
        assert "quota" not in error_of(uri, StoreUnavailable, Store.list)


def test_a_role_that_does_not_trust_the_pod_is_named(tmp_path, monkeypatch, certificates):
    (tmp_path / "token").write_text("hush")
    refusal = b"<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>"
    with web_server(lambda _: (400, {}, refusal), certificates / "good") as address:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates / "ca.crt"))
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/trainer")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS"):
            monkeypatch.setenv(name, address)
        assert "trust the pod's service account" in error_of("s3://test/folder")


def test_a_volume_with_no_room_is_full_and_keeps_no_part_of_the_file(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for write in (Store.write, Store.create):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            with pytest.raises(StoreFull, match=r"is full .*; free some space"):
                write(store(str(tmp_path)), "file", bytes(2 << 20))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A private CA in `ca.crt`, and a folder for each kind of server's certificate."""
    folder = tmp_path_factory.mktemp("certificates")

    def issue(key, certificate, *options):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={key.replace('/', '-')}", "-keyout", key, "-out", certificate, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("ca.key", "ca.crt")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
    kinds = [("good", "IP:127.0.0.1", signed), ("misnamed", "DNS:other", signed), ("own", "IP:127.0.0.1", [])]
    for name, host, options in kinds:
        (folder / name).mkdir()
        issue(f"{name}/tls.key", f"{name}/tls.crt", "-addext", f"subjectAltName={host}", *options)
    return folder


@pytest.mark.parametrize(
    ("cloud", "variable"),
    [("s3", "AWS_CA_BUNDLE"), ("s3", "SSL_CERT_FILE"), ("azure", "SSL_CERT_FILE"), ("gcs", "SSL_CERT_FILE")],
)
def test_a_private_ca_is_asked_for_and_then_trusted_with_no_scheme(cloud, variable, certificates, request, monkeypatch):
    uri = request.getfixturevalue(cloud)
    plain = os.environ[ENDPOINTS[cloud]]
    with web_server(lambda request: forward(request, plain), certificates / "good") as address:
        path = "/account" if cloud == "azure" else ""
        monkeypatch.setenv(ENDPOINTS[cloud], address.removeprefix("https://") + path)
        assert f"not trusted; set {'AWS_CA_BUNDLE' if cloud == 's3' else variable} to" in error_of(uri, Misconfigured)
        monkeypatch.setenv(variable, f"{certificates / 'ca.crt'}\n")
        assert works(uri)


def test_other_faults_of_tls_are_told_apart(s3, s3_server, certificates, monkeypatch):
    for server, trusted, cause in [
        ("misnamed", "ca.crt", "for another host; put one of its names in AWS_ENDPOINT_URL"),
        ("own", "own/tls.crt", "CA:FALSE"),
        ("good", "absent.crt", "AWS_CA_BUNDLE is set, but names no readable file"),
        ("good", "ca.key", "AWS_CA_BUNDLE is set, but names no readable file"),
    ]:
        with web_server(lambda _: (200, {}, b""), certificates / server) as address:
            monkeypatch.setenv("AWS_ENDPOINT_URL", address)
            monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates / trusted))
            assert cause in error_of(s3, Misconfigured)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.removeprefix("http://"))
    assert "begin AWS_ENDPOINT_URL with http://" in error_of(s3, Misconfigured)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    assert works(s3)  # A store that needs no CA does not mind a bundle that is of no use.


def test_a_wrong_certificate_fails_the_check_and_is_an_outage_after_it(project, s3, certificates, monkeypatch):
    monkeypatch.setattr("lorakeet_trainer.storage.clients._retries", lambda _: IMPATIENT)
    with web_server(lambda _: (200, {}, b""), certificates / "good") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        ran = project.check(code=Failure(Reason.OUTPUT_NOT_WRITABLE, "").exit_code, output={"uri": s3})
        assert ran.ready["reason"] == "OutputNotWritable" and "not trusted" in ran.ready["message"]
        with pytest.raises(StoreUnavailable, match="not trusted"):
            store(s3).write("file", b"1")


def test_a_store_that_is_down_may_be_tried_later_whatever_the_patience(s3, monkeypatch):
    with web_server(None) as closed:
        monkeypatch.setenv("AWS_ENDPOINT_URL", closed.replace("://", "://user:hush@"))
    assert "Connection refused" in error_of(s3, StoreUnavailable)
    for patience in (0, 0.5):
        with pytest.raises(StoreUnavailable):
            Store(s3, Reason.OUTPUT_NOT_WRITABLE, timedelta(seconds=patience)).read("file")


@pytest.mark.parametrize("cloud", ENDPOINTS)
def test_white_space_around_every_variable_is_ignored_and_left_in_place(cloud, request, monkeypatch):
    uri = request.getfixturevalue(cloud)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    for name, value in list(os.environ.items()):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.setenv(name, f" {value}\r\n")
    before = dict(os.environ)
    assert works(uri) and dict(os.environ) == before


@pytest.mark.parametrize(
    ("cloud", "name", "value"),
    [
        *((cloud, name, value) for cloud, name in ENDPOINTS.items() for value in ("", '"hush"', "ftp://hush")),
        ("s3", "AWS_ENDPOINT_URL", "http://127.0.0.1:hush"),
        ("s3", "AWS_ENDPOINT_URL", "http://127.0.0.1:99999"),
        ("s3", "AWS_ENDPOINT_URL_S3", "http://127.0.0.1/hush hush"),
        ("s3", "AWS_ACCESS_KEY_ID", "hush\nhush"),
        ("s3", "AWS_SESSION_TOKEN", "hush\nhush"),
        ("s3", "AWS_REGION", "hush\nhush"),
        ("s3", "AWS_SKIP_SIGNATURE", "hush"),
        ("azure", "AZURE_STORAGE_ACCOUNT_NAME", "hush\nhush"),
        ("azure", "AZURE_STORAGE_TOKEN", "hush\nhush"),
        ("azure", "AZURE_STORAGE_ACCOUNT_KEY", "hush!"),
        ("gcs", "GOOGLE_BEARER_TOKEN", "hush\nhush"),
        ("gcs", "GOOGLE_SERVICE_ACCOUNT_KEY", '"hush"'),
    ],
)
def test_a_value_that_cannot_be_sent_is_named_and_not_shown(cloud, name, value, request, monkeypatch, capfd):
    uri = request.getfixturevalue(cloud)
    monkeypatch.setenv(name, value)
    assert name in error_of(uri)
    assert "panicked" not in capfd.readouterr().err


def test_a_panic_at_what_a_file_holds_becomes_a_failure(s3, s3_server, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hush\nhush")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", s3_server)
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    assert "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE" in error_of(s3)


@pytest.mark.parametrize("size", [0, 10_000 * 5 * 2**20, 10_000 * 5 * 2**20 + 1, 141 * 10**9, 5 * 2**40])
def test_a_file_of_any_size_is_uploaded_in_parts_that_s3_takes(size):
    assert 5 * 2**20 <= part_bytes(size) <= 5 * 2**30 and 10_000 * part_bytes(size) >= size
