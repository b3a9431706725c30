"""eval-tasks' report. Every list on its page has a limit, so the page's size has one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from seqtool.errors import counted
from seqtool.figures import FIGURES, format_number
from seqtool.metrics.accuracy import Mistake
from seqtool.report.formats import capitalised, label
from seqtool.report.tables import (
    INTERVAL,
    SHOWN_GROUPS,
    NamedResult,
    Result,
    add_column,
    add_figure,
    chart_grid,
    directions,
    figure_tile,
    flagged_records,
    largest,
    limit_page_rows,
    measures_in,
    model_report,
    named_notes,
    page_note,
    results_table,
)
from seqtool.report.views import (
    Card,
    Cell,
    Column,
    Dot,
    DotChart,
    Grid,
    Heading,
    Note,
    Quote,
    Report,
    Row,
    Table,
    Tile,
    Tiles,
    View,
)

_ACC = FIGURES["acc"]
_HEADLINE_KEYS = ("acc", "acc_norm", "gold_bits_per_byte")
_MEAN = "mean of the tasks"
_MOST_PLOTTED = 70  # It holds all of MMLU's or BLiMP's groups.
_MOST_GROUP_CHARTS = 4
_MOST_MISTAKES = 40
_MOST_CHOICES = 12  # of a mistake
_MOST_CHARACTERS = 600  # of a prompt or a choice


def eval_tasks_report(
    results: Result,
    setup: Mapping[str, str],
    page: Path,
    mistakes: Mapping[str, Sequence[Mistake]] | None = None,
    limits: Mapping[str, int | None] | None = None,
) -> Report:
    """Return the report of the content of results.json.

    `setup` says what ran, for people, and has at least "model" and "tasks". `limits` has each
    task's `data.limit`. Only a run that has just scored has the `mistakes`, which the page shows.
    """
    tasks = results["tasks"]
    limits = {name: (limits or {}).get(name) for name in tasks}
    charts = [_accuracy_chart("Accuracy by task", tasks)]
    grouped = [name for name, result in tasks.items() if result["groups"]]
    for name in grouped[:_MOST_GROUP_CHARTS]:
        title = label(f"{name} by {tasks[name]['group_by']}", 100)
        charts.append(_accuracy_chart(title, tasks[name]["groups"]))

    views = [_tiles(results), _results_card(results, limits), *chart_grid(charts)]
    if mistakes and any(mistakes.values()):
        views += _mistakes(mistakes)
    views.append(page_note(page))

    # A benchmark's figure means nothing without these two, so they head the page with the model.
    shots = {name: f"{result['shots']:,}" for name, result in tasks.items()}
    limit_texts = {
        name: "none" if limit is None else f"{limit:,}" for name, limit in limits.items()
    }
    setup = {"shots": _common(shots), "limit": _common(limit_texts), **setup}
    return model_report("eval-tasks", "Benchmarks", setup, "tasks", views)


def _common(values: Mapping[str, str]) -> str:
    """Return the value that all tasks have. Where they differ, the notes give each task's."""
    distinct = list(dict.fromkeys(values.values()))
    if len(distinct) == 1:
        return distinct[0]
    return f"{' or '.join(distinct)}, by task"


def _tiles(results: Result) -> Tiles:
    mean = results["mean"]
    tiles = []
    for key in _HEADLINE_KEYS:
        figure = FIGURES[key]
        remark = f", {_MEAN}" if len(results["tasks"]) > 1 and figure.is_share else ""
        tiles.append(figure_tile(figure, mean, key, remark))
    items = FIGURES["items"]
    captions = [f"chance is {_ACC.text(mean['chance'])}"] if mean["chance"] else []
    tiles.append(Tile(capitalised(items.label), items.text(mean["items"]), captions))
    return Tiles(tiles)


def _results_card(results: Result, limits: Mapping[str, int | None]) -> Card:
    tasks = results["tasks"]
    rows = []
    page_only = []  # The terminal has only each task's largest groups.
    if len(tasks) > 1:
        rows.append(NamedResult(_MEAN, False, results["mean"]))
    for name, result in tasks.items():
        rows.append(NamedResult(name, False, result))
        printed = largest(result["groups"], "items", SHOWN_GROUPS)
        for group, group_result in result["groups"].items():
            if group not in printed:
                page_only.append(len(rows))
            rows.append(NamedResult(group, True, group_result))

    table = results_table("task", rows)
    table.id = "results"
    for place in page_only:
        table.rows[place].only = "page"
    add_figure(table, rows, "items", FIGURES["items"])
    add_column(table, Column("chance"), [_ACC.text(row.result["chance"]) for row in rows])
    measures = measures_in(tasks.values())
    measures.pop("perplexity", None)  # Only tasks without choices have it, so a note gives it.
    for key, figure in measures.items():
        add_figure(table, rows, key, figure)

    notes = limit_page_rows(table)
    notes += directions(measures.values())
    notes += named_notes({name: _caveats(tasks[name], limits[name]) for name in tasks})
    return Card([table, *notes])


def _caveats(result: Result, limit: int | None) -> list[str]:
    """Return what a reader must know about one task's figures, a sentence at a time."""
    sentences = []
    if result["shots"]:
        shots = counted(result["shots"], f"{result['shot_order']} shot")
        sentences.append(f"Each item follows {shots}.")
    if limit is not None and result["records"] >= limit:
        sentences.append(f"Any items after data.limit={limit} were not scored.")
    if result["chat"]:
        sentences.append("Items are asked through the chat template.")
    if "perplexity" in result:
        figure = FIGURES["perplexity"]
        value = figure.text(result["perplexity"])
        ends = figure.interval(result["perplexity_ci"])
        sentences.append(f"The target's {figure.label} is {value} ({ends}).")
    if len(result["groups"]) > SHOWN_GROUPS:
        hidden = counted(len(result["groups"]) - SHOWN_GROUPS, "more group")
        sentences.append(f"results.json and the report have {hidden}.")
    return sentences + flagged_records(result["flags"])


def _accuracy_chart(title: str, results: Mapping[str, Result]) -> DotChart:
    dots = []
    for name in largest(results, "items", _MOST_PLOTTED):
        result = results[name]
        dots.append(Dot(name, result["acc"], result["acc_ci"], result["chance"]))
    dots.sort(key=lambda dot: -dot.value)
    x_label = f"{_ACC.label} with its {INTERVAL}; a bar marks chance"
    return DotChart(title, x_label, dots, percent=True)


# Mistakes


def _mistakes(mistakes: Mapping[str, Sequence[Mistake]]) -> list[View]:
    most_of_a_task = max(1, _MOST_MISTAKES // len(mistakes))
    cards: list[View] = []
    for task, worst in mistakes.items():
        for mistake in worst[:most_of_a_task]:
            cards.append(_mistake_card(task, mistake))
    explanation = (
        "Shots are left out here. A share is a choice's probability among the item's choices. "
        "Such items often have a wrong label, or a much longer right answer."
    )
    return [
        Heading("Most confidently wrong", only="page"),
        Note(explanation, only="page"),
        Grid(cards[:_MOST_MISTAKES], only="page"),
    ]


def _mistake_card(task: str, mistake: Mistake) -> Card:
    place = label(mistake.place.split("/")[-1], 40)
    has_choices = len(mistake.logprobs) > 1
    views: list[View] = [
        Heading(label(task), f"index {-mistake.order} · {place} · by {mistake.lead:.2f} nats"),
        Quote(_shortened(mistake.prompt), _shortened(mistake.target or ""), has_choices),
    ]
    if has_choices:
        views.append(_choices_table(mistake))
    return Card(views)


def _choices_table(mistake: Mistake) -> Table:
    """Return the likeliest choices and the gold one, in the item's order."""
    logprobs = np.array(mistake.logprobs)
    shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
    likeliest = np.argsort(-logprobs)[:_MOST_CHOICES].tolist()
    table = Table(
        [Column("", "name"), Column("choice", "quote"), Column("log-prob"), Column("share")]
    )
    for choice in sorted({*likeliest, mistake.gold}):
        mark = Cell("")
        if choice == mistake.gold:
            mark = Cell("right", "good")
        elif choice == logprobs.argmax():
            mark = Cell("picked", "error")
        text = _shortened(mistake.choices[choice])
        table.rows.append(
            Row([mark, text, format_number(logprobs[choice], 2), f"{shares[choice]:.1%}"])
        )
    return table


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"
