"""The charts of compare's page: curves over steps, or paired differences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from seqtool.compare.runs import Finished
from seqtool.report.charts import Chart, capitalised
from seqtool.report.compared import Paired, Trained
from seqtool.report.console.eval_table import SHOWN_GROUPS
from seqtool.report.formats import label
from seqtool.report.pages.plots import interval_plot
from seqtool.report.paired_tables import (
    SHOWN,
    own_result,
    results_of,
    shared_figures,
    stored_figures,
)
from seqtool.report.train_tables import shown_as, unlike_warning

MOST_ROWS = 60


def overview_charts(family: Paired) -> Iterator[Chart]:
    """One training run's data sets or tasks together."""
    names = list(family.runs[0].totals)
    if len(family.curves) != 1 or len(names) < 2:
        return
    noun = "task" if family.runs[0].command == "eval-tasks" else "data set"
    charts: dict[str, Chart] = {}
    for name in names:
        for key in stored_figures(family, name)[:1]:
            shown = SHOWN[key].label
            new = Chart(f"{capitalised(shown)} by {noun}", shown, _is_share(key))
            for line in _curve(family, name, key, "").lines.values():
                charts.setdefault(key, new).lines[name] = line
    yield from (part for chart in charts.values() for part in chart.split())


def curve_charts(family: Paired, name: str) -> Iterator[Chart]:
    """For one data set or task: its main figure, that by group, its paired change, and the rest."""
    keys, whole = stored_figures(family, name), own_result(family.runs[0], name)
    charts = [_curve(family, name, key, capitalised(SHOWN[key].label)) for key in keys]
    for key, chart in zip(keys, charts, strict=True):
        if key.startswith("acc") and whole.get("chance"):
            chart.levels["chance"] = whole["chance"]
    yield from charts[:1]
    for key in keys[:1]:
        yield from _group_charts(family, name, key)
    yield from (_change(family, name, key) for key in shared_figures(family, name)[:1])
    yield from charts[1:]


def _group_charts(family: Paired, name: str, key: str) -> list[Chart]:
    """The groups share a chart, unless each has several runs to show."""
    whole, shown = own_result(family.runs[0], name), SHOWN[key].label
    title = f"{capitalised(shown)} by {label(str(whole.get('group_by') or 'group'))}"
    each = {g: _curve(family, name, key, f"{title}: {label(g)}", g) for g in _largest_groups(whole)}
    if len(family.curves) > 1 or any(run.step is None for run in family.runs):
        return list(each.values())
    lines = {group: line for group, own in each.items() for line in own.lines.values()}
    return Chart(title, shown, _is_share(key), lines=lines).split()


def _curve(family: Paired, name: str, key: str, title: str, group: str | None = None) -> Chart:
    def result(run: Finished) -> dict[str, Any]:
        own = own_result(run, name)
        return own if group is None else own.get("groups", {}).get(group, {})

    chart = Chart(title, SHOWN[key].label, _is_share(key))
    for curve, runs in family.curves.items():
        for run in runs:
            chart.add(curve, run.step or 0, result(run), key)
    for letter, run in zip(family.letters, family.runs, strict=True):
        if run.step is None and (value := result(run).get(key)) is not None:
            chart.levels[f"{letter}: {run.model}"] = value
    return chart


def _change(family: Paired, name: str, key: str) -> Chart:
    first, shown, difference = family.runs[0], SHOWN[key].label, f"{key}_difference"
    base = family.letters[0] + ("" if first.step is None else f" (step {first.step:,})")
    chart = Chart(f"Paired change in {shown} from {base}", f"change in {shown}", _is_share(key))
    chart.note = f"A run differs from {family.letters[0]} where its band leaves out 0."
    chart.levels["no change"] = 0.0
    paired = (results_of(each)[name] for each in family.comparisons)
    results = dict(zip(family.runs[1:], paired, strict=True))
    results[first] = {difference: 0.0, f"{difference}_ci": [0.0, 0.0]}
    for curve, runs in family.curves.items():
        for run in runs:
            chart.add(curve, run.step or 0, results[run], difference)
    return chart


def difference_plots(family: Paired, name: str) -> Iterator[tuple[Chart, Markup]]:
    """For one data set or task: each run against the first, and then the same by group."""
    base, results = family.letters[0], [results_of(each)[name] for each in family.comparisons]
    letters, keys = family.letters[1:], shared_figures(family, name)
    named = [f"{at}: {run.model}" for at, run in zip(letters, family.runs[1:], strict=True)]
    for key in keys:
        title = f"{capitalised(SHOWN[key].label)}, minus {base}'s"
        yield _differences(title, key, list(zip(named, results, strict=True)))
    for key in keys[:1]:
        for letter, result in list(zip(letters, results, strict=True))[:SHOWN_GROUPS]:
            if groups := _largest_groups(result):
                title = f"{capitalised(SHOWN[key].label)} by group, {letter} minus {base}"
                yield _differences(title, key, [(g, result["groups"][g]) for g in groups])


def _differences(title: str, key: str, results: list[tuple[str, Any]]) -> tuple[Chart, Markup]:
    rows = [
        (name, own[f"{key}_difference"], own[f"{key}_difference_ci"])
        for name, own in results
        if own.get(f"{key}_difference") is not None
    ]
    note = f"The first {MOST_ROWS} of {len(rows):,} runs." * (len(rows) > MOST_ROWS)
    rows, side = rows[:MOST_ROWS], "right" if _is_share(key) else "left"
    caption = f"paired difference with its 95% interval; {side} of the bar is better"
    return Chart(title, "", note=note), interval_plot(
        rows, caption, [0] * len(rows), _is_share(key)
    )


def held_out_chart(trained: Trained, measure: dict[str, Any], names: list[str]) -> Chart:
    title, style = shown_as(measure, trained.runs)
    chart = Chart(f"{capitalised(title)} on {label(measure['name'])}", title, style.endswith("%"))
    for name, own in zip(names, measure["runs"], strict=True):
        if own:
            chart.lines[name] = [(p["step"], p["value"], *(p["ci"] or ())) for p in own["curve"]]
    return chart


def batch_chart(trained: Trained, names: list[str]) -> Chart:
    chart = Chart("Loss of each training batch", "loss")
    chart.warning = unlike_warning(trained.comparison["training_loss_unlike"])
    chart.lines = {name: list(run.losses) for name, run in zip(names, trained.runs, strict=True)}
    return chart


def _largest_groups(result: dict[str, Any]) -> list[str]:
    groups = result.get("groups", {})

    def size(group: str) -> Any:
        own = groups[group]
        return own.get("tokens") or own.get("items") or own.get("documents", 0)

    return sorted(sorted(groups, key=size, reverse=True)[:SHOWN_GROUPS])


def _is_share(key: str) -> bool:
    return SHOWN[key].format.endswith("%")
