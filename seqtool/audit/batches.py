"""Audit the batches of another trainer, of which only the tokens, labels and masks are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from seqtool.audit.rules import TRAINER_HINTS, RuleSet
from seqtool.audit.tally import Summary, Tally, summarise
from seqtool.audit.view import show_rows
from seqtool.config import CheckConfig
from seqtool.data.records.token_rules import TokenRules
from seqtool.data.records.trainer_batches import BatchRow, read_batch
from seqtool.data.tokenizer import TextTokenizer
from seqtool.errors import BadRecord, DataError
from seqtool.types import EncodedRecord, Example, Part, Row

_NAME = "dataloader"
# The trainer has the last word on these batches, so whatever spoils them is an error. Repeated
# rows are a matter of the data and of the sampler.
_RULES = CheckConfig(fatal=["missing-eos", "double-bos"], ignore=["duplicate"])


class TrainerAudit:
    """The audit counts each row of a batch as a record, from 0 and across all batches."""

    def __init__(self, tokenizer: Any, wanted_views: int) -> None:
        self.token_rules = TokenRules(tokenizer, TextTokenizer(tokenizer))
        self._pad: int | None = tokenizer.pad_token_id
        if self._pad is None:  # Trainers then pad with EOS.
            self._pad = tokenizer.eos_token_id
        self._wanted_views = wanted_views
        self._tally = Tally(_NAME)
        self._positions = 0
        self._padding = 0

    def add(self, batch: Any) -> None:
        """Audit the next batch. Raises DataError if it cannot be read."""
        tally = self._tally
        tally.counts["batches"] += 1
        name = f"Batch {tally.counts['batches']}"
        if not isinstance(batch, Mapping):
            raise DataError(f"{name} is a {type(batch).__name__}, not a dict with 'input_ids'.")
        try:
            rows = read_batch(batch, needs_targets=True)
        except BadRecord as error:
            raise DataError(f"{name} cannot be read: {error}") from None

        first_row = tally.counts["records"]
        has_mask = any(str(key).endswith("attention_mask") for key in batch)
        for row in rows:
            tally.note_record(self._record(row, name.lower(), has_mask))
            self._positions += len(row.tokens)
            self._padding += len(row.tokens) - sum(map(len, row.documents))
        if len(tally.shown) < self._wanted_views:
            tally.shown.append(show_rows(name, first_row, rows))

    def summary(self) -> Summary:
        """Return the findings and figures. Raises DataError if there was no batch."""
        if not self._positions:
            raise DataError("The data loader gave no batch, so nothing was checked.")
        summary = summarise(self._tally, RuleSet(_RULES, strict=True), self._wanted_views)
        summary.stats["padding_waste"] = {_NAME: self._padding / self._positions}
        for finding in summary.findings:
            finding["hint"] = TRAINER_HINTS.get(finding["rule"], finding["hint"])
        return summary

    def _record(self, row: BatchRow, batch_name: str, has_mask: bool) -> EncodedRecord:
        flags = dict(row.faults)
        for sequence in row.sequences():
            faults = self.token_rules.faults(sequence.tokens, sequence.targets)
            faults |= self.token_rules.unmarked_padding(sequence.tokens, sequence.targets)
            for rule, detail in faults.items():
                flags.setdefault(rule, detail)
        # This comes after the rules, since the first of these pads may be a masked EOS.
        if not has_mask and row.documents:
            self._strip_padding(row)
        examples = [Example(sequence.tokens, sequence.targets) for sequence in row.sequences()]
        place = f"{batch_name}, {row.side}" if row.side else batch_name
        number = self._tally.counts["records"]
        return EncodedRecord(Row(number, place, {}), "tokens", [Part(examples)], flags=flags)

    def _strip_padding(self, row: BatchRow) -> None:
        """Take the pad tokens off the end of a row whose batch does not mark its padding."""
        positions = row.documents[-1]
        kept = np.flatnonzero((row.tokens[positions] != self._pad) | row.targets[positions])
        if len(kept):
            row.documents[-1] = positions[: kept[-1] + 1]
