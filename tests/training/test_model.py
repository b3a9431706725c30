"""An adapter's rank is checked against memory before any weight is read."""

import pytest

from tests.training import plain


@pytest.mark.parametrize("rank", [10**9, 10**30])
def test_a_rank_that_cannot_fit_is_refused(llama, pairs, tmp_path, monkeypatch, rank):
    monkeypatch.setattr("seqtool.training.model.load_model", lambda *_: pytest.fail("it loaded"))
    outcome = plain.train(llama, pairs, tmp_path, f"train.lora.rank={rank}", code=2)
    assert f"train.lora.rank={rank} makes an adapter of {rank * 928:,} weights" in outcome.stderr


def test_a_large_rank_that_fits_is_trained(llama, pairs, tmp_path):
    outcome = plain.train(llama, pairs, tmp_path, "train.lora.rank=300")
    assert f"Training {300 * 928:,} weights" in outcome.stderr
