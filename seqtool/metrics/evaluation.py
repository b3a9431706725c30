"""An evaluation's results: each data set with its breakdowns, and the averages over them."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.config import IntervalConfig
from seqtool.data.columns import lookup
from seqtool.metrics.documents import Document, measure
from seqtool.metrics.extremes import Extremes
from seqtool.metrics.intervals import perplexity, perplexity_interval
from seqtool.metrics.perplexity import LossTotals, PerplexityTotals
from seqtool.runs.record_lines import OTHER_GROUPS
from seqtool.types import Bools, Row, ScoredRecord, Timing

MAX_GROUPS = 1000
NO_GROUP = "(none)"


class Evaluation:
    """An evaluation holds totals over the records of one or more named data sets."""

    def __init__(
        self, group_by: dict[str, str | None], interval: IntervalConfig, seed: int
    ) -> None:
        """`group_by` maps the name of each data set to its column, if it has one."""
        self._sets = {name: _DataSet(column, interval, seed) for name, column in group_by.items()}
        self._pooled = PerplexityTotals(interval, seed) if len(group_by) > 1 else None
        self.extremes = Extremes()

    def add_block(self, name: str, block: Sequence[ScoredRecord]) -> list[dict[str, Any]]:
        """Return the records' lines of documents.jsonl. No figure depends on where blocks end."""
        documents = measure(block)
        data_set = self._sets[name]
        data_set.totals.add_documents(documents)
        if self._pooled:
            self._pooled.add_documents(documents)
        with_targets = [document for document in documents if document.tokens]
        data_set.positions.add(with_targets)
        self.extremes.add(name, with_targets)
        lines = [{"dataset": name, **document.line()} for document in documents]
        if data_set.column is not None:
            for line, document in zip(lines, documents, strict=True):
                if document.tokens:
                    line["group"] = group_of(document.encoded.row, data_set.column)
                    data_set.groups[capped(line["group"], data_set.groups)].add([document])
        return lines

    def result(self) -> dict[str, Any]:
        """Return the keys "overall", "macro" and "datasets" of results.json."""
        totals = {name: data_set.totals.result() for name, data_set in self._sets.items()}
        return {
            "overall": self._pooled.result() if self._pooled else next(iter(totals.values())),
            "macro": _macro_average(list(totals.values())),
            "datasets": {
                name: totals[name] | data_set.breakdowns() for name, data_set in self._sets.items()
            },
        }


class _DataSet:
    def __init__(self, column: str | None, interval: IntervalConfig, seed: int) -> None:
        self.column = column
        self.totals = PerplexityTotals(interval, seed)
        self.groups: defaultdict[str, LossTotals] = defaultdict(LossTotals)
        self.positions = _Positions()

    def breakdowns(self) -> dict[str, Any]:
        # Among several data sets, one may lack the column altogether.
        groups = {} if list(self.groups) == [NO_GROUP] else self.groups
        return {
            "group_by": self.column,
            "groups": {name: totals.result() for name, totals in sorted(groups.items())},
            "positions": self.positions.result(),
        }


class _Positions:
    """Positions breaks the loss down by how many tokens of context a target had."""

    def __init__(self) -> None:
        self._nll = np.zeros(0)
        self._counts = np.zeros(0, np.int64)

    def add(self, documents: Sequence[Document]) -> None:
        """Short documents go together. A long one's windows are never all held at once."""
        masks: list[Bools] = []
        losses: list[NDArray[np.float64]] = []
        for document in documents:
            parts = document.encoded.parts
            if len(parts) == 1 and len(parts[0].examples) == 1:
                masks.append(parts[0].examples[0].targets)
                losses.append(document.losses)
                continue
            # Those before it go first, so that floats are added in the documents' order.
            self._add_together(masks, losses)
            masks, losses = [], []
            self._add_by_window(document)
        self._add_together(masks, losses)

    def _add_by_window(self, document: Document) -> None:
        start = 0
        for example in document.examples():
            targets = example.targets
            self._grow_to(len(targets))
            (positions,) = targets.nonzero()
            self._nll[positions] += document.losses[start : start + len(positions)]
            self._counts[positions] += 1
            start += len(positions)

    def _add_together(self, masks: list[Bools], losses: list[NDArray[np.float64]]) -> None:
        """Add examples, each as its mask of targets and their losses, in a few numpy calls."""
        if not masks:
            return
        lengths = np.array(list(map(len, masks)))
        self._grow_to(int(lengths.max()))
        # For each target, this is where its example starts in the joined masks.
        starts = (lengths.cumsum() - lengths).repeat(list(map(len, losses)))
        positions = np.concatenate(masks).nonzero()[0] - starts
        np.add.at(self._nll, positions, np.concatenate(losses))  # This adds in order, one by one.
        self._counts += np.bincount(positions, minlength=len(self._counts))

    def _grow_to(self, length: int) -> None:
        missing = length - len(self._nll)
        if missing > 0:
            self._nll = np.pad(self._nll, (0, missing))
            self._counts = np.pad(self._counts, (0, missing))

    def result(self) -> list[dict[str, Any]]:
        """Return the loss over ranges that double: 1, 2, 3 to 4, 5 to 8 and so on."""
        ranges = []
        first, last = 1, 1
        while first < len(self._nll):
            tokens = int(self._counts[first : last + 1].sum())
            if tokens:
                loss = float(self._nll[first : last + 1].sum()) / tokens
                end = min(last, len(self._nll) - 1)
                ranges.append({"first": first, "last": end, "loss": loss, "tokens": tokens})
            first, last = last + 1, last * 2
        return ranges


def group_of(row: Row, column: str) -> str:
    """Return the row's value in `column` as text. `meta.source` reaches into a nested object."""
    value = lookup(row.fields, column)
    if value is None:
        return NO_GROUP
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def capped(group: str, groups: dict[str, Any]) -> str:
    """Return the name to count `group` under, so that unique values cannot fill memory."""
    return group if group in groups or len(groups) < MAX_GROUPS else OTHER_GROUPS


def speed(timing: Timing) -> dict[str, float | None]:
    """Return open_lm's timing keys, as ratios of totals. Each is None if nothing was scored."""

    def per(amount: float, count: float) -> float | None:
        return amount / count if count and timing.batches else None

    seconds = timing.total_seconds
    return {
        "data_time": per(timing.data_seconds, timing.batches),
        "batch_time": per(seconds, timing.batches),
        "tokens_per_second": per(timing.tokens, seconds),
        "tokens_per_second_per_gpu": per(timing.tokens, seconds * timing.ranks),
        "samples_per_second": per(timing.sequences, seconds),
        "samples_per_second_per_gpu": per(timing.sequences, seconds * timing.ranks),
    }


def _macro_average(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Every data set weighs the same. Their errors are independent, so margins add in squares."""
    macro: dict[str, Any] = {}
    for key in ("loss", "bits_per_byte"):
        values = [result[key] for result in results]
        macro[key] = None if None in values else fmean(values)
        macro[f"{key}_ci"] = None
        if all(result[f"{key}_ci"] for result in results):
            margins = [result[f"{key}_ci"][1] - result[key] for result in results]
            margin = math.hypot(*margins) / len(results)
            macro[f"{key}_ci"] = [max(macro[key] - margin, 0.0), macro[key] + margin]
    return macro | {
        "perplexity": perplexity(macro["loss"]),
        "perplexity_ci": perplexity_interval(macro["loss_ci"]),
    }
