"""A training run's result, from the lines of metrics.jsonl: in the console, and as a page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from seqtool.errors import counted
from seqtool.report.figures import figure, label
from seqtool.report.html import write_page
from seqtool.report.plots import line_plot
from seqtool.report.terminal import printable, results_console
from seqtool.types import Figure

# A plot's title -> a line's name -> its points.
Curves = dict[str, dict[str, list[tuple[float, float]]]]
Figures = Mapping[str, Figure]  # the objective's own, by their keys in metrics.jsonl


def validation_losses(line: Mapping[str, Any], names: Sequence[str]) -> dict[str, float]:
    return {name: line[key] for name in names if (key := f"valid/{name}/loss") in line}


def summarise_steps(
    lines: Iterable[Mapping[str, Any]], valid_sets: Sequence[str], own: Figures
) -> tuple[dict[str, Any], Curves]:
    """The `result` of train.json, and the report's curves. There is at least one line."""
    titles = {"loss": "Loss", **{key: shown.label.capitalize() for key, shown in own.items()}}
    titles |= {"grad_norm": "Gradient norm", "lr": "Learning rate"}
    curves: Curves = {title: defaultdict(list) for title in (*titles.values(), "Validation loss")}
    totals = dict.fromkeys(("examples", "tokens", "seconds"), 0)
    for line in lines:
        totals = {key: total + line[key] for key, total in totals.items()}
        for key, title in titles.items():
            curves[title]["training"].append((line["step"], line[key]))
        # An objective with figures of its own has a loss of its own too, unlike validation's.
        plot = "Validation loss" if own else "Loss"
        for name, loss in validation_losses(line, valid_sets).items():
            curves[plot][f"valid/{name}"].append((line["step"], loss))
    result = {
        "steps": line["step"],
        "epochs": line["epoch"],
        "first_loss": curves["Loss"]["training"][0][1],
        **{key: line[key] for key in ("loss", *own)},
        "valid_loss": validation_losses(line, valid_sets),
        **totals,
    }
    return result, {title: dict(named) for title, named in curves.items() if named}


def describe_finding(finding: Mapping[str, Any]) -> str:
    """One of collate-check's findings, on a line."""
    first = finding["examples"][0]
    place = first["place"] or f"row {first['row']}"
    return (
        f"{finding['rule']} in {counted(finding['count'], 'row')} of {finding['dataset']}, "
        f"first at {place}: {first['detail'].rstrip('.')}."
    )


def print_result(result: Mapping[str, Any], own: Figures, model: Path, report: Path) -> None:
    table = Table.grid(padding=(0, 3))
    table.add_column()
    table.add_column(justify="right")
    for row in _figures(result, own).items():
        table.add_row(*row)
    console = results_console()
    console.print(table)
    console.print(f"\nThe model is in {printable(str(model))}", soft_wrap=True)
    console.print(f"The report is {printable(str(report))}", soft_wrap=True)


def write_report(
    path: Path,
    result: Mapping[str, Any],
    own: Figures,
    curves: Curves,
    setup: Mapping[str, str],
    datasets: Mapping[str, Mapping[str, Any]],
) -> None:
    write_page(
        path,
        "train.html",
        setup={key: label(value, 100) for key, value in setup.items()},
        figures=_figures(result, own),
        plots={title: line_plot(lines, "step", title.lower()) for title, lines in curves.items()},
        findings=[describe_finding(f) for data in datasets.values() for f in data["findings"]],
    )


def _figures(result: Mapping[str, Any], own: Figures) -> dict[str, str]:
    figures = {"first loss": figure(result["first_loss"]), "last loss": figure(result["loss"])}
    figures |= {
        f"last {shown.label}": format(result[key], shown.format) for key, shown in own.items()
    }
    for name, loss in result["valid_loss"].items():
        figures[f"loss on {label(name)}"] = figure(loss)
    figures |= {
        "steps": f"{result['steps']:,}",
        "epochs": f"{result['epochs']:.3g}",
        "target tokens": f"{result['tokens']:,}",
        "tokens a second": f"{result['tokens'] / result['seconds']:,.0f}",
    }
    return figures | ({"rows left out": f"{result['skipped']:,}"} if result["skipped"] else {})
