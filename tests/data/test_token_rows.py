"""Rows that come tokenized keep their masks, and the bounds of the sequences that are packed in them."""

import datasets
import pytest
from trl import pack_dataset

from tests.support.project import jsonl

IDS = [5, 6, 7, 8, 9, 10]


def examples(project, *rows):
    project.write("rows.jsonl", jsonl(rows))
    return [(example["input_ids"], example["labels"]) for example in project.examples()]


@pytest.mark.parametrize(
    "masks",
    [
        {"completion_mask": [0, 0, 1, 1, 1, 1], "assistant_masks": [0, 0, 1, 0, 0, 1]},
        {"labels": IDS, "completion_mask": [0, 0, 1, 0, 0, 1]},
        {"labels": [-100, -100, *IDS[2:]], "loss_mask": [1.0, 1.0, 1.0, 0.0, 0.0, 1.0]},
        {"assistant_tokens_mask": [False, False, True, False, False, True]},
    ],
)
def test_a_target_is_one_under_every_mask(project, masks):
    assert examples(project, {"input_ids": IDS} | masks) == [(IDS, [-100, -100, 7, -100, -100, 10])]
    assert ("to train them, remove the mask" in project.check().log) == (-100 in masks.get("labels", ()))


@pytest.mark.parametrize("lengths", [6, []])
def test_the_length_of_a_row_that_is_not_packed(project, lengths):
    assert examples(project, {"input_ids": IDS, "seq_lengths": lengths}) == [(IDS, [-100, *IDS[1:]])]


def test_rows_that_trl_packed_train_as_they_did_unpacked(project):
    rows = [
        {"input_ids": list(range(start, start + size)), "completion_mask": [0, 0] + [1] * (size - 2)}
        for start, size in ((10, 14), (30, 14), (50, 14), (70, 30), (110, 5))
    ]
    packed = pack_dataset(datasets.Dataset.from_list(rows), 42, "bfd").to_list()
    assert len(packed) < len(rows)
    assert sorted(examples(project, *packed)) == examples(project, *rows)


@pytest.mark.parametrize(
    "bounds",
    [
        {"seq_lengths": [2, 3], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"seq_lengths": [2, 4], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"cu_seqlens": [0, 2, 5], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"position_ids": [0, 1, 0, 1, 2, 0], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"attention_mask": [1, 1, 2, 2, 2, 0]},
    ],
)
def test_other_ways_to_mark_packed_sequences(project, bounds):
    assert examples(project, {"input_ids": IDS} | bounds) == [([5, 6], [-100, 6]), ([7, 8, 9], [-100, 8, 9])]


def test_positions_of_left_padding_split_nothing(project):
    row = {"input_ids": IDS, "position_ids": [1, 1, 0, 1, 2, 3], "attention_mask": [0, 0, 1, 1, 1, 1]}
    assert examples(project, row) == [(IDS[2:], [-100, *IDS[3:]])]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [({"seq_lengths": [2, 2]}, "covers 4 tokens, and the row has 6"), ({"loss_mask": [0.5] * 6}, "whole numbers")],
)
def test_bounds_and_masks_that_do_not_fit(project, columns, cause):
    project.write("rows.jsonl", jsonl([{"input_ids": IDS} | columns]))
    assert cause in project.refusal("InvalidDataset")
