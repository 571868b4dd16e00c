"""The reference OCI registry on the loopback interface, and skopeo as a client that shares no code with Lorakeet's."""

import base64
import json
import socket
import ssl
import subprocess
import tarfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import parse_qs, urlsplit

from hack import tools
from hack.control_plane import eventually, free_port, make_certificate, running
from tests.support.injector import CONFINED
from tests.support.servers import web_server

USER, READER, PASSWORD = "pusher", "puller", "right-password-1"
# This is the password's bcrypt hash.
HTPASSWD = f"{USER}:$2b$04$FqpwImBBAy1VDiqi0lCSH.mSMovreaDtbOv6eOqhLjXGcMARCXo/.\n"


def docker_config(host, user=USER, password=PASSWORD):
    return json.dumps({"auths": {host: {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}}})


def configuration(folder, address, auth, data):
    """`auth` is the section of that name, and a registry without one has no TLS either."""
    tls = {"tls": {"certificate": f"{folder}/tls.crt", "key": f"{folder}/tls.key"}} if auth else {}
    storage = {"filesystem": {"rootdirectory": data}}
    return {"version": 0.1, "storage": storage, "http": {"addr": address} | tls} | ({"auth": auth} if auth else {})


class Skopeo:
    def __init__(self, folder, trusted):
        """`trusted` is the registry's certificate, or None for one without TLS."""
        self._folder = folder / "skopeo"
        self._folder.mkdir()
        self._secure = trusted is not None
        if trusted:
            (self._folder / "ca.crt").write_bytes(trusted.read_bytes())

    def _run(self, command, side, *arguments):
        options = [f"--{side}creds={USER}:{PASSWORD}", f"--{side}cert-dir={self._folder}"]
        options = options if self._secure else [f"--{side}tls-verify=false"]
        skopeo = [tools.programs("skopeo") / "skopeo", "--insecure-policy", command, *options, *arguments]
        done = subprocess.run(skopeo, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def inspect(self, uri, *flags):
        return json.loads(self._run("inspect", "", *flags, uri.replace("oci://", "docker://")))

    def pull(self, uri):
        """Returns the folder of a copy of the image. skopeo checks every digest."""
        copy = self._folder / uuid.uuid4().hex
        self._run("copy", "src-", uri.replace("oci://", "docker://"), f"dir:{copy}")
        return copy

    def push_as_docker_image(self, copy, uri):
        self._run("copy", "dest-", "--format=v2s2", f"dir:{copy}", uri.replace("oci://", "docker://"))

    def files(self, uri):
        """Returns the content of each file in the image, which any user must be able to read."""
        copy, files = self.pull(uri), {}
        for layer in json.loads((copy / "manifest.json").read_text())["layers"]:
            with tarfile.open(copy / layer["digest"].removeprefix("sha256:")) as archive:
                for entry in archive:
                    assert entry.mode == (0o755 if entry.isdir() else 0o644)
                    if entry.isfile():
                        files[f"/{entry.name}"] = archive.extractfile(entry).read()
        return files


class Tokens:
    """A token server, whose tokens the registry verifies. `USER` may push, and `READER` may only pull."""

    def __init__(self, folder):
        self._folder, self.seconds, self.issued = folder, 300, []

    def respond(self, request):
        logins = {f"Basic {base64.b64encode(f'{u}:{PASSWORD}'.encode()).decode()}": u for u in (USER, READER)}
        if (login := request.headers.get("Authorization")) and login not in logins:
            return 401, {}, b"{}"
        allowed = {USER: {"pull", "push", "delete"}, READER: {"pull"}, None: set()}[logins.get(login)]
        scopes = [scope.split(":") for scope in parse_qs(urlsplit(request.path).query).get("scope", [])]
        access = [{"type": t, "name": n, "actions": sorted(allowed & set(a.split(",")))} for t, n, a in scopes]
        # The registry takes a token for a minute past its end.
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) - 60 + self.seconds, "access": access}
        certificate = ssl.PEM_cert_to_DER_cert((self._folder / "tls.crt").read_text())
        header = {"typ": "JWT", "alg": "RS256", "x5c": [base64.b64encode(certificate).decode()]}
        signed = b".".join(_unpadded(json.dumps(part).encode()) for part in (header, claims))
        sign = ["openssl", "dgst", "-sha256", "-sign", self._folder / "tls.key"]
        signature = subprocess.run(sign, input=signed, check=True, capture_output=True).stdout
        self.issued.append((signed + b"." + _unpadded(signature)).decode())
        return 200, {}, json.dumps({"token": self.issued[-1]}).encode()


def _unpadded(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=")


def _listens(host):
    with suppress(OSError), socket.create_connection(host.split(":")):
        return True


class Registry(ExitStack):
    """`kind` is `password` or `token`, both with TLS, or `open`."""

    def __init__(self, folder, kind):
        super().__init__()
        self.folder, self.host, auth = folder, f"127.0.0.1:{free_port()}", None
        if kind != "open":
            make_certificate(folder, "registry", "IP:127.0.0.1")
            (folder / "htpasswd").write_text(HTPASSWD)
            auth = {"htpasswd": {"realm": "test", "path": f"{folder}/htpasswd"}}
        if kind == "token":
            self.tokens = Tokens(folder)
            realm = self.enter_context(web_server(self.tokens.respond, folder))
            names = {"service": "test", "issuer": "test"}
            auth = {"token": {"realm": f"{realm}/token", "rootcertbundle": f"{folder}/tls.crt"} | names}
        (folder / "config.json").write_text(json.dumps(configuration(folder, self.host, auth, f"{folder}/data")))
        self.skopeo = Skopeo(folder, folder / "tls.crt" if auth else None)
        self.start()

    def start(self):
        command = [tools.registry(), "serve", self.folder / "config.json"]
        self._process = self.enter_context(running(command, self.folder / "log"))
        eventually(lambda: _listens(self.host), what=(self.folder / "log").read_text)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def new_repository(self):
        return f"oci://{self.host}/team/{uuid.uuid4().hex}"

    def requests(self, method, uri):
        """Returns the lines of the access log for these requests to the repository."""
        name = uri.removeprefix(f"oci://{self.host}").partition(":")[0]
        return [line for line in (self.folder / "log").read_text().splitlines() if f'"{method} /v2{name}/' in line]


def install(home, users, folder):
    """Starts a registry with a password and TLS in the namespace `home`, and returns its name in the cluster.

    The namespace `users` gets its credentials and its certificate, in the Secret `registry`.
    """
    name = f"registry.{home.namespace}.svc"
    make_certificate(folder, "registry", f"DNS:{name},IP:127.0.0.1")
    auth = {"htpasswd": {"realm": "test", "path": "/files/htpasswd"}}
    files = {file: (folder / file).read_text() for file in ("tls.crt", "tls.key")} | {"htpasswd": HTPASSWD}
    files["config.json"] = json.dumps(configuration("/files", ":5000", auth, "/data"))
    home.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "files"}, "stringData": files})
    container = {
        "name": "registry",
        "image": "localhost/lorakeet-servers:dev",
        "command": ["/docker-registry", "serve", "/files/config.json"],
        "securityContext": CONFINED,
        "volumeMounts": [{"name": volume, "mountPath": f"/{volume}"} for volume in ("files", "data")],
    }
    volumes = [{"name": "files", "secret": {"secretName": "files"}}, {"name": "data", "emptyDir": {}}]
    pod = {"containers": [container], "volumes": volumes, "enableServiceLinks": False}
    eventually(lambda: home.get("serviceaccounts")["items"])
    home.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "registry", "labels": {"a": "b"}}, "spec": pod})
    home("expose", "pod", "registry", "--port=443", "--target-port=5000")
    login = [f"--docker-server={name}", f"--docker-username={USER}", f"--docker-password={PASSWORD}"]
    users("create", "secret", "docker-registry", "registry", *login)
    users.patch("secret", "registry", {"stringData": {"ca.crt": files["tls.crt"]}})
    return name


@contextmanager
def forwarded(home, folder):
    """Yields an address on this machine for the registry that `install` has started."""
    host = f"127.0.0.1:{(port := free_port())}"
    command = ["kubectl", "port-forward", f"--namespace={home.namespace}", "--address=127.0.0.1", "pod/registry"]
    with running([*command, f"{port}:5000"], log := folder / "forward.log"):
        eventually(lambda: "Forwarding from" in log.read_text(), what=log.read_text)
        yield host
