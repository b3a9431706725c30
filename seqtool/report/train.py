"""train's report, and its warnings about the data.

Held-out figures come first. Those of a training batch rest on a few examples, and are named so.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from seqtool.errors import counted
from seqtool.figures import FIGURES, MISSING, Figure, TrainingFigures, is_all_ties
from seqtool.messages import warn
from seqtool.metrics.intervals import MIN_UNITS
from seqtool.metrics.steps import StepLog
from seqtool.metrics.validation import PREFIX, HeldOutResult
from seqtool.report.formats import capitalised, label
from seqtool.report.samples import sample_views
from seqtool.report.set_shares import set_shares_table
from seqtool.report.tables import (
    INTERVAL,
    TIED,
    Result,
    add_column,
    chance_notes,
    chart_grid,
    directions,
    page_note,
    verdict_cell,
)
from seqtool.report.views import (
    Card,
    Cell,
    Column,
    Facts,
    Heading,
    LineChart,
    Note,
    Report,
    Row,
    Table,
    Tile,
    Tiles,
    View,
)

_MOST_TILES = 4
_NAMED_ROWS = 10
_LONGEST_SHORT_NAME = 20  # Beside a longer one, a terminal has no room for a value and its change.
_TASK_CHART_TITLES = {"acc": "Benchmark accuracy", "gold_bits_per_byte": "Gold bits per byte"}
_OPTIMIZER_KEYS = ("grad_norm", "lr")


def train_report(
    result: Result,
    figures: TrainingFigures,
    setup: Mapping[str, str],
    model: Path,
    page: Path,
    steps: Iterable[StepLog] = (),
    datasets: Mapping[str, Result] | None = None,
    random_weights: int | None = None,
) -> Report:
    """Return the report of train.json's `result`.

    `setup` says what ran, for people, and has at least "model" and "data". Only the page needs the
    rest: the `steps` for its charts, the `datasets` with their findings, and the size of a model
    that started at random.
    """
    curves = Curves(figures)
    for log in steps:
        curves.add(log)

    views = _held_out_views(result, figures, curves)
    views += sample_views(result.get("samples", ()))
    views += _training_views(result, figures, curves)
    findings: list[View] = []
    for data_set in (datasets or {}).values():
        for finding in data_set["findings"]:
            findings.append(Note(describe_finding(finding), "plain"))
    if findings:
        views += [Heading("Findings in the data", only="page"), Card(findings, only="page")]
    views.append(Note(f"The model is in {model}", "plain", has_path=True, only="terminal"))
    views.append(page_note(page))

    name = label(setup["model"], 100)
    phrase = "trained on"
    if random_weights is not None:
        # The name alone would pass the model off as the pretrained one, whatever its size here.
        name += f" ({_rounded_count(random_weights)} weights)"
        phrase = "trained from a random start on"
    heading = (name, phrase, label(setup["data"], 100))
    rest = {key: text for key, text in setup.items() if key not in ("model", "data")}
    return Report("train", f"Training of {name}", heading, views, rest)


def _rounded_count(count: int) -> str:
    """Write a model's size as its name would, such as 124M."""
    rounded = float(f"{count:.3g}")
    for unit, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if rounded >= unit:
            return f"{rounded / unit:g}{suffix}"
    return str(count)


# Held-out figures


class _HeldOut(NamedTuple):
    """One figure of one validation set or task, as text."""

    name: str
    figure: Figure
    before: str | None
    after: str
    interval: str | None
    rank: int  # its place among its set's figures, from the most telling
    change: str | None  # the paired change from step 0
    change_interval: str
    verdict: str


def _held_out(result: Result, figures: TrainingFigures) -> list[_HeldOut]:
    """Return the figures of the last validation, beside those from before the first step."""
    rows = []
    for section in ("valid", "valid_tasks"):
        for name, after in result.get(section, {}).items():
            before = result.get("before", {}).get(section, {}).get(name, {})
            change = result.get("change", {}).get(section, {}).get(name, {})
            shown = figures.of_set(name) if section == "valid" else {"acc": FIGURES["acc"]}
            keys = [key for key in shown if key in after]
            for rank, key in enumerate(keys):
                figure = shown[key]
                ends = after.get(f"{key}_ci")
                row = _HeldOut(
                    name=f"{label(figure.label)} on {label(name)}",
                    figure=figure,
                    before=_untrained_text(figure, before, key) if key in before else None,
                    after=figure.text(after[key]),
                    interval=figure.interval(ends) if ends else None,
                    rank=rank,
                    change=figure.change(change[key]) if key in change else None,
                    change_interval=figure.change_interval(change.get(f"{key}_ci")),
                    verdict=change.get(f"{key}_verdict", ""),
                )
                rows.append(row)
    return rows


def _untrained_text(figure: Figure, result: Result, key: str) -> str:
    """Write a figure of the model before any update. After one, a share of 0 is a real result."""
    return TIED if is_all_ties(figure, result[key], result) else figure.text(result[key])


def _held_out_views(result: Result, figures: TrainingFigures, curves: Curves) -> list[View]:
    rows = _held_out(result, figures)
    if not rows:
        advice = "Nothing was held out. To measure the model on unseen data, set train.valid."
        return [Note(advice, "warning")]

    leading = sorted(rows, key=lambda row: row.rank)[:_MOST_TILES]
    notes = _change_notes(rows) + directions(row.figure for row in rows)
    started_tied = any(row.before == TIED for row in rows)
    for figure in dict.fromkeys(row.figure for row in rows):
        notes += chance_notes(figure, started_tied)
    views: list[View] = [
        Heading("Held out", f"after step {result['steps']:,}", only="page"),
        Tiles([_tile(row) for row in rows if row in leading]),
    ]
    if any(row.change for row in rows):
        views.append(Card([*_tables_with_changes(rows), *notes]))
    elif len(rows) > _MOST_TILES:
        views.append(Card([_values_table(rows), *notes]))
    else:  # On the page, the tiles have all of it.
        views += [replace(_values_table(rows), only="terminal"), *notes]
    if result.get("best"):
        views.append(_best_card(result["best"], figures))
    charts = chart_grid(curves.held_out())
    if charts:
        explanation = (
            f"A band or an upright bar is a {INTERVAL}: how far the figure would move on other "
            "held-out data of the same kind."
        )
        views += [*charts, Note(explanation, only="page")]
    return views


def _values_table(rows: Sequence[_HeldOut]) -> Table:
    has_before = any(row.before for row in rows)
    table = Table([Column("held out", "name")])
    if has_before:
        table.columns.append(Column("before"))
    table.columns += [Column("after"), Column(INTERVAL, "interval")]
    for row in rows:
        cells: list[str | Cell] = [row.name]
        if has_before:
            cells.append(row.before or MISSING)
        cells += [Cell(row.after, "strong"), row.interval or MISSING]
        table.rows.append(Row(cells))
    return table


def _tables_with_changes(rows: Sequence[_HeldOut]) -> list[Table]:
    """Return one table, and for the terminal two in its place if the names would fold there."""
    whole = _values_table(rows)
    num_values = len(whole.columns)
    add_column(whole, Column("change"), [row.change or MISSING for row in rows])
    add_column(whole, Column(INTERVAL, "interval"), [row.change_interval for row in rows])
    add_column(whole, Column("verdict"), [verdict_cell(row.verdict) for row in rows])
    if all(len(row.name) <= _LONGEST_SHORT_NAME for row in rows):
        whole.columns[num_values - 1].only = "page"  # The terminal has room for one interval.
        return [whole]
    values = whole.with_columns(range(num_values))
    changes = whole.with_columns([0, *range(num_values, len(whole.columns))])
    whole.only = "page"
    values.only = "terminal"
    changes.only = "terminal"
    return [whole, values, changes]


def _change_notes(rows: Sequence[_HeldOut]) -> list[View]:
    """Say how the changes and their verdicts are to be read."""
    changed = [row for row in rows if row.change]
    if not changed:
        return []
    notes: list[View] = [Note("The change is paired: each record is set against itself at step 0.")]
    if any(row.before == TIED for row in changed):
        notes.append(Note("Where all pairs were tied, it is the change from chance."))
    unclear = [row for row in changed if row.verdict == "unclear"]
    if any(row.change_interval != MISSING for row in unclear):
        notes.append(Note("It is unclear where its interval includes 0."))
    if any(row.change_interval == MISSING for row in unclear):
        notes.append(Note(f"An interval takes at least {MIN_UNITS} records or windows."))
    return notes


def _tile(row: _HeldOut) -> Tile:
    captions = [f"95%: {row.interval}" if row.interval else "no interval"]
    if row.before:
        captions.append(f"{row.before} before training")
    return Tile(row.name, row.after, captions)


def _best_card(best: Result, figures: TrainingFigures) -> Card:
    """Say what `train.keep_best` chose."""
    name, _, key = best["figure"].removeprefix(PREFIX).rpartition("/")
    value = figures.held_out(name, key).text(best["value"])
    # keep_best may have been turned on only at a later step.
    since = f" from step {best['since']:,} on" if best.get("since") else ""
    sentence = f"The best {label(best['figure'])}{since} was {value}, after step {best['step']:,}."
    notes: list[View] = [Note(sentence, "plain")]
    if best["checkpoint"]:
        notes.append(Note(f"Its checkpoint is {best['checkpoint']}", "plain", has_path=True))
    return Card(notes)


# Training batches


def _training_views(result: Result, figures: TrainingFigures, curves: Curves) -> list[View]:
    extent = {
        "steps": f"{result['steps']:,}",
        "epochs": f"{result['epochs']:.3g}",
        "target tokens": f"{result['tokens']:,}",
        "tokens a second": f"{result['tokens'] / result['seconds']:,.0f}",
    }
    if result["skipped"]:
        extent["rows left out"] = f"{result['skipped']:,}"

    batch_figures = figures.of_batch()
    loss = batch_figures["loss"]
    batches = {f"first training batch: {loss.label}": loss.text(result["first_loss"])}
    for key, figure in batch_figures.items():
        if key not in result:
            continue
        text = figure.text(result[key])
        if result["steps"] == 1:
            text = _untrained_text(figure, result, key)
        batches[f"last training batch: {label(figure.label)}"] = text

    rows = [Row(fact) for fact in extent.items()]
    rows += [Row(fact, "muted") for fact in batches.items()]
    views: list[View] = [
        Heading("Training", only="page"),
        Tiles([Tile(name, value) for name, value in extent.items()]),
        Facts(rows, are_numbers=True, only="terminal"),
    ]
    if len(result.get("sets", ())) > 1:  # A lone set's figures are the run's.
        views.append(set_shares_table(result["sets"]))
    charts = chart_grid(curves.batches.values())
    if charts:
        explanation = (
            "Each point below is one training batch, so it is noisy, and from the second epoch on "
            "the model has seen its examples."
        )
        views += [Note(explanation, only="page"), *charts]
    views.append(
        Note(" · ".join(f"{name} {value}" for name, value in batches.items()), only="page")
    )
    # Without held-out figures, nothing above has said which way these should move.
    if not result["valid"]:
        views += directions(figure for key, figure in batch_figures.items() if key in result)
    return views


# Charts


class Curves:
    """Curves collects a run's steps into charts, in one pass over them."""

    def __init__(self, figures: TrainingFigures) -> None:
        self.figures = figures
        self._sets: dict[str, LineChart] = {}  # by the figure's label
        self._groups: dict[str, LineChart] = {}  # by the data set's name
        self._tasks: dict[str, LineChart] = {}  # by the chart's title
        self.batches: dict[str, LineChart] = {}  # by the figure's key
        self._batch_figures = self.figures.of_batch()
        for key, figure in self._batch_figures.items():
            self.batches[key] = _new_chart(f"{figure.label} of each batch", figure)
        for key in _OPTIMIZER_KEYS:
            self._batch_figures[key] = FIGURES[key]
            self.batches[key] = _new_chart(FIGURES[key].label, FIGURES[key])
        for chart in self.batches.values():
            chart.names_lone_line = False

    def held_out(self) -> list[LineChart]:
        """Return the charts of the data sets, then of their groups, and then of the tasks."""
        charts = []
        for chart in (*self._sets.values(), *self._groups.values(), *self._tasks.values()):
            charts += chart.split()
        return charts

    def add(self, log: StepLog) -> None:
        for key, figure in self._batch_figures.items():
            # A batch's figures are from before its update, so the first can be all ties.
            if log.step == 1 and is_all_ties(figure, log.batch.get(key), log.batch):
                continue
            self.batches[key].add("training", log.step, log.batch, key)
        for name, result in log.validation.sets.items():
            self._add_set(log.step, name, result)
        for name, result in log.validation.tasks.items():
            self._add_task(log.step, name, result, is_alone=len(log.validation.tasks) == 1)

    def _add_set(self, step: int, name: str, result: HeldOutResult) -> None:
        figures = self.figures.of_set(name)
        summary = result.summary(figures)
        for key, figure in figures.items():
            # Sets share a chart only where a figure means the same, as its label shows.
            chart = self._sets.setdefault(figure.label, _new_chart(figure.label, figure))
            if step == 0 and is_all_ties(figure, summary.get(key), summary):
                continue
            chart.add(PREFIX + name, step, summary, key)

        loss = figures["loss"]
        title = f"{loss.label} on {label(name)}, by group"
        chart = self._groups.setdefault(name, _new_chart(title, loss))
        for group, measurements in result.groups.items():
            chart.add(group, step, HeldOutResult(measurements).summary(["loss"]), "loss")

    def _add_task(self, step: int, name: str, result: HeldOutResult, is_alone: bool) -> None:
        for key, title in _TASK_CHART_TITLES.items():
            chart = self._tasks.setdefault(title, _new_chart(title, FIGURES[key]))
            chart.add(name, step, result.summary([key]), key)
            chance = result.value("chance")
            if key == "acc" and is_alone and chance:
                chart.levels["chance"] = chance


def _new_chart(title: str, figure: Figure) -> LineChart:
    chart = LineChart(capitalised(title), figure.label, percent=figure.is_share)
    if figure.chance is not None:
        chart.levels["chance"] = figure.chance
    return chart


# Findings


def warn_of_findings(name: str, findings: Sequence[Result], skipped: Sequence[int]) -> None:
    """Warn of what the rules found in the data set `name`, and of the rows that are left out."""
    for finding in findings:
        warn(f"Warning: {describe_finding(finding)}")
    if skipped:
        rows = ", ".join(map(str, skipped[:_NAMED_ROWS]))
        if len(skipped) > _NAMED_ROWS:
            rows += " and more, which train.json lists"
        warn(f"Left out {counted(len(skipped), 'row')} of {name}: {rows}.")


def describe_finding(finding: Mapping[str, Any]) -> str:
    """Put one of collate-check's findings in a sentence."""
    first = finding["examples"][0]
    place = first["place"] or f"row {first['row']}"
    return (
        f"{finding['rule']} in {counted(finding['count'], 'row')} of {finding['dataset']}, "
        f"first at {place}: {first['detail'].rstrip('.')}."
    )
