"""`model.configOverrides`, against transformers with the same settings."""

import json
import shutil

import pytest
import torch
import transformers

from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.model.config import load_config
from tests.support.models import load_plain
from tests.support.project import mean_loss
from tests.support.quantized import edit_config

ONE_STEP = {"maxSteps": 1, "batchSize": 24}
LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_parameters": None, "rope_scaling": None, "rope_theta": 50.0},
    ],
    ids=["saved by transformers 5", "saved by transformers 4"],
)
@pytest.mark.parametrize(
    "overrides", [{"rope_parameters": LINEAR}, {"rope_scaling": {"type": "linear", "factor": 4.0}}]
)
def test_rope_scaling_keeps_the_models_theta_and_ships_with_the_merge(project, stored, overrides):
    edit_config(base := shutil.copytree(project.models(), project.folder / "base"), **stored)
    ran = project.run(base=base, model={"configOverrides": overrides}, training=ONE_STEP, output={"merge": True})
    expected = LINEAR | {"rope_theta": 50.0}
    loss = mean_loss(load_plain(project.models(), rope_parameters=expected), project.examples()).item()
    assert ran.series("loss") == pytest.approx([loss], abs=1e-5)
    assert abs(loss - mean_loss(load_plain(base), project.examples()).item()) > 1e-3
    assert load_plain(ran.merged).config.rope_parameters.items() >= expected.items()
    shipped = json.loads((ran.merged / "config.json").read_text())
    assert shipped["rope_parameters" if stored["rope_parameters"] else "rope_scaling"]["factor"] == 4
    assert ran.status["runId"] != project.check(base=base, training=ONE_STEP).status["runId"]

    model = ran.load_as_the_model_card_says()
    assert model.config.rope_parameters.items() >= expected.items()


def test_a_nested_override_changes_only_what_it_names(project):
    base = project.models("gemma3")
    overrides = {"text_config": {"sliding_window": 3, "max_position_embeddings": 40}}
    ran = project.run(base=base, model={"configOverrides": overrides}, training=ONE_STEP, output={"merge": True})
    examples = project.examples(base=base, model={"configOverrides": overrides})
    assert max(len(example["input_ids"]) for example in examples) == 40
    with torch.no_grad():
        loss = mean_loss(load_plain(base, text_config=overrides["text_config"]), examples)
    assert ran.series("loss") == pytest.approx([loss.item()], abs=1e-5)
    before, after = (json.loads((folder / "config.json").read_text())["text_config"] for folder in (base, ran.merged))
    assert after == before | overrides["text_config"] | {key: "bfloat16" for key in before if key == "dtype"}


@pytest.mark.parametrize("older", [{}, {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 2}}])
def test_rotary_settings_of_one_kind_of_layer(project, older):
    edit_config(base := shutil.copytree(project.models("gemma3_text"), project.folder / "base"), **older)
    overrides = {"rope_parameters": {"full_attention": LINEAR}}
    ran = project.run(base=base, model={"configOverrides": overrides}, training=ONE_STEP, output={"merge": True})
    expected = transformers.AutoConfig.from_pretrained(base).rope_parameters
    expected["full_attention"] |= LINEAR
    reference = load_plain(project.models("gemma3_text"), rope_parameters=expected)
    assert ran.series("loss") == pytest.approx([mean_loss(reference, project.examples(base=base)).item()], abs=1e-5)
    for model in (load_plain(ran.merged), ran.load_as_the_model_card_says()):
        assert model.config.rope_parameters == expected


def test_text_settings_that_the_file_holds_at_its_top(tmp_path):
    """Qwen2.5-VL is published so."""
    rope = {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl", "num_hidden_layers": 3} | rope))
    yarn = {"factor": 4.0, "original_max_position_embeddings": 128}
    overrides = {"text_config": {"max_position_embeddings": 512, "rope_scaling": {"type": "yarn"} | yarn}}
    text = load_config(tmp_path, BaseModelSpec(uri=str(tmp_path), configOverrides=overrides)).text_config
    assert (text.num_hidden_layers, text.max_position_embeddings) == (3, 512)
    expected = yarn | {"rope_type": "yarn", "rope_theta": 50.0, "mrope_section": [16, 24, 24]}
    assert text.rope_parameters.items() >= expected.items()


@pytest.mark.parametrize(
    ("kind", "overrides", "expected"),
    [
        ("llama", {"rms_norm_epsilon": 0.1}, "did you mean rms_norm_eps?"),
        ("llama", {"intermediate_size": 256}, "leave the weights as they are"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2."),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"rope_scaling": {"rope_type": "yarm", "factor": 2.0}}, "yarm"),
        ("llama", {"hidden_act": "slu"}, "slu"),
        ("llama", {"auto_map": {"AutoConfig": "own.Config"}}, "cannot be overridden"),
        ("llama", {"tie_word_embeddings": True}, "would tie"),
        ("gemma", {"tie_word_embeddings": False}, "would untie"),
        ("llama", {"rope_scaling": {"rope_typ": "linear", "factor": 4.0}}, "did you mean rope_type?"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "add a rope_type"),
        ("llama", {"rope_scaling": "yarn"}, "not a mapping"),
        ("qwen3", {"sliding_window": 4}, "changes sliding_window from 4 to None"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "runs without these and not with them"),
        ("gemma3_text", {"rope_scaling": LINEAR}, "rope_parameters.full_attention"),
        ("gemma3_text", {"rope_theta": 50.0}, "rope_parameters.full_attention"),
        ("gemma3", {"text_config": None}, "is a section"),
        ("gemma3", {"sliding_window": 3}, "put it under text_config"),
        ("gemma3", {"text_config": {"window": 3}}, "configOverrides.text_config"),
    ],
)
def test_refusals(project, kind, overrides, expected):
    message = project.refusal("InvalidSpec", base=project.models(kind), model={"configOverrides": overrides})
    assert expected in message and "configOverrides" in message
