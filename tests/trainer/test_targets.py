"""Which layers get an adapter."""

import pytest
import torch
import transformers

from lorakeet.recipe import BaseModelSpec, Lora
from lorakeet_trainer.compat import peft
from lorakeet_trainer.model.lora import MAIN_ADAPTER, attach, lora_config, trainable
from lorakeet_trainer.model.skeleton import build_skeleton
from lorakeet_trainer.model.targets import select
from lorakeet_trainer.model.tracing import trace
from tests.support.models import with_own_code
from tests.support.project import load_adapted

NEEDS_VALUES = """
from transformers import LlamaConfig, LlamaForCausalLM
import torch

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].self_attn.unused = self.model.layers[0].self_attn.o_proj.__class__(2, 2)
        self._keys_to_ignore_on_load_missing = ["unused"]

    def forward(self, **inputs):
        assert self.model.norm.weight.any()
        return super().forward(**inputs)
"""


def adapted_layers(ran):
    return {name.removeprefix("base_model.model.model.").split(".lora_")[0] for name in ran.weights}


@pytest.mark.parametrize("spec", [{}, {"model": {"quantization": "nf4"}}, {"lora": {"dropout": 0.1}}])
def test_dense_layers_that_are_named_like_the_experts_get_adapters_and_the_experts_none(project, spec):
    """peft would read `down_proj` as both. With this many layers, it also shortens the names that it is given."""
    base = project.models("qwen3_moe", mlp_only_layers=[0], num_hidden_layers=5)
    ran = project.run(base=base, training={"maxSteps": 1}, **spec)
    attention = {f"layers.{layer}.self_attn.{name}_proj" for layer in range(5) for name in "qkvo"}
    assert adapted_layers(ran) == attention | {f"layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}
    torch.testing.assert_close(peft.get_peft_model_state_dict(load_adapted(base, ran.adapter)), ran.weights)


def test_qwen3_next_at_its_real_size_trains_23_million_parameters():
    skeleton = build_skeleton(transformers.Qwen3NextConfig(), BaseModelSpec(uri="unused"))
    settings = lora_config(skeleton, Lora(), select(skeleton, Lora(), trace(skeleton)), [])
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in trainable(attach(skeleton, MAIN_ADAPTER, settings)).values())
    # These are the inputs and outputs of linear attention, of full attention and of the shared expert.
    linear, full, shared = 2048 * 3 + 12288 + 64 + 4096, 2048 * 4 + 8192 + 2 * 512 + 4096, 3 * (2048 + 512)
    assert count == 16 * (36 * linear + 12 * full + 48 * shared)
    assert round(count / 1e6) == 23


def test_a_model_that_rotates_with_complex_numbers_is_traced_at_its_real_width():
    config = transformers.DeepseekV2Config(num_hidden_layers=2, num_experts_per_tok=6)
    assert trace(build_skeleton(config, BaseModelSpec(uri="unused"))).can_adapt("model.layers.1.self_attn.kv_b_proj")


class TestLayersThatTextDoesNotUse:
    @pytest.fixture
    def base(self, project):
        return project.models("gpt2", add_cross_attention=True)

    @pytest.mark.parametrize("targets", [["all-linear"], ["c_attn", "c_proj", "c_fc"]])
    def test_are_left_out(self, project, base, targets):
        ran = project.run(base=base, lora={"targetModules": targets}, training={"maxSteps": 1})
        assert len(ran.weights) == 2 * 2 * 4 and not [name for name in ran.weights if "crossattention" in name]

    @pytest.mark.parametrize("lora", [{"targetModules": ["c_fc", "q_attn"]}, {"modulesToSave": ["ln_cross_attn"]}])
    def test_are_refused_by_the_check_when_named(self, project, base, lora):
        message = project.refusal("InvalidSpec", base=base, lora=lora)
        assert "does not use on text" in message and next(iter(lora.values()))[-1] in message

    def test_are_named_in_training_where_the_model_cannot_be_traced(self, project):
        base = with_own_code(project.models(), project.folder / "own", NEEDS_VALUES)
        spec = {"base": base, "model": {"trustRemoteCode": True}, "training": {"maxSteps": 1}}
        assert "no gradient reaches" in project.run(code=2, **spec).ready["message"]
        assert "cannot trace" in project.run(lora={"targetModules": ["q_proj"]}, **spec).log


class TestPattern:
    def test_it_matches_whole_names(self, project):
        ran = project.run(lora={"targetPattern": r"model\.layers\.1\..*\.(q|down)_proj|k_proj"})
        assert adapted_layers(ran) == {"layers.1.self_attn.q_proj", "layers.1.mlp.down_proj"}
        reloaded = load_adapted(project.models(), ran.adapter)
        torch.testing.assert_close(peft.get_peft_model_state_dict(reloaded), ran.weights)

    @pytest.mark.parametrize(
        ("lora", "expected"),
        [
            ({"targetPattern": "q_proj"}, "a name such as model.layers."),
            ({"targetPattern": "(q_proj"}, "not a regular expression"),
            ({"targetPattern": "q{99999999999999999999}"}, "not a regular expression"),
            ({"targetPattern": ".*", "targetModules": ["q_proj"]}, "not both"),
        ],
    )
    def test_refusals(self, project, lora, expected):
        assert expected in project.refusal("InvalidSpec", lora=lora)
