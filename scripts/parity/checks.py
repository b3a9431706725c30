"""One figure of seqtool's beside the figure that it must equal."""

from __future__ import annotations

from dataclasses import dataclass

from scripts.bench.markdown import table


@dataclass(frozen=True)
class Check:
    name: str
    found: float
    expected: float
    allowed: float = 0
    relative: bool = False

    @property
    def gap(self) -> float:
        return abs(self.found - self.expected) / (abs(self.expected) if self.relative else 1)

    @property
    def holds(self) -> bool:
        return self.gap <= self.allowed


def print_checks(reference: str, checks: list[Check]) -> None:
    rows = [
        [
            check.name,
            f"{check.found:,.8g}",
            f"{check.expected:,.8g}",
            f"{check.gap:.2g}",
            f"{check.allowed:.2g}{' relative' if check.relative else ''}",
            "yes" if check.holds else "NO",
        ]
        for check in checks
    ]
    table(["", "seqtool", reference, "Gap", "Allowed", "Equal"], rows)
