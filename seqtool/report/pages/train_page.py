"""train's report.html."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqtool.report.formats import label
from seqtool.report.pages import write_page
from seqtool.report.pages.plots import chart_plot
from seqtool.report.train_results import (
    NOTHING_HELD_OUT,
    Curves,
    Figures,
    batch_figures,
    describe_best,
    describe_finding,
    extent,
    held_out,
)

_MOST_TILES = 4


def write_report(
    path: Path,
    result: Mapping[str, Any],
    own: Figures,
    curves: Curves,
    setup: Mapping[str, str],
    datasets: Mapping[str, Mapping[str, Any]],
) -> None:
    rows, best = list(held_out(result, own)), result.get("best")
    leading = sorted(rows, key=lambda row: row.rank)[:_MOST_TILES]
    write_page(
        path,
        "train.html",
        setup={key: label(value, 100) for key, value in setup.items()},
        tiles=[row for row in rows if row in leading],
        rows=rows if len(rows) > _MOST_TILES else [],
        nothing_held_out=NOTHING_HELD_OUT,
        best=best and describe_best(best, own),
        checkpoint=best and best["checkpoint"] and str(best["checkpoint"]),
        extent=extent(result),
        batch_figures=batch_figures(result, own),
        held_out=[(chart, chart_plot(chart)) for chart in curves.held_out],
        batches=[(chart, chart_plot(chart, names=False)) for chart in curves.batches],
        findings=[describe_finding(f) for data in datasets.values() for f in data["findings"]],
    )
