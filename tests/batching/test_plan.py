import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Batching, batching_for, plan_batches
from seqtool.config import CollatorConfig
from seqtool.types import Example


def example(*pieces):
    tokens = np.concatenate(pieces).astype(np.int64)
    return Example(tokens, np.arange(len(tokens)) > 0)


def family(prefix, count, own, salt=0):
    return [example(np.arange(prefix) + salt, np.full(own, 9000 + n)) for n in range(count)]


def positions(examples, max_tokens=None):
    plans = plan_batches(examples, batching_for(CollatorConfig("auto", max_tokens)))
    return [plan.positions for plan in plans]


@given(
    rows=st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=30), min_size=1, max_size=25),
    collator=st.sampled_from(["auto", "training", "serving"]),
    budget=st.integers(1, 80),
    degree=st.sampled_from([1, 2, 3]),
)
def test_each_example_is_laid_out_once_within_the_budget(rows, collator, budget, degree):
    examples = [example(row) for row in rows]
    batching = batching_for(CollatorConfig(collator, budget), degree)
    plans = plan_batches(examples, batching)
    assert sorted(index for plan in plans for index in plan.members) == list(range(len(rows)))
    for plan in plans:
        batch = build_batch([examples[index] for index in plan.members], batching)
        assert batch.input_ids.numel() == plan.positions
        assert batch.input_ids.shape[1] % degree == 0
        assert plan.positions < budget + degree or len(plan.members) == 1
        slots = batch.target_slots.split(batch.target_counts)
        for index, path, own in zip(plan.members, batch.paths, slots, strict=True):
            assert batch.input_ids.flatten()[path].tolist() == rows[index][:-1]
            assert batch.position_ids.flatten()[path].tolist() == list(range(len(path)))
            assert batch.sources[own].tolist() == path.tolist()
            assert batch.target_ids[own].tolist() == rows[index][1:]


def test_separate_rows_share_their_header():
    rows = [*family(400, 4, 31), *family(400, 4, 31, salt=1)]
    assert sum(positions(rows[::2] + rows[1::2])) == 2 * (400 + 4 * 30)


def test_a_group_too_large_for_one_batch_repeats_only_its_prefix():
    assert positions(family(100, 8, 51), max_tokens=300) == [300, 300]


@pytest.mark.parametrize("prefix", [900, 2000, 9000])
def test_a_prompt_near_or_over_the_budget_is_not_repeated_for_each_completion(prefix):
    assert positions(family(prefix, 8, 61)) == [prefix + 8 * 60]


def test_batches_end_between_groups():
    rows = [row for salt in range(6) for row in family(300, 2, 51, salt)]
    assert sum(positions(rows)) == 6 * 400


def test_context_after_the_last_target_is_not_fed():
    tokens = np.arange(10)
    assert positions([Example(tokens, tokens == 3)]) == [3]


def test_a_prompt_longer_than_any_batch_is_not_run_again_for_every_few_completions():
    rows = [np.array([*[5] * 5000, n, *range(10)]) for n in range(200)]
    examples = [Example(row, np.arange(len(row)) >= 5000) for row in rows]
    plans = plan_batches(examples, Batching(max_tokens=1024, max_shared_tokens=4096))
    assert sorted(member for plan in plans for member in plan.members) == list(range(200))
    assert [len(plan.members) for plan in plans] == [103, 97]
