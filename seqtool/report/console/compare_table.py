"""`seqtool compare` for the console."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from seqtool.errors import counted
from seqtool.report.console.eval_table import SHOWN_GROUPS, plain_table, rows_by_set, small_groups
from seqtool.report.figures import figure, interval, label


def print_comparison(console: Console, comparison: dict[str, Any], name: str) -> None:
    """One run, called `name`, against the first, which is called A."""
    metric = comparison["metric"]
    title = "loss" if metric == "loss" else "bits/byte"
    table = plain_table(title, "A", name, f"{name} - A", "95% interval", f"{name} is")
    rows = list(rows_by_set(comparison["datasets"], "documents"))
    if len(comparison["datasets"]) > 1:
        rows.append(("micro average", False, comparison))
    for row_name, nested, row in rows:
        ends = row[f"{metric}_difference_ci"]
        table.add_row(
            "  " * nested + label(row_name),
            figure(row[f"{metric}_baseline"]),
            figure(row[metric]),
            figure(row[f"{metric}_difference"], signed=True),
            interval(ends, signed=True),
            _verdict(ends),
            style=None if nested else "bold",
        )
    console.print(table)
    if comparison["moved_most"]:
        console.print()
        console.print(_movers(comparison["moved_most"], name))
    console.print()
    for note in _notes(comparison):
        console.print(note, style="dim")


def _verdict(ends: list[float] | None) -> Text:
    if ends == [0, 0]:
        return Text("equal")
    if ends and ends[1] < 0:
        return Text("better", "green")
    if ends and ends[0] > 0:
        return Text("worse", "red")
    return Text("unclear")


def _movers(movers: list[dict[str, Any]], name: str) -> Table:
    table = plain_table("moved most", "tokens", "A, nats", f"{name}, nats", f"{name} - A")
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
