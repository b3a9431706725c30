"""Tally what an audit has seen, and summarise it for check.json. The ranks' tallies add up.

Memory grows by 8 bytes for each finding, and by 16 for each row whose hash is kept to find
duplicates. That hash has 64 bits, and ignores weights. The padding is that of batches sorted by
length, so a plain DataLoader wastes more.
"""

from __future__ import annotations

import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from seqtool.audit.rules import RULES, Fault, RuleSet, record_faults
from seqtool.audit.view import Member, View, members_of, show_record
from seqtool.config import Columns
from seqtool.data.records.unread import column_use
from seqtool.data.records.weight_column import weight_column
from seqtool.data.weights import weights_of
from seqtool.types import EncodedRecord, Example, Row

_MOST_CASES = 5
_MOST_COLUMNS = 1000  # In some files every row has keys of its own.
_MOST_BARS = 8
_SKIP = " The other commands skip them with data.on_error=skip."
OVERALL = ""  # the name of the tally over all data sets


class Case(NamedTuple):
    row: int
    place: str
    detail: str


@dataclass(slots=True)
class Hits:
    """Hits are the rows that broke one rule, and the first few of them in detail."""

    rows: array[int] = field(default_factory=lambda: array("q"))
    cases: list[Case] = field(default_factory=list)
    details: dict[int, str] = field(default_factory=dict)  # by row, for a rule in Tally.detailed

    def note(self, case: Case) -> None:
        """Keep the case if it is among the earliest, and its row has none yet."""
        if len(self.cases) == _MOST_CASES and case.row > self.cases[-1].row:
            return
        if all(case.row != known.row for known in self.cases):
            self.cases = sorted([*self.cases, case])[:_MOST_CASES]


@dataclass(slots=True)
class Tally:
    """A tally holds the findings, counts and views of one data set."""

    name: str
    requested: Sequence[int] = ()  # the rows to show in full
    detailed: Sequence[str] = ()  # the rules for which every row's detail is kept
    columns: Columns | None = None  # given to note which columns are read
    also_read: Sequence[str] = ()  # the columns that the objective reads itself
    read: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)
    hits: defaultdict[str, Hits] = field(default_factory=lambda: defaultdict(Hits))
    counts: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # sequences of each length
    positions: Counter[str] = field(default_factory=Counter)  # by collator, padding included
    padding: Counter[str] = field(default_factory=Counter)  # by collator
    weights: tuple[float, ...] = ()  # the least and greatest in the records that have any but 1
    hashes: array[int] = field(default_factory=lambda: array("q"))
    hashed_rows: array[int] = field(default_factory=lambda: array("q"))
    shown: list[View] = field(default_factory=list)
    aside: list[View] = field(default_factory=list)  # of examples that are in no batch

    def note_record(self, record: EncodedRecord, more: bytes = b"") -> list[Member]:
        """Count a record and its faults, and return those of its examples that have targets.

        `more` is whatever else tells the record from a duplicate, besides its examples.
        """
        counts = self.counts
        counts["records"] += 1
        for rule, detail in record_faults(record).items():
            self.flag(rule, record.row, detail)
        if self.columns is not None and len(self.unread) < _MOST_COLUMNS:
            self._note_columns(record, self.columns)
        if record.row.index in self.requested:
            self.shown.append(show_record(record))
        if record.error is not None:
            counts["bad_records"] += 1
            return []
        counts["pairs"] += int(record.shape == "pair")
        members = []
        for member in members_of(record, self.name):
            num_targets = member.example.num_targets
            if num_targets:
                members.append(member)
                self.lengths[len(member.example.tokens)] += 1
                counts["target_tokens"] += num_targets
                counts["image_sequences"] += bool(member.example.images)
        if members:
            self._note_hash(record.row, record.examples(), more)
        if any(part.weights is not None for part in record.parts):
            counts["weighted_records"] += 1
            weights = np.concatenate([weights_of(part) for part in record.parts])
            # `str` gives the shortest decimals for a float32 value, so that 0.1 reads as 0.1.
            self.note_weights([float(str(weights.min())), float(str(weights.max()))])
        return members

    def _note_columns(self, record: EncodedRecord, columns: Columns) -> None:
        fields = record.row.fields
        with_weight = (*self.also_read, weight_column(columns))
        also_read = self.also_read if record.weight is None else with_weight
        read, unread = column_use(fields, columns, also_read)
        if record.error is not None:  # An error leaves open whether the weight would be read.
            _, unread = column_use(fields, columns, with_weight)
        self.read.update(read)
        self.unread.update(unread)

    def note_weights(self, weights: Sequence[float]) -> None:
        if weights:
            known = [*self.weights, *weights]
            self.weights = min(known), max(known)

    def flag(self, rule: str, row: Row, detail: str) -> None:
        hits = self.hits[rule]
        hits.rows.append(row.index)
        hits.note(Case(row.index, row.place, detail))
        if rule in self.detailed:
            hits.details[row.index] = sys.intern(detail)

    def blame(self, fault: Fault, members: Sequence[Member]) -> None:
        """Flag the rows of this data set that a batch's fault concerns."""
        blamed = members if fault.member is None else [members[fault.member]]
        for member in blamed:
            if member.dataset == self.name:
                self.flag(fault.rule, member.record.row, fault.detail)

    def _note_hash(self, row: Row, examples: Iterable[Example], more: bytes) -> None:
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
        self.counts.update(other.counts)
        self.lengths.update(other.lengths)
        self.positions.update(other.positions)
        self.padding.update(other.padding)
        for rule, hits in other.hits.items():
            self.hits[rule].rows.extend(hits.rows)
            self.hits[rule].details |= hits.details
            for case in hits.cases:
                self.hits[rule].note(case)
        self.note_weights(other.weights)
        self.read |= other.read
        self.unread |= other.unread
        self.hashes.extend(other.hashes)
        self.hashed_rows.extend(other.hashed_rows)
        self.shown = sorted([*self.shown, *other.shown], key=lambda shown: shown.order)
        self.aside = sorted([*self.aside, *other.aside], key=lambda shown: shown.order)

    def duplicates(self, detailed: bool = False) -> Hits:
        """Find every row that repeats an earlier one. Unless `detailed`, few get a detail."""
        hashes = np.frombuffer(self.hashes, np.int64)
        rows = np.frombuffer(self.hashed_rows, np.int64)
        # Sorted by hash and then by row, each original comes just before its repeats.
        order = np.lexsort((rows, hashes))
        sorted_hashes = hashes[order]
        repeats = order[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        hits = Hits(array("q", rows[repeats].tobytes()))

        described = repeats[np.argsort(rows[repeats])]
        if not detailed:
            described = described[:_MOST_CASES]
        for repeat in described:
            original = rows[order[np.searchsorted(sorted_hashes, hashes[repeat])]]
            case = Case(int(rows[repeat]), "", f"the same as row {original}")
            hits.note(case)
            hits.details[case.row] = case.detail
        return hits

    def details(self) -> dict[str, dict[int, str]]:
        """Return what is wrong with each row, for each of the `detailed` rules that is broken."""
        by_rule = {rule: hits.details for rule, hits in self.hits.items()}
        if "duplicate" in self.detailed:
            by_rule["duplicate"] = self.duplicates(detailed=True).details
        return {rule: by_rule[rule] for rule in self.detailed if by_rule.get(rule)}


def merge_tallies(by_rank: list[list[Tally]]) -> list[Tally]:
    """Add up the ranks' tallies, and then the data sets' in OVERALL.

    Each rank gives a tally for each data set, then OVERALL, which so far counts only batches.
    """
    merged = by_rank[0]
    *by_set, overall = merged
    for other in by_rank[1:]:
        for tally, share in zip(merged, other, strict=True):
            tally.add(share)
    for tally in by_set:
        # A batch may mix data sets, so OVERALL has counted the batches itself.
        overall.counts.update({key: n for key, n in tally.counts.items() if key != "batches"})
        overall.lengths.update(tally.lengths)
        overall.note_weights(tally.weights)
        overall.read |= tally.read
        overall.unread |= tally.unread
    return merged


@dataclass(slots=True)
class Summary:
    """A summary is the result of one data set's audit."""

    name: str
    findings: list[dict[str, Any]]
    stats: dict[str, Any]
    shown: list[View]

    def count(self, severity: str) -> int:
        return sum(finding["severity"] == severity for finding in self.findings)


def summarise(tally: Tally, rules: RuleSet, batches: int) -> Summary:
    """Summarise a tally, with the views of its first `batches` batches and of requested rows."""
    findings = _findings(tally, rules)
    shown = [view for place, view in enumerate(tally.shown) if view.whole or place < batches]
    return Summary(tally.name, findings, statistics(tally), shown + tally.aside[:1])


def _findings(tally: Tally, rules: RuleSet) -> list[dict[str, Any]]:
    """Return a finding for each broken rule: errors first, and otherwise in the order of RULES."""

    def errors_first(rule: str) -> tuple[bool, int]:
        return rules.severity(rule) != "error", list(RULES).index(rule)

    hits = {**tally.hits, "duplicate": tally.duplicates()}
    some_are_good = tally.counts["records"] > tally.counts["bad_records"]
    findings: list[dict[str, Any]] = []
    for rule in sorted(hits, key=errors_first):
        rows = np.unique(np.frombuffer(hits[rule].rows, np.int64))
        severity = rules.severity(rule)
        if not len(rows) or severity is None:
            continue
        hint = RULES[rule].hint
        if rule == "bad-record" and some_are_good:
            hint += _SKIP
        findings.append(
            {
                "rule": rule,
                "severity": severity,
                "dataset": tally.name,
                "count": len(rows),
                "hint": hint,
                "examples": [case._asdict() for case in hits[rule].cases],
                "rows": rows.tolist(),
            }
        )
    return findings


def statistics(tally: Tally) -> dict[str, Any]:
    """Return a tally's figures as check.json has them."""
    counts = tally.counts
    tokens = sum(length * count for length, count in tally.lengths.items())
    stats = {
        "records": counts["records"],
        "bad_records": counts["bad_records"],
        "columns": {"read": sorted(tally.read), "unread": sorted(tally.unread)},
        "sequences": tally.lengths.total(),
        "unused_sequences": counts["unused_sequences"],
        "batches": counts["batches"],
        "tokens": tokens,
        "target_tokens": counts["target_tokens"],
        "unused_target_tokens": counts["unused_target_tokens"],
        "target_share": counts["target_tokens"] / tokens if tokens else None,
        "lengths": _lengths(tally.lengths) if tokens else None,
        "padding_waste": _padding_waste(tally),
        "prefix_sharing": None,
        "weights": None,
    }
    if tally.weights:
        least, greatest = tally.weights
        stats["weights"] = {"records": counts["weighted_records"], "min": least, "max": greatest}
    # A padded batch feeds every token, and a packed one feeds a shared prefix only once.
    fed = tally.positions["padded"] - tally.padding["padded"]
    packed = tally.positions["packed"] - tally.padding["packed"]
    if fed:
        stats["prefix_sharing"] = {"tokens": fed - packed, "share": (fed - packed) / fed}
    if counts["regions"]:
        stats["regions"] = counts["regions"]
        stats["regions_lost_under_min"] = counts["regions_lost_under_min"]
    return stats


def _padding_waste(tally: Tally) -> dict[str, float]:
    """Return the share of the positions that is padding, for each collator that fits the data."""
    waste: dict[str, float] = {}
    for layout, positions in tally.positions.items():
        if positions:
            for collator in _collators(layout, tally.counts):
                waste[collator] = tally.padding[layout] / positions
    return waste


def _collators(layout: str, counts: Counter[str]) -> list[str]:
    """Name the collators that fit the data and have this layout. All that pad share one plan."""
    if layout == "regions":
        return ["regions"]
    if counts["image_sequences"]:
        return ["auto" if layout == "packed" else "vlm"]
    if layout == "packed":
        return ["packed"]
    collators = ["training", "padded", "serving"]
    only_pairs = counts["pairs"] >= counts["records"] - counts["bad_records"]
    if only_pairs:
        collators.append("preference")
    return collators


def _lengths(counts: Counter[int]) -> dict[str, Any]:
    """Describe the sequences' lengths, given how many sequences have each."""
    lengths, frequencies = np.array(sorted(counts.items())).T
    shortest = int(lengths[0])
    longest = int(lengths[-1])
    ranks = frequencies.cumsum()
    median, p95 = lengths[np.searchsorted(ranks, ranks[-1] * np.array([0.5, 0.95]))].tolist()

    histogram: list[dict[str, int]] = []
    start = shortest
    for end in _bar_ends(shortest, longest):
        count = int(frequencies[(lengths >= start) & (lengths <= end)].sum())
        histogram.append({"from": start, "to": min(end, longest), "count": count})
        start = end + 1
    return {"min": shortest, "median": median, "p95": p95, "max": longest, "histogram": histogram}


def _bar_ends(shortest: int, longest: int) -> list[int]:
    """Return the greatest length in each bar of the histogram."""
    if longest > 8 * shortest:  # A long tail reads best in doublings.
        powers = range((longest - 1).bit_length() + 1)
        return [2**power for power in powers if 2**power > shortest]
    step = 2 ** ((longest - shortest) // _MOST_BARS).bit_length()
    first_end = (shortest + step - 1) // step * step
    return list(range(first_end, longest + step, step))
