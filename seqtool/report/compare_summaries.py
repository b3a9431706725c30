"""The table of runs' own figures, which `compare` shows for a lone run and on a model card."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from seqtool.compare.lm_eval_pairs import figure_for
from seqtool.compare.lm_eval_runs import LmEvalRun
from seqtool.compare.runs import ScoringRun
from seqtool.compare.summaries import SIZE_KEYS, SetSummary, summary_of
from seqtool.figures import MISSING, Figure, figure_of
from seqtool.report.formats import label
from seqtool.report.views import Cell, Column, Note, Row, Table, View

Run = ScoringRun | LmEvalRun

_ABOUT_INTERVALS = "In brackets are 95% intervals."


def summary_views(letters: Mapping[Any, str], names_models: bool = True) -> list[View]:
    """Return a table with a row for each figure and a column for each run of one family."""
    runs: list[Run] = list(letters)
    first = runs[0]
    by_set: dict[str, dict[str, SetSummary]] = {}  # and then by each run's letter
    for run, letter in letters.items():
        for name, summary in summary_of(run).sets.items():
            if isinstance(first, ScoringRun):
                name = first.name_of(name)
            by_set.setdefault(name, {})[letter] = summary

    size_key = SIZE_KEYS[first.record.command] if isinstance(first, ScoringRun) else "items"
    has_shots = size_key == "items"
    table = Table([Column("task" if has_shots else "data", "name"), Column("metric", "name")])
    table.key_columns = 2
    if has_shots:
        table.columns.append(Column("shots"))
    table.columns += [Column("limit"), Column(size_key)]
    for run, letter in letters.items():
        heading = label(run.title, 120) if names_models else "value"
        if len(runs) > 1:
            heading = f"{letter}: {heading}"
        table.columns.append(Column(heading, verbatim=True))

    for name, summaries in by_set.items():
        setup = _setup_cells(summaries, has_shots)
        nested = next(iter(summaries.values())).nested
        keys = dict.fromkeys(key for summary in summaries.values() for key in summary.keys)
        for key in keys:
            figure = _figure(runs, name, key)
            cells: list[str | Cell] = [label(name, 100), label(figure.label), *setup]
            for letter in letters.values():
                cells.append(_value_cell(summaries.get(letter), key, figure))
            table.rows.append(Row(cells, nested=nested))
        if not keys:  # A group without a mean of its own still heads its tasks.
            blanks = [""] * len(runs)
            table.rows.append(Row([label(name, 100), "", *setup, *blanks], nested=nested))
    return [table, Note(_ABOUT_INTERVALS), *_caveat_notes(by_set, len(runs))]


def _setup_cells(summaries: Mapping[str, SetSummary], has_shots: bool) -> list[str]:
    """Return the shots, the limit and the size. Where the runs differ, each has its letter."""
    shots = {}
    for letter, summary in summaries.items():
        shots[letter] = " or ".join(map(str, summary.shots))
    limits = {letter: summary.limit for letter, summary in summaries.items()}
    sizes = {letter: f"{summary.size:,}" for letter, summary in summaries.items()}
    cells = []
    for texts in (shots, limits, sizes) if has_shots else (limits, sizes):
        if len(set(texts.values())) == 1:
            cells.append(next(iter(texts.values())))
        else:
            cells.append(", ".join(f"{letter}: {text}" for letter, text in texts.items()))
    return cells


def _figure(runs: Sequence[Run], name: str, key: str) -> Figure:
    entries = []
    for run in runs:
        if isinstance(run, ScoringRun):
            return figure_of(key)
        entry = run.tasks.get(name) or run.groups.get(name)
        if entry is not None and key in entry.metrics:
            entries.append(entry)
    return figure_for(key, *entries)


def _value_cell(summary: SetSummary | None, key: str, figure: Figure) -> Cell:
    if summary is None or key not in summary.keys:
        return Cell(MISSING)
    ends = summary.figures.get(f"{key}_ci")
    aside = f"({figure.interval(ends)})" if ends else ""
    return Cell(figure.text(summary.figures[key]), aside=aside)


def _caveat_notes(by_set: Mapping[str, Mapping[str, SetSummary]], runs: int) -> list[View]:
    """Give each caveat once, with the runs and the data sets that have it unless all do."""
    places: dict[str, dict[str, list[str]]] = {}  # for each caveat, the names by letter
    for name, summaries in by_set.items():
        for letter, summary in summaries.items():
            for caveat in summary.caveats:
                places.setdefault(caveat, {}).setdefault(letter, []).append(name)
    notes: list[View] = []
    for caveat, names_by_letter in places.items():
        letters_by_names: dict[str, list[str]] = {}
        for letter, names in names_by_letter.items():
            listed = "" if len(names) == len(by_set) else label(", ".join(names), 200)
            letters_by_names.setdefault(listed, []).append(letter)
        for listed, letters in letters_by_names.items():
            who = "" if len(letters) == runs else ", ".join(letters)
            subject = " on ".join(filter(None, (who, listed)))
            notes.append(Note(f"{subject}: {caveat}" if subject else caveat))
    return notes
