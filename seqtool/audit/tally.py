"""What an audit has seen so far. Tallies add up, so ranks can share a data set."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from seqtool.audit.view import View
from seqtool.types import Example, Row

_MOST_CASES = 5


class Case(NamedTuple):
    row: int
    place: str
    detail: str


@dataclass(slots=True)
class Hits:
    """The rows that broke one rule, and the first few of them in detail."""

    rows: array[int] = field(default_factory=lambda: array("q"))
    cases: list[Case] = field(default_factory=list)

    def note(self, case: Case) -> None:
        late = len(self.cases) == _MOST_CASES and case.row > self.cases[-1].row
        if not late and all(case.row != known.row for known in self.cases):
            self.cases = sorted([*self.cases, case])[:_MOST_CASES]


@dataclass(slots=True)
class Tally:
    hits: defaultdict[str, Hits] = field(default_factory=lambda: defaultdict(Hits))
    counts: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # sequences of each length
    positions: Counter[str] = field(default_factory=Counter)  # by collator, padding included
    padding: Counter[str] = field(default_factory=Counter)  # by collator
    hashes: array[int] = field(default_factory=lambda: array("q"))
    hashed_rows: array[int] = field(default_factory=lambda: array("q"))
    shown: list[View] = field(default_factory=list)

    def flag(self, rule: str, row: Row, detail: str) -> None:
        hits = self.hits[rule]
        hits.rows.append(row.index)
        hits.note(Case(row.index, row.place, detail))

    def remember(self, row: Row, examples: Iterable[Example], more: bytes = b"") -> None:
        """Keep a hash of all that the model sees of a record, to find its duplicates."""
        digest = xxhash.xxh3_64(more)
        for example in examples:
            digest.update(example.tokens.tobytes() + example.targets.tobytes() + b"\xff")
            for image in (example.images or {}).values():
                digest.update(np.ascontiguousarray(image.float().numpy()).data)
        self.hashes.frombytes(digest.digest())
        self.hashed_rows.append(row.index)

    def add(self, other: Tally) -> None:
        """Take in another rank's share of the same data set."""
        self.add_counts(other)
        for rule, hits in other.hits.items():
            self.hits[rule].rows.extend(hits.rows)
            for case in hits.cases:
                self.hits[rule].note(case)
        self.hashes.extend(other.hashes)
        self.hashed_rows.extend(other.hashed_rows)
        self.shown = sorted([*self.shown, *other.shown], key=lambda shown: shown.order)

    def add_counts(self, other: Tally) -> None:
        self.counts.update(other.counts)
        self.lengths.update(other.lengths)
        self.positions.update(other.positions)
        self.padding.update(other.padding)

    def duplicates(self) -> Hits:
        """Every row that repeats an earlier one."""
        hashes = np.frombuffer(self.hashes, np.int64)
        rows = np.frombuffer(self.hashed_rows, np.int64)
        order = np.lexsort((rows, hashes))
        in_order = hashes[order]
        repeats = order[1:][in_order[1:] == in_order[:-1]]
        hits = Hits(array("q", rows[repeats].tobytes()))
        for repeat in repeats[np.argsort(rows[repeats])[:_MOST_CASES]]:
            original = rows[order[np.searchsorted(in_order, hashes[repeat])]]
            hits.note(Case(int(rows[repeat]), "", f"the same as row {original}"))
        return hits
