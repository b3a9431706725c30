"""eval-ppl's report.html. Every list in it has a limit, so its size has one."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from markupsafe import Markup

from seqtool.data.tokenize.spelling import Speller
from seqtool.metrics.extremes import Excerpt, Extremes
from seqtool.report import formats as figures
from seqtool.report.console.eval_table import notes, result_rows
from seqtool.report.pages import write_page
from seqtool.report.pages.plots import interval_plot, line_plot
from seqtool.report.pages.reference_section import reference_section

MAX_ROWS = 200
PLOTTED_GROUPS = 24


@dataclass(slots=True)
class Piece:
    """The fewest tokens that make whole characters."""

    text: str
    loss: float | None  # summed; None for context


def write_report(
    path: Path, results: dict[str, Any], extremes: Extremes, tokenizer: Any, setup: dict[str, str]
) -> None:
    """`setup` says what ran, for people: it has "model" and "data", and anything else."""
    rows = list(result_rows(results))
    passages = {
        title: [(excerpt, pieces(excerpt, tokenizer)) for excerpt in excerpts]
        for title, excerpts in (("Hardest", extremes.hardest()), ("Easiest", extremes.easiest()))
        if excerpts
    }
    reference = None
    if overall := results["overall"].get("reference"):
        sets = results["datasets"].items()
        lines = {name: own["reference"] for name, own in sets if "reference" in own}
        reference = reference_section(overall, lines, rows[:MAX_ROWS])
    write_page(
        path,
        "eval.html",
        show=figures,
        setup=setup,
        overall=results["overall"],
        several=len(results["datasets"]) > 1,
        rows=rows[:MAX_ROWS],
        more_rows=len(rows) - MAX_ROWS,
        notes=list(islice(notes(results), MAX_ROWS)),
        reference=reference,
        group_plot=_group_plot(results["datasets"]),
        position_plot=_position_plot(results["datasets"]),
        passages=passages,
    )


def pieces(excerpt: Excerpt, tokenizer: Any) -> list[Piece]:
    """The excerpt's text, cut between its tokens."""
    ids = excerpt.ids
    if tokenizer is None:
        return [Piece(f"{id_} ", loss) for id_, loss in zip(ids, excerpt.losses, strict=True)]
    found = []
    for span, text in Speller(tokenizer).pieces(ids):
        losses = [loss for loss in excerpt.losses[span] if loss is not None]
        found.append(Piece(text, sum(losses) if losses else None))
    return found


def _group_plot(datasets: dict[str, Any]) -> Markup:
    several = len(datasets) > 1
    rows = []
    for name, result in datasets.items():
        prefix = f"{name}: " if several else ""
        rows += [(prefix + group, own) for group, own in result["groups"].items()]
        if several and not result["groups"]:
            rows.append((name, result))
    largest = sorted(rows, key=lambda row: -row[1]["tokens"])[:PLOTTED_GROUPS]
    largest.sort(key=lambda row: row[1]["loss"])
    title = "loss, with its 95% interval"
    if len(rows) > len(largest):
        title += f" (the {len(largest)} largest)"
    return interval_plot([(name, own["loss"], own["loss_ci"]) for name, own in largest], title)


def _position_plot(datasets: dict[str, Any]) -> Markup:
    series = {
        name: [(span["last"], span["loss"]) for span in result["positions"]]
        for name, result in datasets.items()
    }
    return line_plot(series, "tokens of context, up to", "loss", log_x=True, titled=True)
