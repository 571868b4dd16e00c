"""Which adapters are shipped and reused, and what the check sees coming."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorakeet_trainer.model.finite import is_finite
from lorakeet_trainer.model.skeleton import max_positions
from lorakeet_trainer.storage.run_folder import File, RunFolder
from lorakeet_trainer.train import loop
from tests.support.hub import files_of
from tests.support.models import make_tokenizer

WEIGHTS = "adapter_model.safetensors"
ONE_STEP = {"maxSteps": 1, "warmupSteps": 5}
EVALUATED = {"datasets": [{"uri": "rows.jsonl"}]}


def set_stops(base, stops):
    path = base / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": stops}))


def record_as_written(path):
    """Enters a file of `adapter/` in its run's record, as if an earlier release had written it."""
    record = json.loads((stored := path.parents[1] / "run.json").read_text())
    record["files"][f"adapter/{path.name}"] = File.of(path).dump()
    stored.write_text(json.dumps(record))


def stops_in(folder):
    return transformers.GenerationConfig.from_pretrained(folder).eos_token_id


def test_a_run_that_was_damaged_at_its_size_is_set_aside_and_trained_again(project):
    first = project.run()
    whole = (first.adapter / WEIGHTS).read_bytes()
    (first.adapter / WEIGHTS).write_bytes(whole[:-4] + b"oops")
    (first.adapter / "README.md").write_text("our card")
    left = files_of(first.adapter)
    assert "is damaged" in project.cli("chat", project.manifest(), "--prompt", "red").log
    checked = project.check()
    assert f"adapter/{WEIGHTS} is gone or has changed" in checked.log and "adapter" not in checked.status
    assert (first.adapter.parent / "run.json").exists()
    project.run(code=75, pauseAtStep=1)
    assert not (project.folder / "out/latest.json").exists()
    again = project.run()
    assert again.ready["reason"] == "Trained" and (again.adapter / WEIGHTS).read_bytes() == whole
    assert files_of(first.adapter.parent / "replaced/1/adapter") == left
    assert [path.name for path in (first.adapter.parent / "replaced").iterdir()] == ["1"]


@pytest.mark.parametrize(
    "spec",
    [{"tokenizer": {"addTokens": ["<a>"]}}, pytest.param({"lora": {"modulesToSave": ["wte"]}}, marks=pytest.mark.slow)],
    ids=str,
)
def test_edited_settings_beside_whole_weights_are_kept_aside_and_written_again_with_no_training(project, spec):
    spec = spec | {"base": project.models("gpt2")}
    first = project.run(**spec)
    whole = files_of(first.adapter)
    names = ("adapter_config.json", "chat_template.jinja", "generation_config.json")
    edited = {name: whole[name][:-2] + b"!!" for name in names}
    for name, content in edited.items():
        (first.adapter / name).write_bytes(content)
    (first.adapter / "tokenizer.json").unlink()
    assert "adapter" in project.check(**spec).status and edited.items() <= files_of(first.adapter).items()
    again = project.run(**spec)
    (warning,) = (one["message"] for one in again.status["warnings"] if one["reason"] == "RunDamaged")
    assert again.ready["reason"] == "Reused" and all(name in warning for name in (*names, "tokenizer.json"))
    assert files_of(first.adapter) == whole and files_of(first.adapter.parent / "replaced/1/adapter") == edited


@pytest.mark.slow
def test_lost_settings_are_not_replaced_by_those_of_other_weights(project):
    base = shutil.copytree(project.models(), project.folder / "base")
    (project.run(base=base).adapter / "adapter_config.json").unlink()
    set_stops(base, [1, 7])  # The end of a turn now has a row of its own to train.
    again = project.run(base=base)
    assert again.ready["reason"] == "Trained" and any("trainable_tokens" in name for name in again.weights)


def test_a_tokenizer_of_the_first_release_is_named_and_the_fix_replaces_it_everywhere(project):
    spec = {"output": {"publish": [{"uri": "live"}]}}
    path = project.run(**spec).adapter / "tokenizer_config.json"
    portable = path.read_bytes()
    path.write_text(json.dumps(json.loads(portable) | {"extra_special_tokens": ["<|im_end|>"]}))
    record_as_written(path)
    assert "delete adapter/tokenizer_config.json" in project.run(**spec).log
    assert (project.folder / "live" / path.name).read_bytes() != portable
    path.unlink()
    again = project.run(**spec)
    assert "step 1/" not in again.log and "transformers 5;" not in again.log
    assert (project.folder / "live" / path.name).read_bytes() == portable


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_value_that_is_not_finite_is_found(dtype):
    tensor = torch.ones(100, 100, dtype=dtype)
    assert is_finite(tensor) and is_finite(tensor[:0])
    for value in (torch.nan, torch.inf, -torch.inf):
        tensor[37, 41] = value
        assert not is_finite(tensor)


def test_a_lost_record_keeps_its_adapter_and_a_damaged_report_only_warns(project):
    folder = project.run().adapter.parent
    (folder / "report.html").write_text("oops")
    again = project.run()
    assert again.ready["reason"] == "Reused" and "report.html of run" in again.log
    left = files_of(again.adapter)
    (folder / "run.json").write_text("{")
    assert project.run().ready["reason"] == "Trained" and files_of(folder / "replaced/1/adapter") == left


def test_a_staged_adapter_that_was_damaged_is_not_committed(project, monkeypatch):
    with monkeypatch.context() as patch:
        complete = RunFolder.complete_result
        patch.setattr(RunFolder, "complete_result", lambda run, at: 1 / 0 if run.attempt else complete(run, at))
        project.run(code=1)
    (staged,) = project.folder.glob(f"out/*/staged/1/adapter/{WEIGHTS}")
    whole = staged.read_bytes()
    staged.write_bytes(whole[:-4] + b"oops")
    assert (project.run().adapter / WEIGHTS).read_bytes() == whole


@pytest.mark.parametrize(("value", "flaw"), [(torch.inf, "infinite or NaN"), (0, "still zero")])
def test_an_unsound_adapter_that_an_earlier_release_stored_is_not_reused(project, value, flaw):
    first = project.run()
    path = first.adapter / WEIGHTS
    save_file({name: torch.full_like(tensor, value) for name, tensor in load_file(path).items()}, path)
    record_as_written(path)
    again = project.run()
    assert flaw in again.log and (again.ready["reason"], again.status["adapter"]) == (
        "Trained",
        first.status["adapter"],
    )


def test_an_adapter_that_the_last_step_made_infinite_is_not_shipped(project, monkeypatch):
    update = loop.update

    def overflowing(adapter, *arguments):
        update(adapter, *arguments)
        next(iter(adapter.parameters.values())).data[0, 0] = torch.inf

    monkeypatch.setattr(loop, "update", overflowing)
    ran = project.run(code=1, training={"maxSteps": 1})
    assert ran.ready["reason"] == "Diverged" and not list(project.folder.rglob(WEIGHTS))


def test_an_untrained_adapter_is_shipped_only_if_keep_best_chose_it(project):
    ran = project.run(code=2, training=ONE_STEP, evaluation=EVALUATED, lora={"dora": True})
    assert "nothing is trained" in ran.log and "set training.warmupSteps to 0" in ran.ready["message"]
    assert not list(project.folder.rglob(WEIGHTS))
    mended = project.run(training=ONE_STEP | {"warmupSteps": 0})
    assert all(tensor.any() for tensor in mended.weights.values()) and "warm-up" not in mended.log
    chosen = {"training": ONE_STEP, "evaluation": EVALUATED | {"keepBest": True}}
    assert "keepBest ships an untrained" in project.run(**chosen).log
    assert project.run(**chosen).ready["reason"] == "Reused"


@pytest.mark.parametrize(
    ("training", "fix"),
    [
        ({"maxSteps": 40, "warmupSteps": 100}, "highest rate is 0.0039; lower training.warmupSteps to 4,"),
        ({"maxSteps": 40, "warmupRatio": 0.6}, "lower training.warmupRatio"),
        ({"maxSteps": 40, "warmupSteps": 20}, None),
        ({"maxSteps": 1, "warmupRatio": 1}, None),
        ({"maxSteps": 2}, None),
    ],
)
def test_the_check_warns_when_the_warm_up_takes_most_of_the_run(project, training, fix):
    log = project.check(training=training).log
    assert fix in log if fix else "warm-up" not in log


def test_a_reused_run_gets_the_bases_edited_stop_tokens_everywhere(project):
    base = shutil.copytree(project.models(), project.folder / "base")
    spec = {"base": base, "output": {"publish": [{"uri": name, "content": name} for name in ("adapter", "merged")]}}
    first = project.run(**spec)
    set_stops(base, edited := [*stops_in(base), 7])
    project.check(**spec)
    assert stops_in(first.adapter) == edited[:-1]
    again = project.run(**spec)
    assert again.status["adapter"] == first.status["adapter"] and "step 1/" not in again.log
    for folder in (again.adapter, again.merged, project.folder / "adapter", project.folder / "merged"):
        assert stops_in(folder) == edited
    assert "merging" not in again.log and "warning" not in project.run(**spec).log


def test_a_paused_run_goes_on_when_its_end_of_turn_is_no_longer_a_stop_token(project):
    base = shutil.copytree(project.models(), project.folder / "base")
    unbroken = project.run_afresh(base=base)
    project.run(code=75, base=base, pauseAtStep=2)
    set_stops(base, [1, 7])
    resumed = project.run(base=base)
    assert resumed.status["adapter"]["sha256"] == unbroken.status["adapter"]["sha256"]
    assert "from step 3" in resumed.log and 7 in stops_in(resumed.adapter)


def test_examples_are_cut_to_mpts_max_seq_len(project):
    config = transformers.MptConfig(d_model=32, n_heads=2, n_layers=1, vocab_size=384, max_seq_len=40)
    transformers.MptForCausalLM(config).save_pretrained(base := project.folder / "mpt")
    make_tokenizer().save_pretrained(base)
    assert max(len(example["input_ids"]) for example in project.examples(base=base)) == 40
    assert project.run(base=base).status["data"]["truncated"]


class OwnCodeConfig(transformers.PreTrainedConfig):
    def __init__(self, seq_length=64, **options):
        super().__init__(**options)
        self.seq_length = seq_length


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        (lambda: transformers.GPT2Config(n_positions=32), 32),
        (lambda: transformers.WhisperConfig(max_target_positions=48), 48),
        (OwnCodeConfig, 64),
        (lambda: transformers.BloomConfig(seq_length=2048), None),
        (transformers.XLNetConfig, None),
        (transformers.MambaConfig, None),
    ],
)
def test_the_limit_on_positions_under_its_other_names(config, limit):
    assert max_positions(config()) == limit
