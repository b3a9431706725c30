"""The comparison with a reference, for the console. The page has all the percentiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from rich.table import Table

from seqtool.report.console.tables import TableRow, plain_table
from seqtool.report.formats import label
from seqtool.report.reference_figures import breakdown_cells, shown_figures


def reference_table(reference: Mapping[str, Any]) -> Table:
    """`reference` is the result of a `ReferenceTotals`."""
    rows = shown_figures(reference, short=True)
    columns = 2 + any(row.interval for row in rows)
    table = plain_table(*("against the reference", "value", "95% interval")[:columns])
    for row in rows:
        table.add_row(*row[:columns])
    return table


def breakdown_table(rows: Iterable[TableRow]) -> Table:
    """A line for each data set and group."""
    table = plain_table(
        "against the reference", "loss change", "95% interval", "KL", "same top token"
    )
    for name, nested, row in rows:
        if "reference" in row:
            loss, loss_ends, kl, _, top, _ = breakdown_cells(row["reference"])
            table.add_row("  " * nested + label(name), loss, loss_ends, kl, top)
    return table
