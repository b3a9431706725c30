"""train's findings and result in the console."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.table import Table

from seqtool.errors import counted
from seqtool.report.console import results_console, say
from seqtool.report.figures import printable
from seqtool.report.train_results import Figures, describe_finding, headline

_NAMED_ROWS = 10


def print_findings(name: str, findings: list[dict[str, Any]], skipped: list[int]) -> None:
    for finding in findings:
        say(f"Warning: {describe_finding(finding)}", "yellow")
    if skipped:
        rows = ", ".join(map(str, skipped[:_NAMED_ROWS]))
        more = " and more, which train.json lists" if len(skipped) > _NAMED_ROWS else ""
        say(f"Left out {counted(len(skipped), 'row')} of {name}: {rows}{more}.", "yellow")


def print_result(result: Mapping[str, Any], own: Figures, model: Path, report: Path) -> None:
    table = Table.grid(padding=(0, 3))
    table.add_column()
    table.add_column(justify="right")
    for row in headline(result, own).items():
        table.add_row(*row)
    console = results_console()
    console.print(table)
    console.print(f"\nThe model is in {printable(str(model))}", soft_wrap=True)
    console.print(f"The report is {printable(str(report))}", soft_wrap=True)
