"""The views of `seqtool compare` on lm-eval's runs: a table for each metric that is paired."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from seqtool.compare.families import Comparison
from seqtool.compare.lm_eval_pairs import Entry, LmEvalFamily, figure_for
from seqtool.compare.lm_eval_runs import LmEvalRun
from seqtool.compare.summaries import NO_LIMIT, summary_of
from seqtool.errors import counted
from seqtool.figures import Figure, format_number
from seqtool.report.compare_pairs import difference_chart, pair_table, settings_notes
from seqtool.report.compare_runs import run_lines, run_list
from seqtool.report.compare_summaries import summary_views
from seqtool.report.formats import label
from seqtool.report.tables import NamedResult, chart_grid
from seqtool.report.views import Column, Heading, Note, Row, Stack, Table, View

Letters = Mapping[LmEvalRun, str]  # the name by which tables and charts know each run


def lm_eval_views(family: LmEvalFamily, letters: Letters) -> list[View]:
    views: list[View] = [run_lines(letters), run_list(letters)]
    views += lm_eval_pair_views(family, letters)
    views += [Note(sentence, only="terminal") for sentence in _setup_notes(family.runs[0], letters)]
    own_figures = [Heading("Each run's own figures"), *summary_views(letters)]
    return [*views, Stack(own_figures, only="page")]


def lm_eval_pair_views(family: LmEvalFamily, letters: Letters) -> list[View]:
    """Set each run after the first against it."""
    views: list[View] = []
    for run, comparison in family.comparisons.items():
        views += _pair_views(family.runs[0], run, comparison, letters)
    return views


def _pair_views(
    first_run: LmEvalRun, other_run: LmEvalRun, comparison: Comparison, letters: Letters
) -> list[View]:
    first = letters[first_run]
    other = letters[other_run]
    results = comparison["groups"] | comparison["tasks"]
    counterparts: dict[str, Entry] = {**other_run.groups, **other_run.tasks}
    # Two tasks may mean other things by one key, so a table is for a key and how it reads.
    rows: dict[Figure, list[NamedResult]] = defaultdict(list)
    unpaired = Table([Column("not paired", "name"), Column("metric", "name")], key_columns=2)
    unpaired.columns += [Column(first), Column(other), Column("because", "name")]
    for entry, nested in first_run.outline():
        result = results.get(entry.name)
        if result is None:
            continue
        for key in entry.metrics:
            if key not in result["unpaired"]:
                figure = figure_for(key, entry, counterparts[entry.name])
                rows[figure].append(NamedResult(entry.name, nested, result))
        for key, metric in result["unpaired"].items():
            values = [format_number(metric["baseline"]), format_number(metric["value"])]
            unpaired.rows.append(Row([label(entry.name), label(key), *values, metric["reason"]]))

    views: list[View] = [Heading(f"{other} against {first}", "lm-eval", only="page")]
    charts = []
    for figure, listed in rows.items():
        if listed[0].nested:  # Their group has no such figure, so there is nothing to be under.
            listed = [row._replace(nested=False) for row in listed]
        views.append(pair_table(listed, figure.label, figure, first, other))
        by_name = {row.name: row.result for row in listed}
        title = f"{label(figure.label)}, {other} minus {first}"
        charts.append(difference_chart(title, figure.label, figure, by_name))
    if unpaired.rows:
        views.append(unpaired)

    sentences = settings_notes(comparison)
    if comparison["left_out"]:
        names = label(", ".join(comparison["left_out"]), 200)
        sentences.append(f"Not in both {first} and {other}, and so left out: {names}.")
    if rows:
        sentences.append("Intervals are paired over each task's documents.")
    if any(figure.is_share for figure in rows):
        sentences[-1] += f" Gained items are those that only {other} gets right."
    return [*views, *map(Note, sentences), *chart_grid(charts)]


def _setup_notes(run: LmEvalRun, letters: Letters) -> list[str]:
    """Say which tasks had shots or a limit. Other notes say where the later runs differ."""
    names_by_setup = defaultdict(list)
    for name, summary in summary_of(run).sets.items():
        if name in run.tasks and (summary.shots != [0] or summary.limit != NO_LIMIT):
            setup = counted(summary.shots[0], "shot")
            if summary.limit != NO_LIMIT:
                setup += f" and a limit of {summary.limit}"
            names_by_setup[setup].append(name)
    sentences = []
    for setup, names in names_by_setup.items():
        sentences.append(f"{letters[run]} ran {label(', '.join(names), 100)} with {setup}.")
    return sentences
