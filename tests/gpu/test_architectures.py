"""Each architecture that docs/models.md lists, at a tiny size in bfloat16 on a GPU."""

import copy
import re

import pytest
import torch
import transformers

from lorakeet_trainer.device import Gpu
from lorakeet_trainer.model import sampling
from lorakeet_trainer.model.families import PACKABLE
from tests.gpu.machines import ONE_GPU
from tests.models.examine import TWO_STEPS, generates, load, reference_loss, token_rows
from tests.models.sweep import PAGE
from tests.models.tiny import save_tiny_model
from tests.support.marks import long_except
from tests.support.methods import VOWELS
from tests.support.project import jsonl

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

LISTED = re.findall(r"`(\S+)` \| (?:no padding|padded)", PAGE.read_text())
# In some release of transformers these make the host wait for the GPU, and then are not recorded.
MAY_WAIT = {"aria", "aria_text", "chameleon", "dbrx", "gemma3n", "gemma3n_text", "jetmoe", "longcat_flash", "step3p7"}
BFLOAT16 = {"dtype": "bfloat16"}


def saved(project, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the architecture")
    project.write("rows.jsonl", jsonl(row | {"scale": 1} for row in token_rows()))
    return save_tiny_model(kind, project.folder / kind)


@pytest.mark.parametrize("kind", long_except(["dbrx", "idefics3", "xmod"], LISTED))
def test_it_starts_from_the_loss_of_plain_transformers_and_learns_and_answers(project, kind):
    base = saved(project, kind)
    # It is copied, because the trainer drops the pages that this process has mapped from the model's files.
    plain = copy.deepcopy(load(kind, base)).eval()
    answering = {"evaluation": {"datasets": [{"uri": "rows.jsonl"}]}, "scoring": {"maxNewTokens": 2}}
    spec = answering if generates(plain) else {}
    ran = project.run(*ONE_GPU, base=base, model=BFLOAT16, training=TWO_STEPS, **spec)
    first, second = ran.series("loss")
    assert first == pytest.approx(reference_loss(plain).item(), rel=0.05)
    assert second < first


@pytest.mark.parametrize(("kind", "whole"), [("dbrx", "router.layer"), ("xmod", "dense1")])
def test_a_module_that_needs_one_type_can_be_quantized_and_hold_weights_that_are_trained(project, kind, whole):
    spec = {"lora": {"modulesToSave": [whole]}, "runtime": {"fusedAdapters": False}, "training": TWO_STEPS}
    ran = project.run(*ONE_GPU, base=saved(project, kind), model=BFLOAT16 | {"quantization": "nf4"}, **spec)
    first, second = ran.series("loss")
    assert second < first


@pytest.mark.parametrize("kind", long_except([], sorted(PACKABLE)))
def test_a_replay_of_the_sampler_gives_what_running_it_gives(project, monkeypatch, kind):
    record, recordings, pairs = Gpu.recorded, [], []

    def compared(device, work):
        recordings.append(replay := record(device, work))
        return replay and (lambda: pairs.append((replay().clone(), work())) or pairs[-1][0])

    monkeypatch.setattr(Gpu, "recorded", compared)
    monkeypatch.setattr(sampling, "FEWEST_REPLAYS", 2)
    method = {"grpo": {"rewards": [VOWELS], "generations": 3, "maxNewTokens": 4}}
    spec = {"base": saved(project, kind), "model": BFLOAT16, "method": method, "training": TWO_STEPS}
    project.run(*ONE_GPU, code=75, pauseAtStep=1, **spec)
    if recordings == [None]:
        assert kind in MAY_WAIT
        return
    assert len(pairs) == 3
    for replayed, ran in pairs:
        torch.testing.assert_close(replayed, ran)
