"""A data set's `where` picks rows, and its `weight` says how often they are used."""

import itertools
from collections import Counter

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet_trainer.data.mixing import copies
from tests.support.project import jsonl

TABLE = pandas.DataFrame(
    {
        "text": ["a", "b", "c", "d"],
        "score": [10, 9, 2, 0],
        "share": [0.5, 0.25, 3.0, 0.0],
        "good": [True, False, True, False],
        "zip code": ["007", "7", "x", "07"],
    }
)


def texts(project, **spec):
    return [text.removeprefix("<s>⟦").removesuffix("</s>⟧") for text in project.texts(**spec)]


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ("score >= 9", "score >= 9"),
        ("{{ Score == 9 or 1 > score }}", "score == 9 or score < 1"),
        ("good", "good"),
        ("good == false and score", "not good and score != 0"),
        ("score * 2 + share < 19 and score in [0, 9, 10]", "score * 2 + share < 19 and score in [0, 9, 10]"),
        ("share > score", "share > score"),
        ("good is true and score is number and (-share) | abs | round < 3", "good and share < 3"),
        ("row['zip code'] == '7' or row['zip code'] | length == 3", "`zip code` in ('7', '007')"),
    ],
)
def test_where_keeps_the_rows_that_pandas_does_in_any_format(project, where, query):
    TABLE.to_csv(project.folder / "rows.csv", index=False)
    TABLE.to_json(project.folder / "rows.jsonl", orient="records", lines=True)
    for uri in ("rows.csv", "rows.jsonl"):
        assert texts(project, data={"uri": uri, "where": where}) == list(TABLE.query(query).text)


def test_limit_counts_the_rows_that_where_keeps(project):
    project.write("rows.jsonl", jsonl(TABLE.to_dict("records")))
    assert texts(project, data={"where": "score < 10", "limit": 2}) == ["b", "c"]
    assert "`where` leaves out 1 rows" in project.check(data={"where": "score < 10"}).log


@pytest.mark.parametrize(
    ("where", "reason", "cause"),
    [
        ("score > 99", "InvalidDataset", "`where` is false for all 4"),
        ("scor > 1", "InvalidDataset", "line 1: where: 'scor' is undefined"),
        ("score = 1", "InvalidSpec", "where, line 1"),
        ("'score' > 'a'", "InvalidSpec", "uses no column"),
        ("text.__class__", "InvalidDataset", "unsafe"),
    ],
)
def test_a_where_that_cannot_work(project, where, reason, cause):
    project.write("rows.jsonl", jsonl(TABLE.to_dict("records")))
    assert cause in project.refusal(reason, data={"where": where})


def test_where_and_missing_values(project):
    project.write(
        "rows.jsonl", jsonl([{"text": "a", "n": None}, {"text": "b", "n": ""}, {"text": "c"}, {"text": "d", "n": 5}])
    )
    assert "write `name | default(0)`" in project.refusal("InvalidDataset", data={"where": "n > 1"})
    assert texts(project, data={"where": "n | default(0) > 1"}) == ["d"]
    assert texts(project, data={"where": "row['n'] | default(true)"}) == ["a", "b", "c", "d"]
    assert texts(project, data={"where": "n is none"}) == ["a", "b", "c"]


def test_weights_apply_after_the_hold_out(project):
    for name in "abc":
        project.write(f"{name}.jsonl", jsonl({"text": f"{name}{number}"} for number in range(20)))
    plain = {"datasets": [{"uri": f"{name}.jsonl"} for name in "abc"], "evaluation": {"fraction": 0.2}}
    weighted = copy_with_weights(plain, 2.5, 0.25, 1)
    trained = Counter(texts(project, **weighted))
    assert trained.keys() <= set(texts(project, **plain))
    uses = {name: Counter(count for text, count in trained.items() if text[0] == name) for name in "abc"}
    assert uses == {"a": {2: 8, 3: 8}, "b": {1: 4}, "c": {1: 16}}
    ran = project.check(**weighted)
    assert ran.status["data"]["examples"] == 60 and ran.status["data"]["evalExamples"] == 12
    assert ran.status["runId"] != project.check(**plain).status["runId"]
    assert project.check(**copy_with_weights(plain, 1, 1, 1)).status["runId"] == project.check(**plain).status["runId"]


def copy_with_weights(spec, *weights):
    return spec | {"datasets": [data | {"weight": w} for data, w in zip(spec["datasets"], weights, strict=True)]}


def test_a_weight_that_leaves_no_row(project):
    assert "leaves none of its rows" in project.refusal("InvalidDataset", data={"weight": 0.00001})


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 500), st.integers(1, 300))
def test_copies_stay_within_a_row_of_the_weight(hundredths, rows):
    weight = hundredths / 100
    counts = list(itertools.islice(copies(weight, "seed"), rows))
    assert abs(sum(counts) - weight * rows) <= 1 and all(abs(count - weight) < 1 for count in counts)
