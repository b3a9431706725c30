"""A training run's result, from the lines of metrics.jsonl, for the console and the page.

Held-out figures come first. Those of a training batch rest on a few examples, and are named so.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from seqtool.errors import counted
from seqtool.metrics.validation import (
    StepLine,
    by_importance,
    group_estimates,
    is_validated,
    set_estimates,
    task_estimates,
)
from seqtool.report.charts import Chart, capitalised
from seqtool.report.formats import figure, formatted, formatted_interval, label
from seqtool.types import Figure

Figures = Mapping[str, Figure]  # by their keys in metrics.jsonl
# The validation sets that were read as pairs: all, none, or those named.
Pairs = bool | Collection[str]

NOTHING_HELD_OUT = "Nothing was held out. To measure the model on unseen data, set train.valid."
TASK_SHOWN = {"acc": Figure("acc", ".1%"), "gold_bits_per_byte": Figure("gold bits per byte", "")}
_TASK_TITLES = {"acc": "Benchmark accuracy", "gold_bits_per_byte": "Gold bits per byte"}


class Curves(NamedTuple):
    held_out: list[Chart]
    batches: list[Chart]


class HeldOutRow(NamedTuple):
    """One figure of one validation set or task, as text."""

    name: str
    before: str | None
    after: str
    interval: str | None
    rank: int  # its place among its set's figures, from the most telling


def is_pairs(name: str, pairs: Pairs) -> bool:
    return pairs if isinstance(pairs, bool) else name in pairs


def held_out_figures(own: Figures, pairs: bool) -> dict[str, Figure]:
    """What validation gives for a data set, in the order shown. `own` are the objective's."""
    shown = {key: Figure(f.label, ".1%") if f.format == ".0%" else f for key, f in own.items()}
    shown["objective_loss"] = Figure("objective's loss", "")
    shown["loss"] = Figure("chosen side's loss" if pairs else "loss", "")
    return {key: shown[key] for key in by_importance(shown)}


def summarise_steps(
    lines: Iterable[StepLine], valid_sets: Sequence[str], own: Figures, pairs: Pairs = False
) -> tuple[dict[str, Any], Curves]:
    """The `result` of train.json, and the report's curves. There is at least one real step.

    The first line may be step 0, with nothing but the validation before training.
    """
    batch = {"loss": Figure("loss", ""), **own}
    batch |= {"grad_norm": Figure("gradient norm", ""), "lr": Figure("learning rate", "")}
    batches = {key: _batch_chart(key, shown) for key, shown in batch.items()}
    totals = dict.fromkeys(("examples", "tokens", "seconds"), 0)
    validated: list[StepLine] = []
    for line in lines:
        if is_validated(line):
            validated.append(line)
        if line["step"]:
            totals = {key: total + line[key] for key, total in totals.items()}
            for key, chart in batches.items():
                chart.add("training", line["step"], line, key)
    valid, tasks = set_estimates(line, valid_sets, own), task_estimates(line)
    result = {
        "steps": line["step"],
        "epochs": line["epoch"],
        "first_loss": batches["loss"].lines["training"][0][1],
        **{key: line[key] for key in ("loss", *own) if key in line},
        "valid_loss": {name: each["loss"] for name, each in valid.items() if "loss" in each},
        "valid": valid,
        **totals,
    }
    if tasks:
        result["valid_acc"] = {name: each["acc"] for name, each in tasks.items()}
        result["valid_tasks"] = tasks
    if validated and not (first := validated[0])["step"]:
        before = {"valid": set_estimates(first, valid_sets, own)}
        result["before"] = before | {"valid_tasks": task_estimates(first)}
    if of_pairs := [name for name in valid if is_pairs(name, pairs)]:
        result["valid_pairs"] = of_pairs
    held_out = _held_out_charts(validated, valid_sets, own, pairs)
    return result, Curves(held_out, [chart for chart in batches.values() if chart.lines])


def _batch_chart(key: str, shown: Figure) -> Chart:
    title = capitalised(shown.label) + ("" if key in ("grad_norm", "lr") else " of each batch")
    return Chart(title, shown.label, shown.format.endswith("%"))


def _held_out_charts(
    lines: Sequence[StepLine], valid_sets: Sequence[str], own: Figures, pairs: Pairs
) -> list[Chart]:
    charts: dict[tuple[int, str, str], Chart] = {}

    def chart(place: int, key: str, title: str, shown: Figure) -> Chart:
        new = Chart(capitalised(title), shown.label, shown.format.endswith("%"))
        return charts.setdefault((place, key, title), new)

    for line in lines:
        step = line["step"]
        for name, result in set_estimates(line, valid_sets, own).items():
            figures = held_out_figures(own, is_pairs(name, pairs))
            for key, shown in figures.items():
                chart(0, key, shown.label, shown).add(f"valid/{name}", step, result, key)
            title = f"{figures['loss'].label} on {label(name)}, by group"
            for group, part in group_estimates(line, name).items():
                chart(1, name, title, figures["loss"]).add(group, step, part, "loss")
        for name, result in (tasks := task_estimates(line)).items():
            for key, shown in TASK_SHOWN.items():
                (drawn := chart(2, key, _TASK_TITLES[key], shown)).add(name, step, result, key)
                if key == "acc" and len(tasks) == 1 and line.get(f"valid/{name}/chance"):
                    drawn.levels["chance"] = line[f"valid/{name}/chance"]
    in_order = sorted(charts, key=lambda each: each[0])
    return [part for each in in_order for part in charts[each].split()]


def held_out(result: Mapping[str, Any], own: Figures) -> Iterator[HeldOutRow]:
    """The last validation, beside the one before the first step."""
    # The first release stored only these two.
    stored = {
        "valid": {name: {"loss": loss} for name, loss in result["valid_loss"].items()},
        "valid_tasks": {name: {"acc": acc} for name, acc in result.get("valid_acc", {}).items()},
    }
    for section, older in stored.items():
        for name, after in result.get(section, older).items():
            before = result.get("before", {}).get(section, {}).get(name, {})
            figures = held_out_figures(own, name in result.get("valid_pairs", ()))
            shown = figures if section == "valid" else {"acc": TASK_SHOWN["acc"]}
            for rank, key in enumerate(key for key in shown if key in after):
                (title, style), ends = shown[key], after.get(f"{key}_ci")
                yield HeldOutRow(
                    f"{label(title)} on {label(name)}",
                    formatted(before[key], style) if key in before else None,
                    formatted(after[key], style),
                    formatted_interval(ends, style) if ends else None,
                    rank,
                )


def describe_best(best: Mapping[str, Any], own: Figures) -> str:
    """What `train.keep_best` chose, without its folder."""
    key = best["figure"].rpartition("/")[2]
    style = ".1%" if key.startswith("acc") or key.endswith("accuracy") else ""
    if shown := (held_out_figures(own, False) | TASK_SHOWN).get(key):
        style = shown.format
    figure, value = label(best["figure"]), formatted(best["value"], style)
    return f"The best {figure}{best_since(best)} was {value}, after step {best['step']:,}."


def best_since(best: Mapping[str, Any]) -> str:
    """A phrase for when keep_best was only turned on at a later step, or else nothing."""
    return f" from step {best['since']:,} on" if best.get("since") else ""


def extent(result: Mapping[str, Any]) -> dict[str, str]:
    """How much was trained."""
    figures = {
        "steps": f"{result['steps']:,}",
        "epochs": f"{result['epochs']:.3g}",
        "target tokens": f"{result['tokens']:,}",
        "tokens a second": f"{result['tokens'] / result['seconds']:,.0f}",
    }
    return figures | ({"rows left out": f"{result['skipped']:,}"} if result["skipped"] else {})


def batch_figures(result: Mapping[str, Any], own: Figures) -> dict[str, str]:
    figures = {
        "first training batch: loss": figure(result["first_loss"]),
        "last training batch: loss": figure(result["loss"]),
    }
    return figures | {
        f"last training batch: {label(shown.label)}": format(result[key], shown.format)
        for key, shown in own.items()
        if key in result
    }


def describe_finding(finding: Mapping[str, Any]) -> str:
    """One of collate-check's findings, on a line."""
    first = finding["examples"][0]
    place = first["place"] or f"row {first['row']}"
    return (
        f"{finding['rule']} in {counted(finding['count'], 'row')} of {finding['dataset']}, "
        f"first at {place}: {first['detail'].rstrip('.')}."
    )
