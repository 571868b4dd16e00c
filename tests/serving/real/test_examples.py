"""The jobs of examples/serving, and each server's command on what they publish. Folders stand for claims and images."""

import asyncio
import importlib.util
import json
import os
import re
import stat
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml
from kubernetes import client
from transformers import AutoTokenizer
from vllm.lora.resolver import LoRAResolverRegistry
from vllm.plugins.lora_resolvers.filesystem_resolver import register_filesystem_resolver

from hack.control_plane import eventually, free_port, running
from hack.tools import programs
from tests.serving.real.engine import started
from tests.support.kube import ROOT
from tests.support.project import Project, load_adapted

CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def example(name):
    return list(yaml.safe_load_all((ROOT / "examples/serving" / name).read_text()))


class Published:
    def __init__(self, folder):
        self.folder, self.runs = folder, {}
        (folder / "data").symlink_to(ROOT / "examples/data")
        project = Project(folder, None)
        for job in (document for document in example("jobs.yaml") if document["kind"] == "FineTuneJob"):
            name = job["metadata"]["name"]
            for target in job["spec"]["output"]["publish"]:
                if target["uri"].startswith("oci://"):
                    target["uri"] = f"{self.image(target['uri'].removeprefix('oci://'))}{target.pop('path', '/models')}"
                    del target["secretRef"]
            manifest = project.write(f"{name}.yaml", yaml.safe_dump(job).replace("pvc://", f"{folder}/"))
            ran = self.runs[name] = project.cli("run", manifest, "--json")
            assert ran.code == 0, ran.log
        self.answer = project.cli("chat", folder / "parrot.yaml", "-p", CHAT[0]["content"]).out.strip()
        assert self.answer.startswith("Squawk!")

    def image(self, reference):
        return self.folder / reference.replace(":", "/")

    def container(self, name):
        """Returns a Deployment's container, with the paths of its mounts replaced by folders here."""
        pod = example(name)[0]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        places = {}
        for mount in container.pop("volumeMounts"):
            (volume,) = (volume for volume in pod["volumes"] if volume["name"] == mount["name"])
            if "emptyDir" in volume:
                (place := self.folder / name / volume["name"]).mkdir(parents=True)
            elif "image" in volume:
                place = self.image(volume["image"]["reference"])
            else:
                place = self.folder / volume["persistentVolumeClaim"]["claimName"]
            places[mount["mountPath"]] = str(place)
        text = re.sub(rf"""(?<=["= ])({"|".join(places)})\b""", lambda path: places[path[0]], json.dumps(container))
        return json.loads(text)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return Published(tmp_path_factory.mktemp("cluster"))


def variables(container):
    return {entry["name"]: entry["value"] for entry in container.get("env", ())}


def test_a_server_can_read_the_claim_as_any_user(published):
    files = [path for name in ("adapters", "gguf") for path in (published.folder / "models" / name).rglob("*")]
    assert files and not [path for path in files if not path.stat().st_mode & stat.S_IROTH]


@pytest.mark.parametrize("name", ["vllm.yaml", "vllm-images.yaml"])
@torch.no_grad()
def test_vllm_runs_both_adapters_in_one_batch_as_peft_runs_each(published, name):
    container = published.container(name)
    assert container["command"] == ["vllm", "serve"]
    with patch.dict(os.environ, variables(container)), started(container["args"]) as engine:
        assert engine.arguments.port == container["ports"][0]["containerPort"]
        base, names = engine.config.model_config.model, list(published.runs)
        if not engine.arguments.lora_modules:
            register_filesystem_resolver()
            (resolver,) = map(LoRAResolverRegistry.get_resolver, LoRAResolverRegistry.get_supported_resolvers())
            names = [ran.status["runId"] for ran in published.runs.values()]
            for run_id in names:
                engine.add(run_id, asyncio.run(resolver.resolve_lora(base, run_id)).lora_path)
        tokens, _ = engine.prompt(CHAT)
        plain, *adapted = engine.logits(tokens, None, *names)
    assert tokens == AutoTokenizer.from_pretrained(base).apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    for logits, ran in zip(adapted, published.runs.values(), strict=True):
        expected = load_adapted(base, ran.adapter).eval()(input_ids=torch.tensor([tokens])).logits[0]
        torch.testing.assert_close(logits, expected, atol=0.01, rtol=0)
        assert (plain - expected).abs().max() > 1


def request(port, path, body=None):
    data = body and json.dumps(body).encode()
    asked = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(asked, timeout=120) as response:
        return json.load(response)


@contextmanager
def serving(published, name, program):
    """Runs a container's arguments, hook and probe on the loopback address, and yields the port once it is ready."""
    container, port = published.container(name), free_port()
    text = json.dumps(container).replace("0.0.0.0", "127.0.0.1")
    container = json.loads(re.sub(rf'(?<=[":]){container["ports"][0]["containerPort"]}"', f'{port}"', text))
    environment = {"PATH": f"{program.parent}:{os.defpath}"} | variables(container)
    probe, log = container["readinessProbe"], published.folder / f"{name}.log"

    def is_ready():
        if "exec" in probe:
            return not subprocess.run(probe["exec"]["command"], env=environment, capture_output=True).returncode
        with suppress(OSError):
            return request(port, probe["httpGet"]["path"])

    with running([program, *container["args"]], log, env=environment) as process:
        try:
            if hook := container.get("lifecycle"):
                subprocess.run(hook["postStart"]["exec"]["command"], env=environment, check=True, timeout=120)
            eventually(is_ready, 120, log.read_text)
            yield port
        finally:
            process.terminate()  # Ollama then ends the process that holds the model.
            process.wait(30)


@pytest.mark.parametrize(
    ("name", "group", "program"), [("llama-cpp.yaml", "llama.cpp", "llama-server"), ("ollama.yaml", "ollama", "ollama")]
)
def test_the_gguf_servers_answer_as_the_parrot(published, name, group, program):
    with serving(published, name, programs(group) / program) as port:
        question = {"model": "parrot", "messages": CHAT, "temperature": 0, "max_tokens": 64}
        (choice,) = request(port, "/v1/chat/completions", question)["choices"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (published.answer, "stop")


def kserve_models():
    """Returns the classes that KServe generates from its schema, without the servers that its package imports."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("kserve"))
    with patch.dict(sys.modules, kserve=package):
        return vars(client.models) | vars(importlib.import_module("kserve.models"))


def build(models, kind, value):
    """Builds a generated class from a manifest. A field that the class lacks, or a missing one, is an error."""
    if kind.startswith(("list[", "List[")):
        return [build(models, kind[5:-1], item) for item in value]
    if kind not in models:
        return value
    names = {field: name for name, field in models[kind].attribute_map.items()}
    types = models[kind].openapi_types
    return models[kind](**{names[field]: build(models, types[names[field]], part) for field, part in value.items()})


def test_kserve_knows_each_field_and_finds_a_merged_model_that_vllm_loads(published):
    service = build(kserve_models(), "V1beta1InferenceService", *example("kserve.yaml"))
    folder = published.image(service.spec.predictor.model.storage_uri.removeprefix("oci+native://")) / "models"
    with started([folder]) as engine:
        tokens, stops = engine.prompt(CHAT)
        answer = []
        while (token := engine.logits(tokens + answer, None)[0, -1].argmax().item()) not in stops and len(answer) < 64:
            answer.append(token)
    assert AutoTokenizer.from_pretrained(folder).decode(answer) == published.answer


def test_kaito_finds_an_adapter_of_its_base_in_the_folder_that_it_reads(published):
    inference = example("kaito.yaml")[0]["inference"]
    folder = published.image(inference["adapters"][0]["source"]["image"]) / "data"
    settings = json.loads(Path(folder, "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == inference["preset"]["name"]
