from hypothesis import given
from hypothesis import strategies as st

from lorakeet.recipe import Training
from lorakeet_trainer.train.micro_batches import lane_shares, packed_batches, padded_batches, share_out
from lorakeet_trainer.train.schedule import Schedule

LENGTHS = st.lists(st.integers(2, 300), max_size=40)


def is_partition(groups, count):
    return sorted(index for group in groups for index in group) == list(range(count))


@given(LENGTHS, st.integers(1, 600))
def test_micro_batches_hold_each_example_once_within_the_budget(lengths, budget):
    for divide, cost in ((packed_batches, sum), (padded_batches, lambda sizes: max(sizes) * len(sizes))):
        batches = divide(lengths, budget)
        assert is_partition(batches, len(lengths)) and all(batches)
        assert all(len(batch) == 1 or cost([lengths[index] for index in batch]) <= budget for batch in batches)


@given(LENGTHS, st.integers(1, 8))
def test_ranks_get_equal_token_counts(lengths, ranks):
    shares = share_out(lengths, ranks)
    loads = [sum(lengths[index] for index in share) for share in shares]
    assert is_partition(shares, len(lengths)) and max(loads) - min(loads) <= max(lengths, default=0)


@given(LENGTHS, st.integers(1, 2000), st.integers(1, 16))
def test_lanes_hold_each_example_once_and_together_stay_within_the_budget(lengths, budget, threads):
    shares = lane_shares(lengths, budget, threads)
    assert is_partition(shares, len(lengths)) and len(shares) <= threads
    assert len(shares) == 1 or (all(shares) and len(shares) * max(lengths) <= budget)


def test_lanes_are_used_only_where_they_keep_the_cores_busy():
    assert lane_shares([100, 60, 50], 1024, 2) == [[0], [1, 2]]
    assert lane_shares([100, 20], 1024, 2) == [[0, 1]]
    assert lane_shares([100, 100], 1024, 3) == [[0, 1]]


@given(st.integers(1, 50), st.integers(1, 20))
def test_each_epoch_takes_each_example_once_whatever_step_comes_first(examples, batch_size):
    training = Training.model_validate({"epochs": 2, "batchSize": batch_size})
    schedule = Schedule(training, examples)
    steps = [schedule.examples_of(step) for step in range(1, schedule.total + 1)]
    assert is_partition(steps[: len(steps) // 2], examples) and is_partition(steps[len(steps) // 2 :], examples)
    assert Schedule(training, examples).examples_of(schedule.total) == steps[-1]


def test_edges_of_the_schedule():
    assert Schedule(Training.model_validate({"epochs": 0.1, "batchSize": 1}), 30).total == 3
    assert Schedule(Training(), 5).learning_rate(1) == 0.0002  # a run of one step must still learn
    assert Schedule(Training(), 6).examples_of(1) == [3, 5, 4, 0, 1, 2]  # stored checkpoints depend on it
