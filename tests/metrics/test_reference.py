"""The comparison with a reference and its percentiles, against numpy on all the values."""

import tracemalloc

import numpy as np
import pytest

from seqtool.metrics import percentiles
from seqtool.metrics.documents import measure
from seqtool.metrics.percentiles import LEVELS, Percentiles
from seqtool.metrics.reference import ReferenceTotals
from seqtool.report.reference import breakdown_table, figures_table
from seqtool.report.tables import NamedResult
from tests.metrics.records import jackknife_margin, part, record

T_5 = 2.570582  # Student's 97.5% point at 5 degrees of freedom


def percentiles_of(values, pieces):
    totals = Percentiles()
    for piece in np.array_split(values, pieces):
        totals.add(piece)
    return totals.result()


def spread_values(count):
    """Both signs and exact zeros, over twelve decades."""
    random = np.random.default_rng(0)
    signs = random.choice([-1, 0, 1], count, p=[0.4, 0.2, 0.4])
    return (signs * 10 ** random.uniform(-10, 2, count)).astype(np.float32)


@pytest.mark.parametrize("count", [1, 2, 1000])
def test_few_values_have_exact_percentiles(count):
    values = spread_values(count)
    expected = np.percentile(values.astype(float), list(LEVELS.values()))
    assert list(percentiles_of(values, 3).values()) == expected.tolist()


def test_many_values_are_within_a_thousandth_in_any_order():
    values = spread_values(percentiles.EXACT_UP_TO + 5000)
    found = percentiles_of(values, 1)
    expected = np.percentile(values.astype(float), list(LEVELS.values()))
    assert list(found.values()) == pytest.approx(expected, rel=1e-3, abs=0)
    assert list(found.values()) != expected.tolist()
    assert (found["min"], found["50"], found["max"]) == (values.min(), 0, values.max())
    assert percentiles_of(values[::-1], 977) == found


def test_the_error_is_bounded_at_the_edges_of_a_bin(monkeypatch):
    monkeypatch.setattr(percentiles, "EXACT_UP_TO", 2)
    for middle in (1.0, np.nextafter(np.float32(1 + 2**-9), 0), -1.0):
        found = percentiles_of(np.array([-4, middle, middle, 4], np.float32), 2)
        assert 9e-4 < abs(found["50"] / middle - 1) < 1e-3


def test_memory_does_not_grow_with_the_values():
    def peak(pieces):
        totals = Percentiles()
        tracemalloc.start()
        for _ in range(pieces):
            totals.add(piece)
        totals.result()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    piece = spread_values(2**17)
    assert peak(200) < 1.05 * peak(20)


def compared(ours, theirs, kl, agrees, documents):
    """Each array is [windows, tokens], and the windows are divided among `documents`."""
    totals = ReferenceTotals()
    for rows in np.array_split(np.arange(len(ours)), documents):
        scored = record(part(ours[rows].tolist()))
        (scores,) = scored.scores
        scores.reference_logprobs = -theirs[rows].ravel().astype(np.float32)
        scores.kl, scores.top1_agrees = kl[rows].ravel().astype(np.float32), agrees[rows].ravel()
        totals.add(*measure([scored]))
    return totals.result()


@pytest.mark.parametrize("documents", [6, 1], ids=["by document", "one document, by window"])
def test_each_interval_is_the_jackknifes(documents):
    random = np.random.default_rng(1)
    theirs = random.exponential(2, (6, 200))
    ours = theirs * random.uniform(1, 1.3, theirs.shape)
    kl, agrees = random.exponential(0.1, theirs.shape), random.random(theirs.shape) < 0.8
    found = compared(ours, theirs, kl, agrees, documents)

    def ends(values):
        margin = jackknife_margin(values.sum(1), [200] * 6, T_5)
        return values.mean() + np.array([-margin, margin])

    change, (a, b) = np.exp(-ours) - np.exp(-theirs), np.exp([ours.mean(), theirs.mean()])
    linear = a * ours - b * theirs
    expected = {
        "loss": ends(theirs),
        "perplexity": np.exp(ends(theirs)),
        "loss_difference": ends(ours - theirs),
        "perplexity_ratio": np.exp(ends(ours - theirs)),
        "perplexity_difference": a - b + ends(linear) - linear.mean(),
        "kl": ends(kl),
        "top1_agreement": ends(agrees),
        "probability_change": ends(change),
        "probability_change_rms": np.sqrt(ends(change**2)),
    }
    assert {key for key in found if key.endswith("_ci")} == {f"{key}_ci" for key in expected}
    for key, interval in expected.items():
        assert found[f"{key}_ci"] == pytest.approx(interval, rel=1e-4), key


def test_an_interval_stays_among_the_values_that_can_occur():
    losses, agrees = np.ones((5, 1)), np.array([[True]] * 4 + [[False]])
    found = compared(losses, losses, 1.0 - agrees, agrees, 5)
    assert (found["top1_agreement_ci"][1], found["kl_ci"][0]) == (1, 0)


def test_figures_that_do_not_exist_are_none():
    constant, agrees = np.full((1, 7), 0.1), np.ones((1, 7), bool)
    found = compared(constant + 800, constant, constant, agrees, 1)
    for key in ("loss_correlation", "perplexity_ratio", "perplexity_difference", "kl_ci"):
        assert found[key] is None


def test_a_stored_result_with_fewer_figures_still_prints():
    stored = {"loss": 2.0, "perplexity": 7.389, "top1_agreement": 0.5, "kl": 0.25, "kl_ci": None}
    stored |= {"loss_difference": 0.5, "loss_difference_ci": [0.25, 0.75]}
    assert [row.cells[1].text for row in figures_table(stored).in_medium("terminal").rows] == [
        "7.389",
        "+0.5000",
        "0.250000",
        "50.00%",
    ]
    (row,) = breakdown_table([NamedResult("a", False, {"reference": stored})]).rows
    assert row.cells[1:] == ["+0.5000", "+0.2500 to +0.7500", "0.250000", "50.00%"]
