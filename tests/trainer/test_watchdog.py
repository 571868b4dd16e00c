"""What counts as a sign of life, on a clock that the test turns."""

import os

import pytest

from lorakeet.manifest import parse_job
from lorakeet.reports import Report
from lorakeet.status import Progress
from lorakeet.uris import CACHE_VARIABLE
from lorakeet_trainer.process.watchdog import Watchdog
from tests.support.manifests import manifest

LOADING = Report()
TRAINING = Report(progress=Progress(step=1, total_steps=9))


@pytest.mark.parametrize(
    ("model", "written", "report", "alive"),
    [
        ("hf://org/ours", "scratch/report-0.json", TRAINING, True),
        ("hf://org/ours", "scratch/rank-0/result/adapter/adapter_model.safetensors", TRAINING, True),
        ("hf://org/ours", "hub/models--org--ours/blobs/ab.12.incomplete", LOADING, True),
        ("s3://bucket/ours", "stores/ab/model.safetensors.12.part", LOADING, True),
        ("hf://org/ours", "scratch/rank-0/tracking/mlflow.error", TRAINING, False),
        ("hf://org/ours", "scratch/rank-0/tracking/wandb/wandb/debug.log", TRAINING, False),
        ("hf://org/ours", "hub/models--org--other/blobs/ab.12.incomplete", LOADING, False),
        ("hf://org/ours", "hub/.locks/models--org--ours/ab.lock", LOADING, False),
        ("hf://org/ours", "stores/ab/model.safetensors.12.part", LOADING, False),
        ("s3://bucket/ours", "stores/ab/model.safetensors.lock", LOADING, False),
        ("s3://bucket/ours", "stores/ab/model.safetensors.12.part", TRAINING, False),
    ],
)
def test_only_the_trainers_own_work_puts_off_a_stall(tmp_path, monkeypatch, model, written, report, alive):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "stores"))
    spec = parse_job(manifest(model={"uri": model}, runtime={"stallSeconds": 10})).spec
    (path := tmp_path / written).parent.mkdir(parents=True)
    now = 0
    watchdog = Watchdog(spec, tmp_path / "scratch", lambda: now)
    for now in range(30):
        path.write_text("x" * now)
        stall = watchdog.stall(lambda: report)
    assert (stall is None) == alive
    os.utime(path, (2**32, 2**32))  # A volume's clock may be far ahead.
    stalls = []
    while (now := now + 1) < 45:
        stalls.append(watchdog.stall(lambda: report))
    assert "did nothing for 10 seconds" in stalls[-1]
