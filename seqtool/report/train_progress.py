"""What `seqtool train` says on stderr as it goes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from seqtool.errors import counted
from seqtool.report.figures import figure
from seqtool.report.progress import ProgressLine
from seqtool.report.terminal import say
from seqtool.report.train_results import describe_finding, validation_losses
from seqtool.types import Figure

_NAMED_ROWS = 10


@contextmanager
def reading(name: str, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of records so far."""
    if not shown:
        yield lambda records: None
        return
    with ProgressLine(f"checking {name}") as line:
        yield lambda records: line.show(None, [counted(records, "record")], None)


def print_findings(name: str, findings: list[dict[str, Any]], skipped: list[int]) -> None:
    for finding in findings:
        say(f"Warning: {describe_finding(finding)}", "yellow")
    if skipped:
        rows = ", ".join(map(str, skipped[:_NAMED_ROWS]))
        more = " and more, which train.json lists" if len(skipped) > _NAMED_ROWS else ""
        say(f"Left out {counted(len(skipped), 'row')} of {name}: {rows}{more}.", "yellow")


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
