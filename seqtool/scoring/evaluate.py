"""Evaluation as a plain function, which eval-ppl, validation and `Scorer.perplexity` all call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import IO

from seqtool.config import IntervalConfig
from seqtool.data.columns import lookup
from seqtool.data.loader import Loader
from seqtool.metrics.evaluation import Evaluation
from seqtool.runtime.files import compact_line
from seqtool.scoring.lines import kept_columns, strict_json
from seqtool.scoring.pipeline import Pipeline
from seqtool.types import ScoredRecord

_OWN_KEYS = (
    *("dataset", "index", "error", "nll", "tokens", "bytes", "words", "targets_hash", "windows"),
    *("reference_nll", "kl_sum", "tokens_hash", "flags", "group"),
)


def evaluate(
    pipeline: Pipeline,
    loaders: Sequence[Loader],
    interval: IntervalConfig,
    seed: int = 0,
    documents: IO[str] | None = None,
    keep: Sequence[str] = (),
) -> Evaluation:
    """Every rank calls this, and rank 0 gets the totals.

    `documents` gets a line for each record, with the columns named in `keep`.
    """
    evaluation = Evaluation({each.name: each.data.group_by for each in loaders}, interval, seed)

    def write(loader: Loader, block: list[ScoredRecord]) -> None:
        lines, data = evaluation.add_block(loader.name, block), loader.data
        if documents is None:
            return
        for line, scored in zip(lines, block, strict=True):
            row = scored.encoded.row
            if line.get("tokens"):
                line["tokens_hash"] = scored.encoded.tokens_hash()
            if (identifier := lookup(row.fields, data.columns.id or "id")) is not None:
                line["id"] = strict_json(identifier)
            if keep:
                line |= kept_columns(row, data, keep, line, _OWN_KEYS.__contains__)
        documents.write("".join(map(compact_line, lines)))

    for loader in loaders:
        pipeline.write(loader, partial(write, loader))
    return evaluation
