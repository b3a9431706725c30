"""score-logprobs' page. Every list in it has a limit, so its size has one."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from seqtool.report import formats as figures
from seqtool.report.console.score_table import group_rows, summary_rows
from seqtool.report.pages import write_page
from seqtool.report.pages.reference_section import reference_section
from seqtool.scoring.passages import Passages, Piece

_MOST_SETS = 12


def write_report(
    path: Path, result: dict[str, Any], passages: Passages, setup: dict[str, str]
) -> None:
    """`setup` says what ran, for people: it has "model" and "data", and anything else."""
    datasets = dict(list(result["datasets"].items())[:_MOST_SETS])
    reference = None
    if overall := result["summary"].get("reference"):
        reference = reference_section(
            overall, {name: own["reference"] for name, own in datasets.items()}
        )
    write_page(
        path,
        "scores.html",
        show=figures,
        setup=setup,
        names=list(datasets),
        more_sets=len(result["datasets"]) - len(datasets),
        overall=result["summary"],
        rows=list(summary_rows(datasets)),
        groups=[group_rows(name, own) for name, own in datasets.items() if "groups" in own],
        sections=passages.sections(),
        reference=reference,
        hint=_hint,
    )


def _hint(piece: Piece) -> str:
    """What pointing at a token shows."""
    assert piece.logprob is not None
    lines = [f"{-piece.logprob:.2f} nats, {figures.probability(math.exp(piece.logprob))}"]
    lines += (f"{figures.quoted(t)} {figures.probability(math.exp(p))}" for t, p in piece.top)
    return "\n".join(lines)
