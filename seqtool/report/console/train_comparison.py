"""`seqtool compare` on training runs, for the console."""

from __future__ import annotations

from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console

from seqtool.report.compared import Trained
from seqtool.report.console.eval_table import plain_table
from seqtool.report.train_tables import (
    TextTable,
    figure_tables,
    settings_table,
    training_notes,
    transposed,
)

_WIDEST_CELL = 28


def print_training(console: Console, trained: Trained) -> None:
    comparison, runs, letters = trained.comparison, trained.runs, trained.letters
    settings = settings_table(comparison, letters)
    settings = transposed(settings) if len(runs) > len(settings.rows) else settings
    for part in _fitted(settings, console.width):
        table = plain_table(part.header[0])
        for header in part.header[1:]:
            table.add_column(header, justify="right", overflow="fold", max_width=_WIDEST_CELL)
        for row in part.rows:
            table.add_row(*row)
        console.print()
        console.print(table)
    for figures in figure_tables(comparison, runs, letters):
        table = plain_table(*figures.header)
        for row in figures.rows:
            table.add_row(*row)
        console.print()
        console.print(table)
        if figures.warning:
            console.print(figures.warning, style="yellow")
    console.print()
    for note in training_notes(runs, letters):
        console.print(note, style="dim")


def _fitted(table: TextTable, width: int) -> Iterator[TextTable]:
    """Columns that do not fit go to a further table, which repeats the first."""
    lines = [table.header, *table.rows]
    needs = [min(max(map(cell_len, cells)), _WIDEST_CELL) + 2 for cells in zip(*lines, strict=True)]
    parts: list[list[int]] = [[0]]
    for column in range(1, len(needs)):
        if len(parts[-1]) > 1 and sum(needs[at] for at in (*parts[-1], column)) > width:
            parts.append([0])
        parts[-1].append(column)
    for columns in parts:
        header, *rows = ([line[at] for at in columns] for line in lines)
        yield TextTable(header, rows)
