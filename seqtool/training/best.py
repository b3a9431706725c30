"""`train.keep_best`: which validation figure is meant, and whether a step improves on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from seqtool.errors import ConfigError, did_you_mean, either
from seqtool.figures import Figure, TrainingFigures, figure_of
from seqtool.metrics.steps import StepLog
from seqtool.metrics.validation import PREFIX, Validation, entry_key

# `train.keep_best=true` means the first of these that validation has.
_DEFAULTS = ("objective_loss", "weighted_logprob", "loss", "acc")
_GOALS = {"lower": "min", "higher": "max"}
_MOST_SUGGESTED = 12


@dataclass(frozen=True)
class HeldOutFigure:
    """A held-out figure is one value of a validation, by which a step can be judged."""

    name: str  # of the data set or task
    path: str  # within its results, such as "loss" or "groups/code/loss"
    figure: Figure
    value: float

    @property
    def key(self) -> str:
        return entry_key(self.name, self.path)


def is_on(setting: str | None) -> bool:
    return setting is not None and setting.lower() != "false"


def chosen_figure(
    setting: str, validation: Validation, objective_figures: Mapping[str, Figure]
) -> tuple[HeldOutFigure, str]:
    """Return the figure that `setting` names, and "max" or "min" as the goal for it."""
    goal, _, name = setting.partition(":")
    if goal not in _GOALS.values():
        goal = ""
        name = setting
    chosen = _find(name, list(_held_out_figures(validation, objective_figures)))
    if goal:
        return chosen, goal
    if chosen.figure.better not in _GOALS:
        raise ConfigError(
            f"train.keep_best: should '{name}' be high or low? Write max:{name} or min:{name}."
        )
    return chosen, _GOALS[chosen.figure.better]


def candidate(
    setting: str,
    log: StepLog,
    fingerprints: Mapping[str, str],
    objective_figures: Mapping[str, Figure],
) -> dict[str, Any]:
    """Describe a validated step as `result.best` does. `fingerprints` has a hash of each set."""
    chosen, goal = chosen_figure(setting, log.validation, objective_figures)
    return {
        "figure": chosen.key,
        "goal": goal,
        "data": fingerprints[chosen.name],
        "step": log.step,
        "value": chosen.value,
    }


def are_comparable(best: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Say whether two steps were judged alike. A rerun may change the figure, goal or data."""
    return all(best.get(key) == other[key] for key in ("figure", "goal", "data"))


def is_better(other: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
    """Say whether `other` beats `best`. On a tie the earlier step stays the best."""
    if other["goal"] == "max":
        return bool(other["value"] > best["value"])
    return bool(other["value"] < best["value"])


def _held_out_figures(
    validation: Validation, objective_figures: Mapping[str, Figure]
) -> Iterator[HeldOutFigure]:
    figures = TrainingFigures(objective_figures)
    for name, result in validation.results.items():
        for key, measurement in result.figures.items():
            if key.endswith("_95"):  # The end of a bootstrap's interval is no figure.
                continue
            figure = figure_of(key) if name in validation.tasks else figures.held_out(name, key)
            yield HeldOutFigure(name, key, figure, measurement.value)
        for kind, parts in (("groups", result.groups), ("channels", result.channels)):
            for part, measurements in parts.items():
                for key, measurement in measurements.items():
                    path = f"{kind}/{part}/{key}"
                    yield HeldOutFigure(name, path, figure_of(key), measurement.value)


def _find(name: str, choices: list[HeldOutFigure]) -> HeldOutFigure:
    """Find the figure called `name`. If that names no set, take the first set that has it."""
    for choice in choices:
        if choice.key in (name, PREFIX + name):
            return choice
    paths = _DEFAULTS if name.lower() == "true" else (name,)
    for path in paths:
        for choice in choices:
            if choice.path == path:
                return choice
    known = []
    for choice in choices:
        if choice.figure.better in _GOALS:
            known.append(f"{choice.name}/{choice.path}")
    hint = did_you_mean(name, known) or f" Choose from {either(known[:_MOST_SUGGESTED])}."
    raise ConfigError(f"train.keep_best: validation has no figure '{name}'.{hint}")
