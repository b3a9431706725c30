"""Log-probs from a target's odds against an fp64 softmax, on whichever CPU runs the tests."""

import pytest
import torch

from seqtool.engine.head import Request, odds
from seqtool.engine.head.logits import LinearLogits, LogitTransform
from seqtool.engine.head.tiled import TiledHead
from seqtool.engine.matmul import CpuKernels

ONEDNN = CpuKernels(onednn=True)
ROWS = 70
VOCABULARY = 7001  # several tiles, and a ragged last one


def head():
    """Make logits near -100, as GPT-2's are. Every third target is its row's best token."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(ROWS, 96) + 1, torch.randn(VOCABULARY, 96) / 4 - 1
    targets = torch.randint(VOCABULARY, (ROWS,))
    targets[::3] = (hidden @ weight.T).argmax(1)[::3]
    targets[1:3] = torch.tensor([0, VOCABULARY - 1])
    return hidden, weight, targets


def assert_exact(scores, logits, targets):
    expected = logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
    assert scores["logprobs"].dtype == torch.float32
    torch.testing.assert_close(scores["logprobs"].double(), expected, atol=1e-5, rtol=1e-6)
    assert torch.equal(scores["greedy"], logits.argmax(1) == targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale, temperature, chunk_size", [(1, 1, None), (0.4, 0.6, 40)])
def test_odds_settle_ordinary_rows(dtype, scale, temperature, chunk_size):
    hidden, weight, targets = head()
    logits = LinearLogits(hidden.to(dtype), weight.to(dtype), None, LogitTransform(scale), ONEDNN)
    assert odds.serves(logits, Request())
    assert not odds.score_by_odds(logits, slice(ROWS), targets)[1].any()
    scores = TiledHead(chunk_size).score(logits, targets, Request(temperature))
    exact = logits.hidden.double() @ logits.weight.double().T * scale / temperature
    assert_exact(scores, exact, targets)


def test_many_threads_do_not_copy_the_whole_weight(monkeypatch):
    hidden, weight, targets = head()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = TiledHead().score(LinearLogits(hidden, weight, kernels=ONEDNN), targets, Request())
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < weight.nbytes
    assert_exact(scores, hidden.double() @ weight.double().T, targets)


def test_a_tie_goes_to_the_lower_id():
    hidden, weight, targets = head()
    weight[0] = weight[targets[0]]  # a lower twin of the first row's best token
    weight[-1] = weight[targets[3]]  # a higher twin of the fourth row's
    scores = TiledHead().score(LinearLogits(hidden, weight, kernels=ONEDNN), targets, Request())
    assert scores["greedy"][[0, 3]].tolist() == [False, True]


def test_odds_beyond_fp32_still_give_the_score():
    hidden, weight, targets = head()
    weight[targets[1]] -= 3
    scores = TiledHead().score(LinearLogits(hidden, weight, kernels=ONEDNN), targets, Request())
    assert scores["logprobs"][1] < -200
    assert_exact(scores, hidden.double() @ weight.double().T, targets)


def test_nan_stays_in_its_row():
    hidden, weight, targets = head()
    hidden[5, 0] = torch.nan
    scores = TiledHead().score(LinearLogits(hidden, weight, kernels=ONEDNN), targets, Request())
    assert scores["logprobs"].isnan().nonzero().tolist() == [[5]]


def test_in_the_self_check_a_row_keeps_its_score_in_another_place():
    """Two targets after one prefix are sorted by id, so the probe for leaks may swap them."""
    hidden, weight, targets = head()
    probing = CpuKernels(onednn=True, every_size=True)

    def scores(order):
        logits = LinearLogits(hidden[order], weight, kernels=probing)
        return TiledHead().score(logits, targets[order], Request())["logprobs"]

    swapped = torch.arange(16) ^ 1
    assert torch.equal(scores(torch.arange(16))[swapped], scores(swapped))
