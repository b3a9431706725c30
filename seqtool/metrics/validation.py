"""Held-out figures, read back from the flat `valid/<name>/<key>` entries of a training step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

StepLine = Mapping[str, Any]  # of metrics.jsonl, or train.json's `initial`
Estimates = dict[str, Any]  # each figure, and its interval or None under `<figure>_ci`

TASK_FIGURES = ("acc", "acc_norm", "gold_bits_per_byte")


def by_importance(keys: Iterable[str]) -> list[str]:
    """Sort figures so that the most telling come first, and an objective's diagnostics last."""
    ends = ("accuracy", "margin", "objective_loss")

    def rank(key: str) -> int:
        own = (number for number, end in enumerate(ends) if key.endswith(end))
        return next(own, len(ends) + (key not in ("loss", "bits_per_byte")))

    return sorted(keys, key=rank)


def is_validated(line: StepLine) -> bool:
    return any(key.startswith("valid/") for key in line)


def estimates(line: StepLine, name: str, keys: Iterable[str]) -> Estimates:
    """Those of `keys` that the line has for a data set or task."""
    found: Estimates = {}
    for key in keys:
        stem = f"valid/{name}/{key}"
        if line.get(stem) is not None:
            ends = [line.get(f"{stem}_lower_95"), line.get(f"{stem}_upper_95")]
            found |= {key: line[stem], f"{key}_ci": None if None in ends else ends}
    return found


def set_estimates(line: StepLine, names: Iterable[str], own: Iterable[str]) -> dict[str, Estimates]:
    """Each set's figures, with the objective's `own`. `loss` is always the language model's."""
    keys = ("objective_loss", *own, "loss", "bits_per_byte")
    return {name: found for name in names if (found := estimates(line, name, keys))}


def task_estimates(line: StepLine) -> dict[str, Estimates]:
    # An objective may call a figure of its own `acc`, so that key does not mark a task.
    names = _between(line, "valid/", "/gold_bits_per_byte")
    return {name: estimates(line, name, TASK_FIGURES) for name in names}


def group_estimates(line: StepLine, name: str) -> dict[str, Estimates]:
    groups = _between(line, f"valid/{name}/groups/", "/loss")
    return {group: estimates(line, f"{name}/groups/{group}", ["loss"]) for group in groups}


def set_names(line: StepLine) -> list[str]:
    """The validation sets of a line. Groups and tasks have no `nll`."""
    return _between(line, "valid/", "/nll")


def _between(line: StepLine, start: str, end: str) -> list[str]:
    return [
        key[len(start) : -len(end)] for key in line if key.startswith(start) and key.endswith(end)
    ]
