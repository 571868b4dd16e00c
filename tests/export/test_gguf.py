"""These tests cover what the GGUF export refuses, and how it stores, reuses and mends its files."""

import json
import shutil
import signal

import gguf
import pytest
import torch
import transformers
from tokenizers import normalizers
from tokenizers import pre_tokenizers as pre

from lorakeet.errors import Failure
from lorakeet.manifest import load_manifest
from lorakeet_trainer.export.formats.gguf.architecture import architecture_of
from lorakeet_trainer.export.formats.gguf.layout import layout_of
from lorakeet_trainer.export.stage import export
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.storage.run_folder import File
from lorakeet_trainer.storage.source import Source
from tests.support.gguf_models import LLAMA_3, TEKKEN, byte_level, split, with_tokenizer
from tests.support.gguf_servers import gguf_of
from tests.support.hub import files_of
from tests.support.killing import exit_code
from tests.support.models import CHATML, auto_class, make_tokenizer, with_own_code

ONE_STEP = {"training": {"maxSteps": 1}}
GGUF = ONE_STEP | {"output": {"gguf": {}}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TIED = {"tie_word_embeddings": True}


def field(file, name):
    return gguf.GGUFReader(file).fields[name].contents()


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gpt2", {}, "architecture is gpt2"),
        ("mixtral", {}, "architecture is mixtral"),
        ("llama", {"hidden_act": "gelu"}, "activation is gelu"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "its own beta_fast"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "its own attention factor"),
        ("qwen3", {"rope_parameters": LLAMA3}, "llama3 rope scaling"),
        ("qwen3", {"attention_bias": True}, "q_proj.bias"),
        ("qwen2", {"head_dim": 32}, "as wide together"),
        ("gemma2", {}, "takes the embeddings for its head"),
        ("gemma2", TIED | {"final_logit_softcapping": None}, "no final_logit_softcapping"),
        ("gemma3_text", {}, "one layer in 6 has no window"),
        ("phi3", {}, "multiples of 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_check_refuses_a_model_that_llama_cpp_would_compute_otherwise(project, kind, changes, cause):
    message = project.refusal("InvalidSpec", base=project.models(kind, **changes), **GGUF)
    assert cause in message and "remove `gguf`" in message


def test_the_check_refuses_what_the_job_itself_changes(project):
    assert "activation is relu" in project.refusal(
        "InvalidSpec", model={"configOverrides": {"hidden_act": "relu"}}, **GGUF
    )
    spec = {"base": project.models("gemma2", **TIED), "lora": {"targetModules": ["lm_head"]}}
    assert "put no adapter on embed_tokens or lm_head" in project.refusal("InvalidSpec", **spec, **GGUF)


def test_the_check_refuses_a_known_architecture_that_runs_its_own_code(project):
    code = (
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig): pass\n"
        "class OwnModel(transformers.LlamaForCausalLM): config_class = OwnConfig\n"
    )
    base = with_own_code(project.models(), project.folder / "own", code)
    (base / "config.json").write_text((base / "config.json").read_text().replace('"own",', '"llama",'))
    assert "its own code" in project.refusal("InvalidSpec", base=base, model={"trustRemoteCode": True}, **GGUF)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"pre_tokenizer": split(LLAMA_3.replace("{1,3}", "{1,2}"))}, "pre-tokenizer is not one"),
        ({"pre_tokenizer": pre.ByteLevel(add_prefix_space=True)}, "pre-tokenizer is not one"),
        ({"pre_tokenizer": pre.ByteLevel(False), "normalizer": normalizers.Lowercase()}, "Lowercase"),
        ({"pre_tokenizer": split(TEKKEN), "ignore_merges": False}, "ignore_merges differs"),
    ],
    ids=["pattern", "prefix", "normalizer", "merges"],
)
def test_the_check_refuses_a_tokenizer_that_llama_cpp_would_not_match(project, arguments, cause):
    assert cause in project.refusal("InvalidSpec", base=with_tokenizer(project, byte_level(**arguments)), **GGUF)


def test_ignore_merges_is_accepted_where_it_changes_nothing(project):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.model.ignore_merges = True
    project.check(base=with_tokenizer(project, tokenizer), **GGUF)


def test_the_check_refuses_more_stop_tokens_than_the_file_holds(project):
    base = shutil.copytree(project.models(), project.folder / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(1, 8))}))
    assert "8 stop tokens" in project.refusal("InvalidSpec", base=base, **GGUF)


@pytest.mark.parametrize("kind", ["mistral", "qwen2"])
def test_a_window_that_llama_cpp_ignores_caps_the_context(project, kind):
    base = project.models(kind)
    assert "context is 6 tokens and not 512" in project.check(base=base, **GGUF).log
    file = gguf_of(project.run(base=base, **GGUF))
    assert field(file, f"{field(file, 'general.architecture')}.context_length") == 6


LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [8.0] * 48}
# Each has the settings of its config.json that are not transformers' defaults and could be refused, and its context.
PUBLISHED = {
    "Llama 2": ("llama", {"max_position_embeddings": 4096}, 4096),
    "Llama 3.1": (
        "llama",
        {"max_position_embeddings": 131072, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
        131072,
    ),
    "Mistral v0.1": ("mistral", {"max_position_embeddings": 32768, "sliding_window": 4096}, 4096),
    "Mistral Nemo": ("mistral", {"hidden_size": 5120, "head_dim": 128, "sliding_window": None}, 131072),
    "Qwen 2.5": ("qwen2", {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 21}, 32768),
    "Qwen 3": ("qwen3", {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}, 32768),
    "Gemma 2": ("gemma2", {}, 8192),
    "Gemma 3": ("gemma3", {"text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}, 131072),
    "Phi-3 mini 4k": ("phi3", {"sliding_window": 2047}, 2047),
    "Phi-3.5 mini": (
        "phi3",
        {"max_position_embeddings": 131072, "sliding_window": 262144, "rope_scaling": LONGROPE},
        4096,
    ),
    "Phi-4": ("phi3", {"max_position_embeddings": 16384, "original_max_position_embeddings": 16384}, 16384),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_settings_like_those_of_published_models_are_accepted(name):
    kind, settings, context = PUBLISHED[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    with torch.device("meta"):
        skeleton = auto_class(config).from_config(config)
    warnings = {}
    architecture = architecture_of(skeleton, warnings.setdefault)
    layout_of(skeleton, architecture, 32000, unties=False)
    assert architecture.metadata[f"{architecture.family.architecture}.context_length"] == context
    assert bool(warnings) == (context < config.get_text_config().max_position_embeddings)


def test_an_export_that_is_added_later_refuses_before_it_reads_weights(project, monkeypatch):
    ran = project.run(base=(base := project.models(hidden_act="gelu")), **ONE_STEP)
    spec = load_manifest(project.manifest(base=base, output={"uri": str(project.folder / "out"), "gguf": {}})).spec
    monkeypatch.delattr(Source, "borrowed")
    with pytest.raises(Failure, match="activation is gelu"):
        export(spec, ran.status["runId"], Reporter(), project.folder)
    assert not list(ran.adapter.parent.glob("gguf*"))


def test_it_is_written_once_published_and_written_again_only_for_another_quantization(project):
    project.run(**ONE_STEP)
    ran = project.run(**ONE_STEP, output={"publish": [{"uri": "live", "content": "gguf"}]})
    whole = files_of((file := gguf_of(ran)).parent)
    assert whole.keys() == {"job.gguf", "Modelfile", "README.md"} and "step 1/" not in ran.log
    assert whole.items() <= files_of(project.folder / "live").items()
    assert not (ran.adapter.parent / "merged").exists()
    (ran.adapter / "README.md").write_text("our card")
    assert "merging" in ran.log and "merging" not in project.run(**GGUF).log
    project.run(**ONE_STEP, output={"gguf": {"quantization": "f16"}})
    assert field(file, "general.file_type") == gguf.LlamaFileType.MOSTLY_F16
    assert files_of(gguf_of(project.run(**GGUF)).parent) == whole


def test_it_is_written_again_when_the_stop_tokens_change(project):
    base = shutil.copytree(project.models(), project.folder / "base")
    ran = project.run(base=base, **GGUF)
    settings = json.loads((path := ran.adapter / "generation_config.json").read_text())
    result = json.loads((record := ran.adapter.parent / "run.json").read_text())
    path.write_text(json.dumps(settings | {"eos_token_id": [*settings["eos_token_id"], 7]}))
    result["files"]["adapter/generation_config.json"] = File.of(path).dump()
    record.write_text(json.dumps(result))
    spec = load_manifest(project.manifest(base=base, output={"uri": str(project.folder / "out"), "gguf": {}})).spec
    export(spec, ran.status["runId"], Reporter(), project.folder)
    assert field(gguf_of(ran), "tokenizer.ggml.eos_token_ids") == [*settings["eos_token_id"], 7]


def test_a_file_that_was_damaged_at_its_size_is_written_again_and_an_edit_is_kept(project):
    whole = files_of(folder := gguf_of(project.run(**GGUF)).parent)
    (folder / "job.gguf").write_bytes(whole["job.gguf"][:-4] + b"oops")
    (folder / "Modelfile").write_text("ours")
    project.run(**GGUF)
    assert files_of(folder) == whole
    assert files_of(folder.parent / "replaced/1/gguf") == {"Modelfile": b"ours"}


def test_named_templates_are_in_the_file(project):
    base = with_tokenizer(project, make_tokenizer({"default": CHATML, "tool_use": "tools: " + CHATML}))
    assert field(gguf_of(project.run(base=base, **GGUF)), "tokenizer.chat_template.tool_use") == "tools: " + CHATML


def test_weights_that_overflow_16_bits_are_not_exported(project):
    spec = {"lora": {"alpha": 1e6}, "training": {"maxSteps": 1, "learningRate": 100}}
    ran = project.run(code=1, **spec, output={"gguf": {"quantization": "f16"}})
    assert "too large for GGUF's f16" in ran.ready["message"] and not list(project.folder.glob("out/*/gguf*"))


@pytest.mark.slow
def test_an_export_that_is_killed_at_any_write_leaves_nothing_that_passes_for_whole(project):
    """Another process writes the same bytes, too."""
    assert exit_code(project, GGUF, 0) == 0
    (folder,) = project.folder.glob("out/*/gguf")
    whole = files_of(folder)
    points = [at for at, point in enumerate((project.folder / "trace").read_text().splitlines(), 1) if "gguf" in point]
    assert len(points) == 6
    for point in points[2:]:
        assert exit_code(project, GGUF, point) == -signal.SIGKILL
        assert not folder.with_suffix(".json").exists()
        assert not (folder / "Modelfile").exists() or files_of(folder) == whole
        assert "merging" in project.run(**GGUF).log and files_of(folder) == whole
