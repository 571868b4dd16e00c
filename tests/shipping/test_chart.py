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


@pytest.mark.parametrize(
    "value",
    ["image.registy=typo", "image.pullPolicy=sometimes", "watchNamespaces={team-*}", "jobDefaults.pod.toleration=typo"],
)
def test_wrong_values_are_refused(value):
    with pytest.raises(Refused, match="schema"):
        rendered(value)


def test_the_chart_installs_the_same_crd_as_the_file():
    assert (
        rendered()["CustomResourceDefinition"]["spec"]
        == yaml.safe_load((ROOT / "crds/finetunejobs.yaml").read_text())["spec"]
    )


def test_the_service_monitor_finds_the_operators_port_and_the_dashboard_is_json():
    assert not rendered().keys() & {"ServiceMonitor", "ConfigMap"} and "Service" not in rendered(
        "metrics.enabled=false"
    )
    made = rendered("metrics.serviceMonitor.enabled=true", "metrics.dashboard.enabled=true")
    monitor = made["ServiceMonitor"]["spec"]
    service = made["Service"]
    pod = made["Deployment"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    (port,) = service["spec"]["ports"]
    (container,) = pod["spec"]["containers"]
    served = {"name": port["targetPort"], "containerPort": json.loads(container["env"][0]["value"])["metricsPort"]}
    assert monitor["endpoints"][0]["port"] == port["name"] and served in container["ports"]
    assert json.loads(made["ConfigMap"]["data"]["lorakeet.json"]) == yaml.safe_load(
        (CHART / "dashboard.yaml").read_text()
    )
