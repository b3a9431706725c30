"""The table that ends a sweep, from its jobs' records alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seqtool.compare.training import stored_figures
from seqtool.config.fields import Command
from seqtool.figures import FIGURES, Figure, is_all_ties, sweep_figures, value_of
from seqtool.report.formats import label
from seqtool.report.tables import INTERVAL, TIED, Result, directions
from seqtool.report.views import Column, Row, Table, View
from seqtool.runs.record import RunRecord

# Settings that are wider than this would leave the figures no room in 80 columns, so they get a
# table of their own.
_WIDEST_SETTINGS = 40
_READABLE_WIDTH = 16  # The terminal folds a longer value.
# These commands get a row for each data set or task, under this heading.
_SUBJECT_HEADINGS = {Command.EVAL_PPL: "data", Command.EVAL_TASKS: "task"}


@dataclass(frozen=True)
class JobResult:
    name: str
    varied: dict[str, str]  # its values of the settings in which the jobs differ
    step: int | None  # of the checkpoint that it evaluated
    record: RunRecord | None
    status: str  # what stands in place of the figures, if it has none


class _Entry(NamedTuple):
    """An entry is one cell of figures, with what its column needs to know."""

    text: str
    figure: Figure | None = None
    interval: str | None = None
    optional: bool = False  # A narrow terminal leaves its column out.


# For each of a job's rows, this has what the row is about, and its entries by their headings.
_JobRows = dict[str, dict[str, _Entry]]


def sweep_table(jobs: Sequence[JobResult]) -> list[View]:
    """Return the views of a sweep's results. A job has one row, or one for each data set."""
    records = [job.record for job in jobs if job.record]
    subject_heading = _SUBJECT_HEADINGS.get(records[0].command) if records else None
    rows_by_job = [_job_rows(job.record) if job.record else {} for job in jobs]
    views: list[View] = []

    # These columns say which job a row belongs to. They have a cell for each job.
    job_columns = [(Column("job"), [job.name for job in jobs])]
    settings = []
    for key in jobs[0].varied:
        values = _without_shared_folder([job.varied[key] for job in jobs])
        settings.append((Column(label(key), "name"), values))
    if _are_too_wide(settings):
        columns, cells = zip(*job_columns, *settings, strict=True)
        views.append(Table(list(columns), [Row(row) for row in zip(*cells, strict=True)]))
    else:
        job_columns += settings
    steps = [_step(job) for job in jobs]
    if any(steps):
        job_columns.append((Column("step"), steps))

    table = Table([column for column, _ in job_columns])
    names_subjects = subject_heading is not None and _needs_subjects(
        jobs, rows_by_job, subject_heading
    )
    if names_subjects:
        table.columns.append(Column(subject_heading or "", "name"))
    if subject_heading is not None:
        table.key_columns = len(table.columns)

    headings = _figure_headings(rows_by_job)
    for heading, entry in headings.items():
        table.columns.append(Column(heading, optional=entry.optional, verbatim=True))
        if entry.interval is not None:
            table.columns.append(Column(INTERVAL, "interval"))

    for place, job in enumerate(jobs):
        leading = [cells[place] for _, cells in job_columns]
        rows = rows_by_job[place] or {"": {next(iter(headings)): _Entry(job.status)}}
        for subject, entries in rows.items():
            row = [*leading, subject] if names_subjects else [*leading]
            row += _figure_cells(entries, headings)
            table.rows.append(Row(row, "error" if job.status == "failed" else "plain"))
            leading = [""] * len(leading)
    views.append(table)
    return views + directions(entry.figure for entry in headings.values() if entry.figure)


def _are_too_wide(settings: Sequence[tuple[Column, Sequence[str]]]) -> bool:
    width = 0
    for column, values in settings:
        width += min(max(map(len, [column.heading, *values])), _READABLE_WIDTH) + 2
    return width > _WIDEST_SETTINGS


def _without_shared_folder(values: list[str]) -> list[str]:
    """Cut off the folder that all paths share. Nothing else is cut, as it tells jobs apart."""
    folders = [value.rstrip("/").split("/")[:-1] for value in set(values) if "/" in value]
    shortened = values
    if len(folders) > 1:
        shared = ""
        for names in zip(*folders, strict=False):
            if len(set(names)) > 1:
                break
            shared += f"{names[0]}/"
        shortened = [value.removeprefix(shared) for value in values]
    if len(set(shortened)) < len(set(values)):
        shortened = values
    return [label(value, 200) for value in shortened]


def _step(job: JobResult) -> str:
    step = job.step
    if job.record and job.record.command == Command.TRAIN:
        step = job.record.content["result"]["steps"]
    return "" if step is None else f"{step:,}"


def _needs_subjects(
    jobs: Sequence[JobResult], rows_by_job: Sequence[_JobRows], heading: str
) -> bool:
    """Say whether the rows are about several data sets or tasks that no varied setting names."""
    subjects: set[str] = set()
    for rows in rows_by_job:
        subjects.update(rows)
    is_named_already = heading in jobs[0].varied and all(len(rows) <= 1 for rows in rows_by_job)
    return len(subjects) > 1 and not is_named_already


def _figure_headings(rows_by_job: Sequence[_JobRows]) -> dict[str, _Entry]:
    """Return the headings that any job has, each with an entry: one with an interval if it can."""
    headings: dict[str, _Entry] = {}
    for rows in rows_by_job:
        for entries in rows.values():
            for heading, entry in entries.items():
                if heading not in headings or entry.interval is not None:
                    headings[heading] = entry
    return headings or {"result": _Entry("")}


def _figure_cells(entries: Mapping[str, _Entry], headings: Mapping[str, _Entry]) -> list[str]:
    cells = []
    for heading, sample in headings.items():
        entry = entries.get(heading, _Entry(""))
        cells.append(entry.text)
        if sample.interval is not None:
            cells.append(entry.interval or "")
    return cells


def _job_rows(record: RunRecord) -> _JobRows:
    if record.command == Command.EVAL_PPL:
        return _evaluation_rows(record.command, record.totals, main_key="loss")
    if record.command == Command.EVAL_TASKS:
        results = dict(record.totals)
        if len(results) > 1:
            results["mean"] = record.content["mean"]
        return _evaluation_rows(record.command, results, main_key="acc")
    if record.command == Command.SCORE_LOGPROBS:
        return {"": _score_entries(record)}
    if record.command == Command.TRAIN:
        return {"": _training_entries(record)}
    if record.command == Command.COLLATE_CHECK:
        return {"": _check_entries(record)}
    return {"": {"result": _Entry("done")}}


def _evaluation_rows(command: Command, results: Mapping[str, Result], main_key: str) -> _JobRows:
    """Give each data set or task its main figure and interval, and others as room allows."""
    main = FIGURES[main_key]
    rows = {}
    for name, result in results.items():
        interval = main.interval(result[f"{main_key}_ci"])
        entries = {main.heading: _Entry(main.text(result[main_key]), main, interval)}
        for key, figure in sweep_figures(str(command)).items():
            if key != main_key and key.partition("/")[0] in result:
                text = figure.text(value_of(result, key))
                entries[figure.heading] = _Entry(text, figure, optional=True)
        rows[label(name)] = entries
    return rows


def _score_entries(record: RunRecord) -> dict[str, _Entry]:
    entries = {}
    for name, summary in record.totals.items():
        where = f"\non {label(name)}" if len(record.totals) > 1 else ""
        for key, figure in sweep_figures(str(record.command)).items():
            if key not in summary:
                continue
            entry = _entry(summary, key, figure)
            if is_all_ties(figure, summary[key], summary):
                entry = _Entry(TIED, figure)
            entries[figure.heading + where] = entry
    return entries


def _training_entries(record: RunRecord) -> dict[str, _Entry]:
    """Give the held-out figures by which a run can be better or worse, and then the last loss."""
    result = record.content["result"]
    figures = stored_figures(record)
    entries = {}
    for name, summary in result["valid"].items():
        for key, figure in figures.of_set(name).items():
            if key in summary and figure.better != "neither":
                entries[f"{label(figure.label)}\non {label(name)}"] = _entry(summary, key, figure)
    for name, summary in result.get("valid_tasks", {}).items():
        accuracy = FIGURES["acc"]
        entries[f"{accuracy.label}\non {label(name)}"] = _entry(summary, "acc", accuracy)
    entries["last batch's loss"] = _Entry(FIGURES["loss"].text(result["loss"]))
    return entries


def _entry(result: Result, key: str, figure: Figure) -> _Entry:
    ends = result.get(f"{key}_ci")
    return _Entry(figure.text(result[key]), figure, figure.interval(ends) if ends else None)


def _check_entries(record: RunRecord) -> dict[str, _Entry]:
    severities = [finding["severity"] for finding in record.content["findings"]]
    stats = record.content["stats"]
    return {
        "errors": _Entry(f"{severities.count('error'):,}"),
        "warnings": _Entry(f"{severities.count('warning'):,}"),
        "records": _Entry(f"{stats['records']:,}", optional=True),
        "targets": _Entry(f"{stats['target_tokens']:,}", optional=True),
        "batches": _Entry(f"{stats['batches']:,}", optional=True),
    }
