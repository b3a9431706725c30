"""Run planned batches on this rank, and shrink them when memory runs out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Plan, plan_again
from seqtool.drafts.writer import DraftFeatures
from seqtool.engine.budget import MemoryGuard
from seqtool.engine.engine import Engine, split_scores
from seqtool.engine.head import Request
from seqtool.engine.precision import narrower_precision
from seqtool.engine.prefixes import PrefixCache
from seqtool.types import Example, Progress, TokenScores

Launched = tuple[list[int], list[int], dict[str, Tensor]]  # members, target counts, scores


class Runner:
    """An engine with what to ask of it: score columns, a reference beside it, draft features."""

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
        if drafts is not None:  # they are the hidden states of every position
            self.batching = replace(self.batching, most_carried=0)
        self.forget_prefixes()
        backbone = engine.backbone
        advice = ["a lower protocol.window or data.max_length", "chunk=small"]
        advice += [*narrower_precision(backbone.precision.weights, backbone.device), "parallel=sp2"]
        self._guard = MemoryGuard(self.batching, engine.in_lockstep, advice)

    def forget_prefixes(self) -> None:
        """Around each pass, as the weights may change between two."""
        self._prefixes = PrefixCache(self.batching.most_carried, self.engine.sp_degree)

    def launch(
        self,
        plans: Sequence[Plan | None],
        examples: Sequence[Example],
        records: Sequence[int],
        progress: Progress,
    ) -> Iterator[list[Launched]]:
        """One item for each plan, which `fetch` turns into scores.

        `records` are the examples' record indices. None is a step at which this rank has no work.
        """
        for plan in plans:
            if plan is None and self.engine.sharded:
                self.engine.score(self.engine.filler(), self.request, self.reference)
            yield [] if plan is None else self._launch(plan, examples, records, progress)

    def _launch(
        self, plan: Plan, examples: Sequence[Example], records: Sequence[int], progress: Progress
    ) -> list[Launched]:
        members = [examples[index] for index in plan.members]
        guard, divisible = self._guard, len(members) > 1
        shrunk = guard.batching is not self.batching
        if not (shrunk and divisible and plan.positions > guard.batching.max_tokens):
            work = partial(self._score, plan, members, records)
            if launched := guard.attempt(work, plan.positions, divisible, progress):
                return [launched]
        pieces = plan_again([plan], examples, guard.batching)
        return [each for p in pieces for each in self._launch(p, examples, records, progress)]

    def _score(self, plan: Plan, members: list[Example], records: Sequence[int]) -> Launched:
        batch = build_batch(members, self.batching)
        if self.drafts is None:
            # Past that length the same tokens have other keys.
            is_alone = max(map(len, batch.paths)) > (self.batching.alone_above or math.inf)
            carry = None if is_alone else self._prefixes.carry(batch, plan.keep)
            scores = self.engine.score(batch, self.request, self.reference, carry=carry)
            self._prefixes.store(carry)
        else:
            with self.engine.recording(batch, self.drafts.layers) as states:
                scores = self.engine.score(batch, self.request, self.reference, whole=True)
            self.drafts.write([records[index] for index in plan.members], members, batch, states)
        return plan.members, batch.target_counts, scores


def fetch(launches: Iterable[list[Launched]]) -> dict[int, TokenScores]:
    """Scores by example. All are launched first, so that a GPU never waits between batches."""
    return {
        member: found
        for members, counts, scores in [each for launch in launches for each in launch]
        for member, found in zip(members, split_scores(scores, counts), strict=True)
    }
