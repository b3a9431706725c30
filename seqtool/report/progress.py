"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from seqtool.report.terminal import printable, progress_console

_SECONDS_BETWEEN_LINES = 10


class ProgressLine:
    """A label, a share done and some figures."""

    def __init__(self, label: str) -> None:
        self._label = printable(label)
        self._console = progress_console()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(self._label, total=None, figures="")
        self._printed = time.monotonic()
        self._unprinted: str | None = None

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()
        self._print_line()

    def show(self, share: float | None, figures: list[str], seconds_left: float | None) -> None:
        if share is not None:
            figures = [f"{share:.0%}", *figures]
        if seconds_left:
            figures = [*figures, f"{timedelta(seconds=round(seconds_left))} left"]
        text = "  ".join(figures)
        total = None if share is None else 1.0
        self._bar.update(self._task, total=total, completed=share or 0, figures=text)
        self._unprinted = text
        if (
            not self._console.is_interactive
            and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES
        ):
            self._print_line()

    def note(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    def _print_line(self) -> None:
        if self._unprinted is not None:
            self._console.print(f"{self._label}: {self._unprinted}", soft_wrap=True)
        self._printed, self._unprinted = time.monotonic(), None
