"""What a validation measured, and the flat entries `valid/<name>/<key>` that store it.

metrics.jsonl, train.json and the trackers hold flat entries. This module alone writes and parses
them, and all other code works with a `Validation`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

PREFIX = "valid/"
MOST_GROUPS = 20  # Only a set's largest groups are kept, as each one becomes a curve.

# The entries do not say what is a task and what is a data set, but only tasks have the first of
# these figures, and only data sets have the second. An objective may call a figure `acc` too.
_TASK_MARK = "gold_bits_per_byte"
_SET_MARK = "nll"
# This is the last of eval-ppl's figures. Any that follow it are the objective's.
_LAST_OF_EVALUATION = "without_targets"
_CHANGE = "change"  # as in `valid/<name>/change/<key>`

Result = Mapping[str, Any]  # as in results.json: each figure, with its interval as `<key>_ci`


@dataclass(frozen=True)
class Measurement:
    """A measurement is a figure's value, with its 95% interval if it has one."""

    value: float
    interval: list[float] | None = None


Measurements = dict[str, Measurement]  # by the figure's key


@dataclass(frozen=True)
class HeldOutResult:
    """A held-out result is all that was measured on one data set or one task."""

    figures: Measurements = field(default_factory=dict)
    groups: dict[str, Measurements] = field(default_factory=dict)
    channels: dict[str, Measurements] = field(default_factory=dict)
    reference: Measurements = field(default_factory=dict)  # the comparison with a reference model
    objective_keys: list[str] = field(default_factory=list)  # those of `figures` that it added
    change: Measurements = field(default_factory=dict)  # the paired change from step 0

    def value(self, key: str) -> float | None:
        """Return a figure's value, or None if it was not measured."""
        if key not in self.figures:
            return None
        return self.figures[key].value

    def summary(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return those of `keys` that were measured, in the form of results.json."""
        summary: dict[str, Any] = {}
        for key in keys:
            if key in self.figures:
                summary[key] = self.figures[key].value
                summary[f"{key}_ci"] = self.figures[key].interval
        return summary


@dataclass(frozen=True)
class Validation:
    """A validation holds one model's results by data set and by task. An empty one is false."""

    sets: dict[str, HeldOutResult] = field(default_factory=dict)
    tasks: dict[str, HeldOutResult] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.sets or self.tasks)

    @property
    def results(self) -> dict[str, HeldOutResult]:
        """The tasks' results and then the data sets'. No name is in both."""
        return self.tasks | self.sets

    def without(self, names: Collection[str]) -> Validation:
        """Return this validation without the data sets and tasks of these names."""
        sets = {name: result for name, result in self.sets.items() if name not in names}
        tasks = {name: result for name, result in self.tasks.items() if name not in names}
        return Validation(sets, tasks)

    def updated(self, newer: Validation) -> Validation:
        """Return this validation with the results of `newer`, which replace those of their name."""
        return Validation(self.sets | newer.sets, self.tasks | newer.tasks)

    def with_changes(self, changes: Mapping[str, Result]) -> Validation:
        """Return this validation with the change from step 0 of each data set and task."""
        validation = Validation()
        for name, result in self.results.items():
            results = validation.tasks if name in self.tasks else validation.sets
            results[name] = replace(result, change=_measurements(changes.get(name, {})))
        return validation

    @classmethod
    def from_results(
        cls,
        sets: Mapping[str, Result],
        tasks: Mapping[str, Result],
        objective: Mapping[str, Result] | None = None,
    ) -> Validation:
        """Take the numbers from eval-ppl's and eval-tasks' results, or from their summaries.

        `objective` has the objective's own figures on some of the `sets`.
        """
        validation = cls()
        for name, result in tasks.items():
            groups = _largest_parts(result.get("groups", {}), size="items", key="acc")
            validation.tasks[name] = HeldOutResult(_measurements(result), groups)
        for name, result in sets.items():
            figures = _measurements(result)
            of_objective = _measurements((objective or {}).get(name, {}))
            validation.sets[name] = HeldOutResult(
                figures=figures | of_objective,
                groups=_largest_parts(result.get("groups", {}), size="tokens", key="loss"),
                channels=_largest_parts(result.get("channels", {}), size="tokens", key="loss"),
                reference=_measurements(result.get("reference", {})),
                objective_keys=[key for key in of_objective if key not in figures],
            )
        return validation

    def entries(self) -> dict[str, float]:
        """Flatten the results. An interval becomes `<key>_lower_95` and `<key>_upper_95`."""
        entries: dict[str, float] = {}
        objective_entries: dict[str, float] = {}  # These follow the entries of all the sets.
        for name, result in self.results.items():
            for key, measurement in result.figures.items():
                flattened = _flatten(PREFIX + name, {key: measurement})
                if key in result.objective_keys:
                    objective_entries |= flattened
                else:
                    entries |= flattened
            entries |= _flatten(f"{PREFIX}{name}/reference", result.reference)
            entries |= _flatten(f"{PREFIX}{name}/{_CHANGE}", result.change)
            for group, figures in result.groups.items():
                entries |= _flatten(f"{PREFIX}{name}/groups/{group}", figures)
            for channel, figures in result.channels.items():
                entries |= _flatten(f"{PREFIX}{name}/channels/{channel}", figures)
        return entries | objective_entries

    @classmethod
    def from_entries(cls, line: Mapping[str, Any]) -> Validation:
        """Parse the entries of a stored line. Its other keys are passed over."""
        measurements = _fold_intervals(line)
        task_names = _names_that_have(measurements, _TASK_MARK)
        names = task_names + _names_that_have(measurements, _SET_MARK)
        validation = cls()
        for path, measurement in measurements.items():
            name = _name_in(path, names)
            results = validation.tasks if name in task_names else validation.sets
            result = results.setdefault(name, HeldOutResult())
            _insert(result, path.removeprefix(f"{name}/"), measurement)
        return validation


def entry_key(name: str, key: str) -> str:
    """Return the key under which a data set's or task's figure is stored."""
    return f"{PREFIX}{name}/{key}"


def _measurements(result: Result) -> Measurements:
    measurements = {}
    for key, value in result.items():
        if isinstance(value, int | float):
            interval = result.get(f"{key}_ci")
            measurements[key] = Measurement(value, list(interval) if interval else None)
    return measurements


def _largest_parts(parts: Mapping[str, Result], size: str, key: str) -> dict[str, Measurements]:
    """Return the figure `key` of the groups or channels that have the largest `size`."""
    names = sorted(parts, key=lambda name: -parts[name][size])
    largest = {}
    for name in names[:MOST_GROUPS]:
        figures = _measurements(parts[name])
        if key in figures:
            largest[name] = {key: figures[key]}
    return largest


def _flatten(prefix: str, measurements: Measurements) -> dict[str, float]:
    entries = {}
    for key, measurement in measurements.items():
        entries[f"{prefix}/{key}"] = measurement.value
        if measurement.interval is not None:
            lower, upper = measurement.interval
            entries[f"{prefix}/{key}_lower_95"] = lower
            entries[f"{prefix}/{key}_upper_95"] = upper
    return entries


def _fold_intervals(line: Mapping[str, Any]) -> Measurements:
    """Return a line's entries by `<name>/<key>`, each with its interval's two entries folded in."""
    measurements = {}
    interval_ends: set[str] = set()
    for key, value in line.items():
        if not key.startswith(PREFIX) or value is None or key in interval_ends:
            continue
        ends = [f"{key}_lower_95", f"{key}_upper_95"]
        interval = None
        if all(line.get(end) is not None for end in ends):
            interval = [line[end] for end in ends]
            interval_ends.update(ends)
        measurements[key.removeprefix(PREFIX)] = Measurement(value, interval)
    return measurements


def _names_that_have(paths: Iterable[str], key: str) -> list[str]:
    names = [path.removesuffix(f"/{key}") for path in paths if path.endswith(f"/{key}")]
    changes = {f"{name}/{_CHANGE}" for name in names}  # These repeat the figures' keys.
    return [name for name in names if name not in changes]


def _name_in(path: str, names: list[str]) -> str:
    """Return the name that `path` begins with. A name may contain slashes, as a key may."""
    matches = [name for name in names if path.startswith(f"{name}/")]
    return max(matches, key=len, default=path.partition("/")[0])


def _insert(result: HeldOutResult, path: str, measurement: Measurement) -> None:
    """Put a measurement where `path` says: `<key>`, `groups/<group>/<key>` and so on."""
    section, _, rest = path.partition("/")
    part, _, key = rest.rpartition("/")
    if section == "groups" and "/" in rest:
        result.groups.setdefault(part, {})[key] = measurement
    elif section == "channels" and "/" in rest:
        result.channels.setdefault(part, {})[key] = measurement
    elif section == _CHANGE and rest:
        result.change[rest] = measurement
    elif _LAST_OF_EVALUATION in result.figures:
        result.objective_keys.append(path)
        result.figures[path] = measurement
    else:
        result.figures[path] = measurement
