"""Share a block's batches among data-parallel ranks, so that none waits long for another.

They run in waves and may meet after any, so each wave must be even, not only the totals.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from seqtool.batching.plan import Batching, Plan, plan_again, plan_batches
from seqtool.types import Example

# For each rank, its batches. None is an idle pass, so that it joins the others' FSDP collectives.
Wave = Sequence[Sequence[Plan | None]]

T = TypeVar("T")

_PIECES_A_RANK = 16


def schedule(
    examples: Sequence[Example], batching: Batching, ranks: int, lockstep: bool = False
) -> list[Wave]:
    """Waves that hold each example once, the largest batches first.

    With `lockstep` the ranks meet inside every batch, so each gets the same number of them.
    """
    plans = sorted(plan_batches(examples, batching), key=_positions)
    left = _load(plans)
    waves: list[Wave] = []
    while plans:
        if left < ranks * plans[-1].positions and not (lockstep and len(plans) > ranks):
            shares = min(_last_waves(plans, examples, batching, ranks), key=_span)
            plans = []
        else:
            shares = _fill(plans, ranks, top_up=not lockstep)
            left -= sum(map(_load, shares))
        count = max(map(len, shares)) if lockstep else 0
        waves.append([[*share, *[None] * (count - len(share))] for share in shares])
    return waves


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
    """Ways to share too few batches: whole, or cut small, dealt out and batched anew."""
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
