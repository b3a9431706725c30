"""The table that ends a sweep, from the content of its jobs' result files alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from seqtool.report.formats import figure, interval, label, percent, percent_interval

_INTERVAL = "95% interval"
_LOG_WIDTH = 80
_LEAST_NAME_WIDTH = 16  # folded any narrower, a name is hard to read
_GAP = 2

Content = dict[str, Any]
_FigureRow = tuple[str, Sequence[str]]  # what the figures are of, and their cells


@dataclass(frozen=True)
class JobResult:
    name: str
    varied: dict[str, str]  # its values of the settings in which the jobs differ
    step: int | None
    content: Content | None  # its result file
    status: str  # what stands in place of the figures, if it has none


class _TableSpec(NamedTuple):
    subject: str  # the heading of what tells a job's rows apart
    headings: Sequence[str]
    needed: int  # how many headings stay, however narrow the terminal
    rows: Callable[[Content], Iterator[_FigureRow]]


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    folds: bool = False  # it holds names, and not numbers

    @property
    def width(self) -> int:
        texts = (self.heading, *self.cells)
        return max(cell_len(line) for text in texts for line in text.split("\n"))


def print_sweep(console: Console, command: str, jobs: Sequence[JobResult]) -> None:
    spec = _SPECS.get(command, _TableSpec("", ["result"], 1, lambda content: iter(())))
    width = console.width if console.is_terminal else _LOG_WIDTH
    blank = [""] * (len(spec.headings) - 1)
    by_job = [list(spec.rows(job.content)) if job.content else [] for job in jobs]
    subjects = {subject for rows in by_job for subject, _ in rows}
    by_job = [rows or [("", [job.status, *blank])] for job, rows in zip(jobs, by_job, strict=True)]
    rows = [row for own in by_job for row in own]

    def once_a_job(heading: str, cells: Sequence[str], folds: bool = False) -> _Column:
        spaced = ([cell, *[""] * (len(own) - 1)] for cell, own in zip(cells, by_job, strict=True))
        return _Column(heading, [cell for cells in spaced for cell in cells], folds)

    values = {key: _shortened([job.varied[key] for job in jobs]) for key in jobs[0].varied}
    varied = [once_a_job(label(key), cells, True) for key, cells in values.items()]
    others = []
    if any(steps := [_step(job) for job in jobs]):
        others.append(once_a_job("step", steps))
    named_already = len(rows) == len(jobs) and spec.subject in values
    if subjects - {""} and (spec.subject == "figure" or (len(subjects) > 1 and not named_already)):
        others.append(_Column(spec.subject, [subject for subject, _ in rows], True))
    figures = [
        _Column(heading, [cells[at] for _, cells in rows])
        for at, heading in enumerate(spec.headings)
    ]
    figures = [column for column in figures if any(column.cells)]
    names = [once_a_job("job", [job.name for job in jobs])]
    if len(varied) > 1 and _least_width([*names, *varied, *others, *figures[:2]]) > width:
        lines = ([f"{label(key)}={cell}" for cell in cells] for key, cells in values.items())
        spread = map(_spread, zip(*lines, strict=True), map(len, by_job))
        varied = [_Column("settings", [cell for cells in spread for cell in cells], True)]
    columns = [*names, *varied, *others]
    while len(figures) > spec.needed and _least_width([*columns, *figures]) > width:
        figures.pop()
    styles = [
        "red" if job.status == "failed" else None
        for job, own in zip(jobs, by_job, strict=True)
        for _ in own
    ]
    console.print(_table([*columns, *figures], styles, width), crop=False)


def _spread(lines: Sequence[str], rows: int) -> list[str]:
    """A line for each row. The last row takes all that are left."""
    padded = [*lines, *[""] * (rows - len(lines))]
    return [*padded[: rows - 1], "\n".join(padded[rows - 1 :])]


def _least_width(columns: Sequence[_Column]) -> int:
    widths = (min(c.width, _LEAST_NAME_WIDTH) if c.folds else c.width for c in columns)
    return sum(widths) + _GAP * (len(columns) - 1)


def _table(columns: Sequence[_Column], styles: Sequence[str | None], width: int) -> Table:
    """The widest names fold first, and the numbers stay whole."""
    widths = [column.width for column in columns]
    folding = [at for at, column in enumerate(columns) if column.folds]
    while folding and sum(widths) + _GAP * (len(widths) - 1) > width:
        if widths[widest := max(folding, key=widths.__getitem__)] <= _LEAST_NAME_WIDTH // 2:
            break
        widths[widest] -= 1
    # The box draws one space of each gap.
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column, own in zip(columns, widths, strict=True):
        justify: Any = "left" if column.folds else "right"
        table.add_column(column.heading, justify=justify, width=own, overflow="fold")
    for at, style in enumerate(styles):
        table.add_row(*(column.cells[at] for column in columns), style=style)
    return table


def _shortened(values: list[str]) -> list[str]:
    """Paths without the folder that they all share. Nothing else is cut: it tells jobs apart."""
    folders = [value.rstrip("/").split("/")[:-1] for value in {*values} if "/" in value]
    common = takewhile(lambda names: len({*names}) == 1, zip(*folders, strict=False))
    shared = "".join(f"{names[0]}/" for names in common) if len(folders) > 1 else ""
    short = [value.removeprefix(shared) for value in values]
    kept = short if len({*short}) == len({*values}) else values
    return [label(value, 200) for value in kept]


def _step(job: JobResult) -> str:
    step = (job.content or {}).get("result", {}).get("steps", job.step)
    return "" if step is None else f"{step:,}"


def _eval_rows(results: Content) -> Iterator[_FigureRow]:
    for name, own in results["datasets"].items():
        cells = [figure(own["loss"]), interval(own["loss_ci"]), figure(own["perplexity"], 3)]
        kl = own.get("reference", {}).get("kl")
        cells.append("" if kl is None else figure(kl, 6))
        yield label(name), [*cells, figure(own["bits_per_byte"])]


def _task_rows(results: Content) -> Iterator[_FigureRow]:
    mean = [("mean", results["mean"])] if len(results["tasks"]) > 1 else []
    for name, own in [*results["tasks"].items(), *mean]:
        cells = [percent(own["acc"]), percent_interval(own["acc_ci"]), percent(own["acc_norm"])]
        yield label(name), [*cells, figure(own["gold_bits_per_byte"], 3)]


def _named(name: str, own: Content, key: str, is_share: bool) -> _FigureRow:
    value, ends = own[key], own.get(f"{key}_ci")
    if is_share:
        return name, [percent(value), percent_interval(ends) if ends else ""]
    return name, [figure(value), interval(ends) if ends else ""]


def _score_rows(run: Content) -> Iterator[_FigureRow]:
    shares = {"chosen_win_rate": "chosen wins", "dpo_accuracy": "DPO margin above 0"}
    titles = {"mean_token_logprob": "log-prob a token", "kl": "KL", "accuracy": "accuracy"} | shares
    for name, own in run["datasets"].items():
        where = f" on {label(name)}" if len(run["datasets"]) > 1 else ""
        for key in (key for key in titles if key in own):
            yield _named(titles[key] + where, own, key, key in (*shares, "accuracy"))


def _train_rows(record: Content) -> Iterator[_FigureRow]:
    """Held-out figures come first. Older runs have only a loss or an accuracy of each set."""
    result = record["result"]
    valid = {name: {"loss": loss} for name, loss in result.get("valid_loss", {}).items()}
    tasks = {name: {"acc": acc} for name, acc in result.get("valid_acc", {}).items()}
    titles = {"loss": "chosen side's loss" if result.get("valid_pairs") else "loss"}
    for name, own in [
        *result.get("valid", valid).items(),
        *result.get("valid_tasks", tasks).items(),
    ]:
        shares = [key for key in own if key == "acc" or key.endswith("accuracy")]
        for key in (*shares, *(key for key in ("objective_loss", "loss") if key in own)):
            title = titles.get(key, key.replace("_", " "))
            yield _named(label(f"{title} on {name}"), own, key, key in shares)
    yield _named("last batch's loss", result, "loss", False)


def _check_rows(check: Content) -> Iterator[_FigureRow]:
    severities, stats = [finding["severity"] for finding in check["findings"]], check["stats"]
    counts = [severities.count("error"), severities.count("warning")]
    counts += [stats[key] for key in ("records", "target_tokens", "batches")]
    yield "", [f"{count:,}" for count in counts]


_SPECS = {
    "eval-ppl": _TableSpec(
        "data", ["loss", _INTERVAL, "perplexity", "KL", "bits/byte"], 2, _eval_rows
    ),
    "eval-tasks": _TableSpec(
        "task", ["acc", _INTERVAL, "acc_norm", "gold bits/byte"], 2, _task_rows
    ),
    "score-logprobs": _TableSpec("figure", ["value", _INTERVAL], 2, _score_rows),
    "train": _TableSpec("figure", ["value", _INTERVAL], 2, _train_rows),
    "collate-check": _TableSpec(
        "", ["errors", "warnings", "records", "targets", "batches"], 2, _check_rows
    ),
}
