"""A GPU whose memory runs out, in torch's own allocator."""

from contextlib import contextmanager

import pytest
import torch

from tests.gpu.machines import ONE_GPU
from tests.gpu.reference import assert_steps_agree, random_examples
from tests.support.project import jsonl

pytestmark = pytest.mark.gpu

MIB = 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def sequences(count, length):
    return random_examples(*[length] * count)


@contextmanager
def room_for(project, size):
    """Fills the card until the trainer has `size` bytes left under its cap, and its plan counts on much more."""
    project.run_afresh(*ONE_GPU, training={"maxSteps": 1})  # This sets the cap, and loads the libraries' kernels.
    torch.cuda.empty_cache()
    cap = int(torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1])
    ballast = allocate(cap - torch.cuda.memory_reserved() - size)
    yield
    del ballast


def test_the_allocator_leaves_room_on_the_card_for_other_libraries(project):
    project.run(*ONE_GPU, training={"maxSteps": 1})
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    with pytest.raises(torch.OutOfMemoryError):
        allocate(free - 512 * MIB)
    allocate(free - 2048 * MIB)


def test_a_step_that_runs_out_of_memory_is_redone_in_smaller_parts(project):
    """The logits of a whole step take 256 MiB."""
    base = project.models(vocab_size=32768)
    with room_for(project, 240 * MIB):
        failures = torch.cuda.memory_stats()["num_ooms"]
        ran = assert_steps_agree(project, base, examples=sequences(16, 128), runtime={"microBatchTokens": 2048})
    assert "the GPU ran out of memory" in ran.log
    assert torch.cuda.memory_stats()["num_ooms"] > failures


def test_a_failure_after_part_of_a_step_leaves_no_gradient_behind(project):
    """The first micro-batch has few targets and fits. The second has many, whose logits do not."""
    few = [{"input_ids": one["input_ids"], "labels": [-100] * 499 + one["input_ids"][-1:]} for one in sequences(2, 500)]
    base = project.models("granite", vocab_size=32768)
    with room_for(project, 160 * MIB):
        ran = assert_steps_agree(project, base, examples=few + sequences(8, 125), runtime={"microBatchTokens": 1000})
    assert "the GPU ran out of memory" in ran.log


@pytest.mark.parametrize(
    ("shape", "problem"),
    [({"vocab_size": 65536}, "one example of 512 tokens"), ({"vocab_size": 262144}, "weights")],
    ids=["an example", "the weights"],
)
def test_a_job_in_nf4_that_cannot_fit_gets_other_advice(project, shape, problem):
    with room_for(project, 100 * MIB):
        project.write("rows.jsonl", jsonl(sequences(2, 512)))
        ran = project.run(*ONE_GPU, code=1, base=project.models(**shape), model={"quantization": "nf4"})
    found, _, advice = ran.ready["message"].partition("; ")
    assert ran.ready["reason"] == "OutOfMemory" and problem in found
    assert advice and "nf4" not in advice
