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
from seqtool.types import EncodedRecord, Progress

_SHOWN_ERRORS = 5
_NOTHING_TO_LEARN = {"no-targets", "undesirable", "masked-rollout"}


class DatasetBuilder:
    """Adds one data set. Every rank sees every record, so all get the same items or error."""

    def __init__(self, training: TrainingSet, rules: RuleSet, tally: Tally) -> None:
        self._training, self._rules, self._tally = training, rules, tally
        self._seen: set[int] | None = set() if rules.severity("duplicate") == "error" else None
        self.skipped: list[int] = []  # the rows that are left out
        self.errors: list[str] = []  # the messages for the latest block's bad records
        self.stop: str | None = None  # the first fault that leaving rows out would not mend

    def add(self, block: Sequence[EncodedRecord]) -> list[Member]:
        """Add a block's usable records. Returns the examples with targets that were left out."""
        objective, tally = self._training.objective, self._tally
        self.errors, unused = [], []
        for record in block:
            add_columns(objective, self._training.objective_name, record, tally.name)
            members = tally.note_record(record)
            if members and self._seen is not None:
                if tally.hashes[-1] in self._seen:
                    record.flags["duplicate"] = "it is the same as an earlier row"
                self._seen.add(tally.hashes[-1])
            broken = self._rules.errors(record)
            self.errors += broken
            self.stop = self.stop or next(iter(self._rules.stops(record)), None)
            if broken or record.error is not None or record.flags.keys() & _NOTHING_TO_LEARN:
                self.skipped.append(record.row.index)
                unused += members
                continue
            self._training.add(tally.name, record)
            learnt = set(learnt_parts(objective, record))
            left = {e for part in record.parts if part not in learnt for e in part.examples}
            unused += [member for member in members if member.example in left] if left else []
        return unused

    def fill(self, loader: Loader, world: World, progress: Progress) -> Summary:
        """Add all that `loader` has. A broken error rule stops it, unless rows may be skipped."""
        size, first_error = len(self._training), ""
        for block in loader.blocks(world, world.size):
            self.add(block)
            if self.stop is not None:
                if not isinstance(self._training.objective, BuiltIn):
                    self.stop += " If your objective reads a column, list it in its `reads`."
                raise DataError(self.stop)
            _refuse(self.errors, loader, len(self._training) > size)
            first_error = first_error or "".join(self.errors[:1])
            progress.advance({"records": len(block)})
        if len(self._training) == size:
            raise DataError(
                f"{loader.data.source} has no record to train on. {first_error}".strip()
            )
        return summarise(self._tally, self._rules, 0)


def check_validation(loader: Loader, world: World, rules: RuleSet, tally: Tally) -> Summary:
    """Read a validation set now, so that a bad record cannot stop the run hours later."""
    has_targets = False
    for block in loader.blocks(world, world.size):
        for record in block:
            has_targets |= bool(tally.note_record(record))
        errors = [f"{r.row.place}: {r.error}" for r in block if r.error is not None]
        _refuse(errors, loader, has_targets)
    if not has_targets:
        raise DataError(f"train.valid: {loader.data.source} has no token to score.")
    return summarise(tally, rules.for_validation(), 0)


def _refuse(errors: list[str], loader: Loader, some_are_good: bool) -> None:
    if not errors or loader.data.on_error == "skip":
        return
    lines = errors[:_SHOWN_ERRORS]
    if len(errors) > len(lines):
        lines.append(f"There are at least {len(errors) - len(lines):,} more.")
    skip = ", and data.on_error=skip leaves them out" if some_are_good else ""
    lines.append(f"`seqtool collate-check` lists such records{skip}.")
    raise DataError("\n".join(lines))
