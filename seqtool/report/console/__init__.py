"""The two consoles. Users' text is printed as text: no markup, emoji codes or escape codes."""

from __future__ import annotations

from collections.abc import Mapping

from rich.console import Console

from seqtool.report.figures import printable


def results_console() -> Console:
    return _console(stderr=False)


def progress_console() -> Console:
    return _console(stderr=True)


def say(message: str, style: str | None = None) -> None:
    """One line on stderr, which is never folded."""
    progress_console().print(printable(message), soft_wrap=True, style=style)


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log has no edge, and rich would cut numbers at 80 columns
    return console


def print_opening(lines: Mapping[str, str]) -> None:
    for label, text in lines.items():
        say(f"{label:<10} {text}")
