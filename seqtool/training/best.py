"""`train.keep_best`: which validation figure is meant, and whether a step improves on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from seqtool.errors import ConfigError, did_you_mean, either

# How a figure's name ends says whether lower or higher is better.
_LOWER = ("loss", "perplexity", "bits_per_byte", "kl")
_HIGHER = ("logprob", "acc", "acc_norm", "acc_bytes", "acc_mutual_info", "accuracy", "margin")
# `train.keep_best=true` means the first of these that validation has.
_DEFAULTS = ("objective_loss", "weighted_logprob", "loss", "acc")


def is_on(setting: str | None) -> bool:
    return setting is not None and setting.lower() != "false"


def chosen_figure(setting: str, line: Mapping[str, Any]) -> tuple[str, str]:
    """Return the key of the figure that `setting` names in a step's `line`, and max or min."""
    direction, _, name = setting.partition(":")
    if direction not in ("min", "max"):
        direction, name = "", setting
    key = _figure_key(name, line)
    if direction:
        return key, direction
    if key.endswith(_LOWER):
        return key, "min"
    if key.endswith(_HIGHER):
        return key, "max"
    raise ConfigError(
        f"train.keep_best: should '{name}' be high or low? Write max:{name} or min:{name}."
    )


def _figure_key(name: str, line: Mapping[str, Any]) -> str:
    """Find `name` among the keys of `line` that have the form valid/<set>/<figure>.

    If it names no validation set, the first set that has the figure is used.
    """
    keys = [key for key in line if key.startswith("valid/") and not key.endswith("_95")]
    for key in (name, f"valid/{name}"):
        if key in keys:
            return key
    figures = _DEFAULTS if name.lower() == "true" else [name]
    for figure in figures:
        for key in keys:
            if key.split("/", 2)[2] == figure:
                return key
    known = [key.removeprefix("valid/") for key in keys if key.endswith(_LOWER + _HIGHER)]
    hint = did_you_mean(name, known) or f" Choose from {either(known[:12])}."
    raise ConfigError(f"train.keep_best: validation has no figure '{name}'.{hint}")


def candidate(
    setting: str, line: Mapping[str, Any], fingerprints: Mapping[str, str]
) -> dict[str, Any]:
    """Describe a validated step as `result.best` does. `fingerprints` has a hash of each set."""
    key, goal = chosen_figure(setting, line)
    data = next(value for name, value in fingerprints.items() if key.startswith(f"{name}/"))
    return {"figure": key, "goal": goal, "data": data, "step": line["step"], "value": line[key]}


def are_comparable(best: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """A rerun may change the figure, its direction or the validation data."""
    return all(best.get(key) == other[key] for key in ("figure", "goal", "data"))


def is_better(other: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
    """On a tie the earlier step stays the best."""
    new, old = other["value"], best["value"]
    return bool(new > old if other["goal"] == "max" else new < old)
