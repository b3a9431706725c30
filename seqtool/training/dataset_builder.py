"""Put records into a training set under collate-check's rules, before any weights are loaded."""

from __future__ import annotations

from collections.abc import Sequence

from seqtool.audit.rules import RuleSet
from seqtool.audit.tally import Summary, Tally, summarise
from seqtool.audit.view import Member
from seqtool.data.loader import Loader
from seqtool.errors import DataError
from seqtool.runtime.world import World
from seqtool.training.columns import add_columns, learnt_parts
from seqtool.training.examples import TrainingSet
from seqtool.training.objectives import BuiltIn
from seqtool.types import EncodedRecord, Example, Progress

_SHOWN_ERRORS = 5
_NOTHING_TO_LEARN = {"no-targets", "undesirable", "masked-rollout"}


class DatasetBuilder:
    """A builder adds one data set. Every rank sees every record, so all get the same result."""

    def __init__(self, training: TrainingSet, rules: RuleSet, tally: Tally) -> None:
        self._training = training
        self._rules = rules
        self._tally = tally
        # The records' hashes are kept in a set only if a duplicate must be left out.
        self._seen: set[int] | None = set() if rules.severity("duplicate") == "error" else None
        self.skipped: list[int] = []  # the rows that are left out
        self.errors: list[str] = []  # the messages for the latest block's bad records
        self.stop: str | None = None  # the first fault that leaving rows out would not mend

    def add(self, block: Sequence[EncodedRecord]) -> list[Member]:
        """Add a block's usable records. Returns the examples with targets that were left out."""
        objective, tally = self._training.objective, self._tally
        self.errors = []
        unused: list[Member] = []
        for record in block:
            add_columns(objective, self._training.objective_name, record, tally.name)
            members = tally.note_record(record)
            if members:
                self._flag_if_duplicate(record)
            broken = self._rules.errors(record)
            self.errors += broken
            if not self.stop:
                self.stop = next(iter(self._rules.stops(record)), None)
            if broken or record.error is not None or record.flags.keys() & _NOTHING_TO_LEARN:
                self.skipped.append(record.row.index)
                unused += members
                continue
            self._training.add(tally.name, record)
            unused += self._not_learnt(record, members)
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
        learnt = set(learnt_parts(self._training.objective, record))
        left_out: set[Example] = set()
        for part in record.parts:
            if part not in learnt:
                left_out.update(part.examples)
        if not left_out:
            return []
        return [member for member in members if member.example in left_out]

    def fill(self, loader: Loader, world: World, progress: Progress) -> Summary:
        """Add all that `loader` has. A broken error rule stops it, unless rows may be skipped."""
        size_before = len(self._training)
        first_error = ""
        for block in loader.blocks(world, world.size):
            self.add(block)
            if self.stop is not None:
                if not isinstance(self._training.objective, BuiltIn):
                    self.stop += " If your objective reads a column, list it in its `reads`."
                raise DataError(self.stop)
            _refuse(self.errors, loader, len(self._training) > size_before)
            if self.errors and not first_error:
                first_error = self.errors[0]
            progress.advance({"records": len(block)})
        if len(self._training) == size_before:
            raise DataError(
                f"{loader.data.source} has no record to train on. {first_error}".strip()
            )
        return summarise(self._tally, self._rules, 0)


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
