import pickle
import statistics

import numpy as np
import pytest

from scripts.coverage import LENGTHS, coverage
from seqtool.metrics.intervals import Bootstrap, RatioSample, t_quantile
from tests.metrics.records import jackknife_margin


def sample_of(amounts, sizes):
    sample = RatioSample()
    for amount, size in zip(amounts, sizes, strict=True):
        sample.add(float(amount), int(size))
    return sample


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 12.7062), (2, 4.30265), (9, 2.26216), (1e7, 1.95996)]
)
def test_t_quantile_equals_the_tables(freedom, tabled):
    assert t_quantile(freedom) == pytest.approx(tabled, rel=1e-5)


def test_equal_lengths_give_the_textbook_t_interval():
    means = [3.1, 2.4, 3.9, 2.8, 3.3, 3.0, 2.2, 4.1, 2.9, 3.5]
    margin = sample_of([7 * mean for mean in means], [7] * 10).margin()
    assert margin == pytest.approx(2.26216 * statistics.stdev(means) / 10**0.5, rel=1e-5)


def test_unequal_lengths_equal_a_plain_jackknife():
    sizes = [1, 1, 1, 1, 4]  # 8² / 20 = 3.2 effective units
    amounts = [3.0, 1.5, 4.25, 2.0, 14.0]
    expected = jackknife_margin(amounts, sizes, t_quantile(2.2))
    assert sample_of(amounts, sizes).margin() == pytest.approx(expected, rel=1e-12)


def test_a_tiny_spread_on_a_large_loss_is_not_lost_to_rounding():
    noise = np.random.default_rng(0).normal(0, 1e-6, 100)
    shifted, plain = sample_of(800_000 + noise, [1000] * 100), sample_of(noise, [1000] * 100)
    assert shifted.margin() == pytest.approx(plain.margin(), rel=1e-3)


@pytest.mark.parametrize("documents", [10, 60])
@pytest.mark.parametrize("lengths", list(LENGTHS)[1:])
def test_coverage_with_correlated_tokens_and_unequal_lengths(lengths, documents):
    ours, _, by_token = coverage(LENGTHS[lengths], documents, trials=800)
    assert 0.92 <= ours <= 0.98
    assert by_token < 0.7


def test_memory_follows_the_distinct_lengths_and_not_the_documents():
    sizes = np.random.default_rng(0).integers(1, 500, 100_000)
    assert len(pickle.dumps(sample_of(3.0 * sizes, sizes))) < 30_000


def bootstrap(values, cap, seed=0):
    sample = Bootstrap(1000, cap, seed)
    for piece in np.array_split(values, 37):
        sample.add(piece.tolist())
    return sample.interval()


@pytest.mark.parametrize("cap", [1000, 10_000])
def test_a_cap_neither_widens_nor_moves_the_bootstrap(cap):
    # Sorted, so that a sample which favoured the start or the end would be too narrow.
    values = np.sort(np.random.default_rng(0).exponential(3, 10_000))
    lower, upper = bootstrap(values, cap)
    margin = 1.96 * values.std() / 100
    assert (upper - lower) / 2 == pytest.approx(margin, rel=0.12)
    assert (upper + lower) / 2 == pytest.approx(values.mean(), abs=margin / 8)


def test_the_bootstrap_is_seeded():
    values = np.random.default_rng(0).exponential(3, 300)
    assert bootstrap(values, 100, 1) == bootstrap(values, 100, 1) != bootstrap(values, 100, -1)


def test_one_value_has_no_bootstrap():
    assert bootstrap(np.ones(1), 100) == (None, None)
