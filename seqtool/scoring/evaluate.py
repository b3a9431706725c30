"""Evaluation as a plain function, which eval-ppl, validation and `Scorer.perplexity` all call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO

from seqtool.config import IntervalConfig
from seqtool.data.columns import lookup
from seqtool.data.loader import Loader
from seqtool.metrics.evaluation import Evaluation
from seqtool.runtime.files import json_line
from seqtool.scoring.lines import strict_json
from seqtool.scoring.pipeline import Pipeline


def evaluate(
    pipeline: Pipeline,
    loaders: Sequence[Loader],
    interval: IntervalConfig,
    seed: int = 0,
    documents: IO[str] | None = None,
) -> Evaluation:
    """Every rank calls this, and rank 0 gets the totals. `documents` gets a line a record."""
    evaluation = Evaluation({each.name: each.data.group_by for each in loaders}, interval, seed)
    for loader in loaders:
        for scored in pipeline.score(loader, needs_targets=True):
            line = evaluation.add(loader.name, scored)
            if documents is not None:
                identifier = lookup(scored.encoded.row.fields, loader.data.columns.id or "id")
                known = {} if identifier is None else {"id": strict_json(identifier)}
                documents.write(json_line(line | known))
    return evaluation
