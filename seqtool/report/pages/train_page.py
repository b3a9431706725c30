"""train's report.html."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqtool.report.figures import label
from seqtool.report.pages import write_page
from seqtool.report.pages.plots import line_plot
from seqtool.report.train_results import Curves, Figures, describe_finding, headline


def write_report(
    path: Path,
    result: Mapping[str, Any],
    own: Figures,
    curves: Curves,
    setup: Mapping[str, str],
    datasets: Mapping[str, Mapping[str, Any]],
) -> None:
    write_page(
        path,
        "train.html",
        setup={key: label(value, 100) for key, value in setup.items()},
        figures=headline(result, own),
        plots={title: line_plot(lines, "step", title.lower()) for title, lines in curves.items()},
        findings=[describe_finding(f) for data in datasets.values() for f in data["findings"]],
    )
