"""`lorakeet import`, as far as it needs no model."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lorakeet import load_manifest
from lorakeet_cli.main import main

AXOLOTL = {
    "base_model": "birds/parrot-1b",
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 12,
    "lora_target_linear": True,
    "learning_rate": 0.001,
    "datasets": [{"path": "birds/calls", "type": "alpaca"}],
}
HELD_OUT = AXOLOTL | {"val_set_size": 0.1}
FACTORY = {"model_name_or_path": "birds/parrot-1b", "do_train": True, "dataset": "calls"}
AXOLOTL_DPO = AXOLOTL | {"rl": "dpo", "datasets": [{"path": "birds/calls", "type": "chatml.intel"}]}
AXOLOTL_KTO = AXOLOTL_DPO | {"rl": "kto", "micro_batch_size": 2}
FACTORY_DPO = FACTORY | {"stage": "dpo", "dataset": "pairs"}
FACTORY_KTO = FACTORY | {"stage": "kto", "dataset": "votes"}
CONTINUED = FACTORY_DPO | {"adapter_name_or_path": "birds/tuned", "ref_model": "birds/parrot-1b"}
INDEX = {
    "calls": {"file_name": "calls.json"},
    "pairs": {"file_name": "calls.json", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
    "votes": {"file_name": "calls.json", "columns": {"prompt": "q", "response": "a", "kto_tag": "liked"}},
}
SECRET = "hf_s3cr3tS3cr3tS3cr3t"
BLOCKING, LOST, CHANGED, INERT = "To mend", "Not carried", "Carried over with", "No effect"


@dataclass
class Imported:
    code: int
    out: str
    err: str
    file: Path

    @property
    def spec(self):
        assert self.code == 0, self.err
        return load_manifest(self.file).spec

    def under(self, heading):
        """The report's text under one heading."""
        assert self.code == 0, self.err
        return " ".join(" ".join(part.split()) for part in self.out.split("\n\n") if part.startswith(heading))


@pytest.fixture
def imported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write("data/calls.json", "[]")

    def run(config, *flags, index=None, at="config.yml", to="job.yaml"):
        write("data/dataset_info.json", json.dumps(index or INDEX))
        write(at, config if isinstance(config, str) else yaml.safe_dump(config))
        Path(to).unlink(missing_ok=True)
        code = main(["import", at, "-f", to, *map(str, flags)])
        return Imported(code, *capsys.readouterr(), Path(to).absolute())

    return run


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())


def with_data(**entry):
    return AXOLOTL | {"datasets": [{"path": "birds/calls", "type": "alpaca"} | entry]}


def test_an_axolotl_file_as_it_is_typed(imported):
    text = """\ufeffbase_model: birds/parrot-1b
revision_of_model: "1234e56"
load_in_8bit: false
load_in_4bit: true
bnb_config_kwargs: {bnb_4bit_use_double_quant: false}
adapter: qlora
lora_model_dir:
lora_r: 64
lora_alpha: 16
lora_dropout: 5e-2
lora_target_modules: [q_proj, v_proj]
lora_modules_to_save: [lm_head]
peft_use_rslora: true
datasets:
  - {path: birds/calls, name: wild, type: chat_template, field_messages: talk, split: "dev[:300]", revision: v2}
val_set_size: 0.05
eval_steps: 20
load_best_model_at_end: true
early_stopping_patience: 3
tokens: ["<squawk>"]
special_tokens: {pad_token: "<pad>", eos_token: "<done>"}
sequence_len: 4096
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 2
learning_rate: 2e-5
lr_scheduler: constant_with_warmup
warmup_steps: 10
optimizer: paged_adamw_8bit
weight_decay: 0.1
max_grad_norm: 0.3
seed: 0
bf16: auto
fp16: true
save_steps: 50
save_total_limit: 5
wandb_project: aviary
wandb_entity:
use_tensorboard: true
hub_model_id: birds/talker
output_dir: ./out/run
""".replace("\n", "\r\n")
    result = imported(text, "--gpus", 4, at="My Run_1.yml")
    assert not result.under(LOST) + result.under(BLOCKING)
    assert load_manifest(result.file).metadata.name == "my-run-1"
    assert 'revision: "1234e56"' in result.file.read_text()
    assert result.spec.dump(exclude_defaults=True) == {
        "model": {
            "uri": "hf://birds/parrot-1b",
            "revision": "1234e56",
            "quantization": "nf4",
            "doubleQuantization": False,
            "dtype": "float16",
        },
        "tokenizer": {"addTokens": ["<squawk>"], "padToken": "<pad>", "eosToken": "<done>"},
        "datasets": [
            {
                "uri": "hf://birds/calls",
                "subset": "wild",
                "split": "dev",
                "revision": "v2",
                "limit": 300,
                "columns": {"messages": "talk"},
                "onTooLong": "skip",
            }
        ],
        "evaluation": {"fraction": 0.05, "everySteps": 20, "keepBest": True, "patience": 3},
        "lora": {
            "rank": 64,
            "alpha": 16,
            "dropout": 0.05,
            "targetModules": ["q_proj", "v_proj"],
            "modulesToSave": ["lm_head"],
            "rsLora": True,
        },
        "training": {
            "epochs": 2,
            "batchSize": 24,
            "maxLength": 4096,
            "learningRate": 0.00002,
            "scheduler": "constant",
            "warmupSteps": 10,
            "weightDecay": 0.1,
            "maxGradNorm": 0.3,
            "optimizer": "pagedAdamw8bit",
            "seed": 0,
        },
        "resources": {"gpus": 4},
        "checkpoint": {"everySteps": 50, "keep": 5},
        "tracking": {"wandb": {"project": "aviary"}, "tensorboard": {}},
        "output": {"uri": "out/run", "publish": [{"uri": "hf://birds/talker"}]},
    }


def test_a_silent_file_gets_its_own_trainers_defaults(imported):
    spec = imported(AXOLOTL).spec
    assert (spec.training.batch_size, spec.training.max_length, spec.datasets[0].on_too_long) == (1, 512, "skip")
    result = imported(FACTORY | {"lora_dropout": None})
    assert result.spec.training.dump(exclude_defaults=True) == {
        "epochs": 3,
        "batchSize": 8,
        "learningRate": 0.00005,
        "scheduler": "linear",
        "warmupRatio": 0,
    }
    assert (result.spec.lora.rank, result.spec.lora.alpha) == (8, 16)
    assert "num_train_epochs = 3" in result.under("Not in the file")
    assert imported(FACTORY | {"lora_rank": 64}).spec.lora.alpha == 128


@pytest.mark.parametrize(
    ("config", "field", "expected"),
    [
        (AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 9}, "training.warmup_ratio", 0),
        (AXOLOTL | {"warmup_steps": 0.2}, "training.warmup_ratio", 0.2),
        (AXOLOTL | {"warmup_steps": 0, "warmup_ratio": 0.2}, "training.warmup_ratio", 0),
        (AXOLOTL | {"warmup_steps": 1}, "training.warmup_steps", 2),
        (AXOLOTL | {"max_steps": 40, "num_epochs": 3, "save_steps": 0.25}, "checkpoint.every_steps", 10),
        (AXOLOTL | {"max_steps": 100, "saves_per_epoch": 3}, "checkpoint.every_steps", 34),
        (HELD_OUT | {"max_steps": 80, "num_epochs": 2, "evals_per_epoch": 4}, "evaluation.every_steps", 10),
        (AXOLOTL | {"bf16": False}, "model.dtype", "float32"),
        (AXOLOTL | {"bf16": True, "fp16": True}, "model.dtype", "bfloat16"),
        (AXOLOTL | {"load_in_8bit": True}, "model.quantization", "int8"),
        (AXOLOTL | {"lora_target_modules": ["q_proj", "lm_head"]}, "lora.target_modules", ["all-linear", "lm_head"]),
        (AXOLOTL | {"lora_target_linear": False, "lora_target_modules": r".*\.q"}, "lora.target_pattern", r".*\.q"),
        (AXOLOTL | {"lora_target_parameters": ["experts.up"], "lora_dropout": 0.1}, "lora.experts", True),
        (AXOLOTL | {"lora_model_dir": "birds/earlier"}, "lora.init_from.uri", "hf://birds/earlier"),
        (AXOLOTL | {"model_config": {"rope_scaling": None}}, "model.config_overrides", {"rope_scaling": None}),
        (AXOLOTL | {"chat_template_jinja": "{{ messages }}\x85\n"}, "tokenizer.chat_template", "{{ messages }}\x85\n"),
        (AXOLOTL | {"mlflow_experiment_name": "calls"}, "tracking.mlflow.experiment", "calls"),
        (AXOLOTL | {"wandb_project": "a", "wandb_mode": "disabled"}, "tracking.wandb", None),
        (FACTORY | {"warmup_steps": 0, "warmup_ratio": 0.2}, "training.warmup_ratio", 0.2),
        (FACTORY | {"max_steps": -1}, "training.epochs", 3),
        (FACTORY | {"quantization_bit": 4, "double_quantization": False}, "model.double_quantization", False),
        (FACTORY | {"quantization_bit": "none"}, "model.quantization", "none"),
        (FACTORY | {"lora_target": "q_proj, v_proj"}, "lora.target_modules", ["q_proj", "v_proj"]),
        (FACTORY | {"add_tokens": "<a>,<b>", "add_special_tokens": "<a>"}, "tokenizer.add_tokens", ["<a>", "<b>"]),
        (FACTORY | {"enable_thinking": False}, "tokenizer.chat_template_args", {"enable_thinking": False}),
        (FACTORY | {"report_to": ["wandb"], "run_name": "first"}, "tracking.wandb.run_name", "first"),
        (FACTORY | {"val_size": 0.1, "eval_strategy": "steps", "eval_steps": 7}, "evaluation.every_steps", 7),
    ],
)
def test_a_setting_reaches_its_field(imported, config, field, expected):
    value = imported(config).spec
    for name in field.split("."):
        value = getattr(value, name)
    assert value == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AXOLOTL_DPO, {"dpo": {"beta": 0.1, "loss": "sigmoid"}}),
        (AXOLOTL_DPO | {"rl": "ipo", "dpo_beta": 0.3}, {"dpo": {"beta": 0.3, "loss": "ipo"}}),
        (AXOLOTL_DPO | {"rl_beta": 0.2, "dpo_beta": 0.3}, {"dpo": {"beta": 0.2, "loss": "sigmoid"}}),
        (AXOLOTL_DPO | {"rl_beta": 0.2, "trl": {"beta": 0.4}}, {"dpo": {"beta": 0.4, "loss": "sigmoid"}}),
        (
            AXOLOTL_DPO | {"dpo_loss_type": ["sft", "ipo"], "dpo_loss_weights": [0.5, 2]},
            {"dpo": {"beta": 0.1, "loss": "ipo", "sftWeight": 0.25}},
        ),
        (
            AXOLOTL_KTO | {"rl_beta": 0.5, "kto_desirable_weight": 0.2, "kto_undesirable_weight": 3},
            {"kto": {"beta": 0.5, "desirableWeight": 0.2, "undesirableWeight": 3}},
        ),
        (AXOLOTL_KTO | {"kto_desirable_weight": 0}, {"kto": {"beta": 0.1}}),
        (FACTORY_DPO | {"dpo_label_smoothing": 0, "ld_alpha": 1}, {"dpo": {"beta": 0.1}}),
        (
            FACTORY_DPO | {"pref_beta": "5e-2", "pref_loss": "ipo", "pref_ftx": 0.5},
            {"dpo": {"beta": 0.05, "loss": "ipo", "sftWeight": 0.5}},
        ),
        (
            FACTORY_KTO | {"pref_loss": "hinge", "kto_chosen_weight": 2, "kto_rejected_weight": 0.5},
            {"kto": {"beta": 0.1, "desirableWeight": 2, "undesirableWeight": 0.5}},
        ),
        (FACTORY | {"pref_beta": 0.3}, None),
    ],
)
def test_the_method(imported, config, expected):
    result = imported(config)
    assert not result.under(LOST) + result.under(BLOCKING)
    assert yaml.safe_load(result.file.read_text())["spec"].get("method") == expected


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (AXOLOTL_DPO, ["train_on_inputs", "sample_packing", "rl_adapter_ref_model", "precompute_ref_log_probs"]),
        (FACTORY_DPO, ["train_on_prompt", "mask_history", "packing", "neat_packing"]),
    ],
)
def test_a_method_leaves_out_what_the_other_trainer_does_not_apply(imported, config, keys):
    result = imported(config | dict.fromkeys(keys, True) | {"lora_dropout": 0.05})
    assert result.spec == imported(config, to="plain.yaml").spec
    assert all(key in result.under(INERT) for key in [*keys, "lora_dropout"]) and "packed" not in result.out


def test_an_adapter_is_continued_under_a_method_only_where_it_is_the_reference_there(imported):
    assert imported(CONTINUED | {"ref_model_adapters": "birds/tuned"}).spec.lora.init_from.uri == "hf://birds/tuned"
    result = imported(AXOLOTL_DPO | {"lora_model_dir": "birds/tuned"})
    assert (result.spec.lora.init_from, result.spec.lora.rank) == (None, 4)
    assert "lora_model_dir: Axolotl starts a new adapter under DPO" in result.under(LOST)


@pytest.mark.slow
@given(micro=st.integers(1, 64), accumulation=st.integers(1, 64), gpus=st.integers(1, 64))
def test_the_batch_is_over_all_gpus(imported, micro, accumulation, gpus):
    for config in (AXOLOTL | {"micro_batch_size": micro}, FACTORY | {"per_device_train_batch_size": micro}):
        spec = imported(config | {"gradient_accumulation_steps": accumulation}, "--gpus", gpus).spec
        assert spec.training.batch_size == micro * accumulation * gpus
        assert spec.resources.gpus * spec.resources.nodes == gpus


def test_gpus_that_share_an_example_count_once_and_the_file_may_state_them(imported):
    config = AXOLOTL | {"micro_batch_size": 3, "context_parallel_size": 2}
    assert imported(config, "--gpus", 8).spec.training.batch_size == 12
    assert "context_parallel_size" in imported(config, "--gpus", 3).err
    assert imported(FACTORY | {"ray_num_workers": 4}).spec.training.batch_size == 32
    assert "--gpus" in imported(FACTORY | {"deepspeed": "z3.json"}).under(CHANGED)


def test_packing_is_named_with_the_tokens_of_a_step(imported):
    config = AXOLOTL | {"sample_packing": True, "micro_batch_size": 2, "sequence_len": 1000}
    assert "6 packed rows, or up to 6,000 tokens" in imported(config, "--gpus", 3).under(CHANGED)
    assert "8 packed rows" in imported(FACTORY | {"stage": "pt"}).under(CHANGED)
    assert "packed" not in imported(FACTORY | {"stage": "pt", "packing": False}).out


@pytest.mark.parametrize(
    ("config", "heading", "key"),
    [
        (AXOLOTL | {"adam_beta2": 0.95}, LOST, "adam_beta2"),
        (AXOLOTL | {"adam_epsilon": "1e-8"}, "Carried over:", "adam_epsilon"),
        (AXOLOTL | {"optimizer": "lion_8bit"}, LOST, "optimizer"),
        (AXOLOTL | {"lr_scheduler": "rex"}, LOST, "lr_scheduler"),
        (AXOLOTL | {"val_set_size": 200}, LOST, "val_set_size"),
        (AXOLOTL | {"shuffle_merged_datasets": False}, LOST, "shuffle_merged_datasets"),
        (AXOLOTL | {"never_heard_of": False}, LOST, "never_heard_of"),
        (AXOLOTL | {"special_tokens": {"bos_token": "<b>"}}, LOST, "special_tokens.bos_token"),
        (AXOLOTL | {"plugins": ["mine.Plugin"]}, LOST, "plugins"),
        (AXOLOTL | {"flash_attention": True}, INERT, "flash_attention"),
        (AXOLOTL | {"activation_checkpointing": True}, INERT, "activation_checkpointing"),
        (AXOLOTL | {"batch_size": 8, "micro_batch_size": 2}, CHANGED, "batch_size"),
        (HELD_OUT | {"evals_per_epoch": 4, "micro_batch_size": 6}, LOST, "`evaluation.everySteps` to examples / 24,"),
        (FACTORY | {"save_strategy": "epoch"}, LOST, "`checkpoint.everySteps` to examples / 8,"),
        (AXOLOTL | {"eval_steps": 5}, INERT, "eval_steps"),
        (AXOLOTL | {"chat_template": "gemma3"}, CHANGED, "chat_template"),
        (AXOLOTL | {"gptq": True}, BLOCKING, "gptq"),
        (with_data(split="train[50:]"), LOST, "datasets[0].split"),
        (with_data(type={"field_output": "a", "colour": "red"}), LOST, "datasets[0].type.colour"),
        (with_data(type="chat_template", train_on_eos="last"), LOST, "datasets[0].train_on_eos"),
        (with_data(type="chat_template", roles={"user": ["Q"]}), BLOCKING, "datasets[0].roles.user"),
        (with_data(type="reflection"), BLOCKING, "datasets[0].type"),
        (with_data(path="absent.jsonl"), BLOCKING, "datasets[0].path"),
        (AXOLOTL_DPO | {"dpo_loss_weights": [2]}, CHANGED, "dpo_loss_weights"),
        (AXOLOTL_DPO | {"rl_beta": 0.2, "dpo_beta": 0.3}, INERT, "dpo_beta: rl_beta takes its place"),
        (with_data(type="zephyr.nectar") | {"rl": "dpo"}, BLOCKING, "datasets[0].type"),
        (with_data(type="chat_template", roles={"user": ["Q"]}) | {"rl": "dpo"}, BLOCKING, "datasets[0].roles.user"),
        (AXOLOTL_KTO, CHANGED, "rl: KTO's KL term"),
        (FACTORY_DPO | {"pref_ftx": 1}, CHANGED, "pref_ftx"),
        (FACTORY_DPO | {"ref_model": "birds/parrot-1b", "quantization_bit": 4}, CHANGED, "ref_model_quantization_bit"),
        (FACTORY | {"loraplus_lr_ratio": 16}, LOST, "loraplus_lr_ratio"),
        (FACTORY | {"model_name_or_path": "birds/parrot-AWQ"}, BLOCKING, "model_name_or_path"),
        (FACTORY | {"dataset_dir": "REMOTE:birds/all"}, BLOCKING, "dataset_dir"),
        (FACTORY | {"adapter_name_or_path": "birds/a,birds/b"}, BLOCKING, "adapter_name_or_path"),
    ],
)
def test_what_is_not_the_same_is_named_on_the_output_and_in_the_manifest(imported, config, heading, key):
    result = imported(config)
    assert key in result.under(heading)
    comments = [line[2:] for line in result.file.read_text().splitlines() if line.startswith("#")]
    assert "\n".join(comments[1:]) in result.out


SOURCE = "".join(path.read_text() for path in (Path(__file__).parents[2] / "cli/lorakeet_cli/importing").glob("*.py"))
WORDS = sorted(set(re.findall(r"\b[a-z]+(?:_[a-z0-9]+)+\b", SOURCE)) | {"type", "split", "name", "template", "bf16"})
SCALARS = st.sampled_from([None, True, False, 0, 1, 3, -1, 0.5, 1e400, "", "no", "2e-4", "a/b", "a,b", "{", "\0", "/"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.just("inner"), SCALARS)
EXTRA = st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=3)


@pytest.mark.parametrize("trainer", ["axolotl", "factory"])
@given(top=EXTRA, nested=EXTRA)
def test_any_file_gives_a_clear_error_or_a_valid_manifest_that_names_every_key(imported, trainer, top, nested):
    if trainer == "axolotl":
        config, path = with_data(**nested) | top, "datasets[0]."
    else:
        config, path = FACTORY | top, "calls."
    result = imported(config, index={"calls": {"file_name": "calls.json"} | nested})
    if result.code:
        assert result.code == 2 and result.err.startswith("error: Invalid") and not result.file.exists()
        return
    assert result.spec
    replaced = top.keys() & {"pretraining_dataset", "dataset_dir"}
    for key in [*config, *(path + key for key in nested if not replaced)]:
        assert re.search(rf" {re.escape(key)}\b", result.out), key


METHOD_WORDS = [word for word in WORDS if re.match("rl_|dpo_|kto_|pref_|ref_|rpo_|orpo_|ld_", word)]


@pytest.mark.parametrize("config", [AXOLOTL_DPO, AXOLOTL_KTO, FACTORY_DPO, FACTORY_KTO])
@given(extra=st.dictionaries(st.sampled_from([*METHOD_WORDS, "trl"]), VALUES, max_size=2))
def test_any_setting_of_a_method_is_refused_or_named(imported, config, extra):
    result = imported(config | extra)
    if result.code:
        assert result.code == 2 and result.err.startswith("error: Invalid") and not result.file.exists()
    else:
        assert result.spec.method and all(re.search(rf" {key}\b", result.out) for key in config | extra)


def test_paths_start_in_the_working_directory_and_are_rewritten_for_the_manifest(imported, capsys):
    for name in ("rows/a.jsonl", "configs/rows/a.jsonl", "birds/parrot-1b/config.json", "jobs/keep"):
        write(name, "")
    config = with_data(path="rows/a.jsonl", split="train[:5]") | {"output_dir": "out"}
    spec = imported(config, at="configs/c.yml", to="jobs/job.yaml").spec
    assert [*spec.input_uris(), spec.output.uri] == ["../birds/parrot-1b", "../rows/a.jsonl", "../out"]
    assert (spec.datasets[0].split, spec.datasets[0].limit) == (None, 5)
    write("repository/examples/c.yml", yaml.safe_dump(FACTORY | {"dataset_dir": "sets"}))
    write("repository/sets/dataset_info.json", '{"calls": {"file_name": "parts"}}')
    write("repository/sets/parts/test.json", "[]")
    assert main(["import", "repository/examples/c.yml", "-f", "jobs/other.yaml"]) == 0
    assert load_manifest("jobs/other.yaml").spec.datasets[0].uri == "../repository/sets/parts/*"
    assert "dataset_dir: not in the working directory" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"split": "train[:20%]", "weight": 0.5}, [{"weight": 0.1}]),
        ({"split": "train[-10%:] + extra[:7]"}, [{"weight": 0.1}, {"split": "extra", "limit": 7}]),
        ({"name": ["a", "b"]}, [{"subset": "a"}, {"subset": "b"}]),
        ({"data_files": ["x.json", "y/*"]}, [{"uri": "hf://birds/calls/x.json"}, {"uri": "hf://birds/calls/y/*"}]),
        ({"path": "json", "data_files": {"train": "data/*.json", "test": "t"}}, [{"uri": "data/*.json"}]),
        ({"path": "gcs://nest/rows.dat", "ds_type": "csv"}, [{"uri": "gs://nest/rows.dat", "format": "csv"}]),
    ],
)
def test_axolotls_sources(imported, entry, expected):
    datasets = imported(with_data(**entry)).spec.datasets
    sources = [d.dump(exclude_defaults=True, exclude={"template", "chat", "on_too_long"}) for d in datasets]
    assert sources == [{"uri": "hf://birds/calls"} | fields for fields in expected]


def test_a_slice_to_evaluate_on_never_overlaps_the_training_rows(imported):
    def split(training, test):
        return imported(with_data(split=training) | {"test_datasets": with_data(split=test)["datasets"]})

    spec = split("train[:90%]", "train[90%:]").spec
    assert (spec.datasets[0].weight, spec.evaluation.fraction, spec.evaluation.datasets) == (1, 0.1, [])
    result = split("train[100:]", "train[:100]")
    assert not result.spec.evaluation.datasets and "test_datasets[0]" in result.under(LOST)
    assert split("train", None).spec.evaluation.datasets[0].split == "test"


def test_llama_factorys_images(imported):
    write("data/sub/calls.json", "[]")
    index = INDEX | {
        "talks": {"file_name": "calls.json", "formatting": "sharegpt", "columns": {"messages": "m", "images": "pics"}},
        "asks": {"file_name": "sub/calls.json", "columns": {"prompt": "q", "response": "a", "images": "pics"}},
    }
    frozen = {"freeze_vision_tower": False, "freeze_multi_modal_projector": True, "image_min_pixels": 1024}
    result = imported(FACTORY | frozen | {"dataset": "talks,calls", "image_max_pixels": 262144}, index=index)
    assert [(one.columns.images, one.images.max_pixels) for one in result.spec.datasets] == [
        ("pics", 262144),
        (None, None),
    ]
    assert re.search(r"freeze_vision_tower: .* `lora.targetPattern`.*image_min_pixels", result.under(LOST))
    assert "projector:" not in result.under(LOST) and not result.under(BLOCKING)
    result = imported(FACTORY | {"dataset": "asks"}, index=index)
    [asks] = result.spec.datasets
    assert asks.template and (asks.columns.images, asks.images.max_pixels) == ("pics", 768 * 768)
    assert "asks.file_name: images' paths start at media_dir" in result.under(BLOCKING)
    assert not imported(FACTORY | {"dataset": "asks", "media_dir": "data/sub"}, index=index).under(BLOCKING)


@pytest.mark.parametrize(
    ("settings", "pixels"),
    [
        ({}, None),
        ({"image_size": 512}, 512 * 512),
        ({"image_size": [64, 32]}, 2048),
        ({"image_size": 512, "processor_kwargs": {"max_pixels": 5000}}, 5000),
    ],
)
def test_axolotls_images(imported, settings, pixels):
    result = imported(with_data(type="chat_template") | {"processor_type": "AutoProcessor"} | settings)
    assert result.spec.datasets[0].images.max_pixels == pixels
    assert not result.under(BLOCKING) and not result.under(LOST) and "`lora.targetPattern`" in result.under(CHANGED)


def test_llama_factorys_index(imported):
    index = {
        "calls": {"hf_hub_url": "birds/calls", "ms_hub_url": "m/c", "subset": "wild", "split": "dev", "num_samples": 5},
        "talks": {
            "file_name": "calls.json",
            "formatting": "sharegpt",
            "columns": {"messages": "talk", "videos": "films"},
            "tags": {"role_tag": "role", "user_tag": "keeper"},
        },
    }
    result = imported(FACTORY | {"eval_dataset": "talks", "max_samples": 9, "mask_history": True}, index=index)
    [calls], [talks] = result.spec.datasets, result.spec.evaluation.datasets
    assert (calls.uri, calls.subset, calls.split, calls.limit) == ("hf://birds/calls", "wild", "dev", 5)
    assert (talks.uri, talks.columns.messages, talks.limit) == ("data/calls.json", "talk", 9)
    assert calls.train_on == talks.train_on == "lastResponse"
    assert re.findall(r"talks\.[\w.]+", result.under(BLOCKING)) == ["talks.tags.user_tag", "talks.columns.videos"]
    online = imported(FACTORY | {"dataset_dir": "ONLINE", "dataset": "birds/songs"})
    assert online.spec.datasets[0].uri == "hf://birds/songs"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (AXOLOTL | {"adapter": None}, "adapter is not set, which means full fine-tuning"),
        (AXOLOTL | {"rl": "grpo"}, "write `method.grpo.rewards` by hand, as docs/rewards.md shows"),
        (AXOLOTL | {"rl": "orpo"}, "rl asks for preference training (ORPO), which Lorakeet does not do"),
        (AXOLOTL_DPO | {"dpo_label_smoothing": 0.1}, "dpo_label_smoothing asks for label smoothing"),
        (AXOLOTL_DPO | {"dpo_use_weighting": True}, "dpo_use_weighting asks for weighting"),
        (AXOLOTL_DPO | {"dpo_ld_alpha": 0}, "dpo_ld_alpha asks for length-desensitized DPO"),
        (AXOLOTL_DPO | {"rpo_alpha": 1}, "rpo_alpha is no longer taken"),
        (AXOLOTL_DPO | {"dpo_loss_type": ["hinge"]}, "dpo_loss_type asks for a loss other than"),
        (AXOLOTL_DPO | {"dpo_loss_type": ["sigmoid", "ipo"]}, "dpo_loss_type asks for a loss other than"),
        (AXOLOTL_DPO | {"dpo_loss_weights": [1, 1]}, "dpo_loss_weights must have a weight for each"),
        (with_data(type={"chosen_format": "{a}"}) | {"rl": "dpo"}, "chosen_format may hold only {chosen}"),
        (AXOLOTL_KTO | {"micro_batch_size": 1}, "needs a batchSize of 2 or more"),
        (AXOLOTL | {"reward_model": True}, "reward modelling"),
        (FACTORY | {"finetuning_type": "full"}, "full fine-tuning"),
        (FACTORY | {"stage": "ppo"}, "stage asks for reinforcement learning (PPO)"),
        (FACTORY_DPO | {"stage": "rm"}, "stage asks for reward modelling"),
        (FACTORY_DPO | {"pref_loss": "simpo"}, "pref_loss asks for preference training (SIMPO)"),
        (FACTORY_DPO | {"pref_loss": "hinge"}, "pref_loss asks for a loss other than"),
        (FACTORY_DPO | {"dpo_label_smoothing": 0.1}, "dpo_label_smoothing asks for label smoothing"),
        (FACTORY_DPO | {"pref_bco_weight": 0.1}, "pref_bco_weight asks for a BCO term"),
        (FACTORY_DPO | {"ld_alpha": 0.5}, "ld_alpha asks for length-desensitized DPO"),
        (FACTORY_KTO | {"pref_ftx": 0.1}, "pref_ftx asks for a supervised term in KTO's loss"),
        (FACTORY_KTO | {"ref_model": "birds/owl"}, "ref_model asks for training against a separate reference"),
        (CONTINUED, "ref_model_adapters differs from adapter_name_or_path"),
        (CONTINUED | {"ref_model": None}, "set ref_model to the model and ref_model_adapters to this adapter"),
        (FACTORY | {"stage": "dpo"}, "calls.ranking is not true"),
        (FACTORY | {"dataset": "pairs"}, "pairs.ranking is true, so its rows are pairs; set `stage: dpo`"),
        (FACTORY | {"stage": "kto"}, "calls.columns.kto_tag is not set"),
        (FACTORY | {"do_train": False}, "trains nothing"),
        (FACTORY | {"dataset": "songs"}, "songs, which dataset_info.json lacks"),
        (FACTORY | {"dataset_dir": "nowhere"}, "no dataset_info.json under dataset_dir"),
        (AXOLOTL | {"learning_rate": "fast"}, "learning_rate must be a number"),
        (AXOLOTL | {"micro_batch_size": 0}, "micro_batch_size must be a whole number, and at least 1"),
        (AXOLOTL | {"lora_dropout": 2}, "spec.lora.dropout"),
        (with_data(type={"format": "{question}"}), "datasets[0].type.format may hold only {instruction} and {input}"),
        (FACTORY | {"dataset": "calls," * 33}, "dataset gives 33 data sets"),
        (with_data(split="a+b", data_files=["x"] * 17), "datasets[0].data_files gives 34 data sets"),
        (AXOLOTL | FACTORY, "cannot tell whose file"),
        ({"kind": "FineTuneJob"}, "already"),
        ("", "must hold one mapping"),
        ("a: [", "not valid YAML"),
        pytest.param("#" * (1 << 20) + "\n", "over the limit", id="large"),
    ],
)
def test_refusals(imported, config, words):
    result = imported(config)
    assert (result.code, result.out, result.file.exists()) == (2, "", False)
    assert re.match(r"error: Invalid(Spec|Dataset): ", result.err) and words in result.err


def test_no_file_is_overwritten(imported, capsys):
    before = imported(AXOLOTL).file.read_bytes()
    Path("link.yaml").symlink_to("absent.yaml")
    for file in ("job.yaml", "link.yaml", "config.yml"):
        assert main(["import", "config.yml", "-f", file, "--gpus", "2"]) == 2
        assert "exists already" in capsys.readouterr().err
    assert Path("job.yaml").read_bytes() == before and not Path("absent.yaml").exists()


@pytest.mark.parametrize(
    "config",
    [
        FACTORY | {"hf_hub_token": SECRET, "swanlab_api_key": SECRET, "unknown": {"deep": SECRET}},
        AXOLOTL | {"hf_use_auth_token": SECRET, f"wandb_api_key:{SECRET}": None},
        AXOLOTL | {"model_config": {"token": SECRET, "a": [{"api_key": SECRET}], "pad_token_id": 1}},
        AXOLOTL | {"use_mlflow": True, "mlflow_tracking_uri": f"https://me:{SECRET}@example.invalid/m"},
        AXOLOTL | {"use_mlflow": True, "mlflow_tracking_uri": f"https://me:a/{SECRET}@example.invalid/m"},
        with_data(path=f"https://example.invalid/rows.jsonl?sig={SECRET}"),
        AXOLOTL | {"output_dir": f"s3://id:{SECRET}@nest/out"},
    ],
)
def test_secrets_are_neither_copied_nor_printed(imported, config):
    result = imported(config)
    assert result.spec and SECRET not in result.out + result.err + result.file.read_text()


@pytest.mark.slow
@given(st.text(st.sampled_from("a#: \n\r\x1b\x85\u2028\ufeff\0"), min_size=1))
def test_a_files_text_stays_inside_the_comments(imported, text):
    result = imported(AXOLOTL | {f"x{text}": 1, "optimizer": f"x{text}"})
    assert result.spec == imported(AXOLOTL, to="plain.yaml").spec
    assert result.out.replace("\n", "").isprintable()


def test_it_needs_only_the_api(imported):
    imported(FACTORY)
    code = (
        "import sys; from lorakeet_cli.main import main; assert not main(['import', 'config.yml', '-f', 'new.yaml']);"
        "assert not {'torch', 'lorakeet_trainer', 'lorakeet_operator'} & sys.modules.keys()"
    )
    paths = ":".join(str(Path(sys.modules[name].__file__).parents[1]) for name in ("lorakeet", "lorakeet_cli"))
    subprocess.run([sys.executable, "-c", code], check=True, env={"PYTHONPATH": paths}, capture_output=True)
