"""Every example is scheduled once, and the ranks' shares are even at every meeting point."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtool.batching.plan import Batching, plan_batches
from seqtool.batching.ranks import schedule
from seqtool.types import Example

BATCHING = Batching(max_tokens=1024, max_shared_tokens=4096)


def examples_of(lengths, prefix=0):
    random = np.random.default_rng(0)
    start = random.integers(0, 50_000, prefix)
    rows = [np.concatenate([start, random.integers(0, 50_000, n)]) for n in lengths]
    return [Example(row, np.arange(len(row)) >= max(prefix, 1)) for row in rows]


def speed_up(examples, ranks):
    """Over one rank, in positions, if the ranks wait for each other after every wave."""
    alone = sum(plan.positions for plan in plan_batches(examples, BATCHING))
    waves = schedule(examples, BATCHING, ranks)
    return alone / sum(max(sum(p.positions for p in share) for share in wave) for wave in waves)


@given(
    st.lists(st.integers(2, 3000) | st.integers(2, 40), max_size=40),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from(["packed", "right"]),
    st.sampled_from([0, 300]),
    st.sampled_from([0, 200, 9000]),
)
def test_each_example_is_scheduled_once(lengths, ranks, lockstep, layout, prefix, carried):
    batching = Batching(layout, 1024, 4096, most_carried=carried)
    waves = schedule(examples_of(lengths, prefix), batching, ranks, lockstep)
    members = [i for wave in waves for share in wave for p in share if p for i in p.members]
    assert sorted(members) == list(range(len(lengths)))
    assert all(len(wave) == ranks for wave in waves)
    if lockstep:
        assert all(len({len(share) for share in wave}) == 1 for wave in waves)


@pytest.mark.parametrize(
    ("lengths", "prefix", "ranks"),
    [
        ([50] * 16, 0, 2),  # one batch
        ([100] * 30, 0, 2),  # three batches
        ([100] * 90, 0, 8),
        ([4096] + [200] * 25, 0, 2),
        (np.random.default_rng(1).integers(20, 600, 32), 0, 2),
        (np.random.default_rng(1).lognormal(5.5, 1.3, 400).clip(2, 4096).astype(int), 0, 4),
        ([80] * 40, 200, 2),  # one family
    ],
)
def test_ranks_are_nine_tenths_busy(lengths, prefix, ranks):
    assert speed_up(examples_of(lengths, prefix), ranks) >= 0.9 * ranks


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("prefix", [1000, 8000])
def test_each_rank_computes_a_long_prefix_once(prefix, ranks):
    examples = examples_of([31] * 500, prefix)
    waves = schedule(examples, Batching(max_shared_tokens=4096, most_carried=9000), ranks)
    span = sum(max(sum(plan.positions for plan in share) for share in wave) for wave in waves)
    assert span <= 1.02 * (prefix + 500 * 30 / ranks)


def test_one_rank_runs_the_plain_plan():
    examples = examples_of([30, 2000, 700, 500, 12])
    plans = [plan for (share,) in schedule(examples, BATCHING, 1) for plan in share]
    assert sorted(p.members for p in plans) == sorted(
        p.members for p in plan_batches(examples, BATCHING)
    )
