"""What earlier versions stored must keep opening. Never regenerate `stored/`: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest

FORMATS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_a_finished_run_is_reused_and_a_paused_one_goes_on(project, stored):
    folder = shutil.copytree(stored, project.folder / "stored")
    finished, paused = (project.cli("run", folder / f"{name}.yaml", "--json") for name in ("finished", "paused"))
    assert finished.ready["reason"] == "Reused" and "training from step 3" in paused.log
    for key in ("loss", "gradNorm", "evalLoss"):
        assert paused.series(key) == pytest.approx(finished.series(key), abs=1e-5)
    old, new = (json.loads((ran.adapter.parent / "run.json").read_text()) for ran in (finished, paused))
    assert old.keys() <= new.keys() and old["training"].keys() <= new["training"].keys()
