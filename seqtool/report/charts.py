"""What a chart shows, before it is drawn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# x and y, and then the two ends of y's interval if it has one.
Point = tuple[float, ...]


@dataclass
class Chart:
    title: str
    y_label: str
    percent: bool = False  # the values are shares
    note: str = ""
    lines: dict[str, list[Point]] = field(default_factory=dict)
    levels: dict[str, float] = field(default_factory=dict)  # values that hold at every step

    def add(self, line: str, step: float, result: Mapping[str, Any], key: str) -> None:
        """The figure `key` of a result, with any interval under `<key>_ci`."""
        if result.get(key) is not None:
            point = (step, result[key], *(result.get(f"{key}_ci") or ()))
            self.lines.setdefault(line, []).append(point)


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves "KL" as it is."""
    return text[:1].upper() + text[1:]
