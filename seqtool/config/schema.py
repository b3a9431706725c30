"""Fields that state their own valid values, and the check that holds them to it."""

from __future__ import annotations

import math
from dataclasses import field, fields, is_dataclass
from typing import Any

from seqtool.errors import ConfigError, did_you_mean


def one_of(default: str | None, *others: str) -> Any:
    """A field that takes its default or one of the other names."""
    return field(default=default, metadata={"choices": [*filter(None, [default]), *others]})


def at_least(lowest: float, default: float | None) -> Any:
    return field(default=default, metadata={"at_least": lowest})


def positive(default: float | None) -> Any:
    return field(default=default, metadata={"above": 0})


def validate(section: Any, prefix: str = "") -> None:
    """Raise ConfigError for the first value out of range in `section` or a section inside it."""
    for entry in fields(section):
        key, value, rule = prefix + entry.name, getattr(section, entry.name), entry.metadata
        if is_dataclass(value):
            validate(value, f"{key}.")
        elif value is None:
            continue
        elif isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{key} must be a finite number, not {value}.")
        elif "choices" in rule and value not in rule["choices"]:
            hint = did_you_mean(str(value), rule["choices"])
            raise ConfigError(f"{key} is one of {', '.join(rule['choices'])}, not '{value}'.{hint}")
        elif "at_least" in rule and value < rule["at_least"]:
            raise ConfigError(f"{key} must be at least {rule['at_least']}, not {value}.")
        elif "above" in rule and value <= rule["above"]:
            raise ConfigError(f"{key} must be above {rule['above']}, not {value}.")
