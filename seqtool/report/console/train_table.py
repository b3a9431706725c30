"""train's findings and result in the console."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from seqtool.errors import counted
from seqtool.messages import printable, warn
from seqtool.report.console import results_console
from seqtool.report.console.eval_table import plain_table
from seqtool.report.formats import MISSING
from seqtool.report.train_results import (
    NOTHING_HELD_OUT,
    Figures,
    batch_figures,
    describe_best,
    describe_finding,
    extent,
    held_out,
)

_NAMED_ROWS = 10


def print_findings(name: str, findings: list[dict[str, Any]], skipped: list[int]) -> None:
    for finding in findings:
        warn(f"Warning: {describe_finding(finding)}")
    if skipped:
        rows = ", ".join(map(str, skipped[:_NAMED_ROWS]))
        more = " and more, which train.json lists" if len(skipped) > _NAMED_ROWS else ""
        warn(f"Left out {counted(len(skipped), 'row')} of {name}: {rows}{more}.")


def print_result(result: Mapping[str, Any], own: Figures, model: Path, report: Path) -> None:
    console = results_console()
    if rows := list(held_out(result, own)):
        has_before = any(row.before for row in rows)
        table = plain_table("held out", *["before"] * has_before, "after", "95% interval")
        for row in rows:
            before = [row.before or MISSING] * has_before
            table.add_row(row.name, *before, Text(row.after, "bold"), row.interval or MISSING)
        console.print(table)
        console.print()
    table = Table.grid(padding=(0, 3))
    table.add_column(overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    for name, value in extent(result).items():
        table.add_row(name, value)
    for name, value in batch_figures(result, own).items():
        table.add_row(name, value, style="dim")
    console.print(table)
    console.print()
    if not rows:
        console.print(NOTHING_HELD_OUT)
    if best := result.get("best"):
        console.print(describe_best(best, own))
        if best["checkpoint"]:
            console.print(f"Its checkpoint is {printable(str(best['checkpoint']))}", soft_wrap=True)
    console.print(f"The model is in {printable(str(model))}", soft_wrap=True)
    console.print(f"The report is {printable(str(report))}", soft_wrap=True)
