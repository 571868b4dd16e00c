"""A folder with a manifest and data, driven through the command line as a user would."""

import io
import json
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lorakeet_cli.main import main
from lorakeet_trainer.compat import peft
from tests.support.manifests import manifest, merged
from tests.support.models import load_plain, rows


def jsonl(items):
    return "".join(json.dumps(item) + "\n" for item in items)


@dataclass
class Ran:
    code: int
    out: str
    log: str

    @property
    def status(self):
        return json.loads(self.out)

    @property
    def ready(self):
        return self.status["conditions"][0]

    @property
    def adapter(self):
        return Path(self.status["adapter"]["uri"])

    @property
    def merged(self):
        return Path(self.status["exported"]["merged"])

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.adapter.parent / "metrics.jsonl").read_text().splitlines()]

    @property
    def weights(self):
        return load_file(self.adapter / "adapter_model.safetensors")

    def load_as_the_model_card_says(self):
        code = textwrap.dedent((self.adapter / "README.md").read_text().split("## Use\n")[1].partition("## ")[0])
        exec(code.replace("path/to/this/folder", str(self.adapter)), names := {})
        return names["model"]

    def series(self, key):
        return [row[key] for row in self.metrics if key in row]


class Project:
    def __init__(self, folder, models):
        self.folder, self.models, self._outputs = folder, models, 0
        self.write("rows.jsonl", jsonl(rows()))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def manifest(self, base=None, data=None, **spec):
        """`base` is the model's folder, and `data` is laid over the one data set."""
        usual = {
            "model": {"uri": str(base or self.models()), "dtype": "float32"},
            "datasets": [{"uri": "rows.jsonl"} | (data or {})],
            "lora": {"rank": 4, "alpha": 8},
            "training": {"batchSize": 6, "learningRate": 0.01},
            "output": {"uri": "out"},
        }
        return self.write("job.yaml", yaml.safe_dump(manifest(**merged(usual, spec))))

    def cli(self, *arguments):
        out, log = io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(log):
            code = main(list(map(str, arguments)))
        return Ran(code, out.getvalue(), log.getvalue())

    def spawn(self, *arguments, **options):
        command = [sys.executable, "-m", "lorakeet_cli", *map(str, arguments)]
        return subprocess.Popen(command, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options)

    def _expect(self, code, ran):
        assert ran.code == code, ran.log
        return ran

    def run(self, *flags, code=0, **spec):
        return self._expect(code, self.cli("run", self.manifest(**spec), "--json", *flags))

    def run_afresh(self, *flags, **spec):
        """In an output of its own, where nothing can be reused."""
        self._outputs += 1
        return self.run(*flags, **spec | {"output": {"uri": f"out-{self._outputs}"}})

    def check(self, code=0, **spec):
        return self._expect(code, self.cli("check", self.manifest(**spec), "--json"))

    def refusal(self, reason, **spec):
        """The message with which the check fails."""
        ran = self.check(code=2, **spec)
        assert ran.ready["reason"] == reason, ran.log
        assert "Traceback" not in ran.log
        return ran.ready["message"]

    def examples(self, **spec):
        ran = self._expect(0, self.cli("preview", self.manifest(**spec), "--json", "-n", 10_000))
        return [json.loads(line) for line in ran.out.splitlines()]

    def texts(self, **spec):
        """Each example with its targets in brackets."""
        ran = self._expect(0, self.cli("preview", self.manifest(**spec), "-n", 10_000))
        return [part.partition("\n")[2].removesuffix("\n") for part in ran.out.split("--- example ")[1:]]


def mean_loss(model, examples):
    """The reference: the model's own loss, one example at a time, weighted by its targets."""
    total, count = 0, 0
    for example in examples:
        targets = sum(label != -100 for label in example["labels"])
        inputs = {key: torch.tensor([value], device=model.device) for key, value in example.items()}
        total, count = total + model(**inputs, use_cache=False).loss * targets, count + targets
    return total / count


def load_adapted(base, adapter, **options):
    model = load_plain(base, **options)
    if (size := len(AutoTokenizer.from_pretrained(adapter))) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(size)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)


def gradient_norm(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double().norm().item()


def assert_merged(merged, base, adapter):
    """In plain transformers, the merged model has the adapter's logits, as far as 16-bit weights allow."""
    model, loading = load_plain(merged, output_loading_info=True)
    assert not any(loading.values()), loading
    known = len(AutoTokenizer.from_pretrained(merged))
    assert known == len(AutoTokenizer.from_pretrained(adapter))
    ids, adapted = torch.arange(known - 24, known)[None], load_adapted(base, adapter).eval()
    with torch.no_grad():
        ours, theirs = model(input_ids=ids).logits[..., :known], adapted(input_ids=ids).logits[..., :known]
        with adapted.disable_adapter():
            untrained = adapted(input_ids=ids).logits[..., :known]
    # The median, since a rounded router may send one token to another expert.
    error, change = ((logits - theirs).norm(dim=-1).median() for logits in (ours, untrained))
    assert error < 0.03 * theirs.norm(dim=-1).median() and error < 0.1 * change
    return model
