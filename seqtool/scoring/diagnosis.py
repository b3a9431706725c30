"""Score a sample of rollouts twice more, to learn why the sampler's log-probs differ.

The first pass outlines the model's distributions. The second does so with every activation rounded
as bf16 would round it, which shows how large a gap rounding alone leaves on these very tokens.
Neither needs anything from the journal, so a resumed run finds the same.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqtool.batching.plan import Plan
from seqtool.batching.ranks import schedule
from seqtool.engine.engine import Engine
from seqtool.engine.head import Request
from seqtool.metrics.sampler_cause import NEGLIGIBLE, Diagnosis, GapTotals, Outlines, diagnose
from seqtool.runtime.world import World
from seqtool.scoring.gaps import SampledRollout, SamplerGaps
from seqtool.scoring.pipeline import Pipeline
from seqtool.scoring.runner import Runner, fetch
from seqtool.types import Example, Floats

# Activations are scaled by this while they are rounded. A model that runs in bf16 then rounds them
# differently than before, as another program's kernels would.
_OTHER_GRID = 1.3


def diagnose_samplers(
    gaps: Mapping[str, SamplerGaps], pipeline: Pipeline, temperature: float
) -> dict[str, Diagnosis]:
    """Every rank calls this, and gets a diagnosis for each data set of rank 0's `gaps`.

    All ranks score the whole sample, so its batches do not depend on how many there are.
    """
    world = pipeline.world
    engine = pipeline.runner.engine
    evidence = {}
    for name, of_set in gaps.items():
        largest = [gap.sampler_gap for gap in of_set.largest]
        evidence[name] = of_set.sample(), GapTotals(of_set.tokens, of_set.total, largest)

    diagnoses = {}
    for name, (sample, totals) in world.from_main(evidence).items():
        if totals.largest[0] < NEGLIGIBLE:
            diagnoses[name] = Diagnosis("rounding")
        else:
            pipeline.stop.raise_if_stopped(world)  # The scores are saved, so nothing is lost.
            diagnoses[name] = _diagnose_sample(sample, totals, engine, temperature, world)
    return diagnoses


def _diagnose_sample(
    sample: Sequence[SampledRollout],
    totals: GapTotals,
    engine: Engine,
    temperature: float,
    world: World,
) -> Diagnosis:
    examples = [rollout.example for rollout in sample]
    exact = _outlines(engine, examples)
    with _rounding_activations(engine.backbone.model):
        rounded = _outlines(engine, examples)
    # A server's head returns its logits in 16 bits too. A bin's mean would hardly move.
    levels = np.where(rounded.counts == 1, _as_bf16(rounded.levels), rounded.levels)
    rounded = Outlines(_as_bf16(rounded.target_logits), levels, rounded.counts)
    sampler = [rollout.sampler_logprobs for rollout in sample]
    return world.on_main(partial(diagnose, sampler, exact, rounded, totals, temperature))


def _outlines(engine: Engine, examples: Sequence[Example]) -> Outlines:
    """Outline the distribution at each target of `examples`, in their order."""
    runner = Runner(engine, Request(outline=True))
    plans: list[Plan | None] = []
    for (wave,) in schedule(examples, runner.batching, 1):
        plans += wave
    fetched = fetch(runner.launch(plans, deque(), examples, range(len(examples))))
    assert fetched is not None
    order = np.argsort(fetched.members.repeat(fetched.counts), kind="stable")
    return Outlines(**{name: values[order] for name, values in fetched.columns.items()})


@contextmanager
def _rounding_activations(model: nn.Module) -> Iterator[None]:
    """Round what each of the model's modules returns to the precision of bf16."""

    def round_output(module: nn.Module, arguments: Any, output: Any) -> Tensor | None:
        if type(output) is not Tensor or not output.is_floating_point():
            return None
        rounded = (output.float() * _OTHER_GRID).bfloat16().float() / _OTHER_GRID
        return rounded.to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(round_output))
        yield


def _as_bf16(values: Floats) -> Floats:
    return torch.from_numpy(values).bfloat16().float().numpy()
