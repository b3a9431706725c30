"""A block of records on its way through the model: into pools of examples, and back from them."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from seqtool.batching.plan import Plan, in_pools
from seqtool.batching.ranks import Wave
from seqtool.runtime.journal import Key
from seqtool.types import Batch, EncodedRecord, Example, Part, ScoredRecord, TokenScores


class Block:
    """The records of a block, up to a bad one that is not skipped."""

    def __init__(self, records: list[EncodedRecord], skips: bool) -> None:
        self.some_good = any(record.error is None for record in records)
        self.bad = None if skips else next((record for record in records if record.error), None)
        self.records = records if self.bad is None else records[: records.index(self.bad)]
        self.size = sum(record.row.size for record in self.records)
        good = (record for record in self.records if record.error is None)
        self.targets = sum(part.num_targets for record in good for part in record.parts)
        self._scores: dict[Part, list[TokenScores]] = defaultdict(list)  # from each pool

    def pools(self, scale: int) -> Iterator[Pool]:
        """At least one. An ordinary block makes no more."""
        for entries in in_pools(self._with_targets(), itemgetter(1), scale):
            keys, examples, parts = (
                map(list, zip(*entries, strict=True)) if entries else ([], [], [])
            )
            yield Pool(self, keys, examples, parts, [None] * len(keys))

    def _with_targets(self) -> Iterator[tuple[Key, Example, Part]]:
        for record in self.records:
            number = 0
            for part in record.parts if record.error is None else ():
                for example in part.examples:
                    if example.num_targets:
                        yield (record.row.index, number), example, part
                    number += 1

    def keep(self, pool: Pool) -> None:
        """Take the scores of a finished pool. The pools must come in their order."""
        start = 0
        for part, count in Counter(pool.parts).items():
            own = pool.scores[start : start + count]
            self._scores[part].append(own[0] if count == 1 else TokenScores.join(own))
            start += count

    def scored(self) -> list[ScoredRecord]:
        """Once every pool is kept."""
        join, take = TokenScores.join, self._scores.pop
        return [
            ScoredRecord(r, [join(take(part, [])) for part in r.parts] if r.error is None else [])
            for r in self.records
        ]


@dataclass(slots=True, eq=False)
class Work:
    """The examples of a pool that have no saved scores, planned for all ranks."""

    places: Sequence[int]  # in the pool
    records: list[int]  # the index of each one's record
    examples: list[Example]
    waves: list[Wave]
    plans: list[Plan | None]  # this rank's
    built: deque[Batch]  # the batches of the first of those


@dataclass(slots=True, eq=False)
class Pool:
    """Examples with targets that are planned together."""

    block: Block
    keys: list[Key]
    examples: list[Example]
    parts: list[Part]  # each example's
    scores: list[Any]  # each example's TokenScores, once rank 0 has them
    work: Work | None = None
