"""Divide a step's examples among the ranks, and each rank's share into micro-batches."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import chain, groupby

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
    shares = _deal_bundles(batch, batching, ranks)
    planned = _plan_share(shares[rank], batch.examples, batching)
    if lockstep:
        for share in shares:
            other = _plan_share(share, batch.examples, batching)
            while len(planned.batches) < len(other.batches):
                planned.batches.append([])
            while len(planned.partial) < len(other.partial):
                planned.partial.append([])
    return planned


def _deal_bundles(batch: GlobalBatch, batching: Batching, ranks: int) -> list[list[list[int]]]:
    """Return each rank's bundles. A bundle is a list of indices into the step's examples."""
    bundles: list[list[int]] = [[] for _ in range(batch.bundles[-1] + 1)]
    for index, bundle_number in enumerate(batch.bundles.tolist()):
        bundles[bundle_number].append(index)
    if ranks == 1:
        return [bundles]
    # An item's bundles share a prefix, so they go to one rank, unless that would leave a rank idle.
    items = []
    if len(batch.items) >= ranks:
        for _, item_bundles in groupby(bundles, lambda bundle: batch.owners[bundle[0]]):
            items.append(list(item_bundles))
    else:
        items = [[bundle] for bundle in bundles]

    def positions(item: list[list[int]]) -> int:
        members = [batch.examples[index] for index in chain.from_iterable(item)]
        return len(_stand_in(members, batching).tokens)

    shares = []
    for rank_items in deal(items, positions, ranks):
        shares.append(list(chain.from_iterable(rank_items)))
    return shares


def _plan_share(
    bundles: list[list[int]], examples: list[Example], batching: Batching
) -> MicroBatches:
    """Plan one rank's bundles. Each stays whole, unless the model must take its examples singly."""
    share = MicroBatches()
    packed: list[list[int]] = []
    padded: list[list[int]] = []
    limit = batching.alone_above
    for bundle in bundles:
        members = [examples[index] for index in bundle]
        if limit is not None and any(len(batching.fed(member)) > limit for member in members):
            for index in bundle:
                share.batches.append([index])
                if len(bundle) > 1:
                    share.partial.append([index])
        elif batching.packs(members):
            packed.append(bundle)
        else:
            padded.append(bundle)

    for_packed = replace(batching, alone_above=None, most_carried=0)
    # A padded bundle's stand-in is one row, where the bundle takes a row for each example.
    most_rows = max(map(len, padded), default=1)
    for_padded = for_packed.with_budget(batching.max_tokens // most_rows)
    for group, group_batching in ((packed, for_packed), (padded, for_padded)):
        stand_ins = []
        for bundle in group:
            stand_ins.append(_stand_in([examples[index] for index in bundle], batching))
        for plan in plan_batches(stand_ins, group_batching):
            micro_batch: list[int] = []
            for member in plan.members:
                micro_batch += group[member]
            share.batches.append(micro_batch)
    return share


def _stand_in(members: list[Example], batching: Batching) -> Example:
    """Make one example that takes as much of a row as `members` do, for the planner to place."""
    if len(members) == 1 and batching.alone_above is None and not members[0].images:
        return members[0]
    fed = [batching.fed(example) for example in members]
    # A token is appended because an example's last token is not fed.
    if batching.packs(members):
        tokens = np.append(pack(fed, batching.share_prefixes).tokens, 0)
    else:
        tokens = np.append(max(fed, key=len), 0)
    stand_in = Example(tokens, np.ones(len(tokens), np.bool_))
    for example in members:
        if example.images:  # The planner only asks whether there are any.
            stand_in.images = example.images
            break
    return stand_in
