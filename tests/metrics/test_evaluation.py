import math

import pytest

from seqtool.config import IntervalConfig
from seqtool.metrics.evaluation import Evaluation, speed
from seqtool.types import Timing
from tests.metrics.records import document, part, record


def evaluate(sets, group_by=None):
    evaluation = Evaluation(dict.fromkeys(sets, group_by), IntervalConfig(), 0)
    for name, records in sets.items():
        for scored in records:
            evaluation.add_block(name, [scored])
    return evaluation


def test_micro_weighs_tokens_and_macro_weighs_data_sets():
    means = [-1.0, -0.5, 0.0, 0.5, 1.0]
    sets = {
        "short": [document([2 + mean]) for mean in means],
        "long": [document([6 + mean] * 3) for mean in means],
    }
    result = evaluate(sets).result()
    assert [own["loss"] for own in result["datasets"].values()] == [2, 6]
    assert (result["overall"]["loss"], result["macro"]["loss"]) == (5, 4)
    assert result["macro"]["perplexity"] == pytest.approx(math.exp(4))
    margin = 2.776445 * math.sqrt(0.625 / 5) / math.sqrt(2)
    assert result["macro"]["loss_ci"] == pytest.approx([4 - margin, 4 + margin])


@pytest.mark.parametrize("column", ["meta.year", "Year"])
def test_groups_by_any_column(column):
    records = [document([loss], year=year, meta={"year": year}) for loss, year in [(1, 0), (3, 0)]]
    records += [document([7.0], year="new", meta={"year": "new"}), document([9.0], meta=3)]
    groups = evaluate({"a": records}, column).result()["datasets"]["a"]["groups"]
    assert {name: own["loss"] for name, own in groups.items()} == {"0": 2, "new": 7, "(none)": 9}


def test_a_column_of_unique_values_is_pooled_without_losing_a_token():
    records = [document([1.0], key=n) for n in range(1200)]
    groups = evaluate({"a": records}, "key").result()["datasets"]["a"]["groups"]
    assert (len(groups), groups["(other groups)"]["tokens"]) == (1001, 200)


def test_positions_count_the_context_of_each_window():
    windowed = record(part([[1.0, 2.0, 3.0], [5.0]]))
    prompted = record(part([[6.0, 7.0, 8.0]], context=4))
    positions = evaluate({"a": [windowed, prompted]}).result()["datasets"]["a"]["positions"]
    assert [tuple(span.values()) for span in positions] == [
        (1, 1, 3.0, 2),
        (2, 2, 2.0, 1),
        (3, 4, 4.5, 2),
        (5, 6, 7.5, 2),
    ]


def test_extremes_pass_over_very_short_documents():
    records = [document([loss] * 10) for loss in (5, 1, 9, 3, 7, 2, 8, 4, 6)]
    extremes = evaluate({"a": [document([99.0]), document([0.0]), *records]}).extremes
    assert [excerpt.loss for excerpt in extremes.hardest()] == [9, 8, 7, 6]
    assert [excerpt.loss for excerpt in extremes.easiest()] == [1, 2, 3, 4]


def test_a_long_document_shows_its_hardest_and_its_easiest_window():
    windows = [[2.0] * 500, [9.0] * 500, [1.0] * 500]
    extremes = evaluate({"a": [record(part(windows, context=100))]}).extremes
    assert [e.losses for e in extremes.hardest()] == [[None] * 24 + [9.0] * 176]
    assert [e.losses for e in extremes.easiest()] == [[None] * 24 + [1.0] * 176]


def test_speed_is_totals_over_total_time():
    assert speed(Timing(1.0, 4.0, batches=8, tokens=400, sequences=20, ranks=2)) == {
        "data_time": 0.125,
        "batch_time": 0.5,
        "tokens_per_second": 100,
        "tokens_per_second_per_gpu": 50,
        "samples_per_second": 5,
        "samples_per_second_per_gpu": 2.5,
    }
    assert set(speed(Timing(total_seconds=1.0)).values()) == {None}
