"""Hold training's records to collate-check's rules, before any weights are loaded."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.audit.rules import OF_BATCHES, RuleSet
from seqtool.audit.tally import Summary, Tally, summarise
from seqtool.audit.view import Member
from seqtool.config import ObjectiveConfig
from seqtool.data.loader import Loader
from seqtool.data.tokenize.joined_text import Piece
from seqtool.errors import DataError
from seqtool.runtime.array_file import GrowingArray, mapped, slices
from seqtool.runtime.world import World
from seqtool.training.columns import add_columns, learnt_parts
from seqtool.training.index import IndexBuilder
from seqtool.training.objective_config import objective_name
from seqtool.training.objectives import BuiltIn, Objective
from seqtool.types import EncodedRecord, Example

_SHOWN_ERRORS = 5
_LISTED_ROWS = 1000  # of a finding. A rule may hold for every row of a corpus.
_NOTHING_TO_LEARN = {"no-targets", "undesirable", "masked-rollout"}


@dataclass
class Faults:
    """Faults are what train leaves out of some records, or refuses them for."""

    skipped: list[int] = field(default_factory=list)  # the rows that are left out
    errors: list[str] = field(default_factory=list)  # the messages for the first bad block
    stop: str | None = None  # the first fault that leaving rows out would not mend
    skips_a_piece: bool = False  # of a joined text

    def add(self, later: Faults) -> None:
        self.skipped += later.skipped
        self.errors = self.errors or later.errors
        self.stop = self.stop or later.stop


@dataclass(frozen=True)
class SetAudit:
    """A set's audit is stored with its index, so that a later run can report it, or refuse."""

    findings: list[dict[str, Any]]
    weights: dict[str, Any] | None  # as in check.json
    items: int
    skipped: list[int]
    errors: list[str]
    stop: str | None


class DatasetBuilder:
    """A builder gives records their columns, counts their faults, and indexes the usable ones."""

    def __init__(
        self, objective: Objective, config: ObjectiveConfig, rules: RuleSet, tally: Tally
    ) -> None:
        self._objective = objective
        self._objective_name = objective_name(config)
        self._rules = rules
        self._tally = tally
        # The records' hashes are kept in a set only if a duplicate must be left out.
        self._seen: set[int] | None = set() if rules.severity("duplicate") == "error" else None

    def add(
        self, block: Sequence[EncodedRecord], index: IndexBuilder, faults: Faults
    ) -> list[Member]:
        """Add a block's usable records. Returns the examples with targets that were left out."""
        tally = self._tally
        errors: list[str] = []
        unused: list[Member] = []
        for record in block:
            add_columns(self._objective, self._objective_name, record, tally.name)
            members = tally.note_record(record)
            is_piece = isinstance(record.row, Piece)
            if is_piece:  # The first piece is all that `check.rows` shows of a joined text.
                tally.requested = [row for row in tally.requested if row != record.row.index]
            elif members:
                self._flag_if_duplicate(record)
            broken = self._rules.errors(record)
            errors += broken
            if not faults.stop:
                faults.stop = next(iter(self._rules.stops(record)), None)
            if broken or record.error is not None or record.flags.keys() & _NOTHING_TO_LEARN:
                faults.skipped.append(record.row.index)
                faults.skips_a_piece |= is_piece
                index.pass_over(record)
                if not is_piece:  # A piece is longer than any batch.
                    unused += members
                continue
            index.add(record)
            unused += self._not_learnt(record, members)
        faults.errors = faults.errors or errors
        return unused

    def _flag_if_duplicate(self, record: EncodedRecord) -> None:
        """`record` must be the one that the tally has just hashed."""
        if self._seen is None:
            return
        record_hash = self._tally.hashes[-1]
        if record_hash in self._seen:
            record.flags["duplicate"] = "it is the same as an earlier row"
        self._seen.add(record_hash)

    def _not_learnt(self, record: EncodedRecord, members: list[Member]) -> list[Member]:
        """Return the members in parts that the objective ignores, such as a rejected side."""
        learnt = set(learnt_parts(self._objective, record))
        left_out: set[Example] = set()
        for part in record.parts:
            if part not in learnt:
                left_out.update(part.examples)
        if not left_out:
            return []
        return [member for member in members if member.example in left_out]


class SetTally:
    """This adds up one data set's tally, in memory that does not grow with its good records.

    Their hashes wait in files in `folder`. Unless it `lists_all_rows`, so many of a rule's rows are
    kept as a finding lists, and the others are only counted.
    """

    def __init__(self, tally: Tally, folder: Path, lists_all_rows: bool) -> None:
        self._tally = tally
        self._folder = folder
        self._lists_all_rows = lists_all_rows
        self._unlisted: Counter[str] = Counter()
        self._files: list[GrowingArray] = []  # the hashes, their rows, and the hashes to sort

    def take(self, portion: Tally | None, has_pieces: bool) -> None:
        """Take a portion's tally, or with None, what the set's own tally has counted of it."""
        tally = self._tally
        if portion is not None:
            tally.add(portion)
        if not has_pieces:  # Two pieces of one text are no duplicates.
            self._store_hashes()
        tally.hashes = array("q")
        tally.hashed_rows = array("q")
        for rule, hits in tally.hits.items():
            if len(hits.rows) > _LISTED_ROWS and not self._lists_all_rows:
                rows = np.unique(hits.rows)
                self._unlisted[rule] += len(rows[_LISTED_ROWS:])
                hits.rows = array("q", rows[:_LISTED_ROWS].tobytes())

    def _store_hashes(self) -> None:
        if not self._files:
            for name in ("hashes", "hashed-rows", "sorted-hashes"):
                self._files.append(GrowingArray(self._folder / f"{name}.npy", np.dtype(np.int64)))
        tally = self._tally
        for file, values in zip(
            self._files, (tally.hashes, tally.hashed_rows, tally.hashes), strict=True
        ):
            file.append(np.array(values))

    def count_pieces_as_one(self) -> None:
        """Make a joined text one record. Its windows are then noted in its pieces' place."""
        tally = self._tally
        bad_rows: set[int] = set()
        for rule in ("bad-record", "id-out-of-range"):
            if rule in tally.hits:
                bad_rows.update(tally.hits[rule].rows)
        has_text = tally.counts["records"] > tally.counts["bad_records"]
        bad_records = len(bad_rows) + self._unlisted["bad-record"]
        tally.counts["bad_records"] = bad_records
        tally.counts["records"] = bad_records + has_text
        tally.counts["target_tokens"] = 0
        tally.lengths.clear()

    def note_windows(self, lengths: NDArray[Any], num_targets: int) -> None:
        self._tally.lengths.update(lengths.tolist())
        self._tally.counts["target_tokens"] += num_targets

    def finish(self, rules: RuleSet) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
        """Return the findings on the records, and the range of their weights."""
        self._restore_repeated_hashes()
        summary = summarise(self._tally, rules, 0)
        findings = []
        for finding in summary.findings:
            rule = finding["rule"]
            if rule not in OF_BATCHES:  # Only collate-check looks for those.
                count = finding["count"] + self._unlisted[rule]
                findings.append(finding | {"count": count, "rows": finding["rows"][:_LISTED_ROWS]})
        return findings, summary.stats["weights"]

    def _restore_repeated_hashes(self) -> None:
        """Give the tally the hashes that several records have, which is all that it needs."""
        if not self._files:
            return
        for file in self._files:
            file.finish()
        hashes, rows, ordered = (mapped(file.path, writable=True) for file in self._files)
        ordered.sort()
        repeats = [ordered[:0]]
        for part in slices(len(ordered) - 1):
            is_repeated = ordered[:-1][part] == ordered[1:][part]
            repeats.append(np.unique(ordered[part][is_repeated]))
        repeated = np.concatenate(repeats)  # It is sorted.
        if len(repeated):
            for part in slices(len(hashes)):
                nearest = repeated.take(np.searchsorted(repeated, hashes[part]), mode="clip")
                is_repeated = nearest == hashes[part]
                self._tally.hashes.frombytes(hashes[part][is_repeated].tobytes())
                self._tally.hashed_rows.frombytes(rows[part][is_repeated].tobytes())
        del hashes, rows, ordered  # Over NFS, a file that is deleted while mapped leaves another.
        for file in self._files:
            file.path.unlink()


def refuse_faults(
    faults: Faults | SetAudit, loader: Loader, objective: Objective, some_are_good: bool
) -> None:
    """Raise for a fault that stops training, or for bad records unless they are to be skipped."""
    if faults.stop is not None:
        advice = ""
        if not isinstance(objective, BuiltIn):
            advice = " If your objective reads a column, list it in its `reads`."
        raise DataError(faults.stop + advice)
    _refuse(faults.errors, loader, some_are_good)


def refuse_empty(audit: SetAudit, loader: Loader) -> None:
    if not audit.items:
        first_error = audit.errors[0] if audit.errors else ""
        raise DataError(f"{loader.data.source} has no record to train on. {first_error}".strip())


def check_validation(loader: Loader, world: World, rules: RuleSet, tally: Tally) -> Summary:
    """Read a validation set now, so that a bad record cannot stop the run hours later."""
    has_targets = False
    for block in loader.blocks(world, world.size):
        errors = []
        for record in block:
            if tally.note_record(record):
                has_targets = True
            if record.error is not None:
                errors.append(f"{record.row.place}: {record.error}")
        _refuse(errors, loader, has_targets)
    if not has_targets:
        raise DataError(f"train.valid: {loader.data.source} has no token to score.")
    return summarise(tally, rules.for_validation(), 0)


def _refuse(errors: list[str], loader: Loader, some_are_good: bool) -> None:
    """Raise for the first few `errors`, unless bad records are to be skipped."""
    if not errors or loader.data.on_error == "skip":
        return
    lines = errors[:_SHOWN_ERRORS]
    if len(errors) > len(lines):
        lines.append(f"There are at least {len(errors) - len(lines):,} more.")
    skip = ", and data.on_error=skip leaves them out" if some_are_good else ""
    lines.append(f"`seqtool collate-check` lists such records{skip}.")
    raise DataError("\n".join(lines))
