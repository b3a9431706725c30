"""Data-parallel ranks sum their gradients during backward, whatever each of them has to do."""

import os
import shutil
from functools import partial

import pytest
import torch

from seqtool.cli.process import prepare_process
from tests import fusing
from tests.cli import seqtool
from tests.ranks import in_ranks
from tests.scale.launch import PATIENCE, forked, succeeds
from tests.training import plain
from tests.training.plain import FOUR_STEPS, arguments, assert_equals_plain


def _events(rank):
    import torch.distributed as dist

    from seqtool.training.replicas import GradientSum

    # Each is larger than a bucket.
    weights = [torch.nn.Parameter(torch.ones(7_000_000)) for _ in range(3)]
    gradients, events, all_reduce = GradientSum(weights), [], dist.all_reduce
    dist.all_reduce = lambda *given, **how: events.append("reduce") or all_reduce(*given, **how)
    for last in (False, True):
        value = torch.tensor(rank + 1.0, requires_grad=True)
        for weight in weights:
            value = value * weight[0]
            value.register_hook(lambda gradient: events.append("layer"))
        if last:
            gradients.start()
        value.backward()
    gradients.finish()
    return events, [float(weight.grad[0]) for weight in weights]


def test_buckets_are_reduced_once_a_step_while_backward_goes_on():
    for events, sums in in_ranks(2, _events):
        assert events == ["layer"] * 3 + ["layer", "reduce"] * 3
        assert sums == [2 * (1 + 2)] * 3


def _fail_once_in_mid_backward(error):
    """When the last pass of step 2 has done the last layer, so that its reduction is under way."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    from seqtool.training.replicas import GradientSum

    starts, start, forward = [], GradientSum.start, LlamaDecoderLayer.forward
    GradientSum.start = lambda self: starts.append(1) or start(self)

    def fail(gradient):
        if len(starts) == 4:  # two rounds come before the first step
            starts.append(1)
            raise error

    def watched(self, *given, **options):
        states = forward(self, *given, **options)
        if states.requires_grad and self.self_attn.layer_idx == 0:
            states.register_hook(fail)
        return states

    LlamaDecoderLayer.forward = watched


def test_one_rank_runs_out_of_memory_in_mid_reduction(llama, pairs, tmp_path):
    fault = partial(_fail_once_in_mid_backward, torch.OutOfMemoryError())
    # Rank 0 is dealt the longest example, and rank 1 the two others.
    command = arguments(llama, pairs, tmp_path, *FOUR_STEPS)
    first, second = forked(2, *command, faults={1: fault})
    assert (first.code, second.code) == (0, 0), second.stderr
    assert "Out of memory. Going on" in second.stderr
    assert_equals_plain(tmp_path, llama, "sft")


def _train_fused(rank, runs):
    """Plant each fault on rank 1 alone. The runs share a launch, as Dynamo starts slowly."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    prepare_process()
    outcomes = []
    for planted, command in runs:
        with pytest.MonkeyPatch.context() as patch:
            fusing.offer(patch)
            if rank == 1 and planted == "gradient":
                fusing.on_query_gradient(patch, lambda gradient, options: gradient * 1.05)
            elif rank == 1 and planted == "compiler":
                fusing.compile_with(patch, fusing.too_large)
            outcomes.append(seqtool(*command))
        assert outcomes[-1].code == 0, outcomes[-1].stderr
    return outcomes


def test_a_fault_on_one_rank_switches_the_path_off_on_all(llama, pairs, tmp_path, subtests):
    cases = [("compiler", "fsdp"), ("gradient", "fsdp"), ("gradient", "sp2")]
    runs = []
    for planted, parallel in cases:
        folder = tmp_path / planted / parallel
        runs.append((planted, arguments(llama, pairs, folder, *FOUR_STEPS, f"parallel={parallel}")))
    outcomes, _ = in_ranks(2, _train_fused, runs, timeout=PATIENCE)
    for (planted, parallel), (_, _, stderr) in zip(cases, outcomes, strict=True):
        with subtests.test(planted=planted, parallel=parallel):
            assert stderr.count(" is off") == stderr.count("fused_attention is off") == 1
            assert_equals_plain(tmp_path / planted / parallel, llama, "sft")


def _fail_in_the_heads_backward():
    from seqtool.engine.head.gradients import _Tiled

    _Tiled.backward = staticmethod(fusing.too_large)


def test_fsdp_goes_on_after_a_backward_that_raises_in_the_self_check(llama, pairs, tmp_path):
    command = arguments(llama, pairs, tmp_path, *FOUR_STEPS, "parallel=fsdp")
    faults = dict.fromkeys([0, 1], _fail_in_the_heads_backward)
    stderr = succeeds(2, *command, faults=faults).stderr
    assert stderr.count(" is off") == stderr.count("tiled_head is off") == 1
    assert_equals_plain(tmp_path, llama, "sft")


def test_three_ranks_resume_bit_for_bit(dropping, pairs, tmp_path):
    run = ["train.lr=0.003", "train.batch_size=4", "train.steps=4", "train.save_every=2"]
    succeeds(3, *arguments(dropping, pairs, tmp_path / "unbroken", *run))
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    for finished in ("model", "checkpoints/step-000004"):
        shutil.rmtree(tmp_path / "resumed" / finished)
    outcome = succeeds(3, *arguments(dropping, pairs, tmp_path / "resumed", *run))
    assert "Resumed after step 2" in outcome.stderr
    plain.assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
