"""What the reports of several commands share: results as rows, tiles and notes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from seqtool.errors import counted
from seqtool.figures import Figure, figure_of, figures_in, is_all_ties, value_of
from seqtool.metrics.intervals import MIN_UNITS
from seqtool.report.formats import capitalised, label
from seqtool.report.views import (
    Cell,
    Column,
    DotChart,
    Grid,
    LineChart,
    Medium,
    Note,
    Report,
    Row,
    Table,
    Tile,
    View,
)

SHOWN_GROUPS = 20  # of one data set
MOST_ROWS = 200  # of a table on a page, and of the notes under it
INTERVAL = "95% interval"
TIED = "all tied"  # It stands in place of a share of wins where nothing has won or lost.
_NAMED_RECORDS = 5

Result = Mapping[str, Any]  # It has each figure by its key, and any interval under `<key>_ci`.


class NamedResult(NamedTuple):
    """The result of a data set, a task, a group or an average, for one row of a table."""

    name: str
    nested: bool  # It is a group's.
    result: Result


def rows_by_set(datasets: Mapping[str, Result], size: str) -> list[NamedResult]:
    """Return each data set's result, followed by those of its groups with the largest `size`."""
    rows = []
    for name, result in datasets.items():
        rows.append(NamedResult(name, False, result))
        groups = result["groups"]
        for group in sorted(largest(groups, size, SHOWN_GROUPS)):
            rows.append(NamedResult(group, True, groups[group]))
    return rows


def largest(results: Mapping[str, Result], size: str, most: int) -> list[str]:
    """Return the names of the `most` results that have the largest value at the key `size`."""
    return sorted(results, key=lambda name: -results[name][size])[:most]


def measures_in(results: Iterable[Result], section: str = "") -> dict[str, Figure]:
    """Return the declared figures that any of the results has, without the counts."""
    keys: dict[str, None] = {}
    for result in results:
        keys |= dict.fromkeys(result)
    measures = {}
    for key, figure in figures_in(keys, section).items():
        if not figure.is_count:
            measures[key] = figure_of(key, {key: figure})
    return measures


def results_table(subject: str, rows: Sequence[NamedResult]) -> Table:
    """Start a table that has a row for each result. `add_figure` gives it its columns."""
    table = Table([Column(subject, "name")])
    for name, nested, _ in rows:
        table.rows.append(Row([label(name)], "plain" if nested else "strong", nested))
    return table


def limit_page_rows(table: Table) -> list[View]:
    """Keep the rows after MOST_ROWS off the page, and return a note on them if there are any."""
    surplus = table.rows[MOST_ROWS:]
    del table.rows[MOST_ROWS:]
    for row in surplus:
        if row.is_in("terminal"):
            table.rows.append(replace(row, only="terminal"))
    if not surplus:
        return []
    return [Note(f"results.json has {counted(len(surplus), 'more row')}.", only="page")]


def add_column(table: Table, column: Column, cells: Iterable[str | Cell]) -> None:
    table.columns.append(column)
    for row, cell in zip(table.rows, cells, strict=True):
        row.cells = [*row.cells, cell]


def add_figure(
    table: Table,
    rows: Sequence[NamedResult],
    key: str,
    figure: Figure,
    prints_interval: bool = True,
) -> None:
    """Add a column with each row's figure at `key`, and one with the intervals if there are any."""
    only: Medium | None = "page" if figure.is_detail else None
    cells = []
    for row in rows:
        value = value_of(row.result, key)
        # An average has no counts, and nothing is missing there.
        cells.append("" if value is None and figure.is_count else figure.text(value))
    add_column(table, Column(figure.heading, only=only), cells)

    intervals = [value_of(row.result, f"{key}_ci") for row in rows]
    if any(intervals):
        column = Column(INTERVAL, "interval", only=only if prints_interval else "page")
        add_column(table, column, map(figure.interval, intervals))


def figure_tile(figure: Figure, result: Result, key: str, remark: str = "") -> Tile:
    """Return a tile of the result's figure at `key`, with its interval. `remark` ends its label."""
    name = capitalised(figure.label) + remark
    value = value_of(result, key)
    if is_all_ties(figure, value, result):
        return Tile(name, TIED)
    captions = []
    ends = value_of(result, f"{key}_ci")
    if ends:
        captions.append(f"95%: {figure.interval(ends)}")
    elif f"{key}_ci" in result:
        captions.append("no interval")
    return Tile(name, figure.text(value), captions)


def verdict_cell(verdict: str) -> Cell:
    """Return the verdict on a paired difference, in its colour."""
    if verdict == "better":
        return Cell(verdict, "good")
    if verdict == "worse":
        return Cell(verdict, "error")
    return Cell(verdict)


def directions(figures: Iterable[Figure]) -> list[View]:
    """Return notes that say which of the less familiar figures should be low and which high."""
    unfamiliar = [figure for figure in figures if not figure.is_familiar]
    printed = [figure for figure in unfamiliar if not figure.is_detail]
    notes: list[View] = []
    sentences = _direction_sentences(unfamiliar)
    if sentences:
        notes.append(Note(" ".join(sentences), only="page"))
    # In the terminal, each sentence has its line.
    notes += [Note(sentence, only="terminal") for sentence in _direction_sentences(printed)]
    return notes


def _direction_sentences(figures: Sequence[Figure]) -> list[str]:
    sentences = []
    for better in ("lower", "higher"):
        labels = dict.fromkeys(label(figure.label) for figure in figures if figure.better == better)
        if labels:
            # A label such as "probability change, RMS" has a comma of its own.
            separator = "; " if any("," in text for text in labels) else ", "
            sentences.append(f"{better.capitalize()} is better: {separator.join(labels)}.")
    return sentences


def chance_notes(figure: Figure, started_tied: bool) -> list[View]:
    """Say what a share of wins must beat. Its value before training does not tell, if all tied."""
    if figure.chance is None:
        return []
    notes: list[View] = [Note(f"Chance is {figure.text(figure.chance)} for {label(figure.label)}.")]
    if started_tied:
        notes.append(Note("At first the model equals its reference, so all pairs tie."))
    return notes


def chart_grid(charts: Iterable[LineChart | DotChart]) -> list[View]:
    """Return a grid of the charts that are worth drawing, or nothing if none is."""
    drawn: list[View] = [chart for chart in charts if _is_worth_drawing(chart)]
    return [Grid(drawn)] if drawn else []


def _is_worth_drawing(chart: LineChart | DotChart) -> bool:
    """Say whether a chart shows more than one number, which a table or a tile has already."""
    if isinstance(chart, DotChart):
        return len(chart.dots) > 1
    points = []
    for line in chart.lines.values():
        points += line
    if len(points) != 1:
        return bool(points)
    # A curve's only point still shows whether its interval is clear of a level such as chance.
    has_interval = len(points[0]) > 2
    return has_interval and bool(chart.levels)


def model_report(
    command: str, topic: str, setup: Mapping[str, str], data_key: str, views: list[View]
) -> Report:
    """Return the report of one model on some data, which `setup` names at `data_key`.

    `setup` says what ran, for people. It has "model" too, and the page lists all the rest.
    """
    model = setup["model"]
    heading = (label(model, 80), "on", label(setup[data_key], 80))
    rest = {key: text for key, text in setup.items() if key not in ("model", data_key)}
    return Report(command, f"{topic} of {label(model)}", heading, views, rest)


def page_note(page: Path) -> Note:
    return Note(f"The report is {page}", "plain", has_path=True, only="terminal")


def named_notes(sentences: Mapping[str, Sequence[str]]) -> list[View]:
    """Return the sentences on each data set or task as notes, with its name if it is not alone."""
    notes: list[View] = []
    for name, texts in sentences.items():
        prefix = f"{label(name)}: " if len(sentences) > 1 else ""
        for text in texts:
            notes.append(Note(prefix + text))
    for note in notes[MOST_ROWS:]:
        note.only = "terminal"
    return notes


def small_groups(groups: Mapping[str, Result]) -> list[str]:
    """Return sentences on the groups that have too few documents for the usual interval."""
    units = [group["interval"]["unit"] for group in groups.values()]
    sentences = []
    for unit, outcome in (("window", "an interval over windows"), (None, "no interval")):
        count = units.count(unit)
        if count:
            sentences.append(
                f"Under {MIN_UNITS} documents, so {outcome}: {counted(count, 'group')}."
            )
    return sentences


def flagged_records(flags: Mapping[str, Any]) -> list[str]:
    """Return a sentence on each flag, with the first records that have it."""
    sentences = []
    for flag, flagged in flags.items():
        rows = ", ".join(map(str, flagged["rows"][:_NAMED_RECORDS]))
        if flagged["count"] > _NAMED_RECORDS:
            rows += ", ..."
        what = "Skipped as bad" if flag == "bad-record" else f"Flagged {flag}"
        sentences.append(f"{what}: {counted(flagged['count'], 'record')} (index {rows}).")
    return sentences
