"""Run planned batches on this rank, and shrink them when memory runs out."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Plan, plan_again
from seqtool.drafts.writer import DraftFeatures
from seqtool.engine.budget import MemoryGuard
from seqtool.engine.devices import is_out_of_memory
from seqtool.engine.engine import Engine
from seqtool.engine.head import Request
from seqtool.engine.precision import narrower_precision
from seqtool.engine.prefixes import PrefixCache
from seqtool.types import Batch, Example, Ints, Progress, TokenScores

Launched = tuple[list[int], list[int], dict[str, Tensor]]  # members, target counts, scores

_PROBE_TOKENS = 8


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

    def build(
        self, plans: Sequence[Plan | None], examples: Sequence[Example], positions: int
    ) -> deque[Batch]:
        """The first plans' batches, until they have so many `positions`. Any thread may call it."""
        batches: deque[Batch] = deque()
        device = self.engine.backbone.device
        try:
            for plan in filter(None, plans):
                batch = build_batch([examples[index] for index in plan.members], self.batching)
                batches.append(_pinned(batch, device) if device.type == "cuda" else batch)
                if (positions := positions - plan.positions) <= 0:
                    break
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):  # else `launch` builds the rest, and can shrink them
                raise
        return batches

    def forget_prefixes(self) -> None:
        """After each pass: they take memory, and the weights may change before the next."""
        self._prefixes = PrefixCache(self.batching.most_carried, self.engine.sp_degree)

    @contextmanager
    def lending_model(self) -> Iterator[None]:
        """Around the caller's own code within a pass, which may change weights, adapters or hooks.

        The scores of a few tokens show any such change, however it was made.
        """
        if (prefix := self._prefixes.latest) is None:
            yield
            return
        probe = Example(prefix.tokens[:_PROBE_TOKENS], np.arange(_PROBE_TOKENS) > 0)
        del prefix

        def scores() -> Tensor:
            return self.engine.score(build_batch([probe], self.batching), Request())["logprobs"]

        before = scores()
        yield
        if not torch.equal(before, scores()):
            self.forget_prefixes()

    def launch(
        self,
        plans: Sequence[Plan | None],
        built: deque[Batch],
        examples: Sequence[Example],
        records: Sequence[int],
        progress: Progress,
    ) -> Iterator[list[Launched]]:
        """One item for each plan, which `fetch` turns into scores. It empties `built` as it goes.

        `records` are the examples' record indices. None is a step at which this rank has no work.
        """
        for plan in plans:
            if plan is not None:
                yield self._launch(
                    plan, built.popleft() if built else None, examples, records, progress
                )
                continue
            if self.engine.sharded:
                self.engine.score(self.engine.filler(), self.request, self.reference)
            yield []

    def _launch(
        self,
        plan: Plan,
        batch: Batch | None,
        examples: Sequence[Example],
        records: Sequence[int],
        progress: Progress,
    ) -> list[Launched]:
        guard, divisible = self._guard, len(plan.members) > 1
        shrunk = guard.batching is not self.batching
        if not (shrunk and divisible and plan.positions > guard.batching.max_tokens):
            work = partial(self._score, plan, batch, examples, records)
            # One example may still fit once no prefix is held beside it.
            spares = not (divisible or self.engine.in_lockstep)
            spares = spares and self._prefixes.takes_memory(plan.keep)
            if launched := guard.attempt(work, plan.positions, divisible or spares, progress):
                return [launched]
            if spares:
                self._prefixes = PrefixCache(0)
        pieces = plan_again([plan], examples, guard.batching)
        return [each for p in pieces for each in self._launch(p, None, examples, records, progress)]

    def _score(
        self, plan: Plan, batch: Batch | None, examples: Sequence[Example], records: Sequence[int]
    ) -> Launched:
        members = [examples[index] for index in plan.members]
        own_records = [records[index] for index in plan.members]
        batch = batch or build_batch(members, self.batching)
        if self.drafts is None:
            # Past that length the same tokens have other keys.
            is_alone = max(map(len, batch.paths)) > (self.batching.alone_above or math.inf)
            carrying = self._prefixes.carry(batch, plan.keep, own_records)
            with nullcontext() if is_alone else carrying as carry:
                scores = self.engine.score(batch, self.request, self.reference, carry=carry)
        else:
            with self.engine.recording(batch, self.drafts.layers) as states:
                scores = self.engine.score(batch, self.request, self.reference, whole=True)
            self.drafts.write(own_records, members, batch, states)
        return plan.members, batch.target_counts, scores


def _pinned(batch: Batch, device: torch.device) -> Batch:
    """Page-locked, so that the copy to the GPU does not hold up the thread that launches it."""
    with torch.cuda.device(device):  # a new thread would open a context on the first GPU
        for name in ("input_ids", "position_ids", "target_ids", "target_slots", "attention_mask"):
            if (tensor := getattr(batch, name)) is not None:
                setattr(batch, name, tensor.pin_memory())
    return batch


@dataclass(slots=True, eq=False)
class Fetched:
    """The scores of E examples with N targets in all, as flat arrays on the host."""

    members: Ints  # [E] indices of examples
    counts: Ints  # [E] of their targets
    columns: dict[str, NDArray[Any]]  # each [N, ...]

    def by_example(self) -> Iterator[tuple[int, TokenScores]]:
        spans = list(starmap(slice, pairwise([0, *np.cumsum(self.counts).tolist()])))
        others = dict(self.columns)
        logprobs, greedy = others.pop("logprobs"), others.pop("greedy")
        scores = [TokenScores(logprobs[span], greedy[span]) for span in spans]
        for name, values in others.items():
            for found, span in zip(scores, spans, strict=True):
                setattr(found, name, values[span])
        return zip(self.members.tolist(), scores, strict=True)


def fetch(launches: Iterable[list[Launched]]) -> Fetched | None:
    """All are launched first, so that a GPU never waits between batches. None if there are none."""
    launched = [each for launch in launches for each in launch]
    if not launched:
        return None
    members, counts, scores = zip(*launched, strict=True)
    return Fetched(
        np.fromiter(chain(*members), np.int64),
        np.fromiter(chain(*counts), np.int64),
        {name: torch.cat([each[name] for each in scores]).cpu().numpy() for name in scores[0]},
    )
