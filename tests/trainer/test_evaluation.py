import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_trainer.data.mixing import hold_out
from tests.support.models import load_plain, rows
from tests.support.project import jsonl, load_adapted, mean_loss


def evaluations(ran):
    return {row["step"]: row["evalLoss"] for row in ran.metrics if "evalLoss" in row}


def test_held_out_rows_are_evaluated_and_not_trained(project):
    evaluation = {"fraction": 0.25, "everySteps": 2}
    trained = project.examples(evaluation=evaluation)
    held = [example for example in project.examples() if example not in trained]
    ran = project.run(evaluation=evaluation)
    assert (len(held), ran.status["data"]["examples"], ran.status["data"]["evalExamples"]) == (6, 18, 6)
    assert list(evaluations(ran)) == [0, 2, 3]
    assert evaluations(ran)[0] == pytest.approx(mean_loss(load_plain(project.models()), held).item(), abs=1e-5)
    assert evaluations(ran)[3] == pytest.approx(
        mean_loss(load_adapted(project.models(), ran.adapter), held).item(), abs=1e-5
    )


def test_ten_evaluations_by_default_which_leave_training_as_it_was(project):
    spec = {"training": {"maxSteps": 25}, "lora": {"dropout": 0.2}}
    ran = project.run(evaluation={"datasets": [{"uri": "rows.jsonl", "limit": 2}]}, **spec)
    assert list(evaluations(ran)) == [0, 3, 5, 8, 10, 13, 15, 18, 20, 23, 25]
    assert "is trained and evaluated on" in ran.log
    assert ran.series("loss") == project.run(**spec).series("loss")


def test_patience_stops_and_keep_best_ships_the_best(project):
    project.write("rows.jsonl", jsonl(rows(3)))
    project.write("other.jsonl", jsonl(rows(12, seed=1)))
    evaluation = {"datasets": [{"uri": "other.jsonl"}], "everySteps": 2, "patience": 2, "keepBest": True}
    ran = project.run(evaluation=evaluation, training={"maxSteps": 200, "learningRate": 0.02, "warmupSteps": 0})
    losses = evaluations(ran)
    best = min(losses, key=losses.get)
    assert best > 0 and ran.status["progress"]["step"] == max(losses) == best + 4 < 200
    shipped = mean_loss(
        load_adapted(project.models(), ran.adapter), project.examples(data={"uri": "other.jsonl"})
    ).item()
    assert shipped == pytest.approx(losses[best], abs=1e-5)
    assert ran.status["progress"]["evalLoss"] == round(losses[best], 4)


def test_a_hold_out_that_leaves_nothing(project):
    assert "no row to train on" in project.refusal("InvalidDataset", evaluation={"fraction": 0.5}, data={"limit": 1})


@given(st.integers(1, 400), st.floats(0.001, 0.999), st.integers(0, 99))
def test_hold_out_keeps_every_row_and_the_share(count, fraction, seed):
    marked = list(hold_out(range(count), fraction, seed))
    assert [row for _, row in marked] == list(range(count))
    assert (
        max(math.floor(count * fraction - 1e-6), 1)
        <= sum(held for held, _ in marked)
        <= math.ceil(count * fraction + 1e-6)
    )
