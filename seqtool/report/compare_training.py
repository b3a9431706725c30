"""The views of `seqtool compare` on training runs: what differs, and each held-out figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from seqtool.compare.training import (
    HeldOutComparison,
    PathContent,
    Point,
    TrainingComparison,
    TrainRun,
)
from seqtool.figures import FIGURES, MISSING, Figure
from seqtool.report.compare_runs import HASH, run_lines, run_list
from seqtool.report.formats import capitalised, label
from seqtool.report.tables import INTERVAL, TIED, chance_notes, directions
from seqtool.report.views import (
    Card,
    Cell,
    Column,
    Grid,
    Heading,
    LineChart,
    Note,
    Row,
    Stack,
    Table,
    View,
)

Letters = Mapping[TrainRun, str]  # the name by which tables and charts know each run

_MOST_SETTINGS_IN_LEGEND = 2
_LONGEST_UNFOLDED_SETTING = 12
_PATH_SETTINGS = ("model", "reference", "data")

_NOT_PAIRED = (
    "These are each run's own figures and intervals, not a paired test. For one, run eval-ppl or "
    "eval-tasks on the models, and compare those runs. A best figure was picked on the same data "
    "that it is measured on, so it is optimistic."
)


def training_views(comparison: TrainingComparison, letters: Letters) -> list[View]:
    differences = {}
    sentences = []
    for key, values in comparison.differing_settings().items():
        versions = _versions(key, values)
        differences[key] = [_in_words(value, versions) for value in values]
        if versions:
            sentences.append(_about_versions(key, values))
    legend = _legend(letters, differences)

    views: list[View] = [run_lines(letters), Heading("Training runs", only="page")]
    settings = _settings_table(letters, differences)
    if _fits_half_a_page(settings):
        views.append(Grid([run_list(letters), settings]))
    else:
        views += [run_list(letters), settings]
    views += [Note(sentence) for sentence in sentences]
    unvalidated = [letter for run, letter in letters.items() if not run.validated]
    if unvalidated:
        runs = ", ".join(unvalidated)
        views.append(
            Note(f"Nothing was held out in {runs}. For held-out figures, set train.valid.")
        )
    if comparison.held_out:
        notes = _held_out_notes(comparison.held_out)
        cards = [_held_out_card(held_out, letters, legend) for held_out in comparison.held_out]
        # A page is read from its top, and a terminal from its last lines.
        views += [Heading("Held out", only="page"), Stack(notes, only="page"), Grid([*cards])]
        views.append(Stack(notes, only="terminal"))

    batches = LineChart("Loss of each training batch", FIGURES["loss"].label)
    batches.warning = _unlike_warning(comparison.batch_loss_unlike)
    batches.lines = {name: list(run.batch_losses) for run, name in legend.items()}
    return [*views, Heading("Training batches", only="page"), Grid([batches])]


def _held_out_notes(comparisons: Sequence[HeldOutComparison]) -> list[View]:
    figures = dict.fromkeys(held_out.figure for held_out in comparisons)
    started_tied = False
    for held_out in comparisons:
        for curve in held_out.curves.values():
            if curve.points[0].is_all_ties:
                started_tied = True
    notes = directions(figures)
    for figure in figures:
        notes += chance_notes(figure, started_tied)
    return [*notes, Note(_NOT_PAIRED)]


def _versions(key: str, values: Sequence[Any]) -> dict[Any, int]:
    """Give the hashes among a setting's values numbers, which people can tell apart."""
    versions: dict[Any, int] = {}
    for value in values:
        # A list has a value for each of a run's data sets.
        members = value if isinstance(value, list) else [value]
        for member in members:
            if isinstance(member, PathContent):
                same_path = [known for known in versions if known.path == member.path]
                versions.setdefault(member, len(same_path) + 1)
            elif key not in _PATH_SETTINGS and isinstance(member, str) and HASH.fullmatch(member):
                versions.setdefault(member, len(versions) + 1)
    return versions


def _about_versions(key: str, values: Sequence[Any]) -> str:
    paths = dict.fromkeys(value.path for value in values if isinstance(value, PathContent))
    if paths:
        return f"The content of {label(' and '.join(paths), 100)} changed between the runs."
    return f"The versions of {label(key)} differ in their content."


def _in_words(value: Any, versions: Mapping[Any, int]) -> str:
    """Write a setting's value as a user would say it."""
    if isinstance(value, PathContent):
        return f"{value.path}, version {versions[value]}"
    if value is None or value in ([], {}):
        return "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ", ".join(_nested_words(member, versions) for member in value)
    if isinstance(value, dict):
        return ", ".join(f"{key}={_nested_words(value[key], versions)}" for key in value)
    if value in versions:
        return f"version {versions[value]}"
    return str(value)


def _nested_words(value: Any, versions: Mapping[Any, int]) -> str:
    words = _in_words(value, versions)
    return f"({words})" if isinstance(value, list | dict) and len(value) > 1 else words


def _legend(letters: Letters, differences: Mapping[str, Sequence[str]]) -> dict[TrainRun, str]:
    """Name each run's line. In a sweep, a setting says more than a job's number."""
    legend = {}
    for place, (run, letter) in enumerate(letters.items()):
        name = str(run.folder)
        if 0 < len(differences) <= _MOST_SETTINGS_IN_LEGEND:
            name = ", ".join(f"{key}={words[place]}" for key, words in differences.items())
        legend[run] = f"{letter}: {name}"
    return legend


def _settings_table(letters: Letters, differences: Mapping[str, Sequence[str]]) -> Table:
    """Show the settings that differ and how much was trained, with the longer side downwards."""
    facts = {}
    for key, words in differences.items():
        if key != "train.steps":  # The steps that were taken follow.
            facts[label(key)] = [label(text) for text in words]
    facts["steps"] = [f"{run.steps:,}" for run in letters]
    facts["target tokens"] = [f"{run.tokens:,}" for run in letters]
    if any(run.kept for run in letters):
        facts["kept as best"] = [_kept_step(run.kept) for run in letters]

    table = Table([Column("", "name")])
    if len(letters) > len(facts):
        headings = list(facts)
        for place, letter in enumerate(letters.values()):
            table.rows.append(Row([letter, *(cells[place] for cells in facts.values())]))
    else:
        headings = list(letters.values())
        for title, cells in facts.items():
            table.rows.append(Row([title, *cells]))

    # All columns are aligned alike: as names, which may fold, if any value is long.
    longest = max(len(cell) for cells in facts.values() for cell in cells)
    folds = longest > _LONGEST_UNFOLDED_SETTING
    for heading in headings:
        table.columns.append(Column(heading, "name" if folds else "number", verbatim=True))
    return table


def _fits_half_a_page(table: Table) -> bool:
    names = [column for column in table.columns if column.kind == "name"]
    return len(table.columns) <= 5 and len(names) <= 3


def _kept_step(kept: Mapping[str, Any] | None) -> str:
    if not kept:
        return MISSING
    if kept.get("since"):  # keep_best was turned on by a rerun.
        return f"step {kept['step']:,} (best from step {kept['since']:,} on)"
    return f"step {kept['step']:,}"


def _held_out_card(
    held_out: HeldOutComparison, letters: Letters, legend: Mapping[TrainRun, str]
) -> Card:
    figure = held_out.figure
    title = f"{label(figure.label)} on {label(held_out.name)}"
    chart = LineChart(capitalised(title), figure.label, percent=figure.is_share)
    chart.color_order = list(legend.values())
    if held_out.chance is not None:
        chart.levels["chance"] = held_out.chance

    # On the page, the chart above the table has the title.
    table = Table([Column(title, "name", only="terminal"), Column("", "name", only="page")])
    table.columns += [Column("before"), Column("final"), Column(INTERVAL, "interval")]
    table.columns += [Column("best"), Column("at step")]
    for run, curve in held_out.curves.items():
        for point in curve.points:
            if not point.is_all_ties:
                drawn = (point.step, point.value, *(point.interval or ()))
                chart.lines.setdefault(legend[run], []).append(drawn)
        final = _point_text(curve.final, figure)
        if curve.final.step != run.steps:  # A rerun went on without this validation set.
            final += f" (step {curve.final.step:,})"
        cells: list[str | Cell] = [letters[run], Cell(letters[run], "strong")]
        cells += [_point_text(curve.before, figure), final, figure.interval(curve.final.interval)]
        cells.append(_point_text(curve.best, figure))
        cells.append(f"{curve.best.step:,}" if curve.best else MISSING)
        table.rows.append(Row(cells))

    warnings = []
    if held_out.unlike:
        warnings.append(_unlike_warning(held_out.unlike))
    with_pairs = [letters[run] for run in held_out.curves if held_out.name in run.figures.pair_sets]
    if figure == FIGURES["loss"] and with_pairs:
        warnings.append(f"In {', '.join(with_pairs)} it is the chosen side's loss.")
    chart.warning = " ".join(warnings)
    card = Card([chart, table])
    if chart.warning:
        card.views.append(Note(chart.warning, "warning", only="terminal"))
    return card


def _point_text(point: Point | None, figure: Figure) -> str:
    if point is None:
        return MISSING
    return TIED if point.is_all_ties else figure.text(point.value)


def _unlike_warning(unlike: Sequence[str]) -> str:
    if not unlike:
        return ""
    return f"Not like for like: these differ in {', '.join(unlike)}."
