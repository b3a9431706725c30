"""The report of `seqtool compare`, and its views of scoring runs.

The terminal sets each run against the first, with its groups, unless the runs are many checkpoints.
The page has a section for each data set: curves and best steps if there are steps, and otherwise
the paired differences.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqtool.compare.families import Family, of_set
from seqtool.compare.lm_eval_pairs import LmEvalFamily
from seqtool.compare.runs import ScoringRun
from seqtool.compare.training import TrainingComparison
from seqtool.config.fields import Command
from seqtool.errors import counted
from seqtool.figures import FIGURES, MISSING
from seqtool.report.compare_lm_eval import lm_eval_pair_views, lm_eval_views
from seqtool.report.compare_pairs import (
    difference_cells,
    difference_chart,
    pair_views,
    paired_figure,
    paired_notes,
    without_repetitive,
)
from seqtool.report.compare_runs import run_lines, run_list
from seqtool.report.compare_summaries import summary_views
from seqtool.report.compare_training import training_views
from seqtool.report.formats import capitalised, label
from seqtool.report.tables import (
    INTERVAL,
    SHOWN_GROUPS,
    Result,
    largest,
)
from seqtool.report.views import (
    Card,
    Cell,
    Column,
    Details,
    Grid,
    Heading,
    LineChart,
    Medium,
    Note,
    Report,
    Row,
    Stack,
    Table,
    View,
)

Letters = Mapping[ScoringRun, str]  # the name by which tables and charts know each run

_MOST_SETS = 40  # on the page
# score-logprobs' summary has these keys for what a comparison calls `acc` and `loss`.
_KEYS_IN_SCORES = {"acc": ("chosen_win_rate", "accuracy"), "loss": ("mean_token_logprob",)}

_ABOUT_BANDS = (
    "A band is a 95% interval: how far the figure would move on other data of the same kind. Two "
    "checkpoints can differ though their bands overlap, so judge that by the paired change."
)
_ABOUT_BEST = "The best step was picked on this same data, so its lead is a little optimistic."


def comparison_report(
    folders: Sequence[Path],
    training: TrainingComparison | None,
    families: Sequence[Family | LmEvalFamily],
) -> Report:
    views: list[View] = []
    if any(isinstance(family, Family) and family.curves for family in families):
        views.append(Note(_ABOUT_BANDS, only="page"))
    lettered = 0
    if training is not None:
        views += training_views(training, _letters(training.runs, 0))
        lettered = len(training.runs)
    for family in families:
        letters = _letters(family.runs, lettered)
        lettered += len(letters)
        if len(letters) == 1:
            views += [run_lines(letters), run_list(letters)]
            views += summary_views(letters, names_models=False)
        elif isinstance(family, LmEvalFamily):
            views += lm_eval_views(family, letters)
        else:
            views += _family_views(family, letters)
    subject = label(", ".join(map(str, folders)), 100)
    return Report("compare", f"Comparison of {subject}", ("", "Comparison of", subject), views)


def model_card_views(
    training: TrainingComparison | None, families: Sequence[Family | LmEvalFamily]
) -> list[View]:
    """Return what `--markdown` shows: each family's own figures, and then its differences."""
    views: list[View] = []
    if training is not None:
        views += training_views(training, _letters(training.runs, 0))
    for family in families:
        letters = _letters(family.runs, 0)
        views += summary_views(letters)
        if isinstance(family, LmEvalFamily):
            views += lm_eval_pair_views(family, letters)
            continue
        for run, comparison in family.comparisons.items():
            # The documents that moved most are for finding a cause, and not for a card.
            views += pair_views(
                comparison | {"moved_most": []}, letters[family.first], letters[run]
            )
    return views


def _letters(runs: Sequence[Any], start: int) -> dict[Any, str]:
    """Name the runs from A to Z, then from A1 to Z1 and so on, after the first `start` names."""
    letters = {}
    for number, run in enumerate(runs, start):
        round_number, place = divmod(number, 26)
        letters[run] = chr(ord("A") + place) + str(round_number or "")
    return letters


def _family_views(family: Family, letters: Letters) -> list[View]:
    names = family.first.names
    # Two checkpoints fit one paired table, and the terminal then has room for their groups.
    prints_rankings = bool(family.curves) and len(family.runs) > 2
    only: Medium | None = None if prints_rankings else "page"

    views: list[View] = [run_lines(letters)]
    overview = _overview_charts(family, letters)
    if overview:
        views += [Heading("Overview", str(family.command), only="page"), Grid(overview)]
    for name in names[:_MOST_SETS]:
        views.append(Stack(_set_section(family, letters, name), only=only))
    if prints_rankings:
        for name in names[_MOST_SETS:]:
            views.append(Stack(_ranking_cards(family, letters, name), only="terminal"))
    if len(names) > 1:
        views.append(Stack(_overall_section(family, letters), only=only))

    sentences: list[str] = []
    for comparison in family.comparisons.values():
        sentences += paired_notes(comparison)
    if family.curves:
        sentences.append(_ABOUT_BEST)
    views += [Note(sentence, only=only) for sentence in dict.fromkeys(sentences)]
    if len(names) > _MOST_SETS:
        more = counted(len(names) - _MOST_SETS, "more data set")
        views.append(Note(f"--json has {more}.", only="page"))
    views.append(Details("The runs' folders", [run_list(letters)]))

    if prints_rankings:
        pointer = "The page and --json have the groups and the other figures."
        views.append(Note(pointer, only="terminal"))
    else:
        for run, comparison in family.comparisons.items():
            pair = pair_views(comparison, letters[family.first], letters[run])
            views.append(Stack(pair, only="terminal"))
    return views


def _set_section(family: Family, letters: Letters, name: str) -> list[View]:
    views: list[View] = [Heading(label(name), str(family.command), only="page")]
    if not family.shared_keys(name):
        return views
    if family.curves:
        views.append(Grid(_curve_charts(family, letters, name)))
    else:
        views.append(Grid(_difference_charts(family, letters, name)))
    hidden = len(family.first.totals(name).get("groups", {})) - SHOWN_GROUPS
    if hidden > 0:
        views.append(Note(f"Not drawn: {counted(hidden, 'smaller group')}.", only="page"))
    return views + _run_tables(family, letters, name)


def _overall_section(family: Family, letters: Letters) -> list[View]:
    if not family.shared_keys(None):
        return []
    heading = Heading(_overall_title(family), str(family.command), only="page")
    return [heading, *_run_tables(family, letters, None)]


def _overall_title(family: Family) -> str:
    if family.command == Command.EVAL_PPL:
        return "All data sets, by their tokens"
    return "The mean over all"


# Tables with a row for each run


def _run_tables(family: Family, letters: Letters, name: str | None) -> list[View]:
    """Set the runs against the best step if they have steps, and in any case against the first."""
    first = letters[family.first]
    differences = {run: of_set(family.comparisons[run], name) for run in family.runs[1:]}
    table = _run_table(family, letters, name, family.runs, differences, first)
    if not family.curves:
        return [table]
    against_first: list[View] = [table]
    if name is not None:
        chart = _change_chart(family, name, first)
        against_first.insert(0, Grid([chart]))
    details = Details(f"Every run against {first}", against_first)
    return [*_ranking_cards(family, letters, name), details]


def _ranking_cards(family: Family, letters: Letters, name: str | None) -> list[View]:
    subject = _overall_title(family) if name is None else label(name)
    cards: list[View] = []
    for ranking in family.rankings[name]:
        best = f"step {ranking.best.step:,} ({letters[ranking.best]})"
        if ranking.curve is None:
            verdict = f"the best of all the curves is {best}"
        elif len(family.curves) > 1:
            verdict = f"the best of {label(ranking.curve)} is {best}"
        else:
            verdict = f"the best is {best}"
        # On the page, the section's heading has named the subject.
        page_heading = Heading(capitalised(verdict), only="page")
        printed_heading = Heading(f"{subject}: {verdict}", only="terminal")
        table = _run_table(family, letters, name, ranking.runs, ranking.differences, "best")
        cards.append(Card([page_heading, printed_heading, table]))
    return cards


def _run_table(
    family: Family,
    letters: Letters,
    name: str | None,
    runs: Sequence[ScoringRun],
    differences: Mapping[ScoringRun, Result],
    baseline: str,
) -> Table:
    """Give each run's main figure, and its difference from the one run that has none."""
    key = family.shared_keys(name)[0]
    figure = paired_figure(key)
    has_steps = len(family.baselines) < len(family.runs)
    has_intervals = name is not None and key in _stored_keys(family, name)

    table = Table([Column("run", "name", only="terminal"), Column("run", "name", only="page")])
    if has_steps:
        table.columns.append(Column("step"))
    table.columns.append(Column(figure.heading))
    if has_intervals:
        table.columns.append(Column(INTERVAL, "interval", optional=True))
    table.columns.append(Column(f"minus {baseline}"))
    table.columns += [Column(f"paired {INTERVAL}", "interval"), Column("it is")]

    for run in runs:
        cells: list[str | Cell] = [letters[run], f"{letters[run]}: {label(run.model_name)}"]
        if has_steps:
            cells.append(MISSING if run.step is None else f"{run.step:,}")
        cells.append(figure.text(family.value(run, name, key)))
        if has_intervals and name is not None:
            cells.append(figure.interval(run.totals(name).get(f"{key}_ci")))
        if run in differences:
            table.rows.append(Row([*cells, *difference_cells(differences[run], key, figure)]))
        elif baseline == "best":
            table.rows.append(Row([*cells, "", "", Cell("best", "good")], "strong"))
        else:
            table.rows.append(Row([*cells, "", "", ""]))
    return table


# Charts over the steps


def _overview_charts(family: Family, letters: Letters) -> list[View]:
    """Draw one training run's data sets or tasks together."""
    if len(family.curves) != 1 or len(family.first.names) < 2:
        return []
    noun = "task" if family.command == Command.EVAL_TASKS else "data set"
    charts: dict[str, LineChart] = {}
    for name in family.first.names:
        for key in _stored_keys(family, name)[:1]:
            if key not in charts:
                charts[key] = _empty_chart(f"{capitalised(FIGURES[key].label)} by {noun}", key)
            for points in _curve_chart(family, letters, name, key).lines.values():
                charts[key].lines[name] = points
    views: list[View] = []
    for chart in charts.values():
        views += chart.split()
    return views


def _curve_charts(family: Family, letters: Letters, name: str) -> list[View]:
    """Draw a data set's main figure, that by group, its change from the best step, and the rest."""
    keys = _stored_keys(family, name)
    figure_charts = []
    for key in keys:
        chart = _curve_chart(family, letters, name, key)
        chance = FIGURES[key].chance or family.first.totals(name).get("chance")
        if FIGURES[key].is_share and chance:
            chart.levels["chance"] = chance
        figure_charts.append(chart)
    charts = figure_charts[:1]
    if keys:
        charts += _group_charts(family, letters, name, keys[0])
    charts += [_best_step_chart(family, name), *figure_charts[1:]]
    return [chart for chart in charts if chart.lines]


def _curve_chart(
    family: Family, letters: Letters, name: str, key: str, group: str | None = None
) -> LineChart:
    """Draw a line for each curve, and a level for each run without a step."""
    results = {}
    for run in family.runs:
        results[run] = run.totals(name)
        if group is not None:
            results[run] = results[run].get("groups", {}).get(group, {})
    chart = _empty_chart(capitalised(FIGURES[key].label), key, list(family.curves))
    for curve, runs in family.curves.items():
        for run in runs:
            chart.add(curve, run.step or 0, results[run], key)
    for run in family.baselines:
        if results[run].get(key) is not None:
            chart.levels[f"{letters[run]}: {run.model_name}"] = results[run][key]
    return chart


def _group_charts(family: Family, letters: Letters, name: str, key: str) -> list[LineChart]:
    """Draw the groups in one chart, unless each has several curves or levels to show."""
    totals = family.first.totals(name)
    column = label(str(totals.get("group_by") or "group"))
    title = f"{capitalised(FIGURES[key].label)} by {column}"
    together = _empty_chart(title, key)
    apart = []
    for group in _largest_groups(totals):
        chart = _curve_chart(family, letters, name, key, group)
        apart.append(replace(chart, title=f"{title}: {label(group)}"))
        for points in chart.lines.values():
            together.lines[group] = points
    if len(family.curves) > 1 or family.baselines:
        return apart
    return together.split()


def _best_step_chart(family: Family, name: str) -> LineChart:
    rankings = [ranking for ranking in family.rankings[name] if ranking.curve]
    differences: dict[ScoringRun, Result] = {}
    for ranking in rankings:
        differences |= ranking.differences
    origin = "each curve's best step"
    if len(family.curves) == 1:
        origin = f"the best step ({rankings[0].best.step:,})"
    chart = _paired_chart(family, name, origin, differences)
    chart.note = "A step is worse than the best where its band leaves out 0."
    return chart


def _change_chart(family: Family, name: str, first: str) -> LineChart:
    origin = first
    if family.first.step is not None:
        origin = f"{first} (step {family.first.step:,})"
    differences = {run: of_set(family.comparisons[run], name) for run in family.runs[1:]}
    chart = _paired_chart(family, name, origin, differences)
    chart.note = f"A run differs from {first} where its band leaves out 0."
    return chart


def _paired_chart(
    family: Family, name: str, origin: str, differences: Mapping[ScoringRun, Result]
) -> LineChart:
    """Draw the main figure's paired change. A run with no entry in `differences` is an origin."""
    key = family.shared_keys(name)[0]
    title = f"Paired change in {FIGURES[key].label} from {origin}"
    chart = _empty_chart(title, key, list(family.curves))
    chart.y_label = f"change in {FIGURES[key].label}"
    chart.levels["no change"] = 0.0
    no_change = {f"{key}_difference": 0.0, f"{key}_difference_ci": [0.0, 0.0]}
    for curve, runs in family.curves.items():
        for run in runs:
            chart.add(curve, run.step or 0, differences.get(run, no_change), f"{key}_difference")
    return chart


def _empty_chart(title: str, key: str, color_order: Sequence[str] = ()) -> LineChart:
    figure = FIGURES[key]
    return LineChart(title, figure.label, percent=figure.is_share, color_order=color_order)


def _stored_keys(family: Family, name: str) -> list[str]:
    """Return the shared figures under the keys that each run's own record has for them."""
    keys: list[str] = []
    for key in without_repetitive(family.shared_keys(name)):
        if family.command == Command.SCORE_LOGPROBS:
            keys += _KEYS_IN_SCORES.get(key, [key])
        else:
            keys.append(key)
    return [key for key in keys if key in family.first.totals(name)]


# Charts of differences


def _difference_charts(family: Family, letters: Letters, name: str) -> list[View]:
    """Draw each run against the first on one data set or task, and then the same by group."""
    first = letters[family.first]
    keys = without_repetitive(family.shared_keys(name))
    by_run = {}
    for run, comparison in family.comparisons.items():
        by_run[f"{letters[run]}: {run.model_name}"] = of_set(comparison, name)
    charts: list[View] = []
    for key in keys:
        title = f"{capitalised(FIGURES[key].label)}, minus {first}'s"
        charts.append(difference_chart(title, key, FIGURES[key], by_run))
    for run in family.runs[1 : 1 + SHOWN_GROUPS]:
        result = of_set(family.comparisons[run], name)
        by_group = {group: result["groups"][group] for group in _largest_groups(result)}
        if by_group:
            title = f"{capitalised(FIGURES[keys[0]].label)} by group, {letters[run]} minus {first}"
            charts.append(difference_chart(title, keys[0], FIGURES[keys[0]], by_group))
    return charts


def _largest_groups(result: Result) -> list[str]:
    groups: dict[str, Any] = result.get("groups", {})
    # Each command measures a group's size in another unit.
    for size in ("tokens", "items", "documents"):
        if all(size in group for group in groups.values()):
            return sorted(largest(groups, size, SHOWN_GROUPS))
    return sorted(groups)[:SHOWN_GROUPS]
