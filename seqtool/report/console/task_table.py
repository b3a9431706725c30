"""eval-tasks' results for the console, from the content of results.json alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console

from seqtool.errors import counted
from seqtool.report.console.eval_table import (
    SHOWN_GROUPS,
    TableRow,
    flag_notes,
    plain_table,
    rows_by_set,
)
from seqtool.report.formats import figure, interval, label, percent, percent_interval


def print_tasks(console: Console, results: dict[str, Any]) -> None:
    """Two tables, as one with every figure and its interval would not fit 80 columns."""
    rows = list(task_rows(results))
    first = plain_table(
        "task", "items", "chance", "acc", "95% interval", "acc_norm", "95% interval"
    )
    extra = ["acc_mutual_info"] * any("acc_mutual_info" in row for _, _, row in rows)
    second = plain_table("task", "acc_bytes", *extra, "gold bits/byte", "95% interval")
    for name, nested, row in rows:
        name, style = "  " * nested + label(name), None if nested else "bold"
        accuracies = [
            cell
            for key in ("acc", "acc_norm")
            for cell in (percent(row[key]), percent_interval(row[f"{key}_ci"]))
        ]
        first.add_row(name, f"{row['items']:,}", percent(row["chance"]), *accuracies, style=style)
        if not nested:
            others = [percent(row.get(key)) for key in ("acc_bytes", *extra)]
            bits = figure(row["gold_bits_per_byte"], 3), interval(row["gold_bits_per_byte_ci"], 3)
            second.add_row(name, *others, *bits, style=style)
    console.print(first, "", second, "")
    for note in task_notes(results):
        console.print(note, style="dim")


def task_rows(results: dict[str, Any]) -> Iterator[TableRow]:
    """The tasks, their largest groups and their mean."""
    yield from rows_by_set(results["tasks"], "items")
    if len(results["tasks"]) > 1:
        yield "mean of the tasks", False, results["mean"]


def task_notes(results: dict[str, Any]) -> Iterator[str]:
    for name, result in results["tasks"].items():
        prefix = f"{label(name)}: " if len(results["tasks"]) > 1 else ""
        yield from (prefix + note for note in _notes(result))


def _notes(result: dict[str, Any]) -> Iterator[str]:
    if result["shots"]:
        yield f"Each item follows {counted(result['shots'], result['shot_order'] + ' shot')}."
    if result["chat"]:
        yield "Items are asked through the chat template."
    if "perplexity" in result:
        ends = interval(result["perplexity_ci"], 2)
        yield f"The target's perplexity is {figure(result['perplexity'], 3)} ({ends})."
    if (hidden := len(result["groups"]) - SHOWN_GROUPS) > 0:
        yield f"results.json and the report have {counted(hidden, 'more group')}."
    yield from flag_notes(result["flags"])
