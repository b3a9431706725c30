"""Build the batches that a command would run, and hold each against its examples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter

from seqtool.audit.collation import Blame, Collated, Collation, ReadSample
from seqtool.audit.invariants import batch_faults
from seqtool.audit.tally import OVERALL, Tally
from seqtool.audit.view import Member, View, show_batch, show_grid
from seqtool.batching.batches import build_batch
from seqtool.batching.micro_batches import plan_step
from seqtool.batching.plan import (
    Batching,
    Layout,
    batching_for,
    count_positions,
    in_pools,
    plan_batches,
)
from seqtool.config import Config
from seqtool.types import EncodedRecord, GlobalBatch, TokenizerInfo

_LAYOUTS: dict[str, Layout] = {"packed": "packed", "padded": "right"}


class BatchAudit:
    """The audit adds what it finds to the tally of each member's data set.

    A batch of training may mix data sets, and then counts for each. OVERALL counts it once.
    """

    def __init__(
        self,
        config: Config,
        vocabulary: TokenizerInfo,
        tallies: dict[str, Tally],
        read_sample: ReadSample | None = None,
    ) -> None:
        self.tallies = tallies
        collator = config.collator
        self._wanted_views = 0 if config.check.rows else config.check.batches
        if read_sample and collator.name == "auto":
            collator = replace(collator, name="padded")
        self.batching = batching_for(collator, config.parallel.sp_degree)
        self._collation = None
        if collator.name != "auto" or collator._target_ is not None:
            self._collation = Collation(collator, vocabulary, self.batching.multiple, read_sample)

    def audit_block(self, dataset: str, records: Sequence[EncodedRecord]) -> None:
        """Note each record, and audit them in the batches that scoring plans."""
        members: list[Member] = []
        for record in records:
            members += self.tallies[dataset].note_record(record)
        if not members:
            return
        for pool in in_pools(members, attrgetter("example")):
            self.audit(pool, records[0].row.index)

    def audit_unused(self, members: list[Member], why: str) -> None:
        """Audit those examples of one data set that are in none of the command's batches."""
        for pool in in_pools(members, attrgetter("example")):
            for batch in _plan(pool, self.batching):
                # Only the first such batch of a data set is shown.
                aside = self.tallies[members[0].dataset].aside
                views = aside if self._wanted_views and not aside else None
                order = (members[0].record.row.index,)
                self._audit_batch([pool[index] for index in batch], views, order, f"{why}. ")

    def audit(self, members: list[Member], order: int, step: GlobalBatch | None = None) -> None:
        """Audit the batches of one block, or of the `step` of training whose number is `order`."""
        planned = _plan(members, self.batching, step)
        for number, batch in enumerate(planned, 1):
            batch_members = [members[index] for index in batch]
            tallies = self._tallies_of(batch_members)
            for tally in tallies:
                tally.counts["batches"] += 1
            views = self._views_with_room(tallies[:-1])  # The last is OVERALL, which shows none.
            place = ""
            if step is not None:
                place = f"Step {order}, micro-batch {number} of {len(planned)}. "
            self._audit_batch(batch_members, views, (order, number), place)
        self._count_padding(members, step, planned)

    def _count_padding(
        self, members: list[Member], step: GlobalBatch | None, planned: list[list[int]]
    ) -> None:
        """Count positions and padding both packed and padded, whichever the command uses."""
        tallies = self._tallies_of(members)
        for name, layout in _LAYOUTS.items():
            batching = replace(self.batching, layout=layout)
            # All layouts that pad share one plan.
            has_same_plan = (self.batching.layout == "packed") == (layout == "packed")
            batches = planned if has_same_plan else _plan(members, batching, step)
            for batch, tally in product(batches, tallies):
                # A data set's own figures leave out the other sets' members of a batch.
                examples = [
                    members[index].example
                    for index in batch
                    if tally.name in (members[index].dataset, OVERALL)
                ]
                real, positions = count_positions(examples, batching)
                tally.positions[name] += positions
                tally.padding[name] += positions - real

    def _tallies_of(self, members: list[Member]) -> list[Tally]:
        """Return the tallies of the members' data sets, and last that of OVERALL."""
        names = dict.fromkeys(member.dataset for member in members)
        return [self.tallies[name] for name in (*names, OVERALL)]

    def _views_with_room(self, tallies: list[Tally]) -> list[View] | None:
        """Return the views of the first tally that shows fewer batches than were asked for."""
        for tally in tallies:
            if len(tally.shown) < self._wanted_views:
                return tally.shown
        return None

    def _audit_batch(
        self, members: list[Member], views: list[View] | None, order: tuple[int, ...], place: str
    ) -> None:
        """Audit one batch. Its view goes into `views`, if given, with `place` before its title."""
        examples = [member.example for member in members]
        batch = build_batch(examples, self.batching)
        faults = batch_faults(examples, batch, self.batching.multiple)
        blames: list[Blame] = [(fault, members) for fault in faults]
        users_batch: Collated | None = None
        if self._collation is not None:
            collation_blames, collated = self._collation.run(members, batch)
            blames += collation_blames
            if self._collation.is_users:
                users_batch = collated

        for fault, blamed in blames:
            for tally in self.tallies.values():
                tally.blame(fault, blamed)

        if views is None:
            return
        if users_batch is None:
            view = show_batch(order, members, batch)
        else:
            shown_members, grid = users_batch
            view = show_grid(order, shown_members, grid)
        views.append(replace(view, title=place + view.title))


def _plan(
    members: list[Member], batching: Batching, step: GlobalBatch | None = None
) -> list[list[int]]:
    """Return batches as indices into `members`: a training step's, or scoring's in input order."""
    if step is not None:
        return plan_step(step, batching).batches
    examples = [member.example for member in members]
    return sorted((plan.members for plan in plan_batches(examples, batching)), key=min)
