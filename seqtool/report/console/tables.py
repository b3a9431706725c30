"""The look that all tables of results share."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.table import Table

TableRow = tuple[str, bool, dict[str, Any]]  # a name, whether it is a group's, and figures


def plain_table(first: str, *numeric: str) -> Table:
    """Where the terminal is narrow the names fold, and the numbers stay whole."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for header in numeric:
        table.add_column(header, justify="right", no_wrap=True, overflow="fold")
    return table
