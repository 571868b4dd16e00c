"""A loaded policy, and the same model in plain transformers and peft."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from lorakeet import Status, load_manifest
from lorakeet_cli.paths import with_absolute_paths
from lorakeet_trainer.compat import peft
from lorakeet_trainer.data.sequence import Sequence
from lorakeet_trainer.data.token_files import TokenFile
from lorakeet_trainer.local import check_job
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.storage.run_folder import RunFolder
from lorakeet_trainer.train.engine import Engine
from lorakeet_trainer.train.fitting import fit_run
from lorakeet_trainer.train.setup import load_model, open_run
from tests.support.models import load_plain


def load(project, **spec):
    job = with_absolute_paths(load_manifest(project.manifest(**spec)), project.folder)
    check_job(job, status := Status(observed_generation=1), write=True)
    run, world, reporter = RunFolder(job.spec.output.uri, status.run_id), World(), Reporter()
    config = open_run(job.spec, run, torch.float32, world, reporter, project.folder, project.folder)
    fit = fit_run(config, world)
    policy, adapter = load_model(config, fit, world, reporter, project.folder)
    tokens = TokenFile(run.store.local / "tokens", "train", job.spec)
    engine = Engine(policy, fit, world, reporter)
    return SimpleNamespace(policy=policy, adapter=disturbed(adapter), fit=fit, engine=engine, tokens=tokens)


@torch.no_grad()
def disturbed(adapter):
    """A new adapter changes nothing, so any mix-up would go unseen."""
    for parameter in adapter.parameters.values():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return adapter


def plain_peft(base, adapter):
    """A model of its own for the adapter."""
    model = peft.get_peft_model(load_plain(base), replace(adapter.peft_config), adapter.name)
    peft.set_peft_model_state_dict(model, adapter.peft_tensors(), adapter.name)
    return model


def sequences(count, seed=0):
    draw = np.random.default_rng(seed)
    lengths = draw.integers(6, 25, count)
    return [Sequence(draw.integers(2, 300, n), np.arange(n) >= draw.integers(1, n)) for n in lengths]


def plain_logprobs(model, sequence):
    ids = torch.from_numpy(sequence.ids)
    every = model(input_ids=ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    return every[torch.from_numpy(sequence.is_target[1:])]


def assert_same_gradients(adapter, reference):
    expected = {name: parameter.grad for name, parameter in reference.named_parameters() if parameter.requires_grad}
    assert adapter.parameters.keys() == expected.keys()
    for name, parameter in adapter.parameters.items():
        assert (parameter.grad - expected[name]).norm() <= 1e-3 * expected[name].norm(), name
