"""The benchmark's own arithmetic, and that its checks can fail."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scripts.bench.floor import multiply_adds
from scripts.bench.race import Rules, check_scores, race
from scripts.bench.records import length, requests_of
from scripts.bench.workloads import RandomText, build
from scripts.parity.checks import Check
from tests.models import tiny


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_the_floor_of_one_document_is_a_causal_forward_pass(model_type):
    model, fed = tiny(model_type, **({"num_key_value_heads": 4} if model_type == "gpt2" else {})), 9
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(fed)[None])
    counts = counter.get_flop_counts()["Global"]
    linear = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm)) // 2
    attention = 2 * (2 * 32) * sum(range(1, fed + 1))
    assert multiply_adds(model, [([0], list(range(1, fed + 1)))]) == linear + attention


def test_the_floor_counts_a_shared_prompt_once():
    model, prompt = tiny("llama"), [3, 4, 5, 6]
    one = multiply_adds(model, [(prompt, [7, 8])])
    only_the_prompt = multiply_adds(model, [(prompt, [7])])
    assert multiply_adds(model, [(prompt, [7, 8]), (prompt, [9, 8])]) == 2 * one - only_the_prompt


@pytest.mark.parametrize("wrong", [-2.001, math.nan])
def test_a_wrong_score_fails(wrong):
    with pytest.raises(SystemExit, match="Scores differ"):
        check_scores("peer", [([1], [2, 3])], [wrong], [-2.0], 1e-4)
    assert not Check("loss", wrong, -2.0, 1e-5, relative=True).holds


class Paced:
    """A worker whose seconds a token are given for each batch size."""

    def __init__(self, name, pace, calls):
        self.name, self.pace, self.calls = name, pace, calls

    def call(self, method, records=None, batch_size=None):
        if method != "score":
            return 1.0, 0.0
        self.calls.append((self.name, batch_size))
        requests = requests_of(records)
        seconds = self.pace[batch_size] * sum(map(length, requests))
        return [-float(sum(targets)) for _, targets in requests], seconds


def test_the_fastest_peer_takes_turns_with_seqtool_at_its_best_batch_size():
    calls = []
    paces = {"seqtool": {None: 1}, "slow": {1: 5, 4: 6}, "quick": {1: 6, 4: 3, 8: 4}}
    ours, *peers = (Paced(name, pace, calls) for name, pace in paces.items())
    result = race(build("few-shot", RandomText(50), 1), ours, peers, Rules(2, [1, 4, 8], 1))
    assert calls[-3:] == [("quick", 4), ("seqtool", None), ("quick", 4)]
    assert result.fastest_peer.median == 3 * result.seqtool.median
    assert result.peers[0].heats == {1: 5 * 32 * 430, 4: 6 * 32 * 430}
