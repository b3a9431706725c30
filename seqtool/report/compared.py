"""What `seqtool compare` found, for the console and the page."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from seqtool.compare.runs import Finished
from seqtool.compare.train_runs import TrainRun


@dataclass
class Paired:
    """Runs of one command on the same data."""

    runs: list[Finished]
    letters: list[str]
    comparisons: list[dict[str, Any]]  # of each run after the first, against the first
    curves: dict[str, list[Finished]]


@dataclass
class Trained:
    runs: list[TrainRun]
    letters: list[str]
    comparison: dict[str, Any]


def letter(number: int) -> str:
    """A to Z, then A1 to Z1, and so on."""
    return chr(ord("A") + number % 26) + str(number // 26 or "")
