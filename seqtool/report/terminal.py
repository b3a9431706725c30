"""The two consoles. Users' text is printed as text: no markup, emoji codes or escape codes."""

from __future__ import annotations

import re

from rich.console import Console

# Control characters but tab and newline, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal spelled out as an escape."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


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
