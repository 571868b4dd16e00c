"""Every piece of YAML in the examples and the docs is accepted by whatever it is meant for."""

import json
import re

import jsonschema
import pytest
import yaml

from lorakeet.manifest import parse_job
from lorakeet_operator.settings import Settings
from tests.support.kube import ROOT, Refused
from tests.support.manifests import manifest

SCHEMA = json.loads((ROOT / "crds/finetunejob.schema.json").read_text())


def shipped():
    found = {"jobs": [], "objects": [], "values": []}
    texts = {path.name: path.read_text() for path in sorted((ROOT / "examples").rglob("*.yaml"))}
    texts["argocd-cm.yaml"] += "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: argocd-cm}\n"  # a patch for one
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)):
            texts[f"{page.name}-{number}"] = block
    for name, text in texts.items():
        for document in yaml.safe_load_all(text):
            document = manifest(**document["spec"]) if document.keys() == {"spec"} else document  # a fragment
            group = {"FineTuneJob": "jobs", None: "values"}.get(document.get("kind"), "objects")
            if document.get("kind") not in ("PodGroup", "InferenceService", "Workspace"):  # Their CRDs are not here.
                found[group].append(pytest.param(document, id=name))
    return found


SHIPPED = shipped()


@pytest.mark.parametrize("document", SHIPPED["jobs"])
def test_every_job_is_valid_and_is_stored_as_written(api_server, document):
    parse_job(document)
    jsonschema.validate(document, SCHEMA)
    stored = api_server.apply(document, "--dry-run=server")
    assert stored["spec"] == document["spec"] and stored["status"] == {"observedGeneration": -1}


@pytest.mark.parametrize("document", SHIPPED["objects"])
def test_every_other_object_is_valid_and_may_run_in_a_restricted_namespace(api_server, document):
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    api_server.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "warning", "labels": labels}})
    document = document | {"metadata": document["metadata"] | {"namespace": "warning"}}
    stored = api_server.apply(document, "--dry-run=server", "--namespace=warning", "--warnings-as-errors")
    assert stored["metadata"]["name"] == document["metadata"]["name"]


@pytest.mark.parametrize("document", SHIPPED["values"])
def test_every_set_of_chart_values_gives_settings_that_the_operator_takes(api_server, document):
    def rendered(values):
        return api_server.tool("helm", "template", "x", ROOT / "charts/lorakeet", "-f", "-", stdin=json.dumps(values))

    text = rendered(document)
    assert text != rendered({})
    (deployment,) = (made for made in yaml.safe_load_all(text) if made and made["kind"] == "Deployment")
    Settings.model_validate_json(deployment["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"])


def test_the_nightly_command_has_the_rights_for_its_job_and_no_other(kube):
    example = ROOT / "examples/gitops/nightly.yaml"
    kube("apply", "-f", example)
    pod = next(yaml.safe_load_all(example.read_text()))["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    arguments = [word.replace("$(POD)", "tonight") for word in pod["containers"][0]["command"][1:]]
    arguments.append(f"--as=system:serviceaccount:{kube.namespace}:{pod['serviceAccountName']}")
    for name in ("support-bot", "other"):
        kube.apply(manifest(name))
    kube(*arguments)
    assert kube.get("ftj", "support-bot")["metadata"]["annotations"]["lorakeet.dev/requestedAt"] == "tonight"
    with pytest.raises(Refused, match="forbidden"):
        kube(*(word.replace("ftj/support-bot", "ftj/other") for word in arguments))
