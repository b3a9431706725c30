"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

from rich.cells import cell_len
from rich.live import Live

from seqtool.data.loader import Loader
from seqtool.data.readers.paths import needs_datasets
from seqtool.errors import SeqtoolError, counted
from seqtool.messages import printable, say
from seqtool.metrics.validation import set_estimates, task_estimates
from seqtool.report.console import progress_console
from seqtool.report.console.bar import Bar, Status, packed
from seqtool.report.formats import figure, formatted, label
from seqtool.report.train_results import TASK_SHOWN, Pairs, held_out_figures, is_pairs
from seqtool.runtime.world import World
from seqtool.types import Figure, Progress, Row

_SECONDS_BETWEEN_LINES = 10


class ProgressLine(Progress):
    """A label, a share done and some figures."""

    def __init__(self, label: str) -> None:
        self._label = printable(label)
        self._console = progress_console()
        self._bar = Bar(self._label)
        self._live = Live(
            self._bar,
            console=self._console,
            refresh_per_second=10,
            transient=True,
            redirect_stdout=False,
        )
        self._printed = time.monotonic()
        self._unprinted: Status | None = None

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_interactive:
            self._live.stop()
        self._print_line()

    def show(
        self,
        share: float | None,
        figures: list[str],
        seconds_left: float | None,
        details: Sequence[str] = (),
    ) -> None:
        """`details` stay together, on a line of their own if the first has no room for them."""
        left = f"{timedelta(seconds=round(seconds_left))} left" if seconds_left else ""
        self._bar.status = self._unprinted = Status(share, figures, details, left)
        if (
            not self._console.is_interactive
            and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES
        ):
            self._print_line()

    def _print_line(self) -> None:
        if self._unprinted is not None:
            first, *others = self._unprinted.pieces() or [""]
            width = self._console.width - 2
            lines = packed([f"{self._label}: {first}", *others], width, "  ")
            self._console.print("\n  ".join(lines), soft_wrap=True)
        self._printed, self._unprinted = time.monotonic(), None


class _ReadingProgress(ProgressLine):
    """A count of "records", or the "share" of some work that is done."""

    _records = 0

    def advance(self, done: Mapping[str, Any]) -> None:
        self._records += done.get("records", 0)
        self.show(done.get("share"), [counted(self._records, "record")] * bool(self._records), None)


def reading(world: World, label: str) -> Progress:
    return _ReadingProgress(label) if world.is_main else Progress()


class ScoringProgress(ProgressLine):
    """Tokens a second, running perplexity and time left, for one pass over a data set.

    Unless an earlier pass has added up the rows' size, a background thread reads them once more to
    do so, so that a large file does not delay the start.
    """

    def __init__(self, label: str, loader: Loader) -> None:
        super().__init__(label)
        self._started = time.monotonic()
        self._tokens = self._fresh_tokens = 0
        self._logprob = self._size = self._fresh_size = 0.0
        self._total_size: int | None = getattr(loader.rows, "size", None)
        self._ended, self._has_perplexity = False, loader.encoder.has_perplexity
        # A stream from the Hub would be downloaded twice.
        if self._total_size is None and not needs_datasets(loader.data):
            threading.Thread(target=self._measure, args=[loader.rows], daemon=True).start()

    def __exit__(self, *error: object) -> None:
        self._ended = True
        if error[0] is None:  # sizes are rough, and may not have been added up yet
            self._show(1.0)
        super().__exit__(*error)
        if restored := self._tokens - self._fresh_tokens:
            say(f"Resumed: {restored:,} tokens were already scored.")

    def _measure(self, reread: Callable[[], Iterable[Row]]) -> None:
        total = 0
        with suppress(SeqtoolError, OSError):  # the pass itself will meet the fault, and report it
            for row in reread():
                if self._ended:
                    return
                total += row.size
            self._total_size = total

    def advance(self, done: Mapping[str, Any]) -> None:
        """`done` has "tokens", their "logprob" and their rows' "size"; and "saved" if restored."""
        self._tokens += done["tokens"]
        self._logprob += done["logprob"]
        self._size += done["size"]
        if not done.get("saved"):
            self._fresh_tokens += done["tokens"]
            self._fresh_size += done["size"]
        self._show(min(self._size / self._total_size, 1.0) if self._total_size else None)

    def _show(self, share: float | None) -> None:
        if not self._tokens:
            return
        seconds = time.monotonic() - self._started
        loss = -self._logprob / self._tokens
        figures = [
            f"{self._tokens:,} tokens",
            f"{self._fresh_tokens / seconds:,.0f} tokens/s",
        ]
        if self._has_perplexity:
            figures.append(f"ppl {math.exp(loss):.2f}" if loss < 20 else f"loss {loss:.1f}")
        left = None
        if share and share < 0.999 and self._fresh_size:
            left = self._size * (1 / share - 1) * seconds / self._fresh_size
        self.show(share, figures, left)


class TrainingProgress(ProgressLine):
    """Shows speed, time left and the last batch's figures, and prints each validation's."""

    def __init__(
        self,
        steps: int,
        valid_sets: Sequence[str],
        figures: Mapping[str, Figure],
        track: Callable[[Mapping[str, Any], int], None],
        pairs: Pairs = False,
    ) -> None:
        """`track` sends a step's figures to the trackers."""
        super().__init__("train")
        self._track = track
        self._steps, self._valid_sets, self._figures = steps, valid_sets, figures
        self._pairs = pairs
        self._started = time.monotonic()
        self._taken = self._tokens = 0
        self._seconds = 0.0

    def advance(self, line: Mapping[str, Any]) -> None:
        """`line` is a step's line of metrics.jsonl, or step 0 with its validation alone."""
        step = line["step"]
        self._track({key: value for key, value in line.items() if key != "step"}, step)
        if step:
            self._show_step(line)
        else:  # the time that this validation took says nothing of a step's
            self._started = time.monotonic()
        for name, result in set_estimates(line, self._valid_sets, self._figures).items():
            shown = held_out_figures(self._figures, is_pairs(name, self._pairs))
            self._note_validation(step, name, result, shown)
        for name, result in task_estimates(line).items():
            self._note_validation(step, name, result, {"acc": TASK_SHOWN["acc"]})

    def _show_step(self, line: Mapping[str, Any]) -> None:
        step = line["step"]
        self._taken += 1
        self._tokens += line["tokens"]
        self._seconds += line["seconds"]
        figures = [
            f"step {step:,}/{self._steps:,}",
            f"{self._tokens / self._seconds:,.0f} tokens/s",
        ]
        batch = [f"batch: loss {figure(line['loss'])}"]
        batch += [
            f"{label(shown.label)} {line[key]:{shown.format}}"
            for key, shown in self._figures.items()
            if key in line
        ]
        left = (self._steps - step) * (time.monotonic() - self._started) / self._taken
        self.show(step / self._steps, figures, left, batch)

    def _note_validation(
        self, step: int, name: str, result: Mapping[str, Any], shown: Mapping[str, Figure]
    ) -> None:
        figures = [
            f"{label(title)} {formatted(result[key], style)}"
            for key, (title, style) in shown.items()
            if key in result
        ]
        start, end = f"step {step:,}: ", f" on {label(name)}"
        for some in packed(figures, self._console.width - cell_len(start + end), ", "):
            say(start + some + end)
