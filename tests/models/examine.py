"""Trains a tiny model of one architecture as a user would, and compares the results with transformers and peft."""

import copy
import json
import random
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from lorakeet_trainer.compat import bitsandbytes, peft

# isort: split
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakeet_trainer.model.draws import Draws
from lorakeet_trainer.model.families import family_of
from lorakeet_trainer.model.layers import attention
from lorakeet_trainer.model.weights.formats import StoredWeight
from lorakeet_trainer.train import loop, stage
from lorakeet_trainer.train.rollouts import Rollouts
from tests.models.tiny import model_class, save_tiny_model, tiny_config
from tests.support.models import make_tokenizer
from tests.support.project import Project, jsonl
from tests.support.quantized import looked_up
from tests.support.scoring import predictions
from tests.support.tiles import small_tiles

TWO_STEPS = {"maxSteps": 2, "batchSize": 3, "maxGradNorm": 0, "scheduler": "constant", "warmupSteps": 0}
ON_DISK = {"offload": "disk", "maxMemory": {"cpu": "1Ki"}, "activationCheckpointing": "always", "tiling": "always"}
NOT_BUILT = ("evolla", "musicgen", "musicgen_melody")
LARGE = 64 * 64  # In a tiny model, a frozen matrix of this size stands for one that must be quantized.


@dataclass
class Verdict:
    kind: str
    plain: str | None = None
    """Why plain transformers cannot train it as a causal model of text, if it cannot."""
    refusal: str | None = None
    packed: bool = False
    experts: str = ""
    """How `lora.experts` is written, or that it is refused."""
    fault: str | None = None


def token_rows():
    draw = random.Random(0)
    rows = [[0, *draw.sample(range(11, 256), length), 1] for length in (27, 13, 20)]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) - 9) + ids[-9:]} for ids in rows]


def logits_of(model, ids):
    ids = torch.tensor([ids])
    others = {"mm_token_type_ids": torch.zeros_like(ids)} if model.config.model_type == "molmo2" else {}
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **others).logits[0]


def reference_loss(model):
    """The mean over all targets, one row at a time. Some models' own loss does not shift the labels."""
    rows = token_rows()
    logits = torch.cat([logits_of(model, row["input_ids"])[:-1] for row in rows])
    return nn.functional.cross_entropy(logits, torch.tensor([label for row in rows for label in row["labels"][1:]]))


def load(kind, folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, loading = model_class(kind).from_pretrained(folder, output_loading_info=True, **options)
    assert not loading["missing_keys"] and not loading["mismatched_keys"], loading
    return model


@contextmanager
def watched_training():
    """Leaves the second step's update out, so that the stored adapter is the one whose loss and gradients were seen."""
    seen, update, load_model = SimpleNamespace(steps=0), loop.update, stage.load_model

    def spy_on_update(adapter, *arguments):
        seen.steps += 1
        seen.gradients = {name: parameter.grad.cpu().clone() for name, parameter in adapter.parameters.items()}
        if seen.steps == 1:
            update(adapter, *arguments)

    def spy_on_loading(*arguments):
        seen.policy, seen.adapter = load_model(*arguments)
        return seen.policy, seen.adapter

    with mock.patch.object(loop, "update", spy_on_update), mock.patch.object(stage, "load_model", spy_on_loading):
        yield seen


def train(project, base, *flags, **spec):
    with watched_training() as seen:
        seen.ran = project.run(*flags, base=base, training=TWO_STEPS, **spec)
    return seen


def assert_close(what, ours, theirs, tolerance=2e-4):
    assert abs(ours - float(theirs)) < tolerance * max(abs(ours), 1), f"{what}: {ours} against {float(theirs)}"


def reloaded(model, adapter):
    """The adapter in plain peft, which warns of the matrices that it does not find in the file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*missing adapter keys")
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), adapter)


def compare(seen, model):
    """Compares a run's two losses, its gradients and its stored adapter with those of this plain model."""
    first, second = seen.ran.series("loss")
    with torch.no_grad():
        assert_close("the first loss", first, reference_loss(model))
        assert_close("the loss in plain peft", second, reference_loss(reloaded(model, seen.ran.adapter)))
    assert abs(second - first) > 1e-3, "the adapter changes nothing"
    compare_gradients(seen, model, reference_loss)


def compare_gradients(seen, model, loss_of):
    # peft loads a pair for each expert at twice the rank, so the gradients are taken in the form that was trained.
    settings = copy.deepcopy(seen.adapter.peft_config)
    settings.inference_mode = False
    adapted = peft.get_peft_model(copy.deepcopy(model), settings).train()
    expected = {name: parameter for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    assert expected.keys() == seen.gradients.keys(), set(expected) ^ set(seen.gradients)
    adapted.load_state_dict(seen.adapter.weights(), strict=False)
    loss_of(adapted).backward()
    floor = 1e-5 * max(gradient.norm() for gradient in seen.gradients.values())
    for name, parameter in expected.items():
        assert parameter.grad is not None, f"no gradient reaches {name}"
        assert (seen.gradients[name] - parameter.grad).norm() <= 5e-3 * parameter.grad.norm() + floor, name


@torch.no_grad()
def compare_merged(kind, seen, model):
    """The merged weights are 16-bit, so they are compared with peft's merge, rounded in the same way."""
    adapted, ids = reloaded(model, seen.ran.adapter), token_rows()[0]["input_ids"]
    unmerged = logits_of(adapted, ids)
    for module in adapted.modules():
        if isinstance(module, nn.Linear) and module is not adapted.get_output_embeddings():
            module.weight = nn.Parameter(module.weight.clone())  # peft would add every adapter to a shared weight.
    theirs = adapted.merge_and_unload()
    assert (logits_of(theirs, ids) - unmerged).norm() < 1e-3 * unmerged.norm(), "merging changes what the adapter does"
    ours = load(kind, seen.ran.merged).state_dict()
    for name, expected in theirs.named_parameters():
        assert torch.allclose(ours[name], expected, rtol=2**-7, atol=1e-6), f"the merged {name} differs"


@torch.no_grad()
def rounded_to_nf4(model, policy):
    """A copy of the model in which bitsandbytes has rounded the matrices that the policy holds in a stored form."""
    model = copy.deepcopy(model)
    holders = {
        name.replace(".base_layer", "")
        for name, module in policy.model.named_modules()
        if isinstance(module, StoredWeight)
    }
    blocks = [name for name, module in policy.model.named_modules() if any(module is one for one in policy.blocks)]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules():
        for own, parameter in module.named_parameters(recurse=False):
            stored = f"{name}.stored" if own == "weight" else None
            if not holders & {stored, f"{name}.stored.{own}", f"{name}.stored.{own}.0"}:
                is_matrix = (
                    uses[parameter] == 1 and parameter.ndim > 1 and not isinstance(module, nn.Embedding | nn.Conv1d)
                )
                in_block = name.startswith(tuple(f"{block}." for block in blocks))
                is_projection = not any(
                    word in name for word in ("router", "_hc", "vision")
                )  # These are small, or unused.
                assert not (in_block and is_matrix and is_projection and parameter.numel() >= LARGE), (
                    f"{name}.{own} is dense"
                )
                continue
            assert "Norm" not in type(module).__name__, f"{name}.{own} is a norm, and is quantized"
            transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", "Llama4" in str(type(module)))
            for matrix in parameter if parameter.ndim == 3 else [parameter]:
                rows = matrix.T if transposed else matrix
                options = {"blocksize": 64, "compress_statistics": True, "quant_type": "nf4"}
                packed = bitsandbytes.functional.quantize_4bit(rows.contiguous(), **options)
                rows.copy_(looked_up(*packed))
    return model


def why_not_plain(model):
    ids = token_rows()[0]["input_ids"]
    try:
        reference_loss(model.train()).backward()
        with torch.no_grad():
            before, after = (logits_of(model, row)[:-4] for row in (ids, [*ids[:-4], 7, 8, 9, 10]))
    except Exception as error:
        return f"does not run on text alone ({type(error).__name__})"
    model.zero_grad()
    return None if (before - after).norm() <= 1e-4 * before.norm() else "sees later tokens"


def generates(model):
    try:
        model.generate(input_ids=torch.tensor([[0, 5, 6]]), max_new_tokens=2, do_sample=False)
    except Exception:
        return False
    return True


@torch.no_grad()
def plain_answer(model, prompt, stops):
    """Three greedy tokens, from plain `generate` or, where that cannot run, from whole forward passes."""
    ids = list(prompt)
    if generates(model):
        ids = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=3, do_sample=False, eos_token_id=stops)[
            0
        ].tolist()
    while len(ids) < len(prompt) + 3 and ids[-1] not in stops:
        ids.append(logits_of(model, ids)[-1].argmax().item())
    return make_tokenizer(None).decode(
        [one for one in ids[len(prompt) :] if one not in stops], skip_special_tokens=True
    )


def compare_answers(project, base, model):
    """Scores a run on three prompts of different lengths, and compares with one prompt at a time in plain peft."""
    evaluation = {"datasets": [{"uri": "rows.jsonl"}]}
    ran = project.run_afresh(base=base, training=TWO_STEPS, evaluation=evaluation, scoring={"maxNewTokens": 3})
    stops = json.loads((ran.adapter / "generation_config.json").read_text())["eos_token_id"]
    stops = stops if isinstance(stops, list) else [stops]
    found = predictions(ran.adapter.parent)
    for column, plain in (("base", model), ("answer", reloaded(model, ran.adapter).base_model.model)):
        expected = [plain_answer(plain.eval(), row["input_ids"][:-9], stops) for row in token_rows()]
        assert [one[column] for one in found] == expected, f"the {column} column differs from {expected}"


def compare_grpo(project, base, model):
    """Compares the second step's samples and gradients with those of plain peft, one sequence at a time."""
    reward = {
        "name": "sum",
        "type": "python",
        "source": "def grade(answer, expected, row):\n    return hash(answer) % 97",
    }
    temperature = 10 if model.config.model_type == "minicpm3" else 1  # Its tiny model would always say the same.
    method = {"grpo": {"rewards": [reward], "generations": 2, "maxNewTokens": 4, "temperature": temperature}}
    family = family_of(model.config)
    if not (family.takes_padding and family.generates_as_trained):
        assert "use another model" in project.refusal("InvalidSpec", base=base, method=method)
        return
    groups = []
    of = Rollouts.of
    with mock.patch.object(Rollouts, "of", lambda *arguments: groups.append(of(*arguments)) or groups[-1]):
        seen = train(project, base, method=method, output={"uri": "grpo"})
    prompts = [row["input_ids"][:-9] for row in token_rows()]

    def loss_of(adapted):
        terms = []
        for group in groups[-1]:
            advantages = (group.rewards - group.rewards.mean()) / (group.rewards.std(ddof=1) + 1e-4)
            for copy_, (sequence, advantage) in enumerate(zip(group.sequences, advantages, strict=True)):
                answer = sequence.targets.tolist()
                prompt = sequence.ids[: -len(answer)].tolist()
                logits = logits_of(adapted.eval(), prompt + answer)[len(prompt) - 1 : -1] / temperature
                draws = Draws([[42, 2, prompts.index(prompt), copy_]])
                assert [draws.tokens(row[None], [0]).item() for row in logits] == answer, "the samples differ"
                terms.append(advantage * nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
        return torch.cat(terms).mean()

    compare_gradients(seen, model, loss_of)


def would_pack(project, base, model):
    """Says whether an architecture that takes padded batches would give the right results without padding."""
    try:
        with mock.patch.object(attention, "is_listed_as_packing", return_value=True):
            seen = train(project, base, output={"uri": "packed"})
        compare(seen, model)
    except (Exception, SystemExit):
        return False
    return seen.policy.attention.packed


def examine(kind, folder, try_packing=False):
    """Returns what is found of an architecture that passes or is refused by the check, and raises otherwise."""
    base, verdict = folder / "base", Verdict(kind)
    try:
        save_tiny_model(kind, base)
    except (AttributeError, ValueError):
        assert kind in NOT_BUILT
        tiny_config(kind).save_pretrained(base)
        make_tokenizer(None).save_pretrained(base)
    project = Project(folder, None)
    project.write("rows.jsonl", jsonl(token_rows()))
    model = load(kind, base) if (base / "model.safetensors").exists() else None
    verdict.plain = why_not_plain(model) if model else "is not built by its auto class"
    checked = project.cli("check", project.manifest(base=base), "--json")
    if checked.code:
        assert checked.code == 2 and "Traceback" not in checked.log, checked.log
        verdict.refusal = checked.ready["message"].replace(str(base), "it")
        return verdict
    assert not verdict.plain, f"it passes the check, though it {verdict.plain}"

    evaluation = {"datasets": [{"uri": "rows.jsonl"}]} if generates(model.eval()) else {}
    seen = train(project, base, evaluation=evaluation, output={"merge": True})
    assert not [name for name in seen.ran.weights if ".experts." in name], "the default targets adapt experts"
    compare(seen, model)
    compare_merged(kind, seen, model)
    compare_answers(project, base, model)
    compare_grpo(project, base, model)
    verdict.packed = seen.policy.attention.packed

    if any("experts" in name.lower() + type(module).__name__.lower() for name, module in model.named_modules()):
        allowed = project.cli("check", project.manifest(base=base, lora={"experts": True}), "--json")
        verdict.experts = "refused" if allowed.code == 2 else "fused"
    spec = {"lora": {"experts": verdict.experts == "fused"}, "runtime": ON_DISK}
    with small_tiles():
        seen = train(project, base, model={"quantization": "nf4"}, output={"merge": True}, **spec)
    compare(seen, rounded_to_nf4(model, seen.policy))
    assert ("computed whole" not in seen.ran.log) == family_of(model.config).tiles_head, "its tiles_head is wrong"
    compare_merged(kind, seen, model)
    if verdict.experts == "fused":
        assert any(".experts." in name and "lora_B" in name and one.any() for name, one in seen.ran.weights.items())
        if not json.loads((seen.ran.adapter / "adapter_config.json").read_text())["target_parameters"]:
            verdict.experts = "per expert"

    half = train(project, base, model={"quantization": "nf4", "dtype": "bfloat16"}, lora=spec["lora"])
    assert_close("the first loss in bfloat16", half.ran.series("loss")[0], seen.ran.series("loss")[0], 0.05)
    assert verdict.packed or not (try_packing and would_pack(project, base, model)), "it could run without padding"
    return verdict
