"""A training run's result, from the lines of metrics.jsonl, for the console and the page."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seqtool.errors import counted
from seqtool.report.figures import figure, label, percent
from seqtool.types import Figure

# A plot's title -> a line's name -> its points.
Curves = dict[str, dict[str, list[tuple[float, float]]]]
Figures = Mapping[str, Figure]  # the objective's own, by their keys in metrics.jsonl


def validation_losses(line: Mapping[str, Any], names: Sequence[str]) -> dict[str, float]:
    return {name: line[key] for name in names if (key := f"valid/{name}/loss") in line}


def validation_accuracies(line: Mapping[str, Any]) -> dict[str, float]:
    """Each of `train.valid_tasks` that the line has."""
    named = (re.fullmatch(r"valid/(.*)/acc", key, re.DOTALL) for key in line)
    return {found[1]: line[found[0]] for found in named if found}


def summarise_steps(
    lines: Iterable[Mapping[str, Any]], valid_sets: Sequence[str], own: Figures
) -> tuple[dict[str, Any], Curves]:
    """The `result` of train.json, and the report's curves. There is at least one line."""
    titles = {
        "loss": "Loss",
        **{key: shown.label[:1].upper() + shown.label[1:] for key, shown in own.items()},
    }
    titles |= {"grad_norm": "Gradient norm", "lr": "Learning rate"}
    plots = (*titles.values(), "Validation loss", "Benchmark accuracy", "Gold bits per byte")
    curves: Curves = {title: defaultdict(list) for title in plots}
    totals = dict.fromkeys(("examples", "tokens", "seconds"), 0)
    for line in lines:
        totals = {key: total + line[key] for key, total in totals.items()}
        for key, title in titles.items():
            if key in line:
                curves[title]["training"].append((line["step"], line[key]))
        # An objective with figures of its own has a loss of its own too, unlike validation's.
        plot = "Validation loss" if own else "Loss"
        for name, loss in validation_losses(line, valid_sets).items():
            curves[plot][f"valid/{name}"].append((line["step"], loss))
        for name, accuracy in validation_accuracies(line).items():
            bits = line[f"valid/{name}/gold_bits_per_byte"]
            curves["Benchmark accuracy"][name].append((line["step"], accuracy))
            curves["Gold bits per byte"][name].append((line["step"], bits))
    result = {
        "steps": line["step"],
        "epochs": line["epoch"],
        "first_loss": curves["Loss"]["training"][0][1],
        **{key: line[key] for key in ("loss", *own) if key in line},
        "valid_loss": validation_losses(line, valid_sets),
        **totals,
    }
    if accuracies := validation_accuracies(line):
        result["valid_acc"] = accuracies
    return result, {title: dict(named) for title, named in curves.items() if named}


def describe_finding(finding: Mapping[str, Any]) -> str:
    """One of collate-check's findings, on a line."""
    first = finding["examples"][0]
    place = first["place"] or f"row {first['row']}"
    return (
        f"{finding['rule']} in {counted(finding['count'], 'row')} of {finding['dataset']}, "
        f"first at {place}: {first['detail'].rstrip('.')}."
    )


def headline(result: Mapping[str, Any], own: Figures) -> dict[str, str]:
    figures = {"first loss": figure(result["first_loss"]), "last loss": figure(result["loss"])}
    figures |= {
        f"last {shown.label}": format(result[key], shown.format)
        for key, shown in own.items()
        if key in result
    }
    for name, loss in result["valid_loss"].items():
        figures[f"loss on {label(name)}"] = figure(loss)
    for name, accuracy in result.get("valid_acc", {}).items():
        figures[f"acc on {label(name)}"] = percent(accuracy)
    figures |= {
        "steps": f"{result['steps']:,}",
        "epochs": f"{result['epochs']:.3g}",
        "target tokens": f"{result['tokens']:,}",
        "tokens a second": f"{result['tokens'] / result['seconds']:,.0f}",
    }
    return figures | ({"rows left out": f"{result['skipped']:,}"} if result["skipped"] else {})
