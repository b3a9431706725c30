"""A comparison of scoring runs as tables and their cells, for the console and the page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from seqtool.compare.item_comparison import figures_of
from seqtool.compare.runs import EvalResult, Finished
from seqtool.report.charts import capitalised
from seqtool.report.compared import Paired
from seqtool.report.formats import (
    MISSING,
    figure,
    formatted,
    formatted_interval,
    interval,
    label,
    percent,
    percent_interval,
)
from seqtool.report.train_tables import TextTable
from seqtool.types import Figure

SHOWN = {
    "acc": Figure("acc", ".1%"),
    "acc_norm": Figure("acc_norm", ".1%"),
    "gold_bits_per_byte": Figure("gold bits per byte", ""),
    "chosen_win_rate": Figure("chosen wins", ".1%"),
    "accuracy": Figure("accuracy", ".1%"),
    "dpo_accuracy": Figure("DPO accuracy", ".1%"),
    "greedy_rate": Figure("greedy rate", ".1%"),
    "loss": Figure("loss", ""),
    "bits_per_byte": Figure("bits per byte", ""),
    "mean_token_logprob": Figure("mean log-prob a token", ""),
}
# score-logprobs' summary has these names for what the comparison calls otherwise.
_IN_SCORES = {"acc": ("chosen_win_rate", "accuracy"), "loss": ("mean_token_logprob",)}


def results_of(comparison: dict[str, Any]) -> dict[str, Any]:
    """A comparison's figures for each data set or task, under the names in the first run."""
    return dict(comparison.get("tasks") or comparison["datasets"])


def shared_figures(family: Paired, name: str) -> list[str]:
    """The figures by which every run can be compared with the first, the main one first."""
    if isinstance(family.runs[0], EvalResult):
        by_loss = all(each["datasets"][name]["loss"] is not None for each in family.comparisons)
        return ["loss" if by_loss else "bits_per_byte"]
    having = [set(figures_of(results_of(each)[name])) for each in family.comparisons]
    return [key for key in SHOWN if all(key in own for own in having)]


def stored_figures(family: Paired, name: str) -> list[str]:
    """As `shared_figures`, but under the keys that each run's own result file uses."""
    renamed = _IN_SCORES if family.runs[0].command == "score-logprobs" else {}
    keys = [own for key in shared_figures(family, name) for own in renamed.get(key, [key])]
    return [key for key in keys if key in family.runs[0].totals[name]]


def own_result(run: Finished, name: str) -> dict[str, Any]:
    """The run's figures for one data set. Where there is only one, its name may differ."""
    return dict(run.totals[name] if len(run.totals) > 1 else next(iter(run.totals.values())))


def set_tables(family: Paired, name: str) -> list[TextTable]:
    """The table of one data set's or task's main figure, unless the runs share no figure."""
    results = [results_of(each)[name] for each in family.comparisons]
    return [_runs_table(family, key, results, name) for key in shared_figures(family, name)[:1]]


def overall_tables(family: Paired) -> Iterator[tuple[str, TextTable]]:
    """The table of all data sets pooled, or of the mean over the tasks, with its title."""
    pooled = family.runs[0].command == "eval-ppl"
    for key in ("loss", "bits_per_byte") if pooled else ("acc", "loss"):
        if all(each.get(key) is not None for each in family.comparisons):
            title = "All data sets, by their tokens" if pooled else "The mean over all"
            yield title, _runs_table(family, key, family.comparisons)
            return


def _runs_table(family: Paired, key: str, results: list[Any], name: str | None = None) -> TextTable:
    """Each run's figure, with its own interval in the data set `name`, and its paired change."""
    (title, style), base = SHOWN[key], family.letters[0]
    has_steps = any(run.step is not None for run in family.runs)
    has_own = name is not None and key in stored_figures(family, name)
    rows = []
    for letter, run, result in zip(family.letters, family.runs, [None, *results], strict=True):
        value = result[key] if result else results[0][f"{key}_baseline"]
        own = own_result(run, name).get(f"{key}_ci") if name else None
        step = MISSING if run.step is None else f"{run.step:,}"
        rows.append(
            [
                f"{letter}: {label(run.model)}",
                *[step] * has_steps,
                formatted(value, style),
                *[formatted_interval(own, style)] * has_own,
                *(_difference_cells(result, key) if result else ["", "", ""]),
            ]
        )
    header = ["Run", *["Step"] * has_steps, capitalised(title), *["95% interval"] * has_own]
    return TextTable([*header, f"Minus {base}", "Paired 95% interval", "It is"], rows)


def _difference_cells(row: dict[str, Any], metric: str) -> list[str]:
    """The paired difference, its interval, and the verdict."""
    cells = (share_cells if f"{metric}_gained" in row else loss_cells)(row, metric)
    return [str(cell) for cell in (*cells[2:4], cells[-1])]


def share_cells(row: dict[str, Any], metric: str) -> list[str | Text]:
    ends = row[f"{metric}_difference_ci"]
    flips = [row[f"{metric}_gained"], row[f"{metric}_lost"]]
    return [
        percent(row[f"{metric}_baseline"]),
        percent(row[metric]),
        percent(row[f"{metric}_difference"], signed=True),
        percent_interval(ends, signed=True),
        *(f"{count:,}" for count in flips),
        _verdict([-ends[1], -ends[0]] if any(flips) else [0, 0]),  # here higher is better
    ]


def loss_cells(row: dict[str, Any], metric: str) -> list[str | Text]:
    ends = row[f"{metric}_difference_ci"]
    return [
        figure(row[f"{metric}_baseline"]),
        figure(row[metric]),
        figure(row[f"{metric}_difference"], signed=True),
        interval(ends, signed=True),
        _verdict(ends),
    ]


def _verdict(ends: list[float] | None) -> Text:
    if ends == [0, 0]:
        return Text("equal")
    if ends and ends[1] < 0:
        return Text("better", "green")
    if ends and ends[0] > 0:
        return Text("worse", "red")
    return Text("unclear")
