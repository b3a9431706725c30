"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.text import Text

from seqtool.errors import counted
from seqtool.figures import FIGURES, Figure, TrainingFigures, is_all_ties
from seqtool.messages import printable, say
from seqtool.metrics.steps import StepLog
from seqtool.metrics.validation import HeldOutResult
from seqtool.report.console import progress_console
from seqtool.report.formats import label, packed
from seqtool.runtime.world import World
from seqtool.types import Progress

_SECONDS_BETWEEN_LINES = 10
_WIDEST_BAR = 20
_NARROWEST_BAR = 10
_GAP = "  "
_HIGHEST_LOSS_AS_PERPLEXITY = 20  # Beyond it, the perplexity has too many digits for the line.


class Status(NamedTuple):
    """A status is what a progress line says after its label."""

    share: float | None = None  # of the work, that is done
    figures: Sequence[str] = ()
    details: Sequence[str] = ()  # They move to a line of their own together, if room runs out.
    time_left: str = ""

    def pieces(self) -> list[str]:
        pieces = [*self.figures, *self.details]
        if self.share is not None:
            pieces.insert(0, f"{self.share:.0%}")
        if self.time_left:
            pieces.append(self.time_left)
        return pieces

    def text(self) -> str:
        return _GAP.join(self.pieces())


class Bar:
    """A bar fits the terminal: no figure is cut, and the time left stays on the first line.

    As room runs out, the bar itself shrinks, and then figures move to the lines below.
    """

    def __init__(self, title: str) -> None:
        self._title = title
        self.status = Status()
        self._has_wrapped = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        status = self.status
        width = options.max_width
        title = Text(" ".join(self._title.split()))
        title.truncate(max(width // 3, 1), overflow="ellipsis")
        room = width - title.cell_len - 2  # The bar has a space on each side.
        room_for_text = room - _NARROWEST_BAR

        # Details that came back whenever a number lost a digit would make the display jump.
        if cell_len(status.text()) > room_for_text:
            self._has_wrapped = True
        below: list[str] = []
        if self._has_wrapped:
            below = list(status.details)
            status = status._replace(details=())
        while status.figures and cell_len(status.text()) > room_for_text:
            below.insert(0, status.figures[-1])
            status = status._replace(figures=status.figures[:-1])

        yield Segment(f"{title.plain} ")
        bar_width = min(_WIDEST_BAR, room - cell_len(status.text()))
        if bar_width > 0:
            total = None if status.share is None else 1.0  # Without a total, the bar pulses.
            yield ProgressBar(total, status.share or 0, bar_width)
        yield Segment(f" {status.text()}\n")
        for line in packed(below, width - len(_GAP), _GAP):
            yield Text(_GAP + line, overflow="fold")


class ProgressLine(Progress):
    """A progress line shows a title and a status while it is entered, and leaves the last one."""

    def __init__(self, title: str) -> None:
        self._title = printable(title)
        self._console = progress_console()
        self._bar = Bar(self._title)
        self._live = Live(
            self._bar,
            console=self._console,
            refresh_per_second=10,
            transient=True,
            redirect_stdout=False,
        )
        self._last_printed = time.monotonic()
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
        figures: Sequence[str],
        seconds_left: float | None = None,
        details: Sequence[str] = (),
    ) -> None:
        time_left = f"{timedelta(seconds=round(seconds_left))} left" if seconds_left else ""
        self._bar.status = Status(share, figures, details, time_left)
        self._unprinted = self._bar.status
        is_due = time.monotonic() - self._last_printed > _SECONDS_BETWEEN_LINES
        if is_due and not self._console.is_interactive:
            self._print_line()

    def _print_line(self) -> None:
        if self._unprinted is not None:
            first, *others = self._unprinted.pieces() or [""]
            width = self._console.width - len(_GAP)
            lines = packed([f"{self._title}: {first}", *others], width, _GAP)
            self._console.print(f"\n{_GAP}".join(lines), soft_wrap=True)
        self._last_printed = time.monotonic()
        self._unprinted = None


class _ReadingProgress(ProgressLine):
    def __init__(self, title: str) -> None:
        super().__init__(title)
        self._records = 0
        self._since = time.monotonic()
        self._share_before = 0.0  # what was done by `_since`

    def advance(self, done: Mapping[str, Any]) -> None:
        """`done` has a count of "records", the "share" of all the work that is done, or both.

        Work that was "saved" earlier takes no time, and so says nothing of the time left.
        """
        self._records += done.get("records", 0)
        figures = [counted(self._records, "record")] if self._records else []
        share = done.get("share")
        seconds_left = None
        if share is not None and done.get("saved"):
            self._since = time.monotonic()
            self._share_before = share
        elif share is not None and share > self._share_before:
            seconds = time.monotonic() - self._since
            seconds_left = seconds * (1 - share) / (share - self._share_before)
        self.show(share, figures, seconds_left)


def reading(world: World, title: str) -> Progress:
    """Return the progress of a pass that only reads data. Only rank 0 shows it."""
    return _ReadingProgress(title) if world.is_main else Progress()


class ScoringProgress(ProgressLine):
    """Scoring progress shows the speed, the running perplexity and the time left for one data set.

    `total_size` is the sum of the rows' sizes. Without it, nothing tells how much is left.
    """

    def __init__(self, title: str, total_size: int | None, has_perplexity: bool) -> None:
        super().__init__(title)
        self._total_size = total_size
        self._has_perplexity = has_perplexity
        self._started = time.monotonic()
        self._tokens = 0
        self._logprob = 0.0
        self._size = 0.0
        # These leave out what a resumed run took from its journal, which took no time.
        self._fresh_tokens = 0
        self._fresh_size = 0.0

    def __exit__(self, *error: object) -> None:
        if error[0] is None:  # Sizes are rough, so they may not add up to the total.
            self._show_share(1.0)
        super().__exit__(*error)
        restored = self._tokens - self._fresh_tokens
        if restored:
            say(f"Resumed: {restored:,} tokens were already scored.")

    def advance(self, done: Mapping[str, Any]) -> None:
        """`done` has "tokens", their "logprob" and their rows' "size", and "saved" if restored."""
        self._tokens += done["tokens"]
        self._logprob += done["logprob"]
        self._size += done["size"]
        if not done.get("saved"):
            self._fresh_tokens += done["tokens"]
            self._fresh_size += done["size"]
        self._show_share(min(self._size / self._total_size, 1.0) if self._total_size else None)

    def _show_share(self, share: float | None) -> None:
        if not self._tokens:
            return
        seconds = time.monotonic() - self._started
        figures = [f"{self._tokens:,} tokens", f"{self._fresh_tokens / seconds:,.0f} tokens/s"]
        if self._has_perplexity:
            loss = -self._logprob / self._tokens
            if loss < _HIGHEST_LOSS_AS_PERPLEXITY:
                figures.append(f"ppl {math.exp(loss):.2f}")
            else:
                figures.append(f"loss {loss:.1f}")
        seconds_left = None
        if share and share < 0.999 and self._fresh_size:
            size_left = self._size * (1 / share - 1)
            seconds_left = size_left * seconds / self._fresh_size
        self.show(share, figures, seconds_left)


class TrainingProgress(ProgressLine):
    """Training progress shows the speed, the time left and the last batch's figures.

    Each validation's figures are printed, so that they stay.
    """

    def __init__(self, steps: int, figures: TrainingFigures) -> None:
        super().__init__("train")
        self._steps = steps
        self._figures = figures
        self._batch_figures = figures.of_batch()
        self._started = time.monotonic()
        self._steps_taken = 0  # by this process, which may have resumed
        self._tokens = 0
        self._seconds = 0.0

    def show_step(self, log: StepLog) -> None:
        if log.step:
            self._show_batch(log)
        else:
            # The time that the first validation took says nothing of a step's.
            self._started = time.monotonic()
        for name, result in log.validation.sets.items():
            self._say_validation(log.step, name, result, self._figures.of_set(name))
        for name, result in log.validation.tasks.items():
            self._say_validation(log.step, name, result, {"acc": FIGURES["acc"]})

    def _show_batch(self, log: StepLog) -> None:
        self._steps_taken += 1
        self._tokens += log.batch["tokens"]
        self._seconds += log.batch["seconds"]
        figures = [
            f"step {log.step:,}/{self._steps:,}",
            f"{self._tokens / self._seconds:,.0f} tokens/s",
        ]
        loss, *others = _phrases(log.batch, self._batch_figures, is_untrained=log.step == 1)
        seconds_a_step = (time.monotonic() - self._started) / self._steps_taken
        seconds_left = (self._steps - log.step) * seconds_a_step
        self.show(log.step / self._steps, figures, seconds_left, [f"batch: {loss}", *others])

    def _say_validation(
        self, step: int, name: str, result: HeldOutResult, figures: Mapping[str, Figure]
    ) -> None:
        start = f"step {step:,}: "
        end = f" on {label(name)}"
        phrases = _phrases(result.summary(figures), figures, is_untrained=step == 0)
        for line in packed(phrases, self._console.width - cell_len(start + end), ", "):
            say(start + line + end)


def _phrases(
    values: Mapping[str, Any], figures: Mapping[str, Figure], is_untrained: bool
) -> list[str]:
    """Return each figure that has a value, after its label. An untrained model's ties are none."""
    phrases = []
    for key, figure in figures.items():
        if key not in values:
            continue
        if is_untrained and is_all_ties(figure, values[key], values):
            continue
        phrases.append(f"{label(figure.label)} {figure.text(values[key])}")
    return phrases
