"""kubectl against a real API server."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from hack.control_plane import control_plane, eventually, free_port, running, write_credentials, write_kubeconfig
from hack.tools import programs

ROOT = Path(__file__).parents[2]


class Refused(Exception):
    pass


class Kube:
    def __init__(self, kubeconfig, namespace="default"):
        self.kubeconfig, self.namespace = Path(kubeconfig), namespace

    def tool(self, program, *arguments, stdin=None):
        command = [programs("test") / program, "--namespace", self.namespace, *map(str, arguments)]
        environment = os.environ | {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.kubeconfig.parent / "cache"),
        }
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def __call__(self, *arguments, stdin=None):
        return self.tool("kubectl", *arguments, stdin=stdin)

    def apply(self, document, *flags):
        return json.loads(self("apply", "-f", "-", "-o", "json", *flags, stdin=json.dumps(document)))

    def get(self, *what):
        return json.loads(self("get", *what, "-o", "json"))

    def patch(self, kind, name, changes, *flags):
        self("patch", kind, name, "--type", "merge", "--patch", json.dumps(changes), *flags)

    def edit(self, name, **spec):
        self.patch("ftj", name, {"spec": spec})

    def new_namespace(self, name, level="restricted"):
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return Kube(self.kubeconfig, name)

    def status(self, name):
        """With the current reason and message at the top level. Empty until the operator has seen the latest spec."""
        resource = self.get("ftj", name)
        status = resource["status"]
        if status["observedGeneration"] != resource["metadata"]["generation"]:
            return {}
        return status | {key: status["conditions"][0][key] for key in ("reason", "message")}

    def until(self, name, test=lambda _: True, seconds=30, **fields):
        def probe():
            status = self.status(name)
            return status if status and fields.items() <= status.items() and test(status) else None

        return eventually(probe, seconds, lambda: self("describe", "ftj,pods"))

    def children(self, kind, name, stage):
        return self.get(kind, "-l", f"lorakeet.dev/job={name},lorakeet.dev/stage={stage}")["items"]

    def events(self, name):
        items = self.get("events", "--field-selector", f"involvedObject.kind=FineTuneJob,involvedObject.name={name}")[
            "items"
        ]
        return sorted(items, key=lambda event: int(event["metadata"]["resourceVersion"]))


@contextmanager
def started_control_plane(folder, controllers="*,-node-lifecycle-controller,-taint-eviction-controller"):
    write_credentials(folder, "127.0.0.1", port := free_port())
    kube = Kube(folder / "kubeconfig")
    with control_plane(folder, "127.0.0.1", port, controllers, crd=ROOT / "crds/finetunejobs.yaml"):
        yield kube


class Operator:
    """The real process, with no more rights than the chart gives it."""

    def __init__(self, kube, release, *values, **settings):
        chart = ROOT / "charts/lorakeet"
        kube.tool("helm", "install", release, chart, "--set", ",".join(["crd.install=false", *values]))
        pod = kube.get("deployment", f"{release}-lorakeet")["spec"]["template"]["spec"]
        self.settings = json.loads(pod["containers"][0]["env"][0]["value"]) | {"healthHost": "127.0.0.1"} | settings
        self.server = json.loads(kube.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        self.token = kube("create", "token", pod["serviceAccountName"]).strip()
        self.kubeconfig, self.log = (
            kube.kubeconfig.with_name(f"{release}.{suffix}") for suffix in ("kubeconfig", "log")
        )

    @contextmanager
    def running(self, **settings):
        write_kubeconfig(self.kubeconfig, self.server, self.token)
        self.health_port, self.metrics_port = free_port(), free_port()
        text = json.dumps(self.settings | {"healthPort": self.health_port, "metricsPort": self.metrics_port} | settings)
        # Without the path, the process would run whichever checkout is installed.
        sources = f"{ROOT / 'api'}:{ROOT / 'operator'}"
        environment = {"KUBECONFIG": str(self.kubeconfig), "LORAKEET_SETTINGS": text, "PYTHONPATH": sources}
        with running([sys.executable, "-m", "lorakeet_operator"], self.log, env=environment) as process:
            yield process
