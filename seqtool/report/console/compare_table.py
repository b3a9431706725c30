"""`seqtool compare` for the console."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from seqtool.compare.item_comparison import figures_of
from seqtool.errors import counted
from seqtool.report.console.eval_table import SHOWN_GROUPS, plain_table, rows_by_set, small_groups
from seqtool.report.formats import figure, label
from seqtool.report.paired_tables import loss_cells, share_cells


def print_comparison(console: Console, comparison: dict[str, Any], name: str, base: str) -> None:
    """One run, called `name`, against the first, which is called `base`."""
    metric = comparison["metric"]
    title = "loss" if metric == "loss" else "bits/byte"
    table = plain_table(title, base, name, f"{name} - {base}", "95% interval", f"{name} is")
    rows = list(rows_by_set(comparison["datasets"], "documents"))
    if len(comparison["datasets"]) > 1:
        rows.append(("micro average", False, comparison))
    for row_name, nested, row in rows:
        cells = loss_cells(row, metric)
        table.add_row("  " * nested + label(row_name), *cells, style=None if nested else "bold")
    console.print(table)
    if comparison["moved_most"]:
        console.print()
        console.print(_movers(comparison["moved_most"], name, base))
    console.print()
    for note in _notes(comparison):
        console.print(note, style="dim")


def print_item_comparison(
    console: Console, comparison: dict[str, Any], name: str, base: str
) -> None:
    """The same for eval-tasks and score-logprobs, with a table for each figure."""
    results = comparison.get("tasks") or comparison["datasets"]
    rows = list(rows_by_set(results, "items"))
    if len(results) > 1:
        rows.append(("mean", False, comparison))
    metrics = dict.fromkeys(metric for own in results.values() for metric in figures_of(own))
    for metric in (metric for metric in metrics if metric != "acc_bytes"):
        is_share = any(f"{metric}_gained" in own for own in results.values())
        flips = ["gained", "lost"] * is_share
        table = plain_table(
            metric, base, name, f"{name} - {base}", "95% interval", *flips, f"{name} is"
        )
        for row_name, nested, row in rows:
            if metric in row and (not nested or metric == comparison["metric"]):
                cells = share_cells(row, metric) if is_share else loss_cells(row, metric)
                table.add_row(
                    "  " * nested + label(row_name), *cells, style=None if nested else "bold"
                )
        console.print(table, "")
    *differences, note = paired_notes(comparison)
    for difference in differences:
        console.print(difference, style="dim")
    if any(f"{metric}_gained" in own for metric in metrics for own in results.values()):
        note += f" Gained items are those that only {name} gets right."
    console.print(note, style="dim")


def paired_notes(comparison: dict[str, Any]) -> Iterator[str]:
    """What a reader must know about one comparison, of any command."""
    if "items" not in comparison:
        yield from _notes(comparison)
        return
    for difference in comparison["settings_that_differ"]:
        yield f"The runs differ in {label(difference, 200)}"
    yield f"Intervals are paired over {counted(comparison['items'], 'item')}."


def _movers(movers: list[dict[str, Any]], name: str, base: str) -> Table:
    table = plain_table(
        "moved most", "tokens", f"{base}, nats", f"{name}, nats", f"{name} - {base}"
    )
    for mover in movers:
        which = f"id {mover['id']}" if "id" in mover else f"index {mover['index']}"
        table.add_row(
            f"{label(mover['dataset'], 30)}, {label(which, 30)}",
            f"{mover['tokens']:,}",
            figure(mover["nll_baseline"], 2),
            figure(mover["nll"], 2),
            figure(mover["nll_difference"], 2, signed=True),
        )
    return table


def _notes(comparison: dict[str, Any]) -> Iterator[str]:
    if comparison["metric"] != "loss":
        yield "The runs have different tokens, so they are compared by bits per byte."
    if count := comparison["documents_with_other_bytes"]:
        yield f"In {counted(count, 'document')} the scored text has another length."
    for difference in comparison["settings_that_differ"]:
        yield f"The runs differ in {label(difference, 200)}"
    for name, result in comparison["datasets"].items():
        basis = result["interval"]
        if basis["unit"]:
            units = counted(basis["units"], basis["unit"])
            yield f"{label(name)}: the interval is paired over {units}."
        else:
            yield f"{label(name)}: no interval, as {basis['reason']}."
        yield from (f"{label(name)}: {note}" for note in small_groups(result["groups"]))
        if (hidden := len(result["groups"]) - SHOWN_GROUPS) > 0:
            yield f"{label(name)}: --json has {counted(hidden, 'smaller group')} too."
