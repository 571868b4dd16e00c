"""The Hub on a bad day, through the real huggingface_hub and hf_xet clients."""

import io
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from hack.control_plane import write_credentials
from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.operating import Publication
from lorakeet.recipe import Pretrained
from lorakeet.uris import SecretRef
from lorakeet_trainer.export.targets import hub as target
from lorakeet_trainer.storage import hub as client
from lorakeet_trainer.storage.hub_data import HubData
from lorakeet_trainer.storage.source import Source
from lorakeet_trainer.storage.store import StoreUnavailable
from lorakeet_trainer.storage.store_errors import Misconfigured
from tests.support.hub import Xet, hub
from tests.support.hub_uploads import WRITER, Uploads
from tests.support.servers import web_server

WEIGHTS = bytes(range(256)) * 40
MODEL = {"config.json": b"{}", "model.safetensors": WEIGHTS}
SECRET = SecretRef(name="hub")
BOT = Publication(uri="hf://org/bot")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """The library retries without a pause, and with a client that has read this test's variables."""
    for module in ("utils._http", "file_download"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", SimpleNamespace(sleep=lambda _: None))
    huggingface_hub.close_session()
    yield
    huggingface_hub.close_session()


def serving(folder, **options):
    repos = {"org/model": {"main": MODEL}, "org/bot": {"main": {target.RECORD: b"{}"}}}
    return hub(folder / "hub", repos, uploads=Uploads(repos), **options)


def download(folder, secret=None):
    source = Source(Pretrained(uri="hf://org/model", secretRef=secret), folder / "scratch")
    source.fetch(source.weight_files())
    return (source.folder / "model.safetensors").read_bytes()


def list_data(_):
    HubData(Dataset(uri="hf://org/model"), "org/model")


def check(_):
    target.check(BOT, write=True)


def holdings(folder):
    target.holdings(BOT, folder)


def publish(folder):
    @contextmanager
    def fetched(name, _):
        (folder / name).write_bytes(WEIGHTS)
        yield folder / name

    bundle = SimpleNamespace(fetched=fetched, run=SimpleNamespace(run_id="1"))
    update = SimpleNamespace(remove=[], write=["model.safetensors"], after=SimpleNamespace(to_bytes=lambda: b"{}"))
    target.publish(bundle, BOT, lambda _: update, print, folder)


@pytest.fixture
def silent():
    """`silent(part)` leaves the matching requests unanswered. A client that waits regardless gets a 404 in the end."""
    ended = threading.Event()

    def fault(part):
        def wait(request):
            if part in request.path:
                ended.wait(20)
                request.wfile = io.BytesIO() if ended.is_set() else request.wfile  # The client has gone.
                return 404, {}, b""

        return wait

    yield fault
    ended.set()


@pytest.mark.parametrize(
    ("call", "part"),
    [
        (download, "/tree/"),
        (list_data, "/api/datasets/"),
        (check, "/whoami"),
        (holdings, "/api/models/"),
        (holdings, "/tree/"),
        (publish, "/repos/create"),
        (publish, "/preupload/"),
        (publish, "/objects/batch"),
        (publish, "/blobs/"),
        (publish, "/commit/"),
    ],
)
def test_a_hub_that_never_answers_is_an_outage(tmp_path, monkeypatch, silent, call, part):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with serving(tmp_path, fault=silent(part)), pytest.raises(StoreUnavailable, match="timed out"):
        monkeypatch.setenv("HF_TOKEN", WRITER)
        call(tmp_path)


def test_an_outage_does_not_show_the_password_in_the_endpoint(tmp_path, monkeypatch):
    with serving(tmp_path, fault=lambda _: (503, {}, b"")), pytest.raises(StoreUnavailable, match="503") as raised:
        monkeypatch.setenv(f"{SECRET.prefix}HF_ENDPOINT", constants.ENDPOINT.replace("://", "://me:hush@"))
        download(tmp_path, SECRET)
    assert "hush" not in str(raised.value)


@pytest.mark.skipif(huggingface_hub.__version__.startswith("1."), reason="it needs the listing, and so waits")
def test_a_cache_without_a_listing_serves_through_an_outage_only_if_it_has_the_weights(tmp_path):
    index = b'{"weight_map": {"w": "shard.safetensors"}}'
    files = {"config.json": b"{}", "model.safetensors.index.json": index, "shard.safetensors": WEIGHTS}
    down = []
    with hub(tmp_path, {"org/model": {"main": files}}, fault=lambda request: down and (503, {}, b"")):
        for name in list(files)[:2]:
            huggingface_hub.hf_hub_download("org/model", name)
        down.append(True)
        source = Source(Pretrained(uri="hf://org/model"), tmp_path / "scratch")
        with pytest.raises(StoreUnavailable, match="503"):
            source.fetch(["shard.safetensors"])
        down.clear()
        huggingface_hub.hf_hub_download("org/model", "shard.safetensors")
        down.append(True)
        source.fetch(["shard.safetensors"])


def test_an_upload_whose_last_request_xet_never_ends_is_an_outage(tmp_path, monkeypatch, silent):
    monkeypatch.setattr(target, "UPLOAD_SECONDS", 0.5)
    with (
        serving(tmp_path, xet=Xet(), fault=silent("/v1/shards")),
        pytest.raises(StoreUnavailable, match="did not take"),
    ):
        monkeypatch.setenv("HF_TOKEN", WRITER)
        publish(tmp_path)


def test_weights_come_through_xet(tmp_path):
    with serving(tmp_path, xet=Xet()) as downloads:
        assert download(tmp_path) == WEIGHTS
    assert downloads == ["config.json"]


@pytest.mark.parametrize(
    ("call", "xet", "part", "absent"),
    [
        (download, True, "/reconstructions/", Reason.MODEL_NOT_FOUND),
        (download, True, "/xorb/", Reason.MODEL_NOT_FOUND),
        (download, True, "-token", Reason.MODEL_NOT_FOUND),
        (publish, True, "-token", Reason.OUTPUT_NOT_WRITABLE),
        (publish, False, "/blobs/", Reason.OUTPUT_NOT_WRITABLE),
        (holdings, False, "/resolve/", Reason.OUTPUT_NOT_WRITABLE),
    ],
)
def test_refusals_and_outages_are_told_apart_in_each_transfer(tmp_path, monkeypatch, call, xet, part, absent):
    status = None

    def fault(request):
        if part in request.path:
            request.rfile.read(int(request.headers.get("Content-Length", 0)))
            return status, {}, b""

    with serving(tmp_path, xet=Xet() if xet else None, fault=fault):
        monkeypatch.setenv("HF_TOKEN", WRITER)
        for status in (403, 404, 429, 503):
            with pytest.raises((Failure, StoreUnavailable)) as raised:
                call(tmp_path)
            assert getattr(raised.value, "reason", None) == {403: Reason.ACCESS_DENIED, 404: absent}.get(status)
            assert "hush" not in str(raised.value)


def test_a_xet_transfer_that_breaks_off_is_an_outage_and_no_fault_of_the_disk(tmp_path):
    def fault(request):
        return (206, {"Content-Length": len(WEIGHTS) + 8}, b"\0") if "/xorb/" in request.path else None

    with serving(tmp_path, xet=Xet(), fault=fault), pytest.raises(StoreUnavailable, match="HF_HUB_DISABLE_XET"):
        download(tmp_path)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    write_credentials(folder := tmp_path_factory.mktemp("tls"), "127.0.0.1", 0)
    return folder


@pytest.mark.parametrize("call", [download, list_data, publish])
def test_an_unknown_authority_is_named(tmp_path, certificates, call):
    with (
        serving(tmp_path, certificates=certificates),
        pytest.raises(Misconfigured, match=r"not trusted.*SSL_CERT_FILE"),
    ):
        call(tmp_path)


def test_an_unknown_authority_of_xet_alone_is_named(tmp_path, certificates):
    with (
        web_server(lambda _: (200, {}, b""), certificates) as address,
        serving(tmp_path, xet=Xet(address)),
        pytest.raises(Misconfigured, match=f"certificate of {address} is not trusted.*SSL_CERT_FILE"),
    ):
        download(tmp_path)


def test_a_file_of_authorities_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with serving(tmp_path), pytest.raises(Failure, match="SSL_CERT_FILE cannot be read"):
        download(tmp_path)


@pytest.mark.parametrize("secret", [None, SECRET])
def test_variables_with_a_line_break_and_no_scheme_work(tmp_path, monkeypatch, certificates, secret):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "tls.crt"))
    with serving(tmp_path, gated=["org/model"], certificates=certificates), monkeypatch.context() as patch:
        endpoint = constants.ENDPOINT.removeprefix("https://") + "/\n"
        patch.setenv(f"{secret.prefix if secret else ''}HF_TOKEN", "hf_accepted\n")
        if secret:
            patch.setenv(f"{secret.prefix}HF_ENDPOINT", endpoint)
        else:  # The library has read the variable into these two.
            patch.setattr(constants, "ENDPOINT", endpoint)
            patch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
            )
        assert download(tmp_path, secret) == WEIGHTS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "hf_hush\nhf_hush"),
        ("HF_TOKEN", "“hf_hush”"),
        ("HF_ENDPOINT", "ftp://me:hush@127.0.0.1"),
        ("HF_ENDPOINT", "127.0.0.1:hush"),
        ("HF_ENDPOINT", '"http://127.0.0.1"'),
    ],
)
def test_a_variable_that_cannot_work_is_named_and_not_shown(monkeypatch, name, value):
    monkeypatch.setenv(SECRET.prefix + name, value)
    with pytest.raises(Failure, match=f"{name} in the Secret hub") as raised:
        client.hub_client(SECRET)
    assert "hush" not in raised.value.message
