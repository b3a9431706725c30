"""Run planned batches on this rank, and shrink them when memory runs out."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Plan, plan_again
from seqtool.drafts.writer import DraftFeatures
from seqtool.engine.budget import MemoryGuard, snapshot_budget
from seqtool.engine.devices import is_out_of_memory
from seqtool.engine.engine import Engine, Reference
from seqtool.engine.head import Request
from seqtool.engine.precision import narrower_precision
from seqtool.engine.prefixes import Carry, PrefixCache
from seqtool.types import Batch, Example, Ints, TokenScores

Launched = tuple[list[int], list[int], dict[str, Tensor]]  # members, target counts, scores

_PROBE_TOKENS = 8


class Runner:
    """A runner is an engine with what to ask of it: score columns, a reference, draft features."""

    def __init__(
        self,
        engine: Engine,
        request: Request | None = None,
        reference: Reference | None = None,
        drafts: DraftFeatures | None = None,
    ) -> None:
        self.engine = engine
        self.reference = reference
        # A live reference runs a forward pass of its own, with its own memory and fast paths.
        self.live_reference = reference if isinstance(reference, Engine) else None
        self.drafts = drafts
        self.request = request or Request()
        # Plans follow `batching` on every rank. Only this rank knows what fits its own memory.
        self.batching = replace(engine.batching, feed_all=drafts is not None)
        if drafts is not None:
            # Draft features are the hidden states of every position, so no prefix can be reused.
            self.batching = replace(self.batching, most_carried=0)
        self.forget_prefixes()
        backbone = engine.backbone
        advice = [
            "a lower protocol.window or data.max_length",
            "chunk=small",
            *narrower_precision(backbone.precision.weights, backbone.device),
            "parallel=sp2",
        ]
        self._guard = MemoryGuard(self.batching, engine.in_lockstep, advice)

    @property
    def engines(self) -> list[Engine]:
        """The models that every batch runs through."""
        if self.live_reference is None:
            return [self.engine]
        return [self.engine, self.live_reference]

    def build(
        self, plans: Sequence[Plan | None], examples: Sequence[Example], positions: int
    ) -> deque[Batch]:
        """Build the first plans' batches, until they have `positions`. Any thread may call this."""
        batches: deque[Batch] = deque()
        device = self.engine.backbone.device
        try:
            for plan in plans:
                if plan is None:
                    continue
                batch = build_batch([examples[index] for index in plan.members], self.batching)
                batches.append(_pinned(batch, device) if device.type == "cuda" else batch)
                positions -= plan.positions
                if positions <= 0:
                    break
        except (RuntimeError, MemoryError) as error:
            # Running out of memory is no fault here: `launch` builds the rest, and can shrink them.
            if not is_out_of_memory(error):
                raise
        return batches

    def forget_prefixes(self) -> None:
        """Drop the cached prefixes after a pass: they take memory, and the weights may change."""
        room = max(snapshot_budget(engine.backbone) for engine in self.engines)
        self._prefixes = PrefixCache(self.batching.most_carried, self.engine.sp_degree, room)

    @contextmanager
    def lending_model(self) -> Iterator[None]:
        """Wrap the caller's own code within a pass, which may change weights, adapters or hooks.

        The scores of a few tokens show any such change, however it was made. The cached prefixes
        are then stale, and are dropped.
        """
        prefix = self._prefixes.latest
        if prefix is None:
            yield
            return
        probe = Example(prefix.tokens[:_PROBE_TOKENS], np.arange(_PROBE_TOKENS) > 0)
        del prefix  # This frame must not keep it alive while the caller's code runs.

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
    ) -> Iterator[list[Launched]]:
        """Yield one item for each plan, which `fetch` turns into scores.

        `built` is emptied on the way. `records` are the examples' record indices. A plan of None is
        a step at which this rank has no work.
        """
        waiting = deque(plans)
        while waiting:
            paired = self._launch_pair(list(islice(waiting, 2)), built, examples, records)
            for launched in paired:
                waiting.popleft()
                _take_first(built)  # This plan has run, so its batch is no longer needed.
                yield [launched]
            if paired:
                continue

            plan = waiting.popleft()
            if plan is not None:
                # The batch gets no name here, which would keep it alive past the yield.
                yield self._launch(plan, _take_first(built), examples, records)
                continue
            if self.engine.sharded:  # The other ranks need this rank's shard of the weights.
                self.engine.score(self.engine.filler(), self.request, self.reference)
            yield []

    def _launch_pair(
        self,
        plans: Sequence[Plan | None],
        built: deque[Batch],
        examples: Sequence[Example],
        records: Sequence[int],
    ) -> list[Launched]:
        """Launch two plans side by side if they suit that, and return those that have run."""
        pair = [plan for plan in plans if plan is not None]
        is_plain = self.live_reference is None and self.drafts is None
        if len(pair) < 2 or not is_plain or self._has_shrunk():
            return []
        if not self.engine.can_pair(pair[0].positions, pair[1].positions):
            return []
        work = partial(self._score_pair, pair, built, examples, records)
        positions = pair[0].positions + pair[1].positions
        return self._guard.attempt(work, positions, divisible=True) or []

    def _has_shrunk(self) -> bool:
        """Tell whether this rank has run out of memory, and now takes less than was planned."""
        return self._guard.batching is not self.batching

    def _score_pair(
        self,
        plans: list[Plan],
        built: deque[Batch],
        examples: Sequence[Example],
        records: Sequence[int],
    ) -> list[Launched]:
        """Score both batches, or only the first if it leaves a prefix that the second may need."""
        batches = list(islice(built, 2))
        for plan in plans[len(batches) :]:
            batches.append(build_batch([examples[index] for index in plan.members], self.batching))
        if batches[0].images or batches[1].images:  # Models keep their images' positions.
            return []
        request, reference = self.request, self.reference
        if reference is not None:
            for place, plan in enumerate(plans):
                members = [examples[index] for index in plan.members]
                batches[place] = reference.with_inputs(batches[place], members)
        with self._carrying(plans[0], batches[0], records) as first:
            if first is not None and first.kept is not None:
                scores = [self.engine.score(batches[0], request, reference, carry=first)]
            else:
                with self._carrying(plans[1], batches[1], records) as second:
                    scores = self.engine.score_pair(batches, [first, second], request, reference)
        launched = []
        for plan, batch, columns in zip(plans, batches, scores, strict=False):
            launched.append((plan.members, batch.target_counts, columns))
        return launched

    def _carrying(
        self, plan: Plan, batch: Batch, records: Sequence[int]
    ) -> AbstractContextManager[Carry | None]:
        # Past `alone_above` the same tokens have other keys, so cached ones would be wrong.
        if max(map(len, batch.paths)) > (self.batching.alone_above or math.inf):
            return nullcontext()
        return self._prefixes.carry(batch, plan.keep, [records[index] for index in plan.members])

    def _launch(
        self, plan: Plan, batch: Batch | None, examples: Sequence[Example], records: Sequence[int]
    ) -> list[Launched]:
        """Launch one plan, in smaller pieces if it does not fit in memory."""
        guard = self._guard
        divisible = len(plan.members) > 1
        is_over_budget = plan.positions > guard.batching.max_tokens
        is_too_large = self._has_shrunk() and divisible and is_over_budget
        if not is_too_large:
            work = partial(self._score, plan, batch, examples, records)
            # One example may still fit once no prefix is held beside it.
            can_drop_prefixes = (
                not divisible
                and not self.engine.in_lockstep
                and self._prefixes.takes_memory(plan.keep)
            )
            launched = guard.attempt(work, plan.positions, divisible or can_drop_prefixes)
            if launched is not None:
                return [launched]
            if can_drop_prefixes:
                self._prefixes = PrefixCache(0)
        launched_pieces: list[Launched] = []
        for piece in plan_again([plan], examples, guard.batching):
            launched_pieces += self._launch(piece, None, examples, records)
        return launched_pieces

    def _score(
        self, plan: Plan, batch: Batch | None, examples: Sequence[Example], records: Sequence[int]
    ) -> Launched:
        members = [examples[index] for index in plan.members]
        batch = batch or build_batch(members, self.batching)
        if self.reference is not None:
            batch = self.reference.with_inputs(batch, members)
        if self.drafts is None:
            with self._carrying(plan, batch, records) as carry:
                scores = self.engine.score(batch, self.request, self.reference, carry=carry)
        else:
            with self.engine.recording(batch, self.drafts.layers) as states:
                scores = self.engine.score(batch, self.request, self.reference, whole=True)
            self.drafts.write([records[index] for index in plan.members], members, batch, states)
        return plan.members, batch.target_counts, scores


def _take_first(built: deque[Batch]) -> Batch | None:
    """Remove and return the next plan's batch. Only the first plans have one built."""
    if built:
        return built.popleft()
    return None


def _pinned(batch: Batch, device: torch.device) -> Batch:
    """Page-lock a batch, so that its copy to the GPU does not hold up the launching thread."""
    with torch.cuda.device(device):  # A new thread would open a context on the first GPU.
        for name in ("input_ids", "position_ids", "target_ids", "target_slots", "attention_mask"):
            tensor = getattr(batch, name)
            if tensor is not None:
                setattr(batch, name, tensor.pin_memory())
    return batch


@dataclass(slots=True, eq=False)
class Fetched:
    """Fetched holds the scores of E examples with N targets in all, as flat arrays on the host."""

    members: Ints  # [E] indices of examples
    counts: Ints  # [E] of their targets
    columns: dict[str, NDArray[Any]]  # each [N, ...]

    @classmethod
    def join(cls, shares: Sequence[Fetched]) -> Fetched:
        """Concatenate the ranks' shares, of which there is at least one."""
        if len(shares) == 1:
            return shares[0]
        columns = {}
        for name in shares[0].columns:
            columns[name] = np.concatenate([share.columns[name] for share in shares])
        members = np.concatenate([share.members for share in shares])
        return cls(members, np.concatenate([share.counts for share in shares]), columns)

    def spans(self) -> dict[int, slice]:
        """Return where each example's targets lie in the columns, by its index, ascending.

        In that order, the examples lie next to each other in memory and in the journal.
        """
        order = self.members.argsort()
        ends = self.counts.cumsum()[order]
        starts = ends - self.counts[order]
        spans = map(slice, starts.tolist(), ends.tolist())
        return dict(zip(self.members[order].tolist(), spans, strict=True))

    def scores_at(self, spans: Collection[slice]) -> list[TokenScores]:
        """Return the scores of each span, which are views of the columns."""
        others = dict(self.columns)
        logprobs, greedy = others.pop("logprobs"), others.pop("greedy")
        scores = [TokenScores(logprobs[span], greedy[span]) for span in spans]
        for name, values in others.items():
            for example_scores, span in zip(scores, spans, strict=True):
                setattr(example_scores, name, values[span])
        return scores


def fetch(launches: Iterable[list[Launched]]) -> Fetched | None:
    """Run the launches and copy their scores to the host. Return None if there are none.

    All are launched before any is copied, so that a GPU never waits between batches.
    """
    launched = list(chain.from_iterable(launches))
    if not launched:
        return None
    members, counts, scores = zip(*launched, strict=True)
    columns = {}
    for name in scores[0]:
        columns[name] = torch.cat([batch_scores[name] for batch_scores in scores]).cpu().numpy()
    return Fetched(
        np.fromiter(chain(*members), np.int64), np.fromiter(chain(*counts), np.int64), columns
    )
