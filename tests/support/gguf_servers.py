"""The real llama-server and Ollama on loopback ports, started by the commands that a GGUF file's card gives."""

import os
import re
import shlex
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
import torch

from hack.control_plane import eventually, free_port, running
from hack.tools import programs
from tests.support.marks import long


def slow_or_long(slow, cases):
    """Returns the cases, with these marked as slow and the others as long."""
    return [pytest.param(case, marks=pytest.mark.slow) if case in slow else long(case) for case in cases]


def gguf_of(ran):
    return Path(ran.status["exported"]["gguf"])


def commands(page, program):
    """The commands of a page that start with the program."""
    return [shlex.split(line) for line in re.findall(rf"^{program} .*", page.read_text(), re.MULTILINE)]


class _Client:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._session = requests.Session()
        self._session.trust_env = False

    def post(self, path, **body):
        answer = self._session.post(self.url + path, json=body, timeout=120)
        assert answer.ok, answer.text
        return answer.json()

    def get(self, path):
        with suppress(requests.ConnectionError):
            answer = self._session.get(self.url + path, timeout=10)
            return answer.json() if answer.ok else None

    def wait(self, path, process, log):
        eventually(lambda: process.poll() is not None or self.get(path), 60, log.read_text)
        assert process.poll() is None, log.read_text()[-3000:]


class LlamaServer(_Client):
    def ids(self, text, add_special=False):
        return self.post("/tokenize", content=text, add_special=add_special)["tokens"]

    def logprobs(self, ids, size):
        """Those of the token after `ids`. An "a" is forced, as the server reports nothing for part of a letter."""
        settings = {"n_predict": 1, "n_probs": size, "cache_prompt": False, "logit_bias": [["a", 1000]]}
        (step,) = self.post("/completion", prompt=ids, **settings)["completion_probabilities"]
        by_id = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
        return torch.tensor([by_id[index] for index in range(size)])

    def chat(self, messages, **options):
        return self.post("/v1/chat/completions", messages=messages, temperature=0, **options)

    def prompt_ids(self, messages):
        """The tokens of a chat's prompt. A real request confirms their number."""
        ids = self.ids(self.post("/apply-template", messages=messages)["prompt"], add_special=True)
        assert self.chat(messages, max_tokens=1, logit_bias=[["a", 1000]])["usage"]["prompt_tokens"] == len(ids)
        return ids


@contextmanager
def llama_server(file, *flags, page=None):
    (command, *_) = commands(page or file.with_name("README.md"), "llama-server")
    server = LlamaServer(port := free_port())
    with tempfile.TemporaryDirectory() as home:
        settings = {"PATH": str(programs("llama.cpp")), "HOME": home, "LLAMA_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}
        settings |= {"LLAMA_ARG_HOST": "127.0.0.1", "LLAMA_ARG_PORT": str(port), "LLAMA_ARG_THREADS": "1"}
        with running([*command, *flags], log := Path(home, "log"), cwd=file.parent, env=settings) as process:
            server.wait("/health", process, log)
            yield server


class Ollama(_Client):
    def __init__(self, home):
        super().__init__(port := free_port())
        self.environment = {
            "PATH": str(programs("ollama")),
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }

    def run(self, command, folder):
        done = subprocess.run(command, cwd=folder, env=self.environment, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, file):
        create, _ = commands(file.with_name("README.md"), "ollama")
        self.run(create, file.parent)
        self.model = create[2]

    def chat(self, messages, options=(), **request):
        options = {"temperature": 0, "num_thread": 1} | dict(options)
        return self.post("/api/chat", model=self.model, messages=messages, stream=False, options=options, **request)

    def prompt(self, messages):
        return self.chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextmanager
def ollama_server(home):
    server = Ollama(home)
    with running(["ollama", "serve"], log := home / "log", env=server.environment, start_new_session=True) as process:
        try:
            server.wait("/api/version", process, log)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)  # Each loaded model has a process of its own.
