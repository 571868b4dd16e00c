import json
import re
import subprocess

import pytest

from hack.control_plane import eventually
from tests.support.kube import ROOT, Kube

pytestmark = pytest.mark.e2e


class Follower:
    """Keeps each training pod's log, which goes when the pod does."""

    def __init__(self, cluster, name):
        self._cluster = cluster
        self._name = name
        self._seen = set()
        self._logs = []

    def next_pods(self, count=1):
        """Waits until new pods are training."""

        def probe():
            pods = [pod for pod in self._cluster.running_pods(self._name) if pod not in self._seen]
            logged = len(pods) == count and self._cluster("logs", pods[0], "--container=trainer")
            return pods if logged and re.search(r"step \d+/", logged) else None

        pods = eventually(probe, 180, lambda: self._cluster("describe", "ftj,pods"))
        self._seen.update(pods)
        follow = ["kubectl", "logs", "--follow", pods[0], "--container=trainer", "--namespace", self._cluster.namespace]
        self._logs.append(subprocess.Popen(follow, stdout=subprocess.PIPE, text=True))
        return pods

    def saved_and_resumed(self):
        """Returns, for each attempt, the step that it started after, and the last one that it saved."""
        logs = [process.communicate(timeout=60)[0] for process in self._logs]
        starts = [int((re.findall(r"training from step (\d+)", log) or [1])[0]) - 1 for log in logs]
        reports = [json.loads(re.findall(r"lorakeet-report: (.*)", log)[-1]) for log in logs]
        return starts, [report["progress"]["step"] for report in reports]


def evict(cluster, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}/eviction"
    cluster("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))


def test_one_job_survives_everything_and_ends_with_the_unbroken_runs_adapter(cluster, strict):
    spec = {"training": {"maxSteps": 2500}, "lora": {"dropout": 0.1}, "maxRetries": 0}
    cluster.submit("unbroken", resources={"gpus": 0}, **spec)
    limits = {"limits": {"cpu": 1.5, "memory": "1.5Gi"}}
    strict.submit("harried", checkpoint={"everySeconds": 3}, resources=limits, helperPods=limits, **spec)
    follower = Follower(strict, "harried")
    system = Kube(cluster.kubeconfig, "lorakeet")
    storage = Kube(cluster.kubeconfig, "s3")

    evict(strict, *follower.next_pods())

    follower.next_pods()
    cluster("create", "priorityclass", "urgent", "--value=1000")
    greedy = {"name": "c", "image": "localhost/lorakeet-operator:dev", "command": ["sleep", "3"]}
    greedy["resources"] = {"limits": {"nvidia.com/gpu": 8}}
    pod = {"containers": [greedy], "priorityClassName": "urgent", "restartPolicy": "Never"}
    storage.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "urgent"}, "spec": pod})

    follower.next_pods()
    strict.edit("harried", suspend=True)
    assert strict.until("harried", seconds=60, phase="Suspended")["checkpoint"]["step"] > 0
    assert not strict.running_pods("harried")
    unbroken = cluster.finished("unbroken")
    strict.edit("harried", suspend=False)

    follower.next_pods()
    # A container with a missing image is down, and keeps its pod's data.
    server = storage("get", "pods", "-l", "app=s3", "-o", "name").strip()
    storage("set", "image", server, "s3=localhost/absent")
    leader = cluster.leader()
    system("delete", "pod", leader, "--force", "--grace-period=0")
    strict("wait", "ftj/harried", "--for=condition=Checkpointed=false", "--timeout=150s")
    assert cluster.leader() not in ("", leader)
    strict.edit("harried", suspend=True)
    assert "would lose" in strict.until("harried", reason="WaitingForSave")["message"]
    storage("set", "image", server, "s3=localhost/lorakeet-servers:dev")
    # A fast machine may reach the last step before a checkpoint is tried again.
    stopped = strict.until("harried", lambda status: status["phase"] in ("Suspended", "Succeeded"), 180)
    strict.edit("harried", suspend=False)
    if trains_on := stopped["progress"]["step"] < 2500:
        follower.next_pods()

    status = strict.finished("harried", 300)
    assert status["adapter"]["sha256"] == unbroken["adapter"]["sha256"]
    assert status["restarts"] == 2  # the eviction and the preemption
    starts, ends = follower.saved_and_resumed()
    assert starts == [0, *ends[:-1]] and ends[-1] == 2500  # no finished step was repeated
    said = {event["reason"] for event in strict.events("harried")}
    assert "CheckpointFailed" in said and "WorkLost" not in said
    # The sidecar is stopped, and the trainer's log is kept.
    eventually(lambda: not strict.running_pods("harried"))
    jobs = strict.children("jobs", "harried", "train")
    if stopped["phase"] == "Succeeded" and all("deletionTimestamp" in job["metadata"] for job in jobs):
        return  # The run finished as the suspension deleted its Job, and no pod came after.
    # A pod that finds the run finished takes no step, and only reports it.
    only_reports = stopped["phase"] == "Suspended" and not trains_on
    expected = '"summary":"2500/2500' if only_reports else "step 2500/2500"
    assert expected in strict("logs", "-l", "lorakeet.dev/stage=train", "-c", "trainer", "--tail=-1")


@pytest.mark.parametrize("how", ["evicted", "killed"])
def test_a_job_on_two_nodes_survives_losing_a_pod(cluster, project, how):
    training = {"maxSteps": 400, "learningRate": 0.0002}
    cluster.submit(
        how, training=training, resources={"nodes": 2}, checkpoint={"everySteps": 10}, maxRetries=int(how == "killed")
    )
    _, second = Follower(cluster, how).next_pods(2)
    if how == "evicted":
        evict(cluster, second)
    else:
        kill = "import psutil; [p.kill() for p in psutil.Process(1).children()]"
        subprocess.run(["kubectl", "exec", second, "--", "python", "-c", kill], check=False)
    status = cluster.finished(how)
    assert status["restarts"] == 1
    assert cluster.losses(status, project.folder / "run") == pytest.approx(
        project.run(training=training).series("loss"), abs=1e-4
    )


def test_uninstalling_deletes_no_job(cluster):
    system = Kube(cluster.kubeconfig, "lorakeet")
    cluster.submit("kept", suspend=True)
    cluster.until("kept", phase="Suspended")
    values = system.tool("helm", "get", "values", "lorakeet", "--output", "json")
    system.tool("helm", "uninstall", "lorakeet", "--wait")
    assert cluster.status("kept")["phase"] == "Suspended"
    cluster.edit("kept", maxRetries=1)
    system.tool("helm", "install", "lorakeet", ROOT / "charts/lorakeet", "--values", "-", stdin=values)
    cluster.until("kept", seconds=90, phase="Suspended")
