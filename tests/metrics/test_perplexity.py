import json
import math

import numpy as np
import pytest

from seqtool.config import IntervalConfig
from seqtool.errors import RunError
from seqtool.metrics.documents import measure
from seqtool.metrics.perplexity import PerplexityTotals
from tests.metrics.records import bad_record, document, jackknife_margin, part, record

T_4 = 2.776445  # Student's 97.5% point at 4 degrees of freedom


def result_of(records, **interval):
    totals = PerplexityTotals(IntervalConfig(**interval))
    documents = measure(list(records))
    totals.add_documents(documents)
    json.dumps([measured.line() for measured in documents], allow_nan=False)
    return json.loads(json.dumps(totals.result(), allow_nan=False))


def test_loss_weighs_tokens_and_not_documents():
    result = result_of([document([1.0]), document([2.0, 3.0, 4.0])])
    assert (result["loss"], result["loss_sequences"]) == (2.5, 2.0)
    assert result["perplexity"] == pytest.approx(math.exp(2.5))
    assert result["bits_per_byte"] == pytest.approx(10 / 16 / math.log(2))
    assert result["word_perplexity"] == pytest.approx(math.exp(5))
    assert (result["tokens"], result["documents"], result["sequences"]) == (4, 2, 2)


def test_sums_are_in_fp64():
    assert result_of([document([2.0**24, 1.0, 1.0, 1.0])])["nll"] == 2**24 + 3


def test_a_loss_of_800_has_no_perplexity_and_stays_strict_json():
    result = result_of([document([800.0 + n]) for n in range(5)])
    assert result["loss"] == 802
    assert result["loss_ci"][0] < 802 < result["loss_ci"][1]
    assert result["perplexity"] is result["perplexity_ci"] is result["word_perplexity"] is None


@pytest.mark.parametrize("loss", [math.nan, math.inf])
def test_a_score_that_is_no_number_names_its_record(loss):
    with pytest.raises(RunError, match=r"data\.jsonl, line 8"):
        result_of([document([1.0, loss], index=7)])


def test_skipped_empty_and_flagged_records_are_counted_and_named():
    empty = record(part([[]]), index=1, flags={"no-targets": ""})
    cut = [document([2.0], index=n, flags={"truncated": ""}) for n in range(2, 102)]
    result = result_of([bad_record(0), empty, *cut])
    assert [result[key] for key in ("records", "skipped", "without_targets")] == [102, 1, 1]
    assert (result["documents"], result["bytes"]) == (100, 400)
    assert result["flags"] == {
        "bad-record": {"count": 1, "rows": [0]},
        "no-targets": {"count": 1, "rows": [1]},
        "truncated": {"count": 100, "rows": list(range(2, 22))},
    }


def test_every_completion_of_a_group_counts_in_one_document():
    group = record(part([[1.0]], num_bytes=2), part([[]]), part([[2.0, 3.0]], num_bytes=5))
    line = measure([group])[0].line()
    assert (line["nll"], line["tokens"], line["bytes"]) == (6, 3, 7)
    assert line["windows"] == [[1, 1], [5, 2]]
    assert result_of([group])["documents"] == 1


def test_one_document_without_bytes_makes_them_unknown():
    result = result_of([document([1.0]), record(part([[1.0]]))] + [document([2.0])] * 5)
    assert result["loss_ci"] is not None
    for key in ("bytes", "words", "bits_per_byte", "bits_per_byte_ci", "word_perplexity"):
        assert result[key] is None


def test_the_interval_is_by_document():
    means = [2.0, 3.0, 3.5, 4.0, 2.5]
    result = result_of([record(part([[m, m], [m]], num_bytes=12)) for m in means])
    margin = jackknife_margin([3 * m for m in means], [3] * 5, T_4)
    ends = np.array([3 - margin, 3 + margin])
    assert result["interval"] == {"unit": "document", "units": 5, "reason": None}
    assert result["loss_ci"] == pytest.approx(ends)
    assert result["perplexity_ci"] == pytest.approx(np.exp(ends))
    assert result["bits_per_byte_ci"] == pytest.approx(ends / 4 / math.log(2))


def test_with_few_documents_it_is_by_window():
    means = [2.0, 3.0, 3.5, 4.0, 2.5]
    windows = [[m, m] for m in means]
    result = result_of([record(part(w, num_bytes=20)) for w in (windows[:3], windows[3:])])
    margin = jackknife_margin([2 * m for m in means], [2] * 5, T_4)
    ends = np.array([3 - margin, 3 + margin])
    assert (result["interval"]["unit"], result["interval"]["units"]) == ("window", 5)
    assert result["loss_ci"] == pytest.approx(ends)
    assert result["bits_per_byte_ci"] == pytest.approx(ends / 4 / math.log(2))


def test_one_sentence_has_a_score_and_a_reason_for_no_interval():
    result = result_of([document([1.0, 2.0])])
    assert result["loss"] == 1.5
    assert result["loss_ci"] is result["perplexity_ci"] is result["interval"]["unit"] is None
    assert "5 documents or windows" in result["interval"]["reason"]


def test_no_targets_give_no_figures():
    result = result_of([bad_record(0)], sequences=True, tokens=True)
    assert result["loss"] is result["perplexity"] is result["loss_tokens_lower_95"] is None


def test_the_bootstraps_are_null_until_asked_for_and_centre_on_their_own_means():
    records = [document([1.0]), document([5.0] * 9)] * 200
    assert result_of(records)["loss_tokens_lower_95"] is None
    assert result_of(records, tokens=True)["loss_sequences_upper_95"] is None
    result = result_of(records, sequences=True, tokens=True)
    for unit, mean, error in (("sequences", 3.0, 2 / 400**0.5), ("tokens", 4.6, 1.2 / 2000**0.5)):
        ends = [result[f"loss_{unit}_lower_95"], result[f"loss_{unit}_upper_95"]]
        assert ends == pytest.approx([mean - 1.96 * error, mean + 1.96 * error], abs=error / 3)


def test_loss_by_channel():
    first = part([[1.0, 2.0], [6.0]], channels=["analysis", "final", "analysis"])
    result = result_of([record(part([[9.0]]), first), record(part([[4.0]], channels=["final"]))])
    assert result["channels"] == {
        "analysis": {"loss": 3.5, "tokens": 2},
        "final": {"loss": 3.0, "tokens": 2},
    }


def test_the_reference_is_paired_with_the_model():
    gains = [0.5, 0.25, 0.75, 0.5, 0.5]
    records = [document([10.0 * n, 1.0]) for n in range(5)]
    for scored, gain in zip(records, gains, strict=True):
        (scores,) = scored.scores
        scores.reference_logprobs = scores.logprobs - np.float32(gain)
        scores.kl = np.array([0.25, 0.75], np.float32)
        scores.top1_agrees = np.array([True, gain > 0.5])
    reference = result_of(records)["reference"]
    margin = jackknife_margin([2 * gain for gain in gains], [2] * 5, T_4)
    assert (reference["loss"], reference["loss_difference"]) == (11.0, -0.5)
    assert reference["loss_difference_ci"] == pytest.approx([-0.5 - margin, -0.5 + margin])
    assert (reference["kl"], reference["top1_agreement"]) == (0.5, 0.6)


def test_an_undesirable_record_is_counted_though_it_has_no_targets():
    left_out = record(part([[]]), index=1, flags={"undesirable": ""})
    assert measure([left_out])[0].line()["flags"] == ["undesirable"]
    result = result_of([document([2.0]), left_out])
    assert (result["loss"], result["without_targets"]) == (2.0, 1)
    assert result["flags"] == {"undesirable": {"count": 1, "rows": [1]}}
