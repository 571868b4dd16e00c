"""What earlier versions stored must keep opening. Never regenerate `stored/`: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.project import assert_merged, load_adapted, mean_loss

STORED = Path(__file__).parent / "stored"
FORMATS = sorted(STORED.iterdir())


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_a_finished_run_is_reused_and_a_paused_one_goes_on(project, stored):
    folder = shutil.copytree(stored, project.folder / "stored")
    finished, paused = (project.cli("run", folder / f"{name}.yaml", "--json") for name in ("finished", "paused"))
    assert finished.ready["reason"] == "Reused" and "training from step 3" in paused.log
    for key in ("loss", "gradNorm", "evalLoss"):
        assert paused.series(key) == pytest.approx(finished.series(key), abs=1e-5)
    old, new = (json.loads((ran.adapter.parent / "run.json").read_text()) for ran in (finished, paused))
    assert old.keys() <= new.keys() and old["training"].keys() <= new["training"].keys()


@pytest.mark.parametrize(("name", "words"), [("experts", "routed experts"), ("unquantized", "unquantized")])
def test_a_recipe_whose_layers_were_wrong_keeps_its_old_run_with_a_warning_and_else_gets_a_new_id(project, name, words):
    folder = shutil.copytree(STORED / f"format-1-{name}", project.folder / "stored")
    old = project.cli("run", folder / "finished.yaml", "--json")
    assert [one["reason"] for one in old.status["warnings"]].count("OldTargets") == 1 and words in old.log
    assert (name == "experts") == any(".experts." in key for key in old.weights)
    losses = old.series("loss")
    shutil.rmtree(folder / "finished")
    new = project.cli("run", folder / "finished.yaml", "--json")
    assert new.status["runId"] != old.status["runId"] and words not in new.log
    assert not any(".experts." in key for key in new.weights) and new.series("loss") != losses


def test_an_old_adapter_of_experts_can_now_be_merged_and_continued(project):
    folder = shutil.copytree(STORED / "format-1-experts", project.folder / "stored")
    manifest = folder / "finished.yaml"
    manifest.write_text(manifest.read_text().replace("uri: finished", "uri: finished\n    merge: true"))
    ran = project.cli("run", manifest, "--json")
    assert_merged(ran.merged, folder / "model", ran.adapter)
    spec = {"base": folder / "model", "training": {"maxSteps": 1, "batchSize": 24}}
    continued = project.run(lora={"initFrom": {"uri": str(ran.adapter)}, "rank": None, "alpha": None}, **spec)
    expected = mean_loss(load_adapted(folder / "model", ran.adapter), project.examples(**spec)).item()
    assert continued.series("loss") == pytest.approx([expected], abs=1e-5)
