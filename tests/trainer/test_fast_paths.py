"""Each fast path against the plain one."""

import shutil

import pytest
import torch

from lorakeet_trainer.model import forward
from lorakeet_trainer.model.linear import frozen_linear
from tests.support.project import Ran


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_the_fused_layer_equals_its_parts(dropout):
    torch.manual_seed(0)
    weight, bias, slope = torch.randn(12, 8), torch.randn(12), torch.randn(2, 5, 12)
    x, a, b = inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 8), (3, 8), (12, 3))]

    def results(layer):
        torch.manual_seed(1)
        return [y := layer(), *torch.autograd.grad((y * slope).sum(), inputs)]

    fused = results(lambda: frozen_linear(x, lambda: weight, torch.float32, bias, (a, b, 2.5, dropout)))
    plain = results(lambda: x @ weight.T + bias + 2.5 * (torch.native_dropout(x, dropout, True)[0] @ a.T @ b.T))
    torch.testing.assert_close(fused, plain)


def test_dropout_applies_in_training_only(project):
    evaluation = {"datasets": [{"uri": "rows.jsonl"}]}
    dropped, whole = (project.run(lora={"dropout": rate}, evaluation=evaluation) for rate in (0.5, 0))
    assert dropped.series("gradNorm")[0] != pytest.approx(whole.series("gradNorm")[0], rel=0.01)
    again = project.run(lora={"dropout": 0.5, "initFrom": {"uri": str(whole.adapter)}}, evaluation=evaluation)
    assert again.series("evalLoss")[0] == pytest.approx(whole.series("evalLoss")[-1], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sliced_loss_equals_cross_entropy(monkeypatch, dtype):
    monkeypatch.setitem(forward._LOSS_CHUNK, "cpu", 150)
    torch.manual_seed(0)
    logits, labels = (10 * torch.randn(7, 50)).to(dtype).requires_grad_(), torch.randint(50, (7,))
    losses = (
        forward._CrossEntropy.apply(logits, labels),
        torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum"),
    )
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss / 3, logits)] for loss in losses))


def test_native_bfloat16_products_equal_those_through_float32(project, monkeypatch):
    norms = []
    for native in (True, False):
        monkeypatch.setattr("lorakeet_trainer.model.precision.cpu_has_bfloat16", lambda answer=native: answer)
        norms.append(project.run_afresh(model={"dtype": "bfloat16"}).series("gradNorm"))
    assert norms[0] == pytest.approx(norms[1], rel=0.03)


@pytest.mark.parametrize("compiler", ["g++", "/absent"])
def test_compiling_changes_only_rounding_and_may_be_impossible(project, monkeypatch, compiler):
    if compiler == "g++" and not shutil.which(compiler):
        pytest.skip("needs a C++ compiler")
    expected = project.run_afresh().series("gradNorm")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(project.folder / "cache"))
    # In a process of its own, as compiling replaces a function of transformers.
    out, log = project.spawn("run", project.manifest(runtime={"compile": "always"}), "--json").communicate()
    assert ("compiled the norms" if compiler == "g++" else "cannot compile here") in log and "WON'T CONVERT" not in log
    assert Ran(0, out, log).series("gradNorm") == pytest.approx(expected, abs=1e-4)
