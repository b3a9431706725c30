"""What a chart shows, before it is drawn."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# x and y, and then the two ends of y's interval if it has one.
Point = tuple[float, ...]
MOST_BANDS = 6  # more than these in one plot cannot be told apart


@dataclass
class Chart:
    title: str
    y_label: str
    percent: bool = False  # the values are shares
    note: str = ""
    warning: str = ""
    lines: dict[str, list[Point]] = field(default_factory=dict)
    levels: dict[str, float] = field(default_factory=dict)  # values that hold at every step

    def add(self, line: str, step: float, result: Mapping[str, Any], key: str) -> None:
        """The figure `key` of a result, with any interval under `<key>_ci`."""
        if result.get(key) is not None:
            point = (step, result[key], *(result.get(f"{key}_ci") or ()))
            self.lines.setdefault(line, []).append(point)

    def split(self) -> list[Chart]:
        """Split into as few charts as keep each within MOST_BANDS lines."""
        names = list(self.lines)
        count = -(-len(names) // MOST_BANDS)
        parts = (
            names[n * len(names) // count : (n + 1) * len(names) // count] for n in range(count)
        )
        return [
            replace(
                self,
                title=self.title + f" ({number} of {count})" * (count > 1),
                lines={name: self.lines[name] for name in part},
            )
            for number, part in enumerate(parts, 1)
        ]


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves "KL" as it is, and a key such as acc_norm too."""
    return text if re.match(r"acc(_|\b)", text) else text[:1].upper() + text[1:]
