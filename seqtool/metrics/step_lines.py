"""A training run's figures by step, from metrics.jsonl and train.json together."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from seqtool.metrics.validation import StepLine


def comparable_lines(record: Mapping[str, Any], logged: Iterable[StepLine]) -> Iterator[StepLine]:
    """Step 0 if it was validated, then the `logged` steps. `record` is the content of train.json.

    A rerun may give a validation set other data under the same name. The log keeps the figures on
    the earlier data, but they are left out here, so that no curve joins two different sets.
    """
    if record.get("initial"):
        yield record["initial"]
    final = record.get("final") or {}
    for line in logged:
        replaced = []
        for name, first_step in record.get("valid_since", {}).items():
            if line["step"] < first_step:
                replaced.append(name)
        line = without_sets(line, replaced)
        if line["step"] == final.get("step"):
            line |= final
        yield line


def without_sets(line: StepLine, names: Collection[str]) -> dict[str, Any]:
    """The line without the figures of some validation sets, each named as `valid/<set>`."""
    prefixes = tuple(f"{name}/" for name in names)
    return {key: value for key, value in line.items() if not key.startswith(prefixes)}
