"""Share a block's batches among data-parallel ranks, so that none waits long for another.

The batches run in waves, and the ranks may have to meet after any wave. So each wave must be
balanced, and not only the totals.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, starmap
from typing import TypeVar

import numpy as np

from seqtool.batching.layout import shared_length
from seqtool.batching.plan import Batching, Plan, plan_again, plan_batches
from seqtool.types import Example

# For each rank, its batches. None is an idle pass, so that it joins the others' FSDP collectives.
Wave = Sequence[Sequence[Plan | None]]

T = TypeVar("T")

_PIECES_A_RANK = 16


def schedule(
    examples: Sequence[Example], batching: Batching, ranks: int, lockstep: bool = False
) -> list[Wave]:
    """Waves that hold each example once: the largest batches first, then those that carry a prefix.

    With `lockstep` the ranks meet inside every batch, so each gets the same number of them.
    """
    plans = plan_batches(examples, batching)
    chained = [plan for plan in plans if plan.carried or plan.keep]
    free = [plan for plan in plans if not (plan.carried or plan.keep)]
    waves = [
        *_free_waves(free, examples, replace(batching, most_carried=0), ranks, lockstep),
        *_chained_waves(_cut_chain(chained, examples, batching, ranks), lockstep),
    ]
    if not lockstep:
        return list(waves)
    return [[[*s, *[None] * (max(map(len, wave)) - len(s))] for s in wave] for wave in waves]


def _free_waves(
    plans: list[Plan], examples: Sequence[Example], batching: Batching, ranks: int, lockstep: bool
) -> Iterator[list[list[Plan]]]:
    plans = sorted(plans, key=_positions)
    left = _load(plans)
    while plans:
        if left < ranks * plans[-1].positions and not (lockstep and len(plans) > ranks):
            shares = min(_last_waves(plans, examples, batching, ranks), key=_span)
            plans = []
        else:
            shares = _fill(plans, ranks, top_up=not lockstep)
            left -= sum(map(_load, shares))
        yield shares


def _cut_chain(
    plans: list[Plan], examples: Sequence[Example], batching: Batching, ranks: int
) -> list[list[Plan]]:
    """Give each rank a stretch of the sorted examples, so that it repeats one prefix at most."""
    if ranks == 1 or not plans:
        return [plans]
    members = [index for plan in plans for index in plan.members]
    fed = [batching.fed(examples[index]) for index in members]
    shared = list(starmap(shared_length, pairwise(fed)))
    # What all of them share, every rank computes or holds.
    costs = np.subtract(list(map(len, fed)), [min(shared, default=0), *shared]) + 1
    owners = (costs.cumsum() - costs / 2) * ranks // costs.sum()
    stretches = (np.array(members)[owners == rank].tolist() for rank in range(ranks))
    shares = [plan_again([Plan(stretch, 0)], examples, batching) for stretch in stretches]
    for share in filter(None, shares):  # each rank meets the last prefix again in the next block
        share[-1] = replace(share[-1], keep=max(share[-1].keep, min(shared, default=0)))
    return shares


def _chained_waves(shares: list[list[Plan]], lockstep: bool) -> Iterator[list[list[Plan]]]:
    """Every rank's next plan, and as many more as it can run while the slowest runs that one."""
    queues = [deque(share) for share in shares]
    while any(queues):
        wave = [[queue.popleft()] if queue else [] for queue in queues]
        span = _span(wave)
        for share, queue in () if lockstep else zip(wave, queues, strict=True):
            while queue and _load(share) + queue[0].positions <= span:
                share.append(queue.popleft())
        yield wave


def _fill(plans: list[Plan], ranks: int, top_up: bool) -> list[list[Plan]]:
    """Take a wave out of the ascending `plans`: the largest, and as much for each other rank."""
    shares = [[plans.pop()] if plans else [] for _ in range(ranks)]
    for share in shares[1:] if top_up else ():
        while fitting := bisect_right(plans, _load(shares[0]) - _load(share), key=_positions):
            share.append(plans.pop(fitting - 1))
    return shares


def deal(items: Sequence[T], cost: Callable[[T], int], ranks: int) -> list[list[T]]:
    """Each rank's items. The costliest goes first, always to the rank that has least so far."""
    shares: list[list[T]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    costed = [(cost(item), item) for item in items]
    for size, item in sorted(costed, key=lambda pair: -pair[0]):
        lightest = loads.index(min(loads))
        shares[lightest].append(item)
        loads[lightest] += size
    return shares


def _last_waves(
    plans: list[Plan], examples: Sequence[Example], batching: Batching, ranks: int
) -> Iterator[list[list[Plan]]]:
    """Ways to share out the last few batches: as they are, or split up and batched again."""
    yield deal(plans, _positions, ranks)
    even = _load(plans) // ranks
    for family in (even, 0):  # keep the examples that share a prefix together, or part them
        small = replace(batching, max_tokens=even // _PIECES_A_RANK + 1, max_shared_tokens=family)
        shares = deal(plan_again(plans, examples, small), _positions, ranks)
        yield [plan_again(share, examples, batching) for share in shares]


def _positions(plan: Plan) -> int:
    return plan.positions


def _load(share: list[Plan]) -> int:
    return sum(map(_positions, share))


def _span(shares: list[list[Plan]]) -> int:
    return max(map(_load, shares))
