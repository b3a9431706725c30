"""The benchmark's own arithmetic, and that its checks can fail."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scripts.bench.floor import multiply_adds, training_multiply_adds
from scripts.bench.race import Rules, check_scores, race
from scripts.bench.records import length, requests_of
from scripts.bench.workloads import RandomText, window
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


def test_the_floor_of_a_training_step_is_its_forward_and_backward_pass():
    model, fed = tiny("llama"), 9
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(fed)[None]).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    linear = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm)) // 2
    attention = 3 * 2 * (2 * 32) * sum(range(1, fed + 1))
    step = [([0], list(range(1, fed + 1)))]
    assert training_multiply_adds(model, [step], reference=False) == linear + attention
    # Two steps share nothing with each other, but the reference's one pass serves both.
    assert training_multiply_adds(model, [step, step], reference=True) == (
        7 * (linear + attention) // 3
    )


@pytest.mark.parametrize("wrong", [-2.001, math.nan])
def test_a_wrong_score_fails(wrong):
    with pytest.raises(SystemExit, match="Scores differ"):
        check_scores("peer", [([1], [2, 3])], [wrong], [-2.0], 1e-4)
    assert not Check("loss", wrong, -2.0, 1e-5, relative=True).holds


class Paced:
    """A worker whose seconds a token are given for each batch size."""

    streams = 1

    def __init__(self, name, pace, calls, error=0.0):
        self.name, self.pace, self.calls, self.error = name, pace, calls, error

    def call(self, method, records=None, batch_size=None, model=None):
        if method != "score":
            return 1.0, 0.0
        self.calls.append((self.name, batch_size))
        requests = requests_of(records)
        seconds = self.pace[batch_size] * sum(map(length, requests))
        return [self.error - sum(targets) for _, targets in requests], seconds


def paced_race(paces, errors=None):
    """Race 32 rows of 130 tokens twice, against a seqtool that takes a second a token."""
    calls = []
    ours = Paced("seqtool", {None: 1}, calls)
    peers = [Paced(name, pace, calls, (errors or {}).get(name, 0)) for name, pace in paces.items()]
    records = [window(RandomText(50), 130)] * 32
    floor = Paced("floor", {}, calls)
    return race("model", records, ours, peers, floor, Rules(2, [1, 4, 8], 1)), calls


def test_the_fastest_peer_takes_turns_with_seqtool_at_its_best_batch_size():
    paces = {"hopeless": {1: 8}, "slow": {1: 5, 4: 6}, "quick": {1: 6, 4: 3, 8: 4}}
    result, calls = paced_race(paces)
    assert calls[-3:] == [("quick", 4), ("seqtool", None), ("quick", 4)]
    assert result.fastest_peer.median == 3 * result.seqtool.median
    assert result.peers[0].heats == {1: 8 * 32 * 130}
    assert result.peers[1].heats == {1: 5 * 32 * 130, 4: 6 * 32 * 130}


def test_peers_that_tie_in_the_heats_are_all_timed():
    result, _ = paced_race({"first": {1: 2, 4: 3}, "close": {1: 2.1, 4: 3}, "far": {1: 4}})
    assert [len(peer.seconds) for peer in result.peers] == [2, 2, 0]


def test_a_peer_that_loses_tenfold_runs_once():
    result, _ = paced_race({"slow": {1: 10, 4: 11}})
    assert (len(result.seqtool.seconds), len(result.fastest_peer.seconds)) == (2, 1)


@pytest.mark.parametrize("error", [0.1, math.nan])
def test_an_engine_that_disagrees_is_not_admitted(error):
    paces = {"ctranslate2": {1: 1}, "transformers": {1: 5, 4: 6}}
    result, _ = paced_race(paces, {"ctranslate2": error})
    assert not result.peers[0].admitted
    assert result.fastest_peer.tool == "transformers"
    with pytest.raises(SystemExit, match="Scores differ: transformers"):
        paced_race(paces, {"transformers": error})
