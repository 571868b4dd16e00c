"""A real kube-apiserver, etcd and controller manager, with no node. Needs no root.

Usage: python -m hack.control_plane credentials|serve FOLDER ADDRESS
"""

import json
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from hack.tools import programs

T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(probe: Callable[[], T | None], seconds: float = 30, what: Any = "") -> T:
    """The probe's first true answer. `what` explains a time-out, and may be a function."""
    deadline = time.monotonic() + seconds
    while not (answer := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s: {what() if callable(what) else what}")
        time.sleep(0.1)
    return answer


@contextmanager
def running(command: list[Any], log: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def write_kubeconfig(path: Path, server: str, token: str) -> None:
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lorakeet",
        "contexts": [{"name": "lorakeet", "context": {"cluster": "lorakeet", "user": "lorakeet"}}],
        "clusters": [
            {"name": "lorakeet", "cluster": {"server": server, "certificate-authority": str(path.parent / "tls.crt")}}
        ],
        "users": [{"name": "lorakeet", "user": {"token": token}}],
    }
    path.touch(0o600)
    path.write_text(json.dumps(config))


def make_certificate(folder: Path, subject: str, names: str) -> None:
    """Writes a self-signed `tls.crt` for these alternative names, and its `tls.key`."""
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={subject}"]
    request += ["-addext", f"subjectAltName={names}", "-keyout", "tls.key", "-out", "tls.crt"]
    subprocess.run(request, cwd=folder, check=True, capture_output=True)


def write_credentials(folder: Path, address: str, port: int) -> None:
    make_certificate(folder, "lorakeet", f"IP:{address},IP:10.96.0.1,DNS:kubernetes.default.svc")
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    write_kubeconfig(folder / "kubeconfig", f"https://{address}:{port}", token)


@contextmanager
def control_plane(
    folder: Path, address: str, port: int, controllers: str = "*", crd: Path | None = None
) -> Iterator[None]:
    tools, etcd, peer = programs("test"), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    with ExitStack() as stack:

        def start(program: str, **flags: object) -> None:
            command = [tools / program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
            stack.enter_context(running(command, folder / f"{program}.log", cwd=folder))

        start("etcd", data_dir="etcd", listen_client_urls=etcd, advertise_client_urls=etcd, listen_peer_urls=peer)
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=address,
            advertise_address=address,
            secure_port=port,
            # A loopback address cannot be a Service's endpoint.
            endpoint_reconciler_type="none" if address == "127.0.0.1" else "lease",
            service_cluster_ip_range="10.96.0.0/16",
            tls_cert_file="tls.crt",
            tls_private_key_file="tls.key",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file="tls.crt",
            service_account_signing_key_file="tls.key",
            kubelet_preferred_address_types="InternalIP",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
        )
        kubectl: list[Any] = [tools / "kubectl", "--kubeconfig", folder / "kubeconfig", "--cache-dir", folder / "cache"]
        ready = [*kubectl, "get", "--raw", "/readyz"]
        log = folder / "kube-apiserver.log"
        eventually(
            lambda: subprocess.run(ready, capture_output=True).returncode == 0, 90, lambda: log.read_text()[-2000:]
        )
        if crd:  # first, because the garbage collector looks for new kinds only every 30 seconds
            subprocess.run([*kubectl, "apply", "-f", crd], check=True, stdout=subprocess.DEVNULL)
            # Asked again, since kubectl gives up on a definition that has no conditions yet.
            established = [*kubectl, "wait", "--for", "condition=Established", "-f", crd]
            eventually(lambda: subprocess.run(established, capture_output=True).returncode == 0, what="the CRD")
        start(
            "kube-controller-manager",
            kubeconfig="kubeconfig",
            controllers=controllers,
            leader_elect="false",
            secure_port=0,
            root_ca_file="tls.crt",
            service_account_private_key_file="tls.key",
            flex_volume_plugin_dir=folder / "plugins",
        )
        yield


if __name__ == "__main__":
    arguments = Path(sys.argv[2]), sys.argv[3], 6443
    if sys.argv[1] == "credentials":
        write_credentials(*arguments)
    else:
        with control_plane(*arguments):
            signal.pause()
