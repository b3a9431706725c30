"""Each batch invariant passes on sound batches, and fails on the fault that it is there for."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtool.audit.invariants import batch_faults, inspect_collated
from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Batching
from seqtool.collate.collators import PackedCollator, ServingCollator, TrainingCollator
from seqtool.types import Example

_ = -100


def example(tokens, targets):
    return Example(np.array(tokens), np.array(targets, bool))


# The pad, 0, is also a real last token.
EXAMPLES = [example([5, 6, 7, 0], [0, 0, 1, 1]), example([5, 8, 0], [0, 1, 1])]
ROWS = st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=6).map(
    lambda middle: example([0, *(t for t, _m in middle), 0], [0, *(m for _t, m in middle), 1])
)


@given(
    examples=st.lists(ROWS, min_size=1, max_size=6),
    layout=st.sampled_from(["packed", "left", "right"]),
    multiple=st.integers(1, 4),
)
def test_sound_batches_pass(examples, layout, multiple):
    batch = build_batch(examples, Batching(layout, multiple=multiple))
    assert list(batch_faults(examples, batch, multiple)) == []
    kind = {"packed": PackedCollator, "left": ServingCollator, "right": TrainingCollator}[layout]
    collated = kind(sp_degree=multiple)(
        [{"tokens": e.tokens, "masks": e.targets} for e in examples]
    )
    assert inspect_collated(collated, examples, multiple, 3, "", layout != "left")[1] == []


@pytest.mark.parametrize(
    ("layout", "field", "place", "value", "rule"),
    [
        ("packed", "input_ids", (0, 1), 9, "batch-mismatch"),
        ("packed", "position_ids", (0, 3), 3, "batch-mismatch"),
        ("packed", "visible_until", 1, 4, "batch-mismatch"),
        ("packed", "target_ids", 0, 9, "batch-mismatch"),
        ("packed", "sources", 0, 1, "batch-mismatch"),
        ("right", "sources", -1, 5, "padding-target"),
        ("left", "attention_mask", (1, 0), 1, "batch-mismatch"),
    ],
)
def test_a_damaged_engine_batch_is_caught(layout, field, place, value, rule):
    batch = build_batch(EXAMPLES, Batching(layout))
    getattr(batch, field)[place] = value
    assert next(batch_faults(EXAMPLES, batch, 1)).rule == rule


def test_a_width_that_the_degree_does_not_divide_is_caught():
    batch = build_batch(EXAMPLES, Batching("right"))
    assert [fault.rule for fault in batch_faults(EXAMPLES, batch, 2)] == ["batch-width"]


SOUND = {"input_ids": [[5, 6, 7, 0], [5, 8, 0, 0]], "labels": [[_, _, 7, 0], [_, 8, 0, _]]}
PACKED = {
    "input_ids": [[5, 6, 7, 0, 5, 8, 0]],
    "labels": [[_, _, 7, 0, _, 8, 0]],
    "position_ids": [[0, 1, 2, 3, 0, 1, 2]],
}


@pytest.mark.parametrize(
    "batch",
    [
        SOUND,
        PACKED,
        {key: torch.tensor(rows[::-1]) for key, rows in SOUND.items()},
        {"tokens": [[5, 6, 7, 0], [0, 5, 8, 0]], "loss_mask": [[0, 0, 1, 1], [0, 0, 1.0, 1.0]]},
    ],
)
def test_other_conventions_pass(batch):
    assert inspect_collated(batch, EXAMPLES, 1, 10)[1] == []


def test_reordered_rows_pass_though_one_example_starts_another():
    examples = [example([5, 6], [0, 1]), example([5, 6, 7, 8], [0, 1, 0, 1])]
    batch = TrainingCollator()([{"tokens": e.tokens, "masks": e.targets} for e in examples[::-1]])
    assert inspect_collated(batch, examples, 1, 10)[1] == []


@pytest.mark.parametrize(
    ("batch", "rule", "member", "words"),
    [
        (SOUND | {"labels": [[_, _, 7, 0], [_, 8, 0, 0]]}, "padding-target", 1, "1 padding"),
        (SOUND | {"labels": [[_, _, 7, 0], [_, 8, _, _]]}, "batch-mismatch", 1, "are masked"),
        (SOUND | {"labels": [[5, 6, 7, 0], [5, 8, 0, _]]}, "batch-mismatch", 0, "context tokens"),
        (SOUND | {"labels": [[_, 7, 0, _], [_, 8, 0, _]]}, "batch-mismatch", 0, "unshifted"),
        (SOUND | {"attention_mask": [[1] * 4, [1, 1, 0, 0]]}, "batch-mismatch", 1, "hides"),
        (SOUND | {"attention_mask": [[1] * 4] * 2}, "batch-mismatch", 1, "set on padding"),
        (SOUND | {"input_ids": [[5, 6, 7, 0], [5, 8, 0, _]]}, "id-out-of-range", None, "-100"),
        ({k: [row[:3] for row in v] for k, v in SOUND.items()}, "batch-mismatch", 0, "cut"),
        (SOUND | {"labels": [[_, 7, 0], [8, 0, _]]}, "batch-shape", None, "labels has the shape"),
        (SOUND | {"labels": [[_, 7, 0], [8]]}, "batch-shape", None, "rectangle"),
        ({k: v * 2 for k, v in SOUND.items()}, "batch-shape", None, "4 rows"),
        (SOUND | {"labels": None}, "batch-shape", None, "neither labels"),
        ([SOUND], "batch-shape", None, "not a dict"),
        (PACKED | {"labels": [[_, _, 7, 0, 5, 8, 0]]}, "batch-mismatch", 1, "sample before"),
        (PACKED | {"position_ids": [[*range(7)]]}, "batch-mismatch", 1, "count from 0"),
        (PACKED | {"position_ids": None}, "batch-mismatch", 1, "without position_ids"),
    ],
)
def test_a_collate_functions_fault_is_named(batch, rule, member, words):
    (fault,) = inspect_collated(batch, EXAMPLES, 1, 10)[1]
    assert (fault.rule, fault.member) == (rule, member)
    assert words in fault.detail
