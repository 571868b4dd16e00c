"""The plan against the allocator's peak at real sizes, for some of the jobs in `make bench-plan`."""

from dataclasses import replace

import pytest

from benchmarks.plan import outcomes
from benchmarks.plan_cases import CASES
from hack.nullgpu import driver
from tests.support.marks import long

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not driver.is_loaded(), reason="needs the null GPU")]


@pytest.mark.parametrize(("name", "blocks"), [long("Gemma 2 9B", 4), ("Llama 70B, nf4, shard over 8", 8)])
def test_a_card_of_the_estimate_holds_the_job_as_planned(name, blocks):
    """With few blocks the test is quick, and the activations are a larger part of the peak."""
    case = next(case for case in CASES if case.name == name)
    (outcome,) = outcomes(replace(case, shape=case.shape | {"num_hidden_layers": blocks}, cards=()))
    assert list(outcome.faults()) == []


def test_a_card_of_the_estimate_holds_a_job_whose_images_take_most_of_it():
    case = next(case for case in CASES if case.name == "InternVL3 2B, nf4, images, adapted tower")
    small = {"text_config": case.shape["text_config"] | {"num_hidden_layers": 1}}
    (outcome,) = outcomes(replace(case, shape=case.shape | small | {"vision_config": {"num_hidden_layers": 8}}))
    assert list(outcome.faults()) == []
