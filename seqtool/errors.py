"""Errors that the command line shows as a few plain lines, each with its exit code."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Iterable
from typing import NoReturn

DEBUG = "SEQTOOL_DEBUG"  # This environment variable shows tracebacks and the libraries' warnings.


class SeqtoolError(Exception):
    """This failure is expected. Its message says what happened, where, and how to fix it."""

    exit_code = 1


class RunError(SeqtoolError):
    """The run could not finish, though its config and input were in order."""


class ConfigError(SeqtoolError, ValueError):
    """The command was used wrongly, or a setting is bad."""

    exit_code = 2


class DataError(SeqtoolError, ValueError):
    """The input cannot be used. The message names the file, and the line where there is one."""

    exit_code = 2


class BadRecord(DataError):
    """One record is unusable. The message is the cause alone: the catcher knows the place."""


class Damaged(DataError):
    """A file that seqtool stored no longer holds what was written."""


def end_process(message: str) -> NoReturn:
    """Exit from a background thread, which cannot raise in the main one. Saved work survives."""
    print(message, file=sys.stderr, flush=True)
    os._exit(RunError.exit_code)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence on the nearest of `known`, to end a message, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    if nearest:
        return f" Did you mean '{nearest[0]}'?"
    return ""


def either(options: list[str]) -> str:
    """Join the options as `a`, `a or b` or `a, b or c`."""
    leading = ", ".join(options[:-1])
    last = options[-1]
    if leading and last:
        return f"{leading} or {last}"
    return leading or last


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 row` or `1,024 rows`."""
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"
