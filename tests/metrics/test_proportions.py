import numpy as np
import pytest
from scipy.stats import binomtest

from scripts.coverage import ACCURACIES, ITEMS, difference_coverage, share_coverage
from seqtool.metrics.proportions import mean_of, paired_interval, share_interval


@pytest.mark.parametrize(("hits", "items"), [(0, 1), (1, 1), (3, 50), (570, 570), (612, 1838)])
def test_a_share_has_wilsons_interval(hits, items):
    expected = binomtest(hits, items).proportion_ci(method="wilson")
    assert share_interval(hits, items) == pytest.approx(list(expected), abs=1e-12)


def test_a_paired_interval_is_symmetric_and_within_its_range():
    assert paired_interval(9, 2, 50) == [-end for end in paired_interval(2, 9, 50)[::-1]]
    assert paired_interval(50, 0, 50)[1] == 1
    assert paired_interval(0, 0, 50)[1] == pytest.approx(share_interval(0, 50)[1])
    margin = 1.96 * np.sqrt(0.3 - 0.1**2) / 1000  # with many flips, the usual normal interval
    assert paired_interval(200_000, 100_000, 10**6) == pytest.approx(
        [0.1 - margin, 0.1 + margin], abs=1e-5
    )


@pytest.mark.parametrize("coverage", [share_coverage, difference_coverage])
def test_the_intervals_cover_the_truth(coverage):
    found = np.concatenate([coverage(items, each) for items in ITEMS for each in ACCURACIES])
    assert found.min() >= 0.92 and found.mean() <= 0.97


def test_a_means_margins_add_in_squares():
    results = [{"acc": 0.2, "acc_ci": [0.17, 0.26]}, {"acc": 0.6, "acc_ci": [0.56, 0.68]}]
    assert mean_of(results, "acc") == {"acc": 0.4, "acc_ci": pytest.approx([0.375, 0.45])}
    assert mean_of([*results, {}], "acc") == {}
