"""Run planned batches on this rank, and shrink them when memory runs out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Plan, plan_batches
from seqtool.drafts.writer import DraftFeatures
from seqtool.engine.devices import is_out_of_memory
from seqtool.engine.engine import Engine, split_scores
from seqtool.engine.head import Request
from seqtool.engine.precision import narrower_precision
from seqtool.errors import RunError, either
from seqtool.types import Example, TokenScores

Launched = tuple[list[int], list[int], dict[str, Tensor]]  # members, target counts, scores


class Runner:
    def __init__(
        self,
        engine: Engine,
        request: Request | None = None,
        reference: Engine | None = None,
        drafts: DraftFeatures | None = None,
    ) -> None:
        self.engine, self.reference, self.drafts = engine, reference, drafts
        self.request = request or Request()
        # Plans follow `batching` on every rank. Only this rank knows what fits its own memory.
        self.batching = replace(engine.batching, feed_all=drafts is not None)
        self._fitting = self.batching

    def launch(
        self,
        plans: Sequence[Plan | None],
        examples: Sequence[Example],
        records: Sequence[int],
        note: Callable[[str], None],
    ) -> Iterator[list[Launched]]:
        """One item for each plan, which `fetch` turns into scores.

        `records` are the examples' record indices. None is a step at which this rank has no work.
        """
        for plan in plans:
            if plan is None and self.engine.sharded:
                self.engine.score(self.engine.filler(), self.request, self.reference)
            yield [] if plan is None else self._launch(plan, examples, records, note)

    def _launch(
        self,
        plan: Plan,
        examples: Sequence[Example],
        records: Sequence[int],
        note: Callable[[str], None],
    ) -> list[Launched]:
        members = [examples[index] for index in plan.members]
        shrunk = self._fitting is not self.batching
        if not (shrunk and len(members) > 1 and plan.positions > self._fitting.max_tokens):
            try:
                return [self._score(plan, members, records)]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Out here the failed attempt's tensors are free again.
            self._halve(plan, note)
        return [
            launched
            for piece in plan_batches(members, self._fitting)
            for launched in self._launch(
                Plan([plan.members[i] for i in piece.members], piece.positions),
                examples,
                records,
                note,
            )
        ]

    def _score(self, plan: Plan, members: list[Example], records: Sequence[int]) -> Launched:
        batch = build_batch(members, self.batching)
        if self.drafts is None:
            scores = self.engine.score(batch, self.request, self.reference)
        else:
            with self.engine.recording(batch, self.drafts.layers) as states:
                scores = self.engine.score(batch, self.request, self.reference, whole=True)
            self.drafts.write([records[index] for index in plan.members], members, batch, states)
        return plan.members, batch.target_counts, scores

    def _halve(self, plan: Plan, note: Callable[[str], None]) -> None:
        what = f"Out of memory on a batch of {plan.positions:,} positions"
        if len(plan.members) == 1:
            backbone = self.engine.backbone
            narrower = narrower_precision(backbone.precision.weights, backbone.device)
            raise RunError(
                f"{what}, which is one example. Lower protocol.window or data.max_length, or try "
                f"{either(['chunk=small', *narrower, 'parallel=sp2'])}."
            )
        if self.engine.in_lockstep:  # the other ranks are waiting inside this batch
            raise RunError(f"{what}. Set collator.max_tokens={plan.positions // 2} and run again.")
        budget = plan.positions // 2
        self._fitting = self.batching.with_budget(budget)
        note(f"{what}. Going on with batches of {budget:,}.")
        if torch.cuda.is_available():
            torch.cuda.empty_cache()


def fetch(launches: Iterable[list[Launched]]) -> dict[int, TokenScores]:
    """Scores by example. All are launched first, so that a GPU never waits between batches."""
    return {
        member: found
        for members, counts, scores in [each for launch in launches for each in launch]
        for member, found in zip(members, split_scores(scores, counts), strict=True)
    }
