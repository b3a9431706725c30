"""A comparison of training runs as tables of text, for the console and the page."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from seqtool.compare.train_runs import TrainRun
from seqtool.report.formats import MISSING, formatted, formatted_interval, label
from seqtool.report.train_results import TASK_SHOWN, best_since, held_out_figures
from seqtool.types import Figure

NOT_PAIRED = (
    "These are each run's own figures and intervals, not a paired test. For one, run eval-ppl or "
    "eval-tasks on the models, and compare those runs. A best figure was picked on the same data "
    "that it is measured on, so it is optimistic."
)


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    warning: str = ""


def settings_table(comparison: dict[str, Any], names: Sequence[str]) -> TextTable:
    """A row for each setting that differs and for how much was trained; a column for each run."""
    rows = [
        [label(key), *map(_setting, values)]
        for key, values in comparison["settings_that_differ"].items()
        if key != "train.steps"
    ]
    for title, key in (("steps", "steps"), ("target tokens", "tokens")):
        rows.append([title, *(f"{run[key]:,}" for run in comparison["runs"])])
    if any(kept := [run["kept"] for run in comparison["runs"]]):
        rows.append(["kept as best", *(_kept(own) if own else MISSING for own in kept)])
    return TextTable(["", *names], rows)


def _kept(best: dict[str, Any]) -> str:
    since = best_since(best)
    return f"step {best['step']:,}" + (f" (best{since})" if since else "")


def transposed(table: TextTable) -> TextTable:
    header, *rows = map(list, zip(table.header, *table.rows, strict=True))
    return TextTable(header, rows, table.warning)


def shown_as(measure: dict[str, Any], runs: Sequence[TrainRun]) -> Figure:
    """A figure's label and format, guessed from its key, as compare does not load objectives."""
    having = [run for run, own in zip(runs, measure["runs"], strict=True) if own]
    key, pairs = measure["figure"], all(measure["name"] in run.valid_pairs for run in having)
    known = held_out_figures({}, pairs) | TASK_SHOWN | {"kl": Figure("KL", "")}
    style = ".1%" if key.endswith(("accuracy", "share")) else "+.4f" * key.endswith("margin")
    return known.get(key) or Figure(label(key.replace("_", " ")), style)


def figure_tables(
    comparison: dict[str, Any], runs: Sequence[TrainRun], names: Sequence[str]
) -> Iterator[TextTable]:
    """A table for each held-out figure. Its first heading names the figure."""
    for measure in comparison["held_out"]:
        title, style = shown_as(measure, runs)
        rows = []
        for name, run, own in zip(names, runs, measure["runs"], strict=True):
            if own:
                before, final, best = own["before"], own["final"], own["best"]
                # A rerun may have gone on without this validation set.
                early = f" (step {final['step']:,})" * (final["step"] != run.steps)
                cells = [
                    formatted(before and before["value"], style),
                    formatted(final["value"], style) + early,
                    formatted_interval(final["ci"], style),
                    formatted(best and best["value"], style),
                    f"{best['step']:,}" if best else MISSING,
                ]
                rows.append([name, *cells])
        header = [f"{title} on {label(measure['name'])}", "before", "final", "95% interval"]
        warnings = [unlike_warning(measure["unlike"])]
        chosen = [n for n, r in zip(names, runs, strict=True) if measure["name"] in r.valid_pairs]
        if title == "loss" and chosen:
            warnings.append(f"In {', '.join(chosen)} it is the chosen side's loss.")
        yield TextTable([*header, "best", "at step"], rows, " ".join(filter(None, warnings)))


def unlike_warning(unlike: Sequence[str]) -> str:
    return f"Not like for like: these differ in {', '.join(unlike)}." if unlike else ""


def training_notes(runs: Sequence[TrainRun], names: Sequence[str]) -> Iterator[str]:
    if bare := [name for name, run in zip(names, runs, strict=True) if not run.validated]:
        yield f"Nothing was held out in {', '.join(bare)}. For held-out figures, set train.valid."
    if len(bare) < len(runs):
        yield NOT_PAIRED


def _setting(value: Any) -> str:
    if value is None:
        return MISSING
    return label(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
