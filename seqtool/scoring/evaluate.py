"""Evaluation as a plain function, which eval-ppl, validation and `Scorer.perplexity` all call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import IO

from seqtool.config import IntervalConfig
from seqtool.data.loader import Loader
from seqtool.metrics.evaluation import Evaluation
from seqtool.runtime.files import compact_line
from seqtool.scoring.lines import add_id, kept_columns
from seqtool.scoring.pipeline import Pipeline
from seqtool.types import ScoredRecord

# A kept column is renamed if it has the name of one of these keys of documents.jsonl.
_RESERVED_KEYS = (
    "dataset",
    "index",
    "error",
    "nll",
    "tokens",
    "bytes",
    "words",
    "targets_hash",
    "windows",
    "reference_nll",
    "kl_sum",
    "tokens_hash",
    "flags",
    "group",
)


def evaluate(
    pipeline: Pipeline,
    loaders: Sequence[Loader],
    interval: IntervalConfig,
    seed: int = 0,
    documents: IO[str] | None = None,
    keep: Sequence[str] = (),
) -> Evaluation:
    """Score the data sets and add them up. Every rank calls this, and rank 0 gets the totals.

    `documents` gets a line for each record, with the columns named in `keep`.
    """
    group_by = {loader.name: loader.data.group_by for loader in loaders}
    evaluation = Evaluation(group_by, interval, seed)

    def write(loader: Loader, block: list[ScoredRecord]) -> None:
        lines = evaluation.add_block(loader.name, block)
        if documents is None:
            return
        for line, scored in zip(lines, block, strict=True):
            row = scored.encoded.row
            if line.get("tokens"):
                line["tokens_hash"] = scored.encoded.tokens_hash()
            add_id(line, row, loader.data)
            if keep:
                line |= kept_columns(row, loader.data, keep, line, _RESERVED_KEYS)
        documents.write("".join(map(compact_line, lines)))

    for loader in loaders:
        pipeline.write(loader, partial(write, loader))
    return evaluation
