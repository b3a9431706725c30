"""A page's section on the comparison with a reference, which templates/reference.html draws."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from seqtool.metrics.percentiles import LEVELS
from seqtool.report.console.tables import TableRow
from seqtool.report.formats import label
from seqtool.report.pages.plots import line_plot
from seqtool.report.reference_figures import (
    ShownFigure,
    breakdown_cells,
    change,
    divergence,
    shown_figures,
)

KL_FLOOR = 1e-7  # below it, fp32 rounding decides a token's KL


@dataclass(frozen=True)
class ReferenceSection:
    figures: list[ShownFigure]
    percentiles: list[tuple[str, str, str]]  # a level, the KL and the probability change
    kl_plot: Markup
    change_plot: Markup
    has_floor: bool  # some KL is drawn at KL_FLOOR, and is smaller
    breakdown: list[tuple[str, bool, list[str]]]  # a name, whether it is a group's, and cells


def reference_section(
    overall: Mapping[str, Any],
    lines: Mapping[str, Mapping[str, Any]] | None = None,
    rows: Iterable[TableRow] = (),
) -> ReferenceSection:
    """`overall` is the result of a `ReferenceTotals`, and so is each of `lines`, by data set.

    `rows` are the data sets and groups for a table of their own, which a single row does not get.
    """
    lines = lines or {"all tokens": overall}
    kl, changes = (
        {name: list(own[f"{key}_percentiles"].values()) for name, own in lines.items()}
        for key in ("kl", "probability_change")
    )
    floored = {name: [max(each, KL_FLOOR) for each in values] for name, values in kl.items()}
    breakdown = [
        (label(name), nested, breakdown_cells(row["reference"]))
        for name, nested, row in rows
        if "reference" in row
    ]
    return ReferenceSection(
        shown_figures(overall),
        [
            (
                level,
                divergence(overall["kl_percentiles"][level]),
                change(overall["probability_change_percentiles"][level]),
            )
            for level in reversed(LEVELS)
        ],
        _plot(floored, "KL", log_y=True),
        _plot(changes, "probability change", percent=True),
        floored != kl,
        breakdown if len(breakdown) > 1 else [],
    )


def _plot(lines: Mapping[str, list[float]], name: str, **axis: Any) -> Markup:
    series = {line: list(enumerate(values)) for line, values in lines.items()}
    return line_plot(
        series, "percentile of the tokens", name, titled=True, x_names=list(LEVELS), **axis
    )
