"""The report of `seqtool compare`, and its views of scoring runs.

The terminal sets each run against the first, with its groups, unless the runs are many checkpoints.
The page has a section for each data set: curves and best steps if there are steps, and otherwise
the paired differences.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from seqtool.compare.families import Comparison, Family, of_set, set_results
from seqtool.compare.items import paired_keys
from seqtool.compare.runs import ScoringRun
from seqtool.compare.training import TrainingComparison
from seqtool.config.fields import Command
from seqtool.errors import counted
from seqtool.figures import FIGURES, MISSING, Figure, format_number
from seqtool.metrics.change import verdict_on
from seqtool.report.compare_training import HASH, run_lines, run_list, training_views
from seqtool.report.formats import capitalised, label
from seqtool.report.tables import (
    INTERVAL,
    SHOWN_GROUPS,
    NamedResult,
    Result,
    largest,
    rows_by_set,
    small_groups,
    verdict_cell,
)
from seqtool.report.views import (
    Card,
    Cell,
    Column,
    Details,
    Dot,
    DotChart,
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

Run = TypeVar("Run")
Letters = Mapping[ScoringRun, str]  # the name by which tables and charts know each run

_MOST_SETS = 40  # on the page
_MOST_DOTS = 60
_REPETITIVE_KEYS = ("acc_bytes",)  # It nearly always equals acc_norm, so only `--json` has it.
# score-logprobs' summary has these keys for what a comparison calls `acc` and `loss`.
_KEYS_IN_SCORES = {"acc": ("chosen_win_rate", "accuracy"), "loss": ("mean_token_logprob",)}

_ABOUT_BANDS = (
    "A band is a 95% interval: how far the figure would move on other data of the same kind. Two "
    "checkpoints can differ though their bands overlap, so judge that by the paired change."
)
_ABOUT_BEST = "The best step was picked on this same data, so its lead is a little optimistic."


def comparison_report(
    folders: Sequence[Path], training: TrainingComparison | None, families: Sequence[Family]
) -> Report:
    views: list[View] = []
    if any(family.curves for family in families):
        views.append(Note(_ABOUT_BANDS, only="page"))
    lettered = 0
    if training is not None:
        views += training_views(training, _letters(training.runs, 0))
        lettered = len(training.runs)
    for family in families:
        views += _family_views(family, _letters(family.runs, lettered))
        lettered += len(family.runs)
    subject = label(", ".join(map(str, folders)), 100)
    return Report("compare", f"Comparison of {subject}", ("", "Comparison of", subject), views)


def _letters(runs: Sequence[Run], start: int) -> dict[Run, str]:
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
        sentences += _paired_notes(comparison)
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
            pair = _pair_views(comparison, letters[family.first], letters[run])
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


def _figure(key: str) -> Figure:
    """Return a figure with the digits that a difference needs and a wide table has room for."""
    if FIGURES[key].is_share:
        return FIGURES[key]._replace(format=".1%")
    return FIGURES[key]._replace(decimals=4)


def _difference_cells(result: Result, key: str) -> tuple[str, str, Cell]:
    """Return a paired difference, its interval, and whether it is a change for the better."""
    figure = _figure(key)
    ends = result[f"{key}_difference_ci"]
    verdict = verdict_on(figure, ends, result.get(f"{key}_gained"), result.get(f"{key}_lost"))
    change = figure.change(result[f"{key}_difference"])
    return change, figure.change_interval(ends), verdict_cell(verdict)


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
    figure = _figure(key)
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
            table.rows.append(Row([*cells, *_difference_cells(differences[run], key)]))
        elif baseline == "best":
            table.rows.append(Row([*cells, "", "", Cell("best", "good")], "strong"))
        else:
            table.rows.append(Row([*cells, "", "", ""]))
    return table


# One run against the first


def _pair_views(comparison: Comparison, first: str, other: str) -> list[View]:
    """Set the run called `other` against the one called `first`, with a table for each figure."""
    results = set_results(comparison)
    has_items = "items" in comparison
    rows = rows_by_set(results, "items" if has_items else "documents")
    if len(results) > 1:
        rows.append(NamedResult("mean" if has_items else "micro average", False, comparison))
    keys = [comparison["metric"]]
    if has_items:
        for result in results.values():
            keys += _without_repetitive(paired_keys(result))

    views: list[View] = []
    for key in dict.fromkeys(keys):
        # The groups are listed once, under the main figure.
        is_main = key == comparison["metric"]
        listed = [row for row in rows if key in row.result and (is_main or not row.nested)]
        views.append(_pair_table(listed, key, first, other))
    if comparison.get("moved_most"):
        views.append(_movers_table(comparison["moved_most"], first, other))
    sentences = _paired_notes(comparison)
    if any(FIGURES[key].is_share for key in keys):
        sentences[-1] += f" Gained items are those that only {other} gets right."
    return views + [Note(sentence) for sentence in sentences]


def _pair_table(rows: Sequence[NamedResult], key: str, first: str, other: str) -> Table:
    figure = _figure(key)
    counts = ("gained", "lost") if figure.is_share else ()
    table = Table([Column(figure.heading, "name"), Column(first), Column(other)])
    table.columns += [Column(f"{other} - {first}"), Column(INTERVAL, "interval")]
    table.columns += [*map(Column, counts), Column(f"{other} is")]
    for name, nested, result in rows:
        change, interval, verdict = _difference_cells(result, key)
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


def _paired_notes(comparison: Comparison) -> list[str]:
    """Return what a reader must know about one comparison."""
    settings = []
    for difference in comparison["settings_that_differ"]:
        if HASH.search(difference):  # The hashes of two chat templates, say, tell nobody anything.
            difference = f"{difference.partition(':')[0]}: each has its own version"
        settings.append(f"The runs differ in {label(difference, 200)}")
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
    for key in _without_repetitive(family.shared_keys(name)):
        if family.command == Command.SCORE_LOGPROBS:
            keys += _KEYS_IN_SCORES.get(key, [key])
        else:
            keys.append(key)
    return [key for key in keys if key in family.first.totals(name)]


# Charts of differences


def _difference_charts(family: Family, letters: Letters, name: str) -> list[View]:
    """Draw each run against the first on one data set or task, and then the same by group."""
    first = letters[family.first]
    keys = _without_repetitive(family.shared_keys(name))
    by_run = {}
    for run, comparison in family.comparisons.items():
        by_run[f"{letters[run]}: {run.model_name}"] = of_set(comparison, name)
    charts: list[View] = []
    for key in keys:
        title = f"{capitalised(FIGURES[key].label)}, minus {first}'s"
        charts.append(_difference_chart(title, key, by_run))
    for run in family.runs[1 : 1 + SHOWN_GROUPS]:
        result = of_set(family.comparisons[run], name)
        by_group = {group: result["groups"][group] for group in _largest_groups(result)}
        if by_group:
            title = f"{capitalised(FIGURES[keys[0]].label)} by group, {letters[run]} minus {first}"
            charts.append(_difference_chart(title, keys[0], by_group))
    return charts


def _difference_chart(title: str, key: str, results: Mapping[str, Result]) -> DotChart:
    dots = []
    for name, result in results.items():
        difference = result.get(f"{key}_difference")
        if difference is not None:
            dots.append(Dot(name, difference, result[f"{key}_difference_ci"], mark=0))
    side = "right" if FIGURES[key].better == "higher" else "left"
    caption = f"paired difference with its 95% interval; {side} of the bar is better"
    chart = DotChart(title, caption, dots[:_MOST_DOTS], percent=FIGURES[key].is_share)
    if len(dots) > _MOST_DOTS:
        chart.note = f"The first {_MOST_DOTS} of {len(dots):,} runs."
    return chart


def _largest_groups(result: Result) -> list[str]:
    groups: dict[str, Any] = result.get("groups", {})
    # Each command measures a group's size in another unit.
    for size in ("tokens", "items", "documents"):
        if all(size in group for group in groups.values()):
            return sorted(largest(groups, size, SHOWN_GROUPS))
    return sorted(groups)[:SHOWN_GROUPS]


def _without_repetitive(keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key not in _REPETITIVE_KEYS]
