import json

import pytest

from hack.control_plane import eventually
from lorakeet.uris import SecretRef
from tests.support import reports

pytestmark = pytest.mark.usefixtures("operator")
LIVE = {"publish": [{"uri": "s3://live/bot", "content": "merged"}]}


@pytest.mark.slow
def test_exports_added_to_a_running_job_wait_for_it_and_hold_no_gpu(job):
    pod = job.to_running(pod={"nodeSelector": {"pool": "gpu"}})
    job.edit(output=LIVE)
    job.until(phase="Running")
    assert not job.is_told_to_stop(pod) and not job.jobs("export")
    job.end(pod, 0, reports.TRAINED)
    export = job.start("export")
    assert "exported" not in job.until(phase="Exporting", reason="Exporting")
    (container,) = export["spec"]["containers"]
    assert container["image"].endswith("-cpu") and "gpu" not in json.dumps(container["resources"])
    assert "nodeSelector" not in export["spec"]
    job.end(export, 0, reports.EXPORTED)
    exported = {"merged": "s3://adapters/out/job-11111111/merged", "published": ["s3://live/bot"]}
    job.until(phase="Succeeded", reason="Exported", exported=exported, restarts=0)


@pytest.mark.slow
def test_a_succeeded_job_gets_only_the_missing_export_and_keeps_its_adapter_if_that_fails(job):
    adapter = job.to_succeeded()["adapter"]
    job.edit(output=LIVE)
    job.end(job.start("export"), 2, {"failure": "OutputNotWritable", "message": "s3://live/bot is denied"})
    job.until(phase="Failed", reason="OutputNotWritable", adapter=adapter)
    job.edit(output={"publish": [], "merge": True})
    job.end(job.start("export"), 0, reports.EXPORTED)
    job.until(phase="Succeeded", adapter=adapter)
    job.edit(output={"merge": False})
    assert "exported" not in job.until(phase="Succeeded")
    assert [len(job.jobs(stage)) for stage in ("check", "train", "export")] == [1, 1, 2]


@pytest.mark.slow
def test_a_new_run_is_published_again(job):
    job.end(job.to_running(output=LIVE), 0, reports.TRAINED)
    job.end(job.start("export"), 0, reports.EXPORTED)
    job.until(phase="Succeeded")
    job.edit(lora={"rank": 8})
    job.pass_check("22222222", adapterSha256="cd" * 32)
    job.end(job.start("export"), 0, reports.EXPORTED)
    assert "job-22222222" in job.until(phase="Succeeded")["exported"]["merged"]


def test_each_stage_gets_only_the_secrets_that_it_uses(job):
    def ref(name):
        return {"secretRef": {"name": name}}

    output = ref("out") | {"publish": [{"uri": "hf://org/bot"} | ref("hub")]}
    job.end(
        job.to_running(model=ref("base"), datasets=[{"uri": "s3://d/a"} | ref("data")], output=output),
        0,
        reports.TRAINED,
    )
    wanted = {"check": {"base", "data", "out", "hub"}, "train": {"base", "out"}, "export": {"out", "hub"}}
    for stage, names in wanted.items():
        (made,) = eventually(lambda stage=stage: job.jobs(stage))
        sources = made["spec"]["template"]["spec"]["containers"][0]["envFrom"]
        assert {s["secretRef"]["name"]: s["prefix"] for s in sources} == {n: SecretRef(name=n).prefix for n in names}


@pytest.mark.slow
def test_an_images_digest_and_the_removed_runs_come_from_the_report_and_their_names_from_the_spec(job):
    images = [{"uri": "oci://images.example/bot", "versioned": True}, {"uri": "oci://images.example/bot:gguf"}]
    publish = [{"uri": "s3://live/bot", "versioned": True}, images[0], images[1] | {"content": "gguf"}]
    job.end(job.to_running(output={"publish": publish, "keepRuns": 2}), 0, reports.TRAINED)
    digests = [f"sha256:{digit * 64}" for digit in "01"]
    removed = {"removed": [f"{number:08}" for number in range(13)], "removedCount": 20}
    export = job.start("export")
    assert export["spec"]["containers"][0]["resources"]["requests"]["memory"] == "1697Mi"
    job.end(export, 0, reports.EXPORTED | removed | {"digests": digests})
    uris = ["s3://live/bot/job-11111111", "oci://images.example/bot:job-11111111", "oci://images.example/bot:gguf"]
    gguf = "s3://adapters/out/job-11111111/gguf/job.gguf"
    job.until(
        phase="Succeeded",
        exported={"gguf": gguf, "published": uris, "digests": dict(zip(uris[1:], digests, strict=True))},
    )
    said = eventually(lambda: (found := removals(job)) and len(found) == 2 and " ".join(found))
    assert all(f"job-{number:08}" in said for number in range(13)) and "7 more" in said

    job.edit(output={"publish": publish[2:], "keepRuns": None})
    job.until(phase="Succeeded", exported={"gguf": gguf, "published": uris[2:], "digests": {uris[2]: digests[1]}})
    assert len(job.jobs("export")) == 1
    job.edit(output={"gguf": {"quantization": "f16"}})
    job.end(job.start("export"), 0, reports.EXPORTED | {"digests": digests[:1]})
    job.until(phase="Succeeded", exported={"gguf": gguf, "published": uris[2:], "digests": {uris[2]: digests[0]}})
    job.edit(output={"publish": [], "gguf": None, "keepRuns": 1})
    pod = job.start("export")
    job.edit(suspend=True)
    eventually(lambda: job.is_told_to_stop(pod))
    job.end(pod, 75, {"removed": ["22222222"], "removedCount": 1})
    job.until(phase="Suspended")
    job.edit(suspend=False)
    job.end(job.start("export"), 0, reports.EXPORTED)
    assert "exported" not in job.until(phase="Succeeded", reason="Trained")
    assert len(removals(job)) == 3 and any("job-22222222" in message for message in removals(job))


def removals(job):
    return [e["message"] for e in job.kube.events(job.name) if (e["reason"], e["type"]) == ("RunsRemoved", "Normal")]
