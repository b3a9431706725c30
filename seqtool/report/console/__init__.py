"""The two consoles. Users' text is printed as text: no markup, emoji codes or escape codes."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console

from seqtool.messages import LOGGER, say
from seqtool.report.formats import packed


def results_console() -> Console:
    return _console(stderr=False)


def progress_console() -> Console:
    return _console(stderr=True)


class _MessageHandler(logging.Handler):
    """This handler writes each message to stderr, and a warning in yellow."""

    def handle(self, record: logging.LogRecord) -> bool:
        console = progress_console()
        style = "yellow" if record.levelno >= logging.WARNING else None
        message = record.getMessage()
        if console.is_terminal:
            message = _broken_between_sentences(message, console.width)
        with console.capture() as capture:
            console.print(message, soft_wrap=True, style=style)
        # A progress bar stands in for sys.stderr, and puts what is written there above itself.
        print(capture.get(), end="", file=sys.stderr, flush=True)
        return True


def _broken_between_sentences(message: str, width: int) -> str:
    """Fit a message to `width` without a break in a sentence, which may hold a path to copy."""
    lines = []
    for line in message.split("\n"):
        lines += packed(re.split(r"(?<=\.) (?=[A-Za-z])", line), width, " ")
    return "\n".join(lines)


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Show seqtool's messages as the command line does, whatever Hydra makes of the root logger."""
    handlers = LOGGER.handlers
    level = LOGGER.level
    propagate = LOGGER.propagate
    LOGGER.handlers = [_MessageHandler()]
    LOGGER.propagate = False
    LOGGER.setLevel(logging.INFO)
    LOGGER.disabled = False  # hydra/job_logging=disabled switches off every logger that exists.
    try:
        yield
    finally:
        LOGGER.handlers = handlers
        LOGGER.propagate = propagate
        LOGGER.setLevel(level)


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # A log has no edge, and a sentence on one line is easier to search.
    return console


def print_opening(lines: Mapping[str, str]) -> None:
    """Say what is about to run, with a line for each label."""
    for label, text in lines.items():
        say(f"{label:<10} {text}")
