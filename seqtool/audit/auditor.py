"""Audit a block of tokenised records: each by itself, then in the batches that they run in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from seqtool.audit.collation import Blame, Collation, ReadSample
from seqtool.audit.invariants import batch_faults
from seqtool.audit.rules import record_faults
from seqtool.audit.tally import Tally
from seqtool.audit.view import Member, show_batch, show_grid, show_record
from seqtool.batching.batches import build_batch
from seqtool.batching.plan import Batching, Plan, batching_for, check_fit, plan_batches
from seqtool.config import Config
from seqtool.types import EncodedRecord, TokenizerInfo


class RecordAudit:
    def __init__(
        self, config: Config, vocabulary: TokenizerInfo, read_sample: ReadSample | None = None
    ) -> None:
        self.check, self.collator = config.check, config.collator
        if read_sample and self.collator.name == "auto":
            self.collator = replace(self.collator, name="padded")
        self.batching = batching_for(self.collator, config.parallel.sp_degree)
        self.collation = None
        if self.collator.name != "auto" or self.collator._target_ is not None:
            self.collation = Collation(
                self.collator, vocabulary, self.batching.multiple, read_sample
            )

    def audit(self, records: Sequence[EncodedRecord], tally: Tally) -> None:
        members = []
        for record in records:
            check_fit(self.collator, record, sp_degree=self.batching.multiple)
            members += note_record(record, tally, self.check.rows)
        examples = [member.example for member in members]

        @cache
        def plans(batching: Batching) -> list[Plan]:
            return plan_batches(examples, batching)

        for plan in sorted(plans(self.batching), key=lambda plan: min(plan.members)):
            self._audit_batch([members[index] for index in plan.members], tally)

        fed = [len(self.batching.fed(example)) for example in examples]
        packed = replace(self.batching, layout="packed")
        computed = sum(
            sum(fed[index] for index in plan.members)
            if examples[plan.members[0]].images
            else plan.positions
            for plan in plans(replace(packed, multiple=1))
        )
        tally.counts.update(fed_tokens=sum(fed), shared_tokens=sum(fed) - computed)
        padded = replace(self.batching, layout="right")
        for name, batching, real in (("packed", packed, computed), ("padded", padded, sum(fed))):
            positions = sum(plan.positions for plan in plans(batching))
            tally.positions[name] += positions
            tally.padding[name] += positions - real
        tally.counts["pairs"] += sum(record.shape == "pair" for record in records)
        tally.counts["image_sequences"] += sum(bool(example.images) for example in examples)

    def _audit_batch(self, members: list[Member], tally: Tally) -> None:
        examples = [member.example for member in members]
        batch = build_batch(examples, self.batching)
        faults = batch_faults(examples, batch, self.batching.multiple)
        note_blames([(fault, members) for fault in faults], tally)
        own = None
        if self.collation is not None:
            blames, collated = self.collation.run(members, batch)
            note_blames(blames, tally)
            own = collated if self.collation.own else None
        tally.counts["batches"] += 1
        if not self.check.rows and len(tally.shown) < self.check.batches:
            order = (min(member.record.row.index for member in members), len(tally.shown))
            tally.shown.append(show_grid(order, *own) if own else show_batch(order, members, batch))


def note_record(
    record: EncodedRecord, tally: Tally, requested: Sequence[int], more: bytes = b""
) -> list[Member]:
    """Count a record and its faults, and give those of its examples that go into batches."""
    counts = tally.counts
    counts["records"] += 1
    for rule, detail in record_faults(record).items():
        tally.flag(rule, record.row, detail)
    if record.row.index in requested:
        tally.shown.append(show_record(record))
    if record.error is not None:
        counts["bad_records"] += 1
        return []
    members = []
    for example in record.examples():
        if targets := example.num_targets:
            members.append(Member(example, record))
            tally.lengths[len(example.tokens)] += 1
            counts["target_tokens"] += targets
    if members:
        tally.remember(record.row, record.examples(), more)
    return members


def note_blames(blames: Iterable[Blame], tally: Tally) -> None:
    for fault, members in blames:
        for member in members if fault.member is None else [members[fault.member]]:
            tally.flag(fault.rule, member.record.row, fault.detail)
