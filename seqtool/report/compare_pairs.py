"""The tables, notes and charts that set one of `compare`'s runs against another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from seqtool.compare.families import Comparison, set_results
from seqtool.compare.items import paired_keys
from seqtool.errors import counted
from seqtool.figures import FIGURES, Figure, format_number
from seqtool.metrics.change import verdict_on
from seqtool.report.compare_runs import HASH
from seqtool.report.formats import label
from seqtool.report.tables import (
    INTERVAL,
    SHOWN_GROUPS,
    NamedResult,
    Result,
    rows_by_set,
    small_groups,
    verdict_cell,
)
from seqtool.report.views import (
    Cell,
    Column,
    Dot,
    DotChart,
    Note,
    Row,
    Table,
    View,
)

_MOST_DOTS = 60
_REPETITIVE_KEYS = ("acc_bytes",)  # It nearly always equals acc_norm, so only `--json` has it.


def paired_figure(key: str) -> Figure:
    """Return a figure with the digits that a difference needs and a wide table has room for."""
    if FIGURES[key].is_share:
        return FIGURES[key]._replace(format=".1%")
    return FIGURES[key]._replace(decimals=4)


def difference_cells(result: Result, key: str, figure: Figure) -> tuple[str, str, Cell]:
    """Return a paired difference, its interval, and whether it is a change for the better."""
    ends = result[f"{key}_difference_ci"]
    verdict = verdict_on(figure, ends, result.get(f"{key}_gained"), result.get(f"{key}_lost"))
    change = figure.change(result[f"{key}_difference"])
    cell = verdict_cell(verdict)
    if figure.better == "neither" and verdict in ("better", "worse"):
        cell = Cell("higher" if ends[0] > 0 else "lower")
    return change, figure.change_interval(ends), cell


def pair_views(comparison: Comparison, first: str, other: str) -> list[View]:
    """Set the run called `other` against the one called `first`, with a table for each figure."""
    results = set_results(comparison)
    has_items = "items" in comparison
    rows = rows_by_set(results, "items" if has_items else "documents")
    if len(results) > 1:
        rows.append(NamedResult("mean" if has_items else "micro average", False, comparison))
    keys = [comparison["metric"]]
    if has_items:
        for result in results.values():
            keys += without_repetitive(paired_keys(result))

    views: list[View] = []
    for key in dict.fromkeys(keys):
        # The groups are listed once, under the main figure.
        is_main = key == comparison["metric"]
        listed = [row for row in rows if key in row.result and (is_main or not row.nested)]
        views.append(pair_table(listed, key, paired_figure(key), first, other))
    if comparison.get("moved_most"):
        views.append(_movers_table(comparison["moved_most"], first, other))
    sentences = paired_notes(comparison)
    if any(FIGURES[key].is_share for key in keys):
        sentences[-1] += f" Gained items are those that only {other} gets right."
    return views + [Note(sentence) for sentence in sentences]


def pair_table(
    rows: Sequence[NamedResult], key: str, figure: Figure, first: str, other: str
) -> Table:
    counts = ("gained", "lost") if figure.is_share else ()
    table = Table([Column(label(figure.heading), "name"), Column(first), Column(other)])
    table.columns += [Column(f"{other} - {first}"), Column(INTERVAL, "interval")]
    table.columns += [*map(Column, counts), Column(f"{other} is")]
    for name, nested, result in rows:
        change, interval, verdict = difference_cells(result, key, figure)
        cells = [label(name), figure.text(result[f"{key}_baseline"]), figure.text(result[key])]
        cells += [change, interval]
        for count in counts:
            cells.append(format(result[f"{key}_{count}"], ","))
        table.rows.append(Row([*cells, verdict], "plain" if nested else "strong", nested))
    return table


def _movers_table(movers: Sequence[Result], first: str, other: str) -> Table:
    headings = ("tokens", f"{first}, nats", f"{other}, nats", f"{other} - {first}")
    table = Table([Column("moved most", "name"), *map(Column, headings)])
    for mover in movers:
        document = f"id {mover['id']}" if "id" in mover else f"index {mover['index']}"
        cells = [
            f"{label(mover['dataset'], 30)}, {label(document, 30)}",
            f"{mover['tokens']:,}",
            format_number(mover["nll_baseline"], 2),
            format_number(mover["nll"], 2),
            format_number(mover["nll_difference"], 2, signed=True),
        ]
        table.rows.append(Row(cells))
    return table


def settings_notes(comparison: Comparison) -> list[str]:
    settings = []
    for difference in comparison["settings_that_differ"]:
        if HASH.search(difference):  # The hashes of two chat templates, say, tell nobody anything.
            difference = f"{difference.partition(':')[0]}: each has its own version"
        settings.append(f"The runs differ in {label(difference, 200)}")
    return settings


def paired_notes(comparison: Comparison) -> list[str]:
    """Return what a reader must know about one comparison."""
    settings = settings_notes(comparison)
    if "items" in comparison:
        return [*settings, f"Intervals are paired over {counted(comparison['items'], 'item')}."]

    sentences = []
    if comparison["metric"] != "loss":
        sentences.append("The runs have different tokens, so they are compared by bits per byte.")
    if comparison["documents_with_other_bytes"]:
        documents = counted(comparison["documents_with_other_bytes"], "document")
        sentences.append(f"In {documents} the scored text has another length.")
    sentences += settings
    for name, result in comparison["datasets"].items():
        basis = result["interval"]
        if basis["unit"]:
            caveats = [f"the interval is paired over {counted(basis['units'], basis['unit'])}."]
        else:
            caveats = [f"no interval, as {basis['reason']}."]
        caveats += small_groups(result["groups"])
        hidden = len(result["groups"]) - SHOWN_GROUPS
        if hidden > 0:
            caveats.append(f"--json has {counted(hidden, 'smaller group')} too.")
        sentences += [f"{label(name)}: {sentence}" for sentence in caveats]
    return sentences


def difference_chart(
    title: str, key: str, figure: Figure, results: Mapping[str, Result]
) -> DotChart:
    dots = []
    for name, result in results.items():
        difference = result.get(f"{key}_difference")
        if difference is not None:
            dots.append(Dot(name, difference, result[f"{key}_difference_ci"], mark=0))
    caption = "paired difference with its 95% interval"
    if figure.better != "neither":
        side = "right" if figure.better == "higher" else "left"
        caption += f"; {side} of the bar is better"
    chart = DotChart(title, caption, dots[:_MOST_DOTS], percent=figure.is_share)
    if len(dots) > _MOST_DOTS:
        chart.note = f"The first {_MOST_DOTS} of {len(dots):,}."
    return chart


def without_repetitive(keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key not in _REPETITIVE_KEYS]
