"""The reconcile function under random orders of events, with passes that die half-way."""

import copy
import itertools
import json
from datetime import UTC, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.base import digest
from lorakeet_operator.attempt import has_ended, job_uid_of
from lorakeet_operator.reconcile import Observed, reconcile
from lorakeet_operator.settings import Settings
from tests.support import reports
from tests.support.manifests import manifest, merged

SETTINGS = Settings(gpu_image="gpu", cpu_image="cpu")


def stage_of(item):
    return item["metadata"]["labels"]["lorakeet.dev/stage"]


def run_hash(spec):
    return digest(spec.get("lora", {}).get("rank", 16))[:8]


class Simulation:
    """Only as much of Kubernetes as the reconcile function can see."""

    def __init__(self):
        self.resource = manifest(maxRetries=1000)
        self.resource["metadata"] |= {"uid": "u", "generation": 1}
        self.jobs, self.pods, self.uids, self.step = [], [], itertools.count(), 0
        self.now = datetime(2030, 1, 1, tzinfo=UTC)

    def reconcile(self, survives=3):
        self.now += timedelta(seconds=100)
        decision = reconcile(Observed(*copy.deepcopy((self.resource, self.jobs, self.pods)), self.now), SETTINGS)
        for job in self.jobs:
            if job in decision.delete:
                job["metadata"]["deletionTimestamp"] = "now"
        for job in decision.create if survives > 1 else ():
            if all(other["metadata"]["name"] != job["metadata"]["name"] for other in self.jobs):
                job["metadata"]["uid"] = str(next(self.uids))
                self.jobs.append(job)
        if survives > 2:
            self.resource["status"] = decision.status.dump()
        return decision

    def edit(self, **spec):
        self.resource = merged(
            self.resource, {"spec": spec, "metadata": {"generation": self.resource["metadata"]["generation"] + 1}}
        )

    def rerun(self):
        self.resource["metadata"]["annotations"] = {"lorakeet.dev/requestedAt": str(next(self.uids))}

    def job_controller(self):
        for job in list(self.jobs):
            pods = [pod for pod in self.pods if job_uid_of(pod) == job["metadata"]["uid"]]
            if "deletionTimestamp" in job["metadata"]:
                if all(map(has_ended, pods)):
                    self.jobs.remove(job)
                    self.pods = [pod for pod in self.pods if pod not in pods]
            elif not pods and "status" not in job:
                owner = {"kind": "Job", "uid": job["metadata"]["uid"]}
                metadata = {
                    "uid": str(next(self.uids)),
                    "labels": job["metadata"]["labels"],
                    "ownerReferences": [owner],
                }
                state = {"name": "trainer", "state": {"running": {"startedAt": self.now.isoformat()}}}
                task = json.loads(job["spec"]["template"]["spec"]["containers"][0]["env"][-1]["value"])
                self.pods.append(
                    {"metadata": metadata, "task": task, "status": {"phase": "Running", "containerStatuses": [state]}}
                )
            elif pods and has_ended(pods[0]):
                kind = "Complete" if pods[0]["status"]["phase"] == "Succeeded" else "Failed"
                job["status"] = {"conditions": [{"type": kind, "status": "True", "message": ""}]}

    def end(self, stage, code):
        for pod in self.pods:
            if stage_of(pod) == stage and not has_ended(pod):
                self.step += 1
                good = reports.checked(run_hash(pod["task"]["job"]["spec"])) if stage == "check" else reports.TRAINED
                report = {0: good, 1: {}, 2: {"failure": "Diverged", "message": "m"}, 75: reports.saved(self.step)}[
                    code
                ]
                state = {"terminated": {"exitCode": code, "message": json.dumps(report)}}
                pod["status"] = {
                    "phase": "Failed" if code else "Succeeded",
                    "containerStatuses": [{"name": "trainer", "state": state}],
                }

    def someone_deletes(self, kind):
        """Jobs go without waiting for their pods; only pods that have ended are collected."""
        if kind == "jobs":
            self.jobs = []
        else:
            self.pods = [pod for pod in self.pods if not has_ended(pod)]


def action(name, *arguments, **options):
    return st.builds(
        lambda *a, **o: (name, a, o),
        *map(st.sampled_from, arguments),
        **{k: st.sampled_from(v) for k, v in options.items()},
    )


PROGRESS = st.just(("advance", (), {}))
ACTIONS = st.one_of(
    PROGRESS,
    action("reconcile", [1, 2, 3]),
    action("job_controller"),
    action("end", ["check", "train"], [0, 0, 1, 2, 75]),
    action("end", ["check"], [0]),
    action("edit", lora=[{"rank": 8}, {"rank": 16}]),
    action("edit", resources=[{"gpus": 1}, {"gpus": 2}], suspend=[False, False, True]),
    action("rerun"),
    action("someone_deletes", ["jobs", "pods"]),
)


@settings(max_examples=300)
@given(st.lists(st.tuples(ACTIONS, st.booleans()), min_size=10, max_size=50))
def test_never_two_trainers_and_the_last_spec_always_wins(actions):
    world = Simulation()
    for (name, arguments, options), then_advance in actions:
        if name != "advance":
            getattr(world, name)(*arguments, **options)
        if name == "advance" or then_advance:
            world.reconcile()
            world.job_controller()
        assert sum(stage_of(pod) == "train" and not has_ended(pod) for pod in world.pods) <= 1
        assert sum(stage_of(job) == "train" and "status" not in job for job in world.jobs) <= 1

    world.job_controller()
    for stage in ("check", "train"):
        world.end(stage, 75)
    for _ in range(3):  # failures from before come to light, which an edit then clears
        world.job_controller()
        world.reconcile()
    world.edit(suspend=False)
    for _ in range(16):
        world.reconcile()
        world.job_controller()
        world.end("check", 0)
        world.end("train", 0)
    status, last = world.resource["status"], world.reconcile()
    assert status["phase"] == "Succeeded"
    assert status["adapter"]["uri"] == f"s3://adapters/out/job-{run_hash(world.resource['spec'])}/adapter"
    assert (last.status.dump(), last.create, last.delete, last.events) == (status, [], [], [])
