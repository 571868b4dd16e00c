import json
import os
import shutil
import signal
import threading
import time
from datetime import timedelta

import oras.defaults
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet import Failure
from lorakeet.uris import SecretRef
from lorakeet_trainer.export.bundle import Bundle
from lorakeet_trainer.export.formats import shards
from lorakeet_trainer.export.targets import image
from lorakeet_trainer.storage.registry import Blob, Repository, digest_of
from lorakeet_trainer.storage.registry_login import login_for
from lorakeet_trainer.storage.store import Store, StoreUnavailable
from tests.support.hub import files_of
from tests.support.killing import exit_code_at
from tests.support.registry import PASSWORD, READER, USER, Registry, docker_config
from tests.support.servers import forward, web_server

SECRET = SecretRef(name="registry")
BRIEFLY = timedelta(seconds=1)


def registry_of(kind):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        with Registry(tmp_path_factory.mktemp(kind), kind) as registry:
            yield registry

    return fixture


private, with_tokens, plain = map(registry_of, ("password", "token", "open"))


@pytest.fixture(autouse=True)
def no_own_login(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("DOCKER_CONFIG", raising=False)


@pytest.fixture
def secret(monkeypatch):
    """Sets the variables that a pod gets from the registry's Secret."""

    def set_for(registry, trusted=True, **login):
        monkeypatch.setenv(f"{SECRET.prefix}.dockerconfigjson", docker_config(registry.host, **login))
        monkeypatch.setenv(f"{SECRET.prefix}ca.crt", (registry.folder / "tls.crt").read_text() if trusted else "")

    return set_for


def to(uri, **settings):
    return {"output": {"publish": [{"uri": uri, "secretRef": SECRET.dump()} | settings]}}


def under(path, folder):
    return {f"{path}/{name}": content for name, content in files_of(folder).items()}


def test_an_adapter_is_an_ordinary_image_whose_digest_follows_from_the_run(project, private, secret):
    secret(private)
    repository = private.new_repository()
    ran = project.run(**to(f"{repository}:live"))
    exported = ran.status["exported"]
    digest = exported["digests"][f"{repository}:live"]
    assert exported["published"] == [f"{repository}:live"] and f"live@{digest}" in ran.ready["message"]
    assert private.skopeo.files(f"{repository}@{digest}") == under("/models", ran.adapter)
    seen = private.skopeo.inspect(f"{repository}:live")
    assert (seen["Digest"], seen["Os"], seen["Architecture"]) == (digest, "linux", "amd64")
    manifest = private.skopeo.inspect(f"{repository}:live", "--raw")
    assert manifest["config"]["mediaType"] == "application/vnd.oci.image.config.v1+json"
    assert manifest["annotations"]["dev.lorakeet.run-id"] == ran.status["runId"]
    assert manifest["annotations"]["dev.lorakeet.base-model"] == str(project.models())
    assert PASSWORD not in ran.log + ran.out

    puts = private.requests("PUT", repository)
    assert project.run(**to(f"{repository}:live")).status["exported"] == exported
    assert puts and private.requests("PUT", repository) == puts
    # The same run, at other times and from another folder, goes to another repository.
    shutil.copytree(project.folder / "out", project.folder / "moved", copy_function=shutil.copy)
    other = private.new_repository()
    moved = project.run(output=to(other)["output"] | {"uri": "moved"})
    assert moved.status["exported"]["digests"] == {other: digest} and private.skopeo.inspect(other)["Digest"] == digest


def test_a_merged_model_has_a_layer_for_each_shard_under_the_given_path(project, with_tokens, secret, monkeypatch):
    secret(with_tokens)
    monkeypatch.setattr(shards, "MERGED_SHARD_BYTES", 100_000)
    monkeypatch.setattr(image, "LARGE_BYTES", 30_000)
    uri = with_tokens.new_repository()
    ran = project.run(**to(uri, content="merged", path="/data/bot/"))
    assert with_tokens.skopeo.files(uri) == under("/data/bot", ran.merged)
    assert len(with_tokens.skopeo.inspect(uri)["Layers"]) == len(list(ran.merged.glob("*.safetensors"))) + 1 > 2
    assert not any(token in ran.log for token in with_tokens.tokens.issued)


@given(st.lists(st.sampled_from([0, 1, image.LARGE_BYTES, 2**33]), max_size=8), st.integers(1, 150))
def test_each_file_is_in_one_of_a_bounded_number_of_layers(some, copies):
    sizes = {f"file-{number}": size for number, size in enumerate(some * copies)}
    groups = image.layer_groups(sizes)
    assert sorted(name for group in groups for name in group) == sorted(sizes)
    assert len(groups) <= image.MOST_LAYERS and all(groups)
    assert groups == image.layer_groups(dict(reversed(sizes.items())))


def test_somebody_elses_image_is_replaced_only_on_request(project, private, secret):
    secret(private)
    repository = private.new_repository()
    project.run(**to(f"{repository}:ours"))
    private.skopeo.push_as_docker_image(private.skopeo.pull(f"{repository}:ours"), f"{repository}:theirs")
    theirs = private.skopeo.inspect(f"{repository}:theirs")["Digest"]
    assert "did not push" in project.refusal("OutputNotWritable", **to(f"{repository}:theirs"))
    project.run(**to(f"{repository}:theirs", overwrite=True))
    assert theirs != private.skopeo.inspect(f"{repository}:theirs")["Digest"]


def test_a_versioned_tag_never_moves(project, plain):
    repository = plain.new_repository()
    settings = {"plainHttp": True, "versioned": True}
    first = project.run(**to(repository, **settings))
    uri = f"{repository}:{first.status['runId']}"
    assert first.status["exported"]["digests"] == {uri: plain.skopeo.inspect(uri)["Digest"]}
    (first.adapter / "README.md").write_text("Edited.")
    assert project.run(**to(repository, **settings)).status["exported"] == first.status["exported"]
    assert "never changes" in project.run(code=2, **to(repository, content="merged", **settings)).ready["message"]
    merged = project.run(**to(f"{repository}:merged", content="merged", **settings))
    assert merged.status["exported"]["published"] == [f"{repository}:merged-{first.status['runId']}"]
    assert first.status["exported"]["digests"] == {uri: plain.skopeo.inspect(uri)["Digest"]}


def test_a_version_that_appears_during_the_push_stays(project, plain, monkeypatch):
    repository, original, rivals = plain.new_repository(), Repository.push_blob, []
    settings = {"plainHttp": True, "versioned": True}

    def push_blob(*arguments):
        monkeypatch.setattr(Repository, "push_blob", original)
        rivals.append(project.run(**to(repository, path="/data", **settings)))
        original(*arguments)

    monkeypatch.setattr(Repository, "push_blob", push_blob)
    assert "never changes" in project.run(code=2, **to(repository, **settings)).ready["message"]
    ((uri, digest),) = rivals[0].status["exported"]["digests"].items()
    assert plain.skopeo.inspect(uri)["Digest"] == digest


def test_an_images_name_without_its_scheme_is_warned_of(project):
    (warning,) = project.check(**to("registry.example.com/ml/bot:v1")).status["warnings"]
    assert warning["message"].endswith("write `uri: oci://registry.example.com/ml/bot:v1`")


def test_a_credential_helper_is_asked_by_the_name_that_docker_gave_it(tmp_path):
    docker = oras.defaults.registry
    (path := tmp_path / ".docker/config.json").parent.mkdir()
    path.write_text(json.dumps({"auths": {docker.index_server: {}}, "credsStore": "desktop"}))
    assert login_for(docker.index_name, "team/bot", None).helper == (path, docker.index_server)


def test_the_check_refuses_what_could_not_be_pushed_and_leaves_no_upload(project, private, with_tokens, plain, secret):
    for registry in (private, with_tokens):
        secret(registry, password="wrong-password-2")
        message = project.refusal("AccessDenied", **to(registry.new_repository()))
        assert "credentials in the Secret registry" in message and "wrong-password-2" not in message
    secret(with_tokens, user=READER)
    assert "may push" in project.refusal("AccessDenied", **to(with_tokens.new_repository()))
    secret(private, trusted=False)
    assert "under ca.crt" in project.refusal("AccessDenied", **to(private.new_repository()))
    assert "plainHttp: true" in project.refusal("OutputNotWritable", **to(plain.new_repository()))
    assert "remove plainHttp" in project.refusal("OutputNotWritable", **to(private.new_repository(), plainHttp=True))
    for registry in (private, with_tokens):
        secret(registry)
        project.check(**to(uri := registry.new_repository()))
        assert registry.requests("POST", uri) and not list(registry.folder.glob(f"data/**/{uri[-32:]}/**/data"))
    assert not (project.folder / "out").exists()


@pytest.mark.parametrize("kind", ["private", "with_tokens"])
def test_outside_a_cluster_dockers_own_login_is_used(request, kind, tmp_path, monkeypatch):
    registry = request.getfixturevalue(kind)
    monkeypatch.setenv("SSL_CERT_FILE", str(registry.folder / "tls.crt"))
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login other password other")

    def check():
        Repository(registry.new_repository(), BRIEFLY, None, False).check_push()

    with pytest.raises(Failure, match="has no credentials"):
        check()
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text(docker_config(f"https://{registry.host}/v1/"))
    check()
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': PASSWORD})}'")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / ".docker/config.json").write_text(json.dumps({"auths": {registry.host: {}}, "credsStore": "test"}))
    check()


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        (["other.example", "HTTPS://Images.Example/v2/"], 1),
        (["images.example", "images.example/team", "images.example/team/bo"], 1),
        (["*.example", "images.example"], 1),
        (["*.example"], 0),
        (["*", "example", "images.example:5000", "images.example.org", "images.example/other"], None),
    ],
)
def test_the_closest_entry_of_a_docker_configuration_is_used(monkeypatch, keys, chosen):
    entries = {key: {"username": str(number), "password": "a:b"} for number, key in enumerate(keys)}
    monkeypatch.setenv(f"{SECRET.prefix}.dockerconfigjson", json.dumps({"auths": entries}))
    assert login_for("images.example", "team/bot", SECRET).user == (None if chosen is None else str(chosen))


@pytest.mark.parametrize("text", ["hush", "[]", '{"auths": {"a.example": {"auth": "aHVzaA=="}}}', '{"auths": 1}'])
def test_a_broken_docker_configuration_is_named_and_not_quoted(monkeypatch, text):
    monkeypatch.setenv(f"{SECRET.prefix}.dockerconfigjson", text)
    with pytest.raises(Failure, match="the Secret registry holds no valid") as raised:
        login_for("a.example", "bot", SECRET)
    assert "hush" not in str(raised.value)


def blob(content):
    return digest_of([content]), Blob(len(content), lambda: [content])


@pytest.mark.slow
def test_a_token_that_has_expired_is_renewed(with_tokens, secret, monkeypatch):
    secret(with_tokens)
    monkeypatch.setattr(with_tokens.tokens, "seconds", 3)
    repository = Repository(uri := with_tokens.new_repository(), BRIEFLY, SECRET, False)
    repository.check_push()
    time.sleep(4)
    repository.push_blob(*blob(b"late"))
    assert " 201 " in with_tokens.requests("PUT", uri)[-1]


def test_credentials_stay_with_the_registry_when_an_upload_goes_on_elsewhere(monkeypatch):
    seen = []

    def storage(request):
        seen.append((request.headers["Authorization"], request.rfile.read(int(request.headers["Content-Length"]))))
        return 201, {}, b""

    def registry(request):
        if not request.headers["Authorization"]:
            return 401, {"WWW-Authenticate": 'Basic realm="test"'}, b""
        return (404, {}, b"") if request.command == "HEAD" else (202, {"Location": f"{elsewhere}/upload"}, b"")

    with web_server(storage) as elsewhere, web_server(registry) as address:
        host = address.removeprefix("http://")
        monkeypatch.setenv(f"{SECRET.prefix}.dockerconfigjson", docker_config(host))
        Repository(f"oci://{host}/bot", BRIEFLY, SECRET, True).push_blob(*blob(b"layer"))
    assert seen == [(None, b"layer")]


@pytest.mark.slow
def test_a_busy_registry_is_tried_again_and_its_words_are_not_repeated(plain):
    refusals = [429, 503]

    def proxy(request):
        if refusals:
            return refusals.pop(), {}, b'{"errors": [{"code": "UNAVAILABLE", "message": "Authorization: hush"}]}'
        return forward(request, f"http://{plain.host}")

    with web_server(proxy) as address:
        repository = Repository(f"{address.replace('http', 'oci')}/busy", timedelta(seconds=2), None, True)
        repository.push_blob(*blob(b"layer"))
        refusals += [503] * 100
        with pytest.raises(StoreUnavailable, match=r"\(HTTP 503 UNAVAILABLE\)"):
            repository.check_push()
    assert " 201 " in plain.requests("PUT", f"oci://{plain.host}/busy")[-1]


@pytest.mark.slow
def test_an_outage_in_a_layer_is_waited_out_or_else_leaves_the_old_tag(project, tmp_path_factory, monkeypatch):
    with Registry(tmp_path_factory.mktemp("failing"), "open") as registry:
        uri = registry.new_repository()
        old = under("/models", project.run(**to(uri, plainHttp=True)).adapter)
        original, reads, restart = Bundle.chunks, [], None

        def chunks(bundle, name):
            # The first reading is for the digest, and the second for the upload.
            reads.extend([name] * name.endswith(".safetensors"))
            if name.endswith(".safetensors") and len(reads) == 2:
                registry.kill()
                if restart:
                    restart.start()
            yield from original(bundle, name)

        monkeypatch.setattr(Bundle, "chunks", chunks)
        with monkeypatch.context() as patch:
            patch.setattr(image._repository, "__defaults__", (BRIEFLY,))
            failed = project.run(code=1, **to(uri, plainHttp=True, content="merged"))
        assert "cannot reach the registry" in failed.ready["message"] and "Traceback" not in failed.log
        registry.start()
        assert registry.skopeo.files(uri) == old
        reads.clear()
        restart = threading.Timer(0.5, registry.start)
        ran = project.run(**to(uri, plainHttp=True, content="merged"))
        assert len(reads) > 2 and registry.skopeo.files(uri) == under("/models", ran.merged)


@pytest.mark.slow
def test_a_kill_leaves_the_old_tag_whole_and_the_next_try_sends_only_the_rest(project, plain):
    def spec(uri, content):
        return to(uri, plainHttp=True, content=content)

    points = ((Repository, "do_request"), (Store, "chunks"))
    ran = project.run(output={"merge": True})
    assert exit_code_at(project, spec(plain.new_repository(), "merged"), 0, points) == 0
    trace = (project.folder / "trace").read_text().splitlines()
    last_read = max(number for number, point in enumerate(trace, start=1) if point.startswith("chunks"))
    # The points are in the middle of a layer's upload, and just before the tag would move.
    for fatal, missing in ((last_read, 3), (len(trace), 1)):
        project.run(**spec(uri := plain.new_repository(), "adapter"))
        assert exit_code_at(project, spec(uri, "merged"), fatal, points) == -signal.SIGKILL
        assert plain.skopeo.files(uri) == under("/models", ran.adapter)
        before = len(plain.requests("PUT", uri))
        project.run(**spec(uri, "merged"))
        assert plain.skopeo.files(uri) == under("/models", ran.merged)
        assert len(plain.requests("PUT", uri)) == before + missing
