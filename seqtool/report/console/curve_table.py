"""`seqtool compare` on many checkpoints: one table for each data set, with a row for each run."""

from __future__ import annotations

from rich.console import Console

from seqtool.report.compared import Paired
from seqtool.report.console.compare_table import paired_notes
from seqtool.report.console.eval_table import plain_table
from seqtool.report.formats import label
from seqtool.report.paired_tables import overall_tables, set_tables


def print_curves(console: Console, family: Paired) -> None:
    names = list(family.runs[0].totals)
    tables = [(label(name), table) for name in names for table in set_tables(family, name)]
    tables += overall_tables(family) if len(names) > 1 else ()
    # Runs without a step, such as the base model, come first, and then each curve by its steps.
    on_curves = [run for runs in family.curves.values() for run in runs]
    in_order = [*(run for run in family.runs if run not in on_curves), *on_curves]
    for title, text in tables:
        table = plain_table(title, *text.header[1:])
        for number in map(family.runs.index, in_order):
            table.add_row(family.letters[number], *text.rows[number][1:])
        console.print("", table)
    console.print()
    for note in dict.fromkeys(note for each in family.comparisons for note in paired_notes(each)):
        console.print(note, style="dim")
    console.print("The page and --json have the groups and the other figures.", style="dim")
