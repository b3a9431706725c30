"""compare's page, and where it may be written."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqtool.errors import counted
from seqtool.report.compared import Paired, Trained
from seqtool.report.console.compare_table import paired_notes
from seqtool.report.console.eval_table import SHOWN_GROUPS
from seqtool.report.formats import label
from seqtool.report.pages import compare_charts as charts
from seqtool.report.pages import write_page
from seqtool.report.pages.plots import chart_plot
from seqtool.report.paired_tables import overall_tables, own_result, set_tables
from seqtool.report.train_tables import (
    figure_tables,
    settings_table,
    training_notes,
    transposed,
)

NAME = "compare.html"
_MARK = b'<meta name="generator" content="seqtool compare">'  # as compare.html has it
_MOST_SETS = 40


def default_place(folders: Sequence[Path]) -> Path:
    """Beside the folders if several share a parent, and otherwise in the first."""
    parents = {os.path.dirname(os.path.abspath(folder)) for folder in folders}
    beside = len(set(folders)) > 1 and len(parents) == 1
    return Path(os.path.normpath(folders[0] / os.pardir) if beside else folders[0], NAME)


def is_free(path: Path) -> bool:
    """Whether nothing is there but a page that compare wrote."""
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(1024)


def write_comparison(
    path: Path, folders: Sequence[Path], families: Sequence[Paired], trained: Trained | None
) -> None:
    write_page(
        path,
        "compare.html",
        subject=label(", ".join(map(str, folders)), 100),
        has_curves=any(family.curves for family in families),
        training=trained and _training(trained),
        families=[_family(family) for family in families],
    )


def _runs(runs: Sequence[Any], letters: Sequence[str]) -> list[tuple[str, str, str]]:
    named = zip(letters, runs, strict=True)
    return [(letter, label(str(run.folder), 100), label(run.title, 120)) for letter, run in named]


def _training(trained: Trained) -> dict[str, Any]:
    comparison, runs, letters = trained.comparison, trained.runs, trained.letters
    differing = comparison["settings_that_differ"]
    names = [f"{letter}: {run.folder}" for letter, run in zip(letters, runs, strict=True)]
    if 0 < len(differing) <= 2:  # in a sweep, a setting says more than a job's number
        given = [", ".join(f"{k}={v[n]}" for k, v in differing.items()) for n in range(len(runs))]
        names = [f"{letter}: {own}" for letter, own in zip(letters, given, strict=True)]
    settings = settings_table(comparison, letters)
    held_out = [charts.held_out_chart(trained, each, names) for each in comparison["held_out"]]
    batches = charts.batch_chart(trained, names)
    return {
        "runs": _runs(runs, letters),
        "settings": transposed(settings) if len(runs) > len(settings.rows) else settings,
        "held_out": [
            (chart, chart_plot(chart, order=names), table._replace(header=["", *table.header[1:]]))
            for chart, table in zip(held_out, figure_tables(comparison, runs, letters), strict=True)
        ],
        "batches": [(batches, chart_plot(batches, order=names))],
        "notes": list(training_notes(runs, letters)),
    }


def _family(family: Paired) -> dict[str, Any]:
    names = list(family.runs[0].totals)
    notes = dict.fromkeys(note for each in family.comparisons for note in paired_notes(each))
    if len(names) > _MOST_SETS:
        notes[f"--json has {counted(len(names) - _MOST_SETS, 'more data set')}."] = None
    return {
        "command": family.runs[0].command,
        "runs": _runs(family.runs, family.letters),
        "overview": [(chart, chart_plot(chart)) for chart in charts.overview_charts(family)],
        "sets": [_data_set(family, name) for name in names[:_MOST_SETS]],
        "overall": list(overall_tables(family)) if len(names) > 1 else [],
        "notes": list(notes),
    }


def _data_set(family: Paired, name: str) -> dict[str, Any]:
    if family.curves:
        drawn = (chart for chart in charts.curve_charts(family, name) if chart.lines)
        order = list(family.curves) if len(family.curves) > 1 else []
        plots = [(chart, chart_plot(chart, order=order)) for chart in drawn]
    else:
        plots = list(charts.difference_plots(family, name))
    hidden = len(own_result(family.runs[0], name).get("groups", {})) - SHOWN_GROUPS
    return {
        "name": label(name),
        "plots": plots,
        "tables": set_tables(family, name),
        "hidden": f"Not drawn: {counted(hidden, 'smaller group')}." if hidden > 0 else "",
    }
