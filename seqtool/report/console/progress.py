"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn

from seqtool.errors import SeqtoolError, counted
from seqtool.report.console import progress_console
from seqtool.report.figures import figure, printable
from seqtool.report.train_results import validation_losses
from seqtool.types import Figure, Row, Watcher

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


class ScoringProgress(ProgressLine, Watcher):
    """Tokens a second, running perplexity and time left, for one pass over a data set.

    `reread` gives the rows once more. A background thread adds up their size, so that a large file
    does not delay the start.
    """

    def __init__(self, label: str, reread: Callable[[], Iterable[Row]] | None) -> None:
        super().__init__(label)
        self._started = time.monotonic()
        self._tokens = self._fresh_tokens = 0
        self._logprob = self._size = self._fresh_size = 0.0
        self._total_size: int | None = None
        self._ended = False
        if reread is not None:
            threading.Thread(target=self._measure, args=[reread], daemon=True).start()

    def __exit__(self, *error: object) -> None:
        self._ended = True
        if error[0] is None:  # sizes are rough, and may not have been added up yet
            self._show(1.0)
        super().__exit__(*error)
        if restored := self._tokens - self._fresh_tokens:
            self.note(f"Resumed: {restored:,} tokens were already scored.")

    def _measure(self, reread: Callable[[], Iterable[Row]]) -> None:
        total = 0
        with suppress(SeqtoolError, OSError):  # the pass itself will meet the fault, and report it
            for row in reread():
                if self._ended:
                    return
                total += row.size
            self._total_size = total

    def advance(self, tokens: int, logprob: float, size: float, restored: bool = False) -> None:
        self._tokens += tokens
        self._logprob += logprob
        self._size += size
        if not restored:
            self._fresh_tokens += tokens
            self._fresh_size += size
        self._show(min(self._size / self._total_size, 1.0) if self._total_size else None)

    def _show(self, share: float | None) -> None:
        if not self._tokens:
            return
        seconds = time.monotonic() - self._started
        loss = -self._logprob / self._tokens
        figures = [
            f"{self._tokens:,} tokens",
            f"{self._fresh_tokens / seconds:,.0f} tokens/s",
            f"ppl {math.exp(loss):.2f}" if loss < 20 else f"loss {loss:.1f}",
        ]
        left = None
        if share and share < 0.999 and self._fresh_size:
            left = self._size * (1 / share - 1) * seconds / self._fresh_size
        self.show(share, figures, left)


@contextmanager
def reading(name: str, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of records so far."""
    if not shown:
        yield lambda records: None
        return
    with ProgressLine(f"checking {name}") as line:
        yield lambda records: line.show(None, [counted(records, "record")], None)


class TrainingProgress(ProgressLine):
    """The loss, targets a second and time left. Each validation leaves a line behind."""

    def __init__(
        self, steps: int, valid_sets: Sequence[str], figures: Mapping[str, Figure]
    ) -> None:
        super().__init__("train")
        self._steps, self._valid_sets, self._figures = steps, valid_sets, figures
        self._started = time.monotonic()
        self._taken = self._tokens = 0
        self._seconds = 0.0

    def advance(self, line: Mapping[str, Any]) -> None:
        """`line` is a step's line of metrics.jsonl."""
        step = line["step"]
        self._taken += 1
        self._tokens += line["tokens"]
        self._seconds += line["seconds"]
        figures = [f"step {step:,}/{self._steps:,}", f"loss {figure(line['loss'])}"]
        for key, shown in self._figures.items():  # a label's last word, as the line is short
            figures.append(f"{shown.label.split()[-1]} {line[key]:{shown.format}}")
        figures.append(f"{self._tokens / self._seconds:,.0f} tokens/s")
        left = (self._steps - step) * (time.monotonic() - self._started) / self._taken
        self.show(step / self._steps, figures, left)
        for name, loss in validation_losses(line, self._valid_sets).items():
            self.note(f"step {step:,}: loss {figure(loss)} on {name}")
