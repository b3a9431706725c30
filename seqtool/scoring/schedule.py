"""Share a block's batches among data-parallel ranks, so that none waits long for another.

Ranks may meet after any step, so it is each step that must be even, not only the totals.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace

from seqtool.collate.plan import CPU_BUDGET, Batching, Plan, plan_batches
from seqtool.types import Example

Step = Sequence[Sequence[Plan | None]]  # for each rank, its batches; None only keeps step

_PIECES_A_RANK = 16
_MOST_STREAMED = 2 * CPU_BUDGET  # positions; two larger batches would take much more memory
_STREAM_GAIN = 1.1  # of two busy streams over one batch on all threads


def schedule(
    examples: Sequence[Example], batching: Batching, ranks: int, lockstep: bool = False
) -> list[Step]:
    """Steps that hold each example once, the largest batches first.

    With `lockstep` the ranks meet inside every batch, so each gets the same number of them.
    """
    plans = sorted(plan_batches(examples, batching), key=_positions)
    left = _load(plans)
    steps: list[Step] = []
    while plans:
        if left < ranks * plans[-1].positions and not (lockstep and len(plans) > ranks):
            shares = min(_last_steps(plans, examples, batching, ranks), key=_span)
            plans = []
        else:
            shares = _fill(plans, ranks, top_up=not lockstep)
            left -= sum(map(_load, shares))
        count = max(map(len, shares)) if lockstep else 0
        steps.append([[*share, *[None] * (count - len(share))] for share in shares])
    return steps


def for_streams(
    plans: Sequence[Plan], examples: Sequence[Example], streams: int, head_cost: float
) -> tuple[list[Plan], list[Plan]]:
    """The batches to run side by side, in the order to start them, and those to run alone.

    `head_cost` is a target's work, where a position's is 1. The last few batches may run alone,
    so that no stream ends long after another. This is settled beforehand because a batch's
    threads can change its rounding, and runs must repeat exactly.
    """

    def cost(plan: Plan) -> float:
        targets = sum(examples[index].num_targets for index in plan.members)
        return plan.positions + head_cost * min(targets, plan.positions)

    fit: list[Plan] = []
    unfit: list[Plan] = []
    for plan in sorted(plans, key=cost, reverse=True):
        large = plan.positions > _MOST_STREAMED or any(examples[i].images for i in plan.members)
        (unfit if large else fit).append(plan)
    costs = [cost(plan) for plan in fit]

    def duration(count: int) -> float:
        loads = [0.0] * streams
        for each in costs[:count]:
            loads[loads.index(min(loads))] += each
        return max(loads) * streams / _STREAM_GAIN + sum(costs[count:])

    count = min(range(max(0, len(fit) - streams), len(fit) + 1), key=duration)
    return fit[:count], unfit + fit[count:]


def _fill(plans: list[Plan], ranks: int, top_up: bool) -> list[list[Plan]]:
    """Take a step out of the ascending `plans`: the largest, and as much for each other rank."""
    shares = [[plans.pop()] if plans else [] for _ in range(ranks)]
    for share in shares[1:] if top_up else ():
        while fitting := bisect_right(plans, _load(shares[0]) - _load(share), key=_positions):
            share.append(plans.pop(fitting - 1))
    return shares


def _deal(plans: list[Plan], ranks: int) -> list[list[Plan]]:
    shares: list[list[Plan]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for plan in sorted(plans, key=_positions, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(plan)
        loads[lightest] += plan.positions
    return shares


def _last_steps(
    plans: list[Plan], examples: Sequence[Example], batching: Batching, ranks: int
) -> Iterator[list[list[Plan]]]:
    """Ways to share too few batches: whole, or cut small, dealt out and batched anew."""

    def again(some: list[Plan], how: Batching) -> list[Plan]:
        members = [index for plan in some for index in plan.members]
        return [
            Plan([members[place] for place in plan.members], plan.positions)
            for plan in plan_batches([examples[index] for index in members], how)
        ]

    yield _deal(plans, ranks)
    even = _load(plans) // ranks
    for family in (even, 0):  # keep the examples that share a prefix together, or part them
        small = replace(batching, max_tokens=even // _PIECES_A_RANK + 1, max_shared_tokens=family)
        yield [again(share, batching) for share in _deal(again(plans, small), ranks)]


def _positions(plan: Plan) -> int:
    return plan.positions


def _load(share: list[Plan]) -> int:
    return sum(map(_positions, share))


def _span(shares: list[list[Plan]]) -> int:
    return max(map(_load, shares))
