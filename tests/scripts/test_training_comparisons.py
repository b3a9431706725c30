"""The plain loops that training is measured against, and that the comparisons can fail."""

import math
from dataclasses import replace

import pytest
import torch

from scripts.bench.distillation import Step, check_step
from scripts.bench.gradients import gradient_norm
from scripts.bench.rollouts import Entry, Pass, check_pass, race
from scripts.bench.tools import plain_distill, plain_rollouts
from scripts.parity.objective_cases import Case
from scripts.parity.objectives import compare
from tests.models import tiny

GROUP = {"prompt_ids": [3, 4, 5], "completion_ids": [[6, 7], [8, 9, 10, 11], [12]]}


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_plain_loop_scores_rollouts_as_whole_forward_passes_do(tmp_path, batch_size):
    model = tiny("llama").eval()
    model.save_pretrained(tmp_path)
    tool = plain_rollouts.Tool(str(tmp_path), temperature=0.7)
    found = tool.step(GROUP, batch_size)
    for advantage, ids, scores in zip([-1, 0, 1], GROUP["completion_ids"], found, strict=True):
        logits = model(torch.tensor([GROUP["prompt_ids"] + ids])).logits[0, 2:-1]
        expected = (logits / 0.7).log_softmax(-1)[range(len(ids)), ids]
        (-advantage * expected.sum() / 7).backward()
        assert scores == pytest.approx(expected.tolist(), abs=1e-5)
    assert tool.take_gradient_norm() == pytest.approx(gradient_norm(model), rel=1e-5)
    assert tool.take_gradient_norm() == 0


def test_the_plain_distillation_step_is_the_same_row_by_row(tmp_path):
    folders = [str(tmp_path / name) for name in ("llama", "qwen2")]
    for name, folder in zip(("llama", "qwen2"), folders, strict=True):
        tiny(name).save_pretrained(folder)
    rows = [[3, 4, 5, 6], [7, 8, 9, 10]]
    whole, by_row = (plain_distill.Tool(*folders).step(rows, size) for size in (2, 1))
    assert min(whole) > 0
    assert by_row == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"log_probs": [[-1.001, -1.999]]},
        {"log_probs": [[-1.0, math.nan]]},
        {"gradient_norm": 3.001},
        {"gradient_norm": 0.0},
    ],
)
def test_a_wrong_pass_over_rollouts_fails(wrong):
    right = Pass([[-1.0, -2.0]], 3.0, 1.0)
    check_pass("peer", right, right)
    with pytest.raises(SystemExit, match="differ"):
        check_pass("peer", right, replace(right, **wrong))


@pytest.mark.parametrize("wrong", [{"loss": 0.401}, {"loss": math.nan}, {"gradient_norm": 3.001}])
def test_a_wrong_distillation_step_fails(wrong):
    right = Step(0.4, 3.0, 1.0, 1.0)
    check_step("seqtool", right, right)
    with pytest.raises(SystemExit, match="differ"):
        check_step("seqtool", replace(right, **wrong), right)


class Paced:
    """A worker whose seconds are given for each batch size."""

    def __init__(self, name, pace, calls):
        self.name, self.pace, self.calls = name, pace, calls

    def call(self, method, group=None, batch_size=None):
        if method != "step":
            return 1.0, 0.0
        self.calls.append((self.name, batch_size))
        return [[-1.0]], self.pace[batch_size]


def test_each_peer_takes_turns_with_seqtool_in_its_faster_shape():
    calls = []
    paces = {"seqtool": {8: 1}, "plain": {8: 6, 1: 5}, "trl": {8: 7, 1: 9}}
    workers = [Paced(name, pace, calls) for name, pace in paces.items()]
    ours, *peers = (Entry(each.name, each, size) for each in workers for size in each.pace)
    race(GROUP, ours, peers, repeats=3)
    assert calls[5:] == [("seqtool", 8), ("plain", 1), ("trl", 8)] * 2


def test_parity_fails_on_a_wrong_figure_and_refuses_a_batch_that_does_not_clip():
    case = Case("GRPO", "grpo", {}, {}, "reference", off_policy=True)
    ours = {"loss": 0.1, "grad_norm": 2.0, "clip_share": 0.3, "kl": 0.5}
    clips = {"region_mean": 0.3, "low_mean": 0.1, "high_mean": 0.2}
    theirs = ours | {f"clip_ratio/{name}": share for name, share in clips.items()}
    for key, value in ours.items():
        checks = compare(case, ours | {key: value + 1e-3}, theirs)
        assert [check.found for check in checks if not check.holds] == [value + 1e-3]
    with pytest.raises(SystemExit, match="both sides"):
        compare(case, ours, theirs | {"clip_ratio/high_mean": 0.0})
