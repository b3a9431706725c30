"""The views of a model's comparison with a reference, for eval-ppl and score-logprobs.

Each `reference` here is the result of a `ReferenceTotals`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from seqtool.figures import FIGURES, figures_in, value_of
from seqtool.metrics.percentiles import LEVELS
from seqtool.report.formats import label
from seqtool.report.tables import (
    INTERVAL,
    NamedResult,
    Result,
    add_column,
    add_figure,
    directions,
    figure_tile,
    limit_page_rows,
    measures_in,
    results_table,
)
from seqtool.report.views import (
    Card,
    Column,
    Grid,
    Heading,
    LineChart,
    Medium,
    Row,
    Table,
    Tile,
    View,
)

_HEADLINE_KEYS = ("kl", "top1_agreement", "perplexity_ratio")
_BREAKDOWN_KEYS = ("loss_difference", "kl", "top1_agreement")
_KL_FLOOR = 1e-7  # Below it, fp32 rounding decides a token's KL.


def reference_tiles(reference: Result) -> list[Tile]:
    """Return the figures by which a copy, such as a quantised one, is judged."""
    figures = figures_in(reference, "reference")
    return [figure_tile(figures[key], reference, key) for key in _HEADLINE_KEYS if key in figures]


def reference_views(
    overall: Result, datasets: Mapping[str, Result], rows: Sequence[NamedResult] = ()
) -> list[View]:
    """Return the comparison over all tokens, with a line in its charts for each of `datasets`.

    `rows` are data sets and groups for a table of their own, which a single row does not get.
    """
    views: list[View] = [Heading("Against the reference", only="page")]
    notes = directions(measures_in([overall], "reference").values())
    tables: list[View] = [Card([figures_table(overall), *notes])]
    if "kl_percentiles" in overall:  # An older stored result has fewer figures.
        references = {}
        for name, result in datasets.items():
            if "reference" in result:
                references[name] = result["reference"]
        views.append(Grid([_kl_chart(references), _probability_chart(references)]))
        tables.append(_percentiles_table(overall))
    views.append(Grid(tables))

    rows = [row for row in rows if "reference" in row.result]
    if len(rows) > 1:
        table = breakdown_table(rows)
        notes = limit_page_rows(table)
        views.append(Card([table, *notes]))
    return views


def figures_table(reference: Result) -> Table:
    """Return a row for each figure that `reference` has."""
    figures = measures_in([reference], "reference")
    # The page has a heading above the table, and the terminal has none.
    subject = Column("against the reference", "name", only="terminal")
    columns = [subject, Column("over all tokens", "name", only="page"), Column("value")]
    table = Table(columns, id="reference")
    intervals = []
    for key, figure in figures.items():
        only: Medium | None = "page" if figure.is_detail else None
        name = label(figure.label)
        cells = [name, name, figure.text(value_of(reference, key))]
        table.rows.append(Row(cells, only=only))
        ends = value_of(reference, f"{key}_ci")
        intervals.append(figure.interval(ends) if ends else "")
    if any(intervals):
        add_column(table, Column(INTERVAL, "interval"), intervals)
    return table


def breakdown_table(rows: Sequence[NamedResult]) -> Table:
    """Return the main figures of each data set and group. The terminal has one interval's room."""
    table = results_table("data", rows)
    table.id = "reference-breakdown"
    for key in _BREAKDOWN_KEYS:
        path = f"reference/{key}"
        add_figure(table, rows, path, FIGURES[path], prints_interval=key == "loss_difference")
    return table


def _percentiles_table(reference: Result) -> Table:
    columns = [Column("percentile", "name"), Column("KL"), Column("probability change")]
    table = Table(columns, id="percentiles", only="page")
    for level in reversed(LEVELS):
        kl = FIGURES["reference/kl"].text(reference["kl_percentiles"][level])
        change = reference["probability_change_percentiles"][level]
        table.rows.append(Row([level, kl, FIGURES["reference/probability_change"].text(change)]))
    return table


def _kl_chart(references: Mapping[str, Result]) -> LineChart:
    chart = _percentiles_chart("KL(reference ‖ model), in nats", "KL")
    chart.log_y = True
    chart.note = "How far the model's whole prediction of a token is from the reference's."
    has_floor = False
    for name, reference in references.items():
        values = reference["kl_percentiles"].values()
        chart.lines[name] = [(place, max(kl, _KL_FLOOR)) for place, kl in enumerate(values)]
        has_floor |= min(values) < _KL_FLOOR
    if has_floor:
        chart.note += " The lowest values are 0 or too small to draw, and lie on the bottom edge."
    return chart


def _probability_chart(references: Mapping[str, Result]) -> LineChart:
    chart = _percentiles_chart("Probability change", "probability change")
    chart.percent = True
    chart.note = (
        "The probability that the model gives the text's own token, minus the reference's. "
        "Noise moves it both ways alike, and damage moves it down."
    )
    for name, reference in references.items():
        chart.lines[name] = list(enumerate(reference["probability_change_percentiles"].values()))
    return chart


def _percentiles_chart(title: str, y_label: str) -> LineChart:
    return LineChart(
        title,
        y_label,
        x_label="percentile of the tokens",
        x_names=list(LEVELS),
        names_lone_line=False,
    )
