"""These tests cover what a spec and the cluster's defaults put into a Job."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity

from lorakeet.base import quantity_value
from lorakeet.manifest import parse_job
from lorakeet.memory import Footprint
from lorakeet_operator.mounts import scratch_bytes
from lorakeet_operator.settings import Settings
from tests.support.manifests import manifest
from tests.support.reports import FOOTPRINT
from tests.support.simulation import Simulation

QUEUE = "kueue.x-k8s.io/queue-name"
GPU = {"nvidia.com/gpu": "1"}


def jobs(settings=(), labels=(), **spec):
    """Returns the check's Job and the training Job."""
    world = Simulation()
    world.settings = Settings.model_validate({"gpuImage": "gpu", "cpuImage": "cpu", **dict(settings)})
    world.resource["metadata"]["labels"] = dict(labels)
    world.edit(**spec)
    world.advance()
    world.end("check", 0)
    world.advance()
    return world.jobs


def pod(job):
    return job["spec"]["template"]["spec"]


def resources(job):
    return pod(job)["containers"][0]["resources"]


def told(job):
    return json.loads(pod(job)["containers"][0]["env"][-1]["value"])["job"]["spec"]


NUMBERS = st.from_regex(r"\+?([0-9]{1,4}(\.[0-9]{0,3})?|\.[0-9]{1,3})", fullmatch=True)
SUFFIXES = ["", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "e3", "E6", "e-2"]


@given(st.one_of(st.tuples(NUMBERS, st.sampled_from(SUFFIXES)).map("".join), st.floats(1e-6, 1e18), st.integers(0, 99)))
def test_a_quantity_means_what_it_does_to_kubernetes(quantity):
    cpu = parse_job(manifest(resources={"cpu": quantity})).spec.resources.cpu
    assert quantity_value(cpu) == pytest.approx(float(parse_quantity(quantity)), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("asked", "requests", "limits"),
    [
        ({"cpu": 0.5, "memory": "8Gi"}, {"cpu": "0.5", "memory": "8Gi"}, {"memory": "8Gi"}),
        (
            {"limits": {"cpu": 0.25, "memory": "1Gi"}},
            {"cpu": "0.25", "memory": "1Gi"},
            {"cpu": "0.25", "memory": "1Gi"},
        ),
        ({"memory": "8Gi", "requests": {"memory": "2Gi"}}, {"cpu": "1", "memory": "2Gi"}, {"memory": "8Gi"}),
        ({"memory": "8Gi", "limits": {"memory": "0"}, "requests": {"cpu": 0}}, {"memory": "8Gi"}, {}),
        ({"requests": {"rdma/hca": 1, "memory": "0"}}, {"cpu": "1", "rdma/hca": "1"}, {"rdma/hca": "1"}),
    ],
)
def test_requests_and_limits_lie_over_the_computed_ones(asked, requests, limits):
    no_disk = {"jobDefaults": {"resources": {"requests": {"ephemeral-storage": "0"}}}}
    assert resources(jobs(no_disk, resources=asked)[1]) == {"requests": requests, "limits": limits | GPU}


def test_a_jobs_own_amounts_win_over_the_defaults_and_the_trainer_is_told_its_share():
    amounts = {"requests": {"cpu": "2"}, "limits": {"cpu": "8", "memory": "4Gi"}}
    defaults = {"jobDefaults": {"resources": amounts, "helperPods": amounts}}
    check, train = jobs(defaults, resources={"memory": "9Gi"}, helperPods={"cpu": "1"})
    assert resources(check) == {"requests": {"cpu": "1", "memory": "1Gi"}, "limits": amounts["limits"]}
    assert resources(train)["limits"] == {"cpu": "8", "memory": "9Gi"} | GPU
    assert told(train)["resources"] == {"cpu": "2", "memory": "9Gi"}
    assert told(jobs(defaults, startTimeoutSeconds=5)[1])["resources"] == {"cpu": "2", "memory": "4Gi"}
    assert not told(train).keys() & {"helperPods", "startTimeoutSeconds"}


@pytest.mark.parametrize(("output", "gib"), [("s3://bucket/out", 7), ("pvc://claim/out", 2), ("/mnt/out", 2)])
def test_images_take_the_nodes_disk_only_if_they_are_downloaded_and_their_features_always(output, gib):
    spec = parse_job(manifest(output={"uri": output})).spec
    images = Footprint.model_validate(FOOTPRINT | {"imageFiles": 5 * 2**30, "imageCache": 2 * 2**30})
    assert scratch_bytes(spec, images, "") - scratch_bytes(spec, Footprint.model_validate(FOOTPRINT), "") == gib * 2**30


def test_a_queued_job_asks_for_no_disk_unless_it_says_so():
    assert "ephemeral-storage" in resources(jobs()[1])["requests"]
    assert "ephemeral-storage" not in resources(jobs(labels={QUEUE: "gpu"})[1])["requests"]
    _, train = jobs(pod={"jobLabels": {QUEUE: "gpu"}}, resources={"requests": {"ephemeral-storage": "9Gi"}})
    assert resources(train)["requests"]["ephemeral-storage"] == "9Gi"


def test_each_stage_gets_its_queue_and_only_the_training_pods_join_a_gang():
    gang = {"scheduling.x-k8s.io/pod-group": "g", "scheduling.volcano.sh/group-min-member": "2", "team": "birds"}
    marks = dict.fromkeys(("labels", "annotations", "jobLabels", "jobAnnotations"), gang)
    check, train = jobs(labels={QUEUE: "gpu"}, pod=marks, helperPods={"jobLabels": {QUEUE: "cpu"}})
    for job, queue, kept in ((check, "cpu", {"team"}), (train, "gpu", gang.keys())):
        assert job["metadata"]["labels"][QUEUE] == queue
        for metadata in (job["metadata"], job["spec"]["template"]["metadata"]):
            assert metadata["labels"].keys() & gang == metadata["annotations"].keys() & gang == kept


def test_autoscalers_are_asked_to_leave_a_training_pod_alone_unless_the_job_says_otherwise():
    check, train = jobs(pod={"annotations": {"karpenter.sh/do-not-disrupt": "false"}})
    assert train["spec"]["template"]["metadata"]["annotations"] == {
        "karpenter.sh/do-not-disrupt": "false",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    }
    assert len(check["spec"]["template"]["metadata"]["annotations"]) == 1


def test_without_a_fixed_user_the_cluster_chooses_one():
    ids = {"runAsUser", "runAsGroup", "fsGroup"}
    assert ids < pod(jobs()[1])["securityContext"].keys()
    context = pod(jobs({"fixedUser": False})[1])["securityContext"]
    assert context["runAsNonRoot"] and not ids & context.keys()


def test_the_caches_cap_reaches_the_pods_in_bytes():
    for job in jobs({"modelCacheClaim": "models", "modelCacheMaxSize": "2Ki"}):
        assert {"name": "LORAKEET_CACHE_MAX_BYTES", "value": "2048"} in pod(job)["containers"][0]["env"]


def test_claims_replace_the_gpu_limit_unless_its_name_is_given():
    claims = [{"name": "nic", "resourceClaimName": "shared", "request": "one"}]
    _, train = jobs(resources={"claims": claims})
    assert (resources(train)["limits"], resources(train)["claims"]) == ({}, [{"name": "nic", "request": "one"}])
    assert resources(jobs(resources={"claims": claims, "gpuResourceName": "nvidia.com/gpu"})[1])["limits"] == GPU
