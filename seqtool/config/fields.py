"""Dataclass fields for settings.

Each declares its valid values, the commands that use it, and whether a rerun must repeat it.
Provenance and the checks on resuming follow from that. A new setting therefore needs only its
field, a docstring below it, and `make reference`. Make it off by default, because a stored run that
lacks a setting is taken to have had it off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import field, fields, is_dataclass
from enum import Flag, auto
from typing import Any, NamedTuple, TypeVar

from seqtool.errors import ConfigError, did_you_mean

T = TypeVar("T")


class Command(Flag):
    COLLATE_CHECK = auto()
    EVAL_PPL = auto()
    SCORE_LOGPROBS = auto()
    TRAIN = auto()
    EVAL_TASKS = auto()
    EXPORT = auto()

    def __str__(self) -> str:
        return str(self.name).lower().replace("_", "-")


class Binds(Flag):
    """Binds says what a setting decides, and so which stored work a change to it invalidates."""

    NOTHING = 0
    ROWS = auto()  # which rows are read
    TOKENS = auto()  # a row's tokens and targets
    WORK = auto()  # the scores of those tokens, or the trained weights
    FILES = auto()  # only how the scores are written, so saved progress stays valid


ANY_COMMAND = ~Command(0)
WITH_DATA = ~Command.EXPORT


class Setting(NamedTuple):
    key: str
    value: Any
    declared: dict[str, Any]  # its section's declarations, overridden by its own


def section(used_by: Command = WITH_DATA, binds: Binds = Binds.NOTHING) -> Callable[[T], T]:
    """Declare for all fields of a dataclass what they do not declare themselves."""

    def declare(schema: Any) -> Any:
        schema._declared = {"used_by": used_by, "binds": binds}
        return schema

    return declare


def setting(default: Any, **declared: Any) -> Any:
    """Make a field with its own `used_by` or `binds`."""
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy(default), metadata=declared)
    return field(default=default, metadata=declared)


def one_of(default: str | None, *others: str, **declared: Any) -> Any:
    choices = [default, *others] if default else list(others)
    return setting(default, choices=choices, **declared)


def at_least(lowest: float, default: float | None, **declared: Any) -> Any:
    return setting(default, at_least=lowest, **declared)


def positive(default: float | None, **declared: Any) -> Any:
    return setting(default, above=0, **declared)


def all_settings(values: Any, prefix: str = "") -> Iterator[Setting]:
    """Yield every setting of a config or a section, with nested ones, under its dotted key."""
    for entry in fields(values):
        key = prefix + entry.name
        value = getattr(values, entry.name)
        if is_dataclass(value):
            yield from all_settings(value, f"{key}.")
        else:
            yield Setting(key, value, {**values._declared, **entry.metadata})


def bound_settings(
    values: Any, binds: Binds, command: Command = ANY_COMMAND, prefix: str = ""
) -> dict[str, Any]:
    """Return the settings that `command` uses and that decide any of `binds`."""
    return {
        key: value
        for key, value, declared in all_settings(values, prefix)
        if declared["binds"] & binds and declared["used_by"] & command
    }


def changed_keys(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the settings that differ. One that the stored run lacks counts as off in it."""
    stored = _without_usual_alpha(stored)
    current = _without_usual_alpha(current)
    added = [key for key in current if key not in stored and current[key]]
    return [key for key in [*stored, *added] if _differ(stored.get(key), current.get(key))]


def _differ(stored: Any, current: Any) -> bool:
    # No list is the same as an empty one.
    if stored in (None, []) and current in (None, []):
        return False
    return bool(stored != current)


def _without_usual_alpha(settings: dict[str, Any]) -> dict[str, Any]:
    """LoRA's alpha is stored as it was given, but twice the rank is the same as leaving it out."""
    rank = settings.get("train.lora.rank")
    if rank and settings.get("train.lora.alpha") == 2 * rank:
        return settings | {"train.lora.alpha": None}
    return settings


def validate(values: Any, prefix: str = "") -> None:
    """Raise ConfigError for the first value that is out of range."""
    for key, value, rule in all_settings(values, prefix):
        if value is None:
            continue
        if "or_word" in rule and isinstance(value, str):
            if value == rule["or_word"]:
                continue
            raise ConfigError(f"{key} is a whole number or {rule['or_word']}, not '{value}'.")
        if isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{key} must be a finite number, not {value}.")
        if "choices" in rule and value not in rule["choices"]:
            hint = did_you_mean(str(value), rule["choices"])
            raise ConfigError(f"{key} is one of {', '.join(rule['choices'])}, not '{value}'.{hint}")
        if "at_least" in rule and value < rule["at_least"]:
            raise ConfigError(f"{key} must be at least {rule['at_least']}, not {value}.")
        if "above" in rule and value <= rule["above"]:
            raise ConfigError(f"{key} must be above {rule['above']}, not {value}.")
