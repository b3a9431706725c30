"""Divide a step's examples among the ranks, and each rank's share into micro-batches."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from seqtool.batching.layout import pack
from seqtool.batching.plan import Batching, plan_batches
from seqtool.batching.ranks import deal
from seqtool.types import Example, GlobalBatch


@dataclass(slots=True)
class MicroBatches:
    """Micro-batches, as indices into the step's examples."""

    batches: list[list[int]] = field(default_factory=list)
    # The micro-batches that hold only part of a bundle. They first run without gradients, since the
    # loss of each needs the others' outputs.
    partial: list[list[int]] = field(default_factory=list)


def plan_step(
    batch: GlobalBatch, batching: Batching, rank: int = 0, ranks: int = 1, lockstep: bool = False
) -> MicroBatches:
    """Plan one data-parallel rank's share of a step. The budget does not change who gets what.

    With `lockstep`, as under FSDP, every pass gathers weights from all ranks. Each rank then gets
    as many micro-batches as the busiest, and an empty one is an idle pass.
    """
    bundles: list[list[int]] = [[] for _ in range(batch.bundles[-1] + 1)]
    for index, bundle in enumerate(batch.bundles.tolist()):
        bundles[bundle].append(index)
    # An item's bundles share a prefix, so they go to one rank, unless that would leave a rank idle.
    items = [[bundle] for bundle in bundles]
    if len(batch.items) >= ranks:
        items = [list(own) for _, own in groupby(bundles, lambda each: batch.owners[each[0]])]

    def positions(item: list[list[int]]) -> int:
        members = [batch.examples[index] for bundle in item for index in bundle]
        return len(_stand_in(members, batching).tokens)

    dealt = deal(items, positions, ranks) if ranks > 1 else [items]
    shares = [[bundle for item in share for bundle in item] for share in dealt]
    own = _plan_share(shares[rank], batch.examples, batching)
    for other in (_plan_share(each, batch.examples, batching) for each in shares if lockstep):
        own.batches += [[]] * (len(other.batches) - len(own.batches))
        own.partial += [[]] * (len(other.partial) - len(own.partial))
    return own


def _plan_share(
    bundles: list[list[int]], examples: list[Example], batching: Batching
) -> MicroBatches:
    """A bundle's examples stay side by side, unless the model must take them one at a time."""
    share = MicroBatches()
    packed: list[list[int]] = []
    padded: list[list[int]] = []
    limit = batching.alone_above
    for bundle in bundles:
        members = [examples[index] for index in bundle]
        if limit is not None and any(len(batching.fed(e)) > limit for e in members):
            share.batches += [[index] for index in bundle]
            share.partial += [[index] for index in bundle if len(bundle) > 1]
        else:
            (packed if batching.packs(members) else padded).append(bundle)
    rows = max(map(len, padded), default=1)
    together = replace(batching, alone_above=None, most_carried=0)
    for kind, how in (
        (packed, together),
        (padded, together.with_budget(batching.max_tokens // rows)),
    ):
        stand_ins = [_stand_in([examples[index] for index in bundle], batching) for bundle in kind]
        for plan in plan_batches(stand_ins, how):
            share.batches.append([index for member in plan.members for index in kind[member]])
    return share


def _stand_in(members: list[Example], batching: Batching) -> Example:
    """One example that takes as much of a row as these do, for the planner to place."""
    if len(members) == 1 and batching.alone_above is None and not members[0].images:
        return members[0]
    fed = [batching.fed(example) for example in members]
    if batching.packs(members):
        tokens = np.append(pack(fed, batching.share_prefixes).tokens, 0)
    else:
        tokens = np.append(max(fed, key=len), 0)
    images = next((example.images for example in members if example.images), None)
    return Example(tokens, np.ones(len(tokens), np.bool_), images)
