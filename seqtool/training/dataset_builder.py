"""Read and tokenise the data under collate-check's rules, before any weights are loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from seqtool.audit.auditor import note_record
from seqtool.audit.rules import RuleSet
from seqtool.audit.summary import Summary, summarise
from seqtool.audit.tally import Tally
from seqtool.batching.plan import check_fit
from seqtool.config import Config, DataConfig
from seqtool.data.readers import read_rows
from seqtool.data.tokenize.encoder import Encoder
from seqtool.errors import DataError
from seqtool.runtime.world import World
from seqtool.scoring.pipeline import encode_block
from seqtool.training.examples import TrainingSet
from seqtool.types import EncodedRecord

_SHOWN_ERRORS = 5


@dataclass
class DatasetBuilder:
    """Every rank sees every record, so they all come to the same data, or the same error."""

    config: Config
    world: World

    def fill(
        self, training: TrainingSet, name: str, data: DataConfig, show: Callable[[int], None]
    ) -> tuple[Summary, list[int]]:
        """Add a data set to `training`. Returns what the rules found, and the rows left out."""
        rules, tally, size = RuleSet(self.config.check), Tally(), len(training)
        seen: set[int] | None = set() if rules.severity("duplicate") == "error" else None
        skipped: list[int] = []
        first_error = ""
        for block in self._blocks(training.encoders[name], data):
            errors = []
            for record in block:
                training.objective.prepare(record)
                if note_record(record, tally, ()) and seen is not None:
                    if tally.hashes[-1] in seen:
                        record.flags["duplicate"] = "it is the same as an earlier row"
                    seen.add(tally.hashes[-1])
                errors += (broken := rules.errors(record))
                if broken or record.error is not None or "no-targets" in record.flags:
                    skipped.append(record.row.index)
                else:
                    training.add(name, record)
            if errors and data.on_error != "skip":
                raise _refusal(errors)
            first_error = first_error or "".join(errors[:1])
            show(tally.counts["records"])
        if len(training) == size:
            raise DataError(f"{data.path} has no record to train on. {first_error}".strip())
        return summarise(name, tally, rules, 0), skipped

    def check_validation(self, encoder: Encoder, data: DataConfig) -> None:
        """Meet now what would stop the first validation, perhaps hours into the run."""
        has_targets = False
        for block in self._blocks(encoder, data):
            errors = [f"{r.row.place}: {r.error}" for r in block if r.error is not None]
            if errors and data.on_error != "skip":
                raise _refusal(errors)
            has_targets |= any(part.num_targets for record in block for part in record.parts)
        if not has_targets:
            raise DataError(f"train.valid: {data.path} has no token to score.")

    def _blocks(self, encoder: Encoder, data: DataConfig) -> Iterator[list[EncodedRecord]]:
        for rows in self.world.patiently(encoder.blocks(read_rows(data), self.world.size)):
            block = encode_block(encoder, rows, self.world)
            for record in block:
                check_fit(self.config.collator, record, self.config.parallel.sp_degree)
            yield block


def _refusal(errors: list[str]) -> DataError:
    lines = errors[:_SHOWN_ERRORS]
    if len(errors) > len(lines):
        lines.append(f"There are at least {len(errors) - len(lines):,} more.")
    lines.append(
        "`seqtool collate-check` lists such records, and data.on_error=skip leaves them out."
    )
    return DataError("\n".join(lines))
