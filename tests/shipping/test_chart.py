import json

import pytest
import yaml

from lorakeet import __version__
from tests.support.kube import ROOT, Kube, Refused

CHART = ROOT / "charts/lorakeet"


def rendered(*values):
    text = Kube("unused").tool("helm", "template", "lorakeet", CHART, *(f"--set={value}" for value in values))
    return {document["kind"]: document for document in yaml.safe_load_all(text) if document}


def test_the_images_follow_the_registry_and_the_version():
    pod = rendered("image.registry=example.com/ml", "image.cpuTrainer=own@sha256:1")["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    settings = json.loads(container["env"][0]["value"])
    assert container["image"] == f"example.com/ml/lorakeet-operator:{__version__}"
    assert (settings["gpuImage"], settings["cpuImage"]) == (
        f"example.com/ml/lorakeet-trainer:{__version__}",
        "own@sha256:1",
    )


@pytest.mark.parametrize("value", ["image.registy=typo", "image.pullPolicy=sometimes", "watchNamespaces={team-*}"])
def test_wrong_values_are_refused(value):
    with pytest.raises(Refused, match="schema"):
        rendered(value)


def test_the_chart_installs_the_same_crd_as_the_file():
    assert (
        rendered()["CustomResourceDefinition"]["spec"]
        == yaml.safe_load((ROOT / "crds/finetunejobs.yaml").read_text())["spec"]
    )
