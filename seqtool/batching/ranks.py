"""Share a block's batches among data-parallel ranks, so that none waits long for another.

The batches run in waves, and the ranks may have to meet after any wave. So each wave must be
balanced, and not only the totals.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from seqtool.batching.layout import shared_length
from seqtool.batching.plan import Batching, Plan, members_of, plan_again, plan_batches
from seqtool.types import Example

# For each rank, its batches. None is an idle pass, so that it joins the others' FSDP collectives.
Wave = Sequence[Sequence[Plan | None]]

T = TypeVar("T")

_PIECES_PER_RANK = 16


def schedule(
    examples: Sequence[Example], batching: Batching, ranks: int, lockstep: bool = False
) -> list[Wave]:
    """Put each example in one wave: the largest batches first, then those that carry a prefix.

    With `lockstep` the ranks meet inside every batch, so each gets the same number of them.
    """
    chained = []
    free = []
    for plan in plan_batches(examples, batching):
        if plan.carried or plan.keep:
            chained.append(plan)
        else:
            free.append(plan)
    waves = list(_free_waves(free, examples, replace(batching, most_carried=0), ranks, lockstep))
    waves.extend(_chained_waves(_cut_chain(chained, examples, batching, ranks), lockstep))
    if not lockstep:
        return list(waves)
    return [_with_idle_passes(wave) for wave in waves]


def _with_idle_passes(wave: list[list[Plan]]) -> Wave:
    """Fill each rank's share out with None, to the length of the longest."""
    longest = max(map(len, wave))
    padded: list[list[Plan | None]] = []
    for share in wave:
        idle = [None] * (longest - len(share))
        padded.append([*share, *idle])
    return padded


def _free_waves(
    plans: list[Plan], examples: Sequence[Example], batching: Batching, ranks: int, lockstep: bool
) -> Iterator[list[list[Plan]]]:
    """Yield waves of the plans that carry no prefix, and so may run anywhere in any order."""
    plans = sorted(plans, key=_positions)
    remaining = _load(plans)
    while plans:
        # Too little may be left for every rank to match the largest batch.
        is_uneven = remaining < ranks * plans[-1].positions
        if is_uneven and not (lockstep and len(plans) > ranks):
            shares = min(_last_waves(plans, examples, batching, ranks), key=_makespan)
            plans = []
        else:
            shares = _take_wave(plans, ranks, top_up=not lockstep)
            remaining -= sum(map(_load, shares))
        yield shares


def _cut_chain(
    plans: list[Plan], examples: Sequence[Example], batching: Batching, ranks: int
) -> list[list[Plan]]:
    """Give each rank a stretch of the sorted examples, so that it repeats one prefix at most."""
    if ranks == 1 or not plans:
        return [plans]
    members = members_of(plans)
    fed = [batching.fed(examples[index]) for index in members]
    shared = [shared_length(before, tokens) for before, tokens in pairwise(fed)]
    # What all of them share, every rank computes or holds.
    shared_by_all = min(shared, default=0)
    costs = np.subtract(list(map(len, fed)), [shared_by_all, *shared]) + 1
    # An example goes to the rank in whose part of the total cost its midpoint lies.
    owners = (costs.cumsum() - costs / 2) * ranks // costs.sum()
    shares = []
    for rank in range(ranks):
        stretch = np.array(members)[owners == rank].tolist()
        share = plan_again([Plan(stretch, 0)], examples, batching)
        if share:  # Each rank meets the last prefix again in the next block.
            share[-1] = replace(share[-1], keep=max(share[-1].keep, shared_by_all))
        shares.append(share)
    return shares


def _chained_waves(shares: list[list[Plan]], lockstep: bool) -> Iterator[list[list[Plan]]]:
    """Yield waves of each rank's next plan, and as many more as it can run during the slowest."""
    queues = [deque(share) for share in shares]
    while any(queues):
        wave: list[list[Plan]] = [[] for _ in queues]
        for share, queue in zip(wave, queues, strict=True):
            if queue:
                share.append(queue.popleft())
        if not lockstep:
            makespan = _makespan(wave)
            for share, queue in zip(wave, queues, strict=True):
                while queue and _load(share) + queue[0].positions <= makespan:
                    share.append(queue.popleft())
        yield wave


def _take_wave(plans: list[Plan], ranks: int, top_up: bool) -> list[list[Plan]]:
    """Take a wave out of the ascending `plans`: the largest, and as much for each other rank."""
    shares: list[list[Plan]] = [[] for _ in range(ranks)]
    for share in shares:
        if plans:
            share.append(plans.pop())
    if not top_up:
        return shares
    for share in shares[1:]:
        while True:
            room = _load(shares[0]) - _load(share)
            fitting = bisect_right(plans, room, key=_positions)
            if not fitting:
                break
            share.append(plans.pop(fitting - 1))
    return shares


def deal(items: Sequence[T], cost: Callable[[T], int], ranks: int) -> list[list[T]]:
    """Return each rank's items. The costliest goes first, always to the rank that has least."""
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
    """Yield ways to share out the last few batches: as they are, or split up and batched again."""
    yield deal(plans, _positions, ranks)
    even_load = _load(plans) // ranks
    piece = even_load // _PIECES_PER_RANK + 1
    # The examples that share a prefix are first kept together, and then parted.
    for max_shared_tokens in (even_load, 0):
        small = replace(batching, max_tokens=piece, max_shared_tokens=max_shared_tokens)
        shares = deal(plan_again(plans, examples, small), _positions, ranks)
        yield [plan_again(share, examples, batching) for share in shares]


def _positions(plan: Plan) -> int:
    return plan.positions


def _load(share: list[Plan]) -> int:
    return sum(map(_positions, share))


def _makespan(shares: list[list[Plan]]) -> int:
    """Return the load of the busiest rank, for which all the others wait."""
    return max(map(_load, shares))
