import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hack.s3 import KEYS, cluster_bucket
from tests.support import registry
from tests.support.hub import files_of
from tests.support.project import assert_merged

pytestmark = pytest.mark.e2e


def store_older_run(project, name):
    """Trains a run of the job on this machine, and returns its id once it is in the job's output."""
    document = yaml.safe_load(project.manifest().read_text()) | {"metadata": {"name": name}}
    ran = project.cli("run", project.write("older.yaml", yaml.safe_dump(document)), "--json")
    with cluster_bucket("e2e") as bucket:
        for path in filter(Path.is_file, ran.adapter.parent.rglob("*")):
            bucket.put(f"{name}/{path.relative_to(project.folder / 'out')}", path)
    return ran.status["runId"]


def test_merge_and_publish_are_added_to_a_succeeded_job(cluster, project):
    spec = {
        "model": {"uri": "s3://e2e/tied"},
        "tokenizer": {"addTokens": [f"<{number}>" for number in range(100)], "eosToken": "<stop>"},
        "training": {"maxSteps": 30},
        "evaluation": {"fraction": 0.1},
        "tracking": {"tensorboard": {}, "wandb": {}},
        "pod": {"env": [{"name": "WANDB_MODE", "value": "offline"}]},
    }
    older = store_older_run(project, "served")
    host = registry.install(home := cluster.new_namespace("images"), cluster, project.folder)
    cluster.submit("served", **spec)
    watch = [sys.executable, "-m", "lorakeet_cli", "watch", "served", "--json"]
    watched = subprocess.run(watch, capture_output=True, text=True, timeout=300)
    assert watched.returncode == 0 and "30/30 (100%)" in watched.stderr and "│" in watched.stderr, watched.stderr
    trained = json.loads(watched.stdout)
    assert {"NeedsMergeToServe", "TrackerUnavailable"} & {e["reason"] for e in cluster.events("served")} == {
        "NeedsMergeToServe"
    }

    # From here on, only the Secrets of the URIs have the right key.
    own = {"secretRef": {"name": "s3"}}
    wrong = [{"name": name, "value": "not-the-secret"} for name in KEYS]
    publish = [
        {"uri": "s3://e2e/live", "content": "merged"} | own,
        {"uri": f"oci://{host}/team/served:live", "secretRef": {"name": "registry"}},
        {"uri": "s3://e2e/versions", "content": "gguf", "versioned": True} | own,
    ]
    output = {"merge": True, "publish": publish, "keepRuns": 1} | own
    cluster.edit("served", model=own, output=output, pod={"env": wrong})
    status = cluster.finished("served")
    assert (status["reason"], status["adapter"]) == ("Exported", trained["adapter"])
    pods = cluster.get("pods", "-l", "lorakeet.dev/job=served")["items"]
    assert sorted(
        (
            pod["metadata"]["labels"]["lorakeet.dev/stage"],
            "gpu" in json.dumps(pod["spec"]["containers"][0]["resources"]),
        )
        for pod in pods
    ) == [("check", False), ("export", False), ("train", True)]

    run = cluster.download(status, project.folder / "run")
    for merged in (run / "merged", cluster.download(status, project.folder / "live", "live/")):
        model = assert_merged(merged, project.models(chat=False, tie_word_embeddings=True), run / "adapter")
        assert model.lm_head.weight is model.model.embed_tokens.weight and len(model.lm_head.weight) > 384
    digest = status["exported"]["digests"][publish[1]["uri"]]
    with registry.forwarded(home, project.folder) as local:
        pulled = registry.Skopeo(project.folder, project.folder / "tls.crt").files(
            f"oci://{local}/team/served@{digest}"
        )
    assert pulled == {f"/models/{name}": content for name, content in files_of(run / "adapter").items()}
    assert registry.PASSWORD not in cluster("logs", "--tail=-1", "-l", "lorakeet.dev/stage=export")
    version = cluster.download(status, project.folder / "version", f"versions/{status['runId']}/")
    assert files_of(run / "gguf").items() <= files_of(version).items() and (version / "served.gguf").exists()
    (removal,) = [event["message"] for event in cluster.events("served") if event["reason"] == "RunsRemoved"]
    assert older in removal and not cluster.download(status, project.folder / "older", f"served/{older}/").exists()
    assert list(run.glob("tensorboard/events.*")) and list(run.glob("wandb/*.wandb"))

    where = f"/api/v1/namespaces/lorakeet/pods/{cluster.leader()}:9090/proxy/metrics"
    assert 'lorakeet_job_step{name="served",namespace="default"} 30.0' in cluster("get", "--raw", where)
