"""The model card's vLLM command. The tests in `real/` hold such commands against vLLM."""

import json
import shutil

from lorakeet_trainer.results.serving_command import MERGED
from tests.serving.card import section, words
from tests.support.hub import commit_of, files_of, hub

ONE_STEP = {"maxSteps": 1}


def test_the_command_names_the_commit_and_rounds_the_rank_up(project):
    files = files_of(project.models())
    with hub(project.folder / "cache", {"org/model": {"main": files}}):
        ran = project.run(base="hf://org/model", lora={"rank": 9}, training=ONE_STEP)
    adapter = ["--enable-lora", "--max-lora-rank", "16", "--lora-modules", f"job={ran.adapter}"]
    assert words(ran) == ["org/model", "--revision", commit_of(files), *adapter]


def test_the_command_survives_a_shell_and_has_what_the_spec_leaves_unsaid(project):
    base = shutil.copytree(project.models(), project.folder / "it's a `$base`; ## 1")
    earlier = project.run(base=base, lora={"rank": 20, "targetPattern": ".*(lm_head|q_proj)"}, training=ONE_STEP)
    ran = project.run(
        base=base,
        model={"trustRemoteCode": True, "configOverrides": {"rms_norm_eps": 0.5}},
        lora={"rank": None, "alpha": None, "initFrom": {"uri": str(earlier.adapter)}},
        tokenizer={"chatTemplateArgs": {"tone": "dry"}},
        training=ONE_STEP,
    )
    assert words(ran) == [
        *(str(base), "--trust-remote-code", "--hf-overrides", json.dumps({"rms_norm_eps": 0.5})),
        *("--enable-lora", "--max-lora-rank", "32", "--enable-lora-embedding-modules"),
        *("--lora-modules", f"job={ran.adapter}", "--chat-template", f"{ran.adapter}/chat_template.jinja"),
    ]


def test_an_adapter_that_vllm_cannot_load_gets_the_merged_models_command(project):
    ran = project.run(lora={"dora": True}, training=ONE_STEP)
    assert "cannot load an adapter with DoRA" in section(ran)
    assert words(ran) == [MERGED, "--served-model-name", "job"]
