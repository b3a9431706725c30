"""Pools of examples, and what the pipeline says when it cannot go on."""

import json
import tracemalloc

import numpy as np
import pytest
import torch

from seqtool import Scorer
from seqtool.batching import plan
from seqtool.errors import DataError, RunError
from seqtool.runs.journal import Journal
from tests import models, reference
from tests.audit.direct import collate_check
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.scale.cases import assert_same_scores
from tests.scale.launch import succeeds

IDS = np.random.default_rng(0).integers(3, 97, 60).tolist()
TEXT = " ".join(f"Bell {n} rang." for n in range(60))
GROUP = {"prompt": TEXT, "completions": [f" Then {n} more." for n in range(12)]}


@pytest.fixture(scope="module")
def small():
    return models.tiny("llama")


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(plan, "_POOL_TOKENS", 100)


def test_a_record_over_many_pools_has_the_plain_scores(small, small_pools):
    records = [{"input_ids": IDS[:5]}, {"input_ids": IDS}, {"input_ids": IDS[7:12]}]
    lines = list(Scorer(small).score(records, window=16, stride=1))
    expected = [*reference.log_probs(small, IDS[:17])]
    expected += [reference.log_probs(small, IDS[end - 17 : end])[-1] for end in range(18, 61)]
    assert [line["token_ids"] for line in lines] == [r["input_ids"][1:] for r in records]
    np.testing.assert_allclose(lines[1]["token_logprobs"], expected, atol=1e-4, rtol=0)
    last = reference.log_probs(small, IDS[7:12])
    np.testing.assert_allclose(lines[2]["token_logprobs"], last, atol=1e-4, rtol=0)


def test_memory_does_not_grow_with_the_windows_length(small, monkeypatch):
    monkeypatch.setattr(plan, "_POOL_TOKENS", 2**14)
    scorer, records = Scorer(small), [{"input_ids": IDS * 20}]
    tracemalloc.start()
    try:
        assert scorer.perplexity(records, window=250, stride=1)["sequences"] == 950
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 950 * 250 * 4  # the planner's sort keys alone, if it took all windows at once


@pytest.fixture
def settings(quick_model, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"text": TEXT}, GROUP])
    return [f"data={data}", f"model={quick_model}", "protocol.window=16", "protocol.stride=1"]


def test_two_ranks_and_a_resumed_run_score_as_one_process_does(settings, tmp_path, monkeypatch):
    one, two, resumed = (tmp_path / name for name in ("one", "two", "resumed"))
    assert seqtool("score-logprobs", *settings, f"output.dir={one}").code == 0
    succeeds(2, "score-logprobs", *settings, f"output.dir={two}")
    assert_same_scores(two, one)

    save, saves = Journal.save, iter(range(5))

    def save_five_times(*arguments):
        if next(saves, None) is None:
            raise RunError("The disk is gone.")
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(plan, "_POOL_TOKENS", 100)
        patch.setattr(Journal, "save", save_five_times)
        assert seqtool("score-logprobs", *settings, f"output.dir={resumed}").code != 0
    monkeypatch.setattr(plan, "_POOL_TOKENS", 330)
    assert "Resumed" in seqtool("score-logprobs", *settings, f"output.dir={resumed}").stderr
    assert_same_scores(resumed, one)
    assert len(read_jsonl(resumed / "scores.jsonl")[1]["completions"]) == 12


@pytest.mark.parametrize("purpose", ["eval", "train"])
def test_collate_check_counts_the_same_over_many_pools(settings, tmp_path, monkeypatch, purpose):
    def counts(name):
        more = [f"check.purpose={purpose}", "data.truncate=left", f"output.dir={tmp_path / name}"]
        assert collate_check(*settings, *more).code == 0
        stats = json.loads((tmp_path / name / "check.json").read_text())["stats"]
        return [stats[key] for key in ("sequences", "tokens", "target_tokens", "lengths")]

    at_once = counts("one")
    monkeypatch.setattr(plan, "_POOL_TOKENS", 100)
    assert counts("many") == at_once
    assert at_once[0] > 300


@pytest.mark.parametrize(("good", "suggested"), [([], False), ([0], True), ([2], True)])
def test_skipping_is_suggested_only_where_some_rows_are_good(small, good, suggested):
    records = [{"input_ids": [3, 4 if row in good else 4000]} for row in range(3)]
    with pytest.raises(DataError, match="Mend the record") as caught:
        list(Scorer(small).score(records))
    assert ("data.on_error=skip" in str(caught.value)) == suggested


def broken_model():
    model = models.tiny("llama")
    model.get_input_embeddings().weight.data[96] = torch.nan
    return model


@pytest.mark.parametrize(
    ("dtype", "advice"),
    [(torch.float32, r"fp32, .* Check the model's weights\.$"), (torch.bfloat16, "precision=fp32")],
)
def test_the_advice_after_a_nan_fits_the_precision(dtype, advice):
    with pytest.raises(RunError, match=advice):
        Scorer(broken_model().to(dtype)).perplexity([{"input_ids": [96, 4, 5]}])


def test_a_nan_from_the_reference_is_blamed_on_it(small, tmp_path):
    small.save_pretrained(tmp_path / "model")
    broken_model().save_pretrained(tmp_path / "broken")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [96, 4, 5]}])
    paths = [f"model={tmp_path / 'model'}", f"reference={tmp_path / 'broken'}"]
    outcome = seqtool("eval-ppl", f"data={data}", *paths, f"output.dir={tmp_path / 'run'}")
    assert "Check the reference's weights." in " ".join(outcome.stderr.split())
