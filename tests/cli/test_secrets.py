"""A presigned address is used whole, and its query is shown and stored nowhere."""

import html
import json
from urllib.parse import quote, unquote

import pytest
from pydantic import ValidationError

from hack.control_plane import write_credentials
from lorakeet import Failure, load_manifest
from lorakeet.reports import Task
from lorakeet.uris import without_queries, without_query
from lorakeet_trainer.process.redaction import conceal_query, redact
from tests.support.manifests import manifest
from tests.support.models import rows
from tests.support.project import jsonl
from tests.support.servers import web_server

SIGNATURE = "hush%2Bhush%2Fhush0123hush%3D"
QUERY = f"?disposition=UTF-8''it's \"mine\".jsonl&s={SIGNATURE}#hush"


@pytest.fixture(autouse=True)
def nothing_concealed_yet(monkeypatch):
    monkeypatch.setattr("lorakeet_trainer.process.redaction._concealed", {})


@pytest.fixture
def address(tmp_path, monkeypatch):
    write_credentials(tmp_path, "127.0.0.1", 0)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.crt"))
    monkeypatch.setattr("urllib.request._opener", None)

    def respond(request):
        signed = request.path.startswith("/my%20rows.jsonl?") and request.path.endswith(SIGNATURE)
        return (200, {}, jsonl(rows(4)).encode()) if signed else (403, {}, b"")

    with web_server(respond, tmp_path) as address:
        yield address


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (f"https://host/my rows.csv{QUERY}", "https://host/my rows.csv"),
        ("https://host/a.csv#key=hush", "https://host/a.csv"),
        ("https://host/a.csv?next=https://other/b c?hush", "https://host/a.csv"),
        ("az://container/a.csv?sv=2030&sig=hush", "az://container/a.csv"),
        ("host/a.csv?sig=hush", "host/a.csv"),
        ("s3://bucket/part-?/#1.csv", "s3://bucket/part-?/#1.csv"),
        ("GET 'https://host/a?name=it's&s=hush', twice", "GET 'https://host/a', twice"),
    ],
)
def test_a_uri_loses_its_query_and_a_glob_does_not(given, shown):
    assert without_query(given) == shown


def test_a_templates_argument_named_uri_is_recorded_as_it_is():
    spec = {"tokenizer": {"chatTemplateArgs": {"uri": 5, "site": {"uri": "https://host/?page=2"}}}}
    assert without_queries(spec) == spec


@pytest.mark.parametrize("form", [str, repr, quote, unquote, json.dumps, html.escape, lambda uri: uri.split("/")[-1]])
def test_a_known_query_is_removed_however_a_library_quotes_it(form):
    conceal_query(uri := f"https://host/my rows.csv{QUERY.removesuffix('#hush')}")
    assert "hush" not in (text := redact(f"cannot get {form(uri)} today")) and text.endswith(" today")


def test_signatures_and_passwords_of_unknown_addresses_are_removed():
    text = "failed with url: /a b?X-Amz-Signature=hush&x=1 at postgresql://me:hush@db/runs"
    assert redact(text) == "failed with url: /a b?X-Amz-Signature=<hidden>&x=1 at postgresql://db/runs"


def test_no_result_holds_the_query(project, address):
    data = {"uri": f"{address}/my rows.jsonl{QUERY}"}
    ran = project.run(data=data, evaluation={"datasets": [data | {"limit": 1}]}, training={"maxSteps": 2})
    files = [path for path in (project.folder / "out").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"hush" in path.read_bytes()] == [] and "hush" not in ran.log + ran.out
    recorded = json.loads((ran.adapter.parent / "run.json").read_text())["spec"]
    assert recorded["datasets"][0]["uri"] == f"{address}/my rows.jsonl"


@pytest.mark.parametrize("name", ["expired rows.jsonl", "my\x7frows.jsonl", "my röws.jsonl", "no format"])
def test_no_error_holds_the_query(project, address, name):
    uri = f"{address}/{name}{QUERY}"
    checked = project.cli("check", project.manifest(data={"uri": uri}), "--json")
    begun = project.cli("init", project.models(), uri, "--file", project.folder / "new.yaml")
    for ran in (checked, begun):
        assert ran.code and address in ran.log and "hush" not in ran.log + ran.out


@pytest.mark.parametrize(
    "datasets",
    [
        "[{uri: https://host/a?sig=hush}]",
        "[{'https://host/a b?sig=hush'}]",
        "[{uri: 'https://host/a', sig=hush}]",
        "['https://host/a?sig=hush']",
        "[{uri: 'http://host/a?sig=hush'}]",
        "[{uri: *hush}]",
        "[{uri: !hush a}]",
        "[{uri: a, limit: !!int hush}]",
    ],
)
def test_no_complaint_about_a_manifest_holds_a_value(project, datasets):
    text = json.dumps(manifest(datasets="HERE")).replace('"HERE"', datasets)
    with pytest.raises(Failure) as refused:
        load_manifest(project.write("job.yaml", text))
    assert "hush" not in refused.value.message


def test_a_task_that_a_pod_cannot_read_is_not_quoted():
    with pytest.raises(ValidationError) as refused:
        Task.model_validate({"job": manifest(datasets=[{"newer": 1, "uri": "https://host/a?sig=hush"}])})
    assert "hush" not in str(refused.value)
