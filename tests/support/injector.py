"""An admission webhook that adds a container to every pod, as a service mesh does. It runs as a pod of its own."""

from hack.control_plane import eventually, make_certificate
from tests.support.kube import Refused

IMAGE = "localhost/lorakeet-operator:dev"
CONFINED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
SIDECAR = {
    "name": "proxy",
    "image": IMAGE,
    "command": ["sh", "-c", "trap 'exit 143' TERM; sleep inf & wait"],
    "resources": {"limits": {"cpu": "50m"}},
    "securityContext": CONFINED,
}
SERVER = f"""
import base64, http.server, json, ssl
PATCH = json.dumps([dict(op="add", path="/spec/containers/0", value={SIDECAR!r})])
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        patch = base64.b64encode(PATCH.encode()).decode()
        review["response"] = dict(uid=review.pop("request")["uid"], allowed=True, patchType="JSONPatch", patch=patch)
        self.send_response(200)
        self.send_header("Content-Length", len(body := json.dumps(review).encode()))
        self.end_headers()
        self.wfile.write(body)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tls/tls.crt", "/tls/tls.key")
server = http.server.ThreadingHTTPServer(("", 8443), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


def install(home, target, folder):
    """Starts the webhook in the namespace `home`, and returns once it injects into the pods of `target`."""
    make_certificate(folder, "injector", f"DNS:injector.{home.namespace}.svc")
    home("create", "secret", "tls", "tls", "--cert", folder / "tls.crt", "--key", folder / "tls.key")
    container = {"name": "server", "image": IMAGE, "command": ["python", "-c", SERVER], "securityContext": CONFINED}
    pod = {
        "containers": [container | {"volumeMounts": [{"name": "tls", "mountPath": "/tls"}]}],
        "volumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
    }
    eventually(lambda: home.get("serviceaccounts")["items"])
    home.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "injector", "labels": {"a": "b"}}, "spec": pod})
    home("expose", "pod", "injector", "--port=443", "--target-port=8443")
    service = {"namespace": home.namespace, "name": "injector"}
    hook = {
        "name": "injector.example.com",
        "clientConfig": {"service": service, "caBundle": home.get("secret", "tls")["data"]["tls.crt"]},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": target.namespace}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    configuration = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    home.apply(configuration | {"metadata": {"name": "injector"}, "webhooks": [hook]})

    def injects():
        probe = {"metadata": {"name": "probe"}, "spec": {"containers": [SIDECAR | {"name": "own"}]}}
        try:
            return (
                len(target.apply({"apiVersion": "v1", "kind": "Pod"} | probe, "--dry-run=server")["spec"]["containers"])
                == 2
            )
        except Refused:
            return False

    eventually(injects, 90, lambda: home("describe", "pods"))
