import json

import pytest

from hack.s3 import cluster_bucket, upload_folder
from tests.support.image_rows import (
    greedy,
    image_rows,
    labelled,
    processor_of,
    reference_loss,
    vision_model,
    write_rows,
)
from tests.support.models import load_plain
from tests.support.project import load_adapted

pytestmark = pytest.mark.e2e


def test_a_job_on_images_in_a_bucket_is_trained_and_scored(cluster, project, tmp_path_factory):
    base = vision_model(project, "qwen3_vl")  # Its processor needs torchvision.
    write_rows(project, rows := image_rows())
    with cluster_bucket("e2e") as bucket:
        upload_folder(bucket, base, "seeing")
        upload_folder(bucket, project.folder / "pictures", "pictured/pictures")
        bucket.put("pictured/rows.jsonl", project.folder / "rows.jsonl")
    data = [{"uri": "s3://e2e/pictured/rows.jsonl"}]
    spec = {"datasets": data, "evaluation": {"datasets": data}, "scoring": {"maxNewTokens": 3}}
    cluster.submit("images", model={"uri": "s3://e2e/seeing"}, training={"epochs": 2}, **spec)
    status = cluster.finished("images")
    assert status["data"]["images"] == 6
    run = cluster.download(status, tmp_path_factory.mktemp("run"))
    before = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["evalLoss"]
    assert before == pytest.approx(reference_loss(load_plain(base), [labelled(base, row) for row in rows]).item(), 1e-4)
    model, processor = load_adapted(base, run / "adapter"), processor_of(run / "adapter")
    answers = [json.loads(line)["answer"] for line in (run / "predictions.jsonl").read_text().splitlines()]
    assert answers == [greedy(model, processor, row.messages[:-1], row.pictures, 3) for row in rows]
    assert "<img" in (run / "report.html").read_text()
