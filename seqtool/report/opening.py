"""The lines that open a run."""

from __future__ import annotations

from collections.abc import Mapping

from seqtool.report.terminal import say


def print_opening(lines: Mapping[str, str]) -> None:
    for label, text in lines.items():
        say(f"{label:<10} {text}")


def print_switched_off(switched_off: Mapping[str, str], whose: str) -> None:
    for name, why in switched_off.items():
        say(f"The fast path {name} is off for {whose}: {why}.", "yellow")


def print_finished() -> None:
    say("This run had finished. Its stored result follows.")
