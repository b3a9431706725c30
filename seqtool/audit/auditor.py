"""Build the batches that a command would run, and hold each against its examples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter

from seqtool.audit.collation import Blame, Collation, ReadSample
from seqtool.audit.invariants import batch_faults
from seqtool.audit.tally import OVERALL, Tally
from seqtool.audit.view import Member, View, show_batch, show_grid
from seqtool.batching.batches import build_batch
from seqtool.batching.plan import (
    Batching,
    Layout,
    batching_for,
    count_positions,
    in_pools,
    plan_batches,
)
from seqtool.config import Config
from seqtool.types import EncodedRecord, TokenizerInfo

_LAYOUTS: dict[str, Layout] = {"packed": "packed", "padded": "right"}
Planner = Callable[[Batching], list[list[int]]]  # batches, as indices into some members


class BatchAudit:
    """Adds what it finds to the tally of each member's data set.

    A batch of training may mix data sets, and then counts for each. OVERALL counts it once.
    """

    def __init__(
        self,
        config: Config,
        vocabulary: TokenizerInfo,
        tallies: dict[str, Tally],
        read_sample: ReadSample | None = None,
    ) -> None:
        collator, self.tallies = config.collator, tallies
        self._wanted_views = 0 if config.check.rows else config.check.batches
        if read_sample and collator.name == "auto":
            collator = replace(collator, name="padded")
        self.batching = batching_for(collator, config.parallel.sp_degree)
        self._collation = None
        if collator.name != "auto" or collator._target_ is not None:
            self._collation = Collation(collator, vocabulary, self.batching.multiple, read_sample)

    def audit_block(self, dataset: str, records: Sequence[EncodedRecord]) -> None:
        """Note each record, and audit them in the batches that scoring plans."""
        if members := [m for record in records for m in self.tallies[dataset].note_record(record)]:
            for pool in in_pools(members, attrgetter("example")):
                self.audit(pool, _as_scored(pool), records[0].row.index)

    def audit_unused(self, members: list[Member], why: str) -> None:
        """For one data set's examples that are in none of the command's batches."""
        for pool in in_pools(members, attrgetter("example")):
            for batch in _as_scored(pool)(self.batching):
                aside, first = self.tallies[members[0].dataset].aside, members[0].record.row.index
                views = aside if self._wanted_views and not aside else None
                self._audit_batch([pool[index] for index in batch], views, (first,), f"{why}. ")

    def audit(
        self, members: list[Member], planner: Planner, order: int, step: bool = False
    ) -> None:
        """Audit the batches of one block, or of the `step` of training whose number is `order`."""
        planned = planner(self.batching)
        for number, batch in enumerate(planned, 1):
            own = [members[index] for index in batch]
            *holders, _ = tallies = self._tallies_of(own)
            for tally in tallies:
                tally.counts["batches"] += 1
            views = next((t.shown for t in holders if len(t.shown) < self._wanted_views), None)
            place = f"Step {order}, micro-batch {number} of {len(planned)}. " if step else ""
            self._audit_batch(own, views, (order, number), place)

        for name, layout in _LAYOUTS.items():
            how = replace(self.batching, layout=layout)
            same = (self.batching.layout == "packed") == (layout == "packed")
            for batch, tally in product(
                planned if same else planner(how), self._tallies_of(members)
            ):
                # A data set's own figures leave out the other sets' members of a batch.
                own = [members[i] for i in batch if tally.name in (members[i].dataset, OVERALL)]
                real, positions = count_positions([member.example for member in own], how)
                tally.positions[name] += positions
                tally.padding[name] += positions - real

    def _tallies_of(self, members: list[Member]) -> list[Tally]:
        names = dict.fromkeys(member.dataset for member in members)
        return [self.tallies[name] for name in (*names, OVERALL)]

    def _audit_batch(
        self, members: list[Member], views: list[View] | None, order: tuple[int, ...], place: str
    ) -> None:
        """A batch that is to be shown goes into `views`, with `place` before its title."""
        examples = [member.example for member in members]
        batch, own = build_batch(examples, self.batching), None
        faults = batch_faults(examples, batch, self.batching.multiple)
        blames: list[Blame] = [(fault, members) for fault in faults]
        if self._collation is not None:
            more, collated = self._collation.run(members, batch)
            blames, own = blames + more, collated if self._collation.own else None
        for blame, tally in product(blames, self.tallies.values()):
            tally.blame(*blame)
        if views is not None:
            view = show_grid(order, *own) if own else show_batch(order, members, batch)
            views.append(replace(view, title=place + view.title))


def _as_scored(members: list[Member]) -> Planner:
    examples = [member.example for member in members]
    return lambda how: sorted((plan.members for plan in plan_batches(examples, how)), key=min)
