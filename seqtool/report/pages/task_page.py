"""eval-tasks' report.html. Every list in it has a limit, so its size has one."""

from __future__ import annotations

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from seqtool.metrics.accuracy import ACCURACIES, Mistake
from seqtool.report import formats as figures
from seqtool.report.console.eval_table import TableRow
from seqtool.report.console.task_table import task_notes
from seqtool.report.pages import write_page
from seqtool.report.pages.plots import interval_plot

MAX_ROWS = 200
_MOST_PLOTTED = 70  # all of MMLU's or BLiMP's groups
_MOST_MISTAKES, _MOST_CHOICES, _MOST_CHARACTERS = 40, 12, 600


def write_report(
    path: Path, results: dict[str, Any], mistakes: dict[str, list[Mistake]], setup: dict[str, str]
) -> None:
    """`setup` says what ran, for people: it has "model" and "tasks", and anything else."""
    tasks = results["tasks"]
    rows: list[TableRow] = []
    for name, result in tasks.items():
        rows += [(name, False, result), *((g, True, own) for g, own in result["groups"].items())]
    if len(tasks) > 1:
        rows.insert(0, ("mean of the tasks", False, results["mean"]))
    plots = {"Accuracy by task": _plot(tasks)}
    for name, result in islice(((n, r) for n, r in tasks.items() if r["groups"]), 4):
        plots[f"{name} by {result['group_by']}"] = _plot(result["groups"])
    each = max(1, _MOST_MISTAKES // len(tasks))
    worst = [(name, _shown(mistake)) for name, own in mistakes.items() for mistake in own[:each]]
    write_page(
        path,
        "tasks.html",
        show=figures,
        setup=setup,
        mean=results["mean"],
        several=len(tasks) > 1,
        accuracies=[key for key in ACCURACIES if any(key in result for result in tasks.values())],
        rows=rows[:MAX_ROWS],
        more_rows=len(rows) - MAX_ROWS,
        notes=list(islice(task_notes(results), MAX_ROWS)),
        plots=plots,
        mistakes=worst[:_MOST_MISTAKES],
    )


def _plot(results: dict[str, Any]) -> Markup:
    largest = sorted(results.items(), key=lambda each: -each[1]["items"])[:_MOST_PLOTTED]
    largest.sort(key=lambda each: -each[1]["acc"])
    rows = [(name, 100 * own["acc"], [100 * end for end in own["acc_ci"]]) for name, own in largest]
    chances = [own["chance"] and 100 * own["chance"] for _, own in largest]
    return interval_plot(rows, "acc in % with its 95% interval; a bar marks chance", chances)


def _shown(mistake: Mistake) -> dict[str, Any]:
    """A mistake for the page: the likeliest choices and the gold one, with their probabilities."""
    logprobs = np.array(mistake.logprobs)
    shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
    listed = sorted({*np.argsort(-logprobs)[:_MOST_CHOICES].tolist(), mistake.gold})
    choices = [
        {
            "text": _shortened(mistake.choices[at]),
            "logprob": logprobs[at],
            "share": shares[at],
            "is_gold": at == mistake.gold,
            "is_picked": at == logprobs.argmax(),
        }
        for at in listed
    ]
    return mistake._asdict() | {
        "prompt": _shortened(mistake.prompt),
        "target": mistake.target and _shortened(mistake.target),
        "choices": choices if len(logprobs) > 1 else [],
    }


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"
