"""A progress bar that fits the terminal: no figure is cut, and the time left stays on its line."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.text import Text

_WIDEST, _NARROWEST = 20, 10  # the bar itself
_GAP = "  "


class Status(NamedTuple):
    share: float | None = None
    figures: Sequence[str] = ()
    details: Sequence[str] = ()
    left: str = ""

    def pieces(self) -> list[str]:
        share = "" if self.share is None else f"{self.share:.0%}"
        return list(filter(None, (share, *self.figures, *self.details, self.left)))

    def text(self) -> str:
        return _GAP.join(self.pieces())


class Bar:
    """As room runs out, the bar shrinks, and then figures move to the lines below."""

    def __init__(self, label: str) -> None:
        self._label, self.status = label, Status()
        self._has_wrapped = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        status, width = self.status, options.max_width
        label = Text(" ".join(self._label.split()))
        label.truncate(max(width // 3, 1), overflow="ellipsis")
        room = width - label.cell_len - 2
        # Details that came back whenever a number lost a digit would make the display jump.
        self._has_wrapped |= cell_len(status.text()) > room - _NARROWEST
        below: list[str] = []
        if self._has_wrapped:
            below, status = list(status.details), status._replace(details=())
        while status.figures and cell_len(status.text()) > room - _NARROWEST:
            below.insert(0, status.figures[-1])
            status = status._replace(figures=status.figures[:-1])
        yield Segment(f"{label.plain} ")
        if (length := min(_WIDEST, room - cell_len(status.text()))) > 0:
            total = None if status.share is None else 1.0
            yield ProgressBar(total, status.share or 0, length)
        yield Segment(f" {status.text()}\n")
        for line in packed(below, width - len(_GAP), _GAP):
            yield Text(_GAP + line, overflow="fold")


def packed(pieces: Iterable[str], width: int, gap: str) -> list[str]:
    """Lines of at most `width` cells, but for a piece that is wider by itself."""
    lines: list[str] = []
    for piece in pieces:
        if lines and cell_len(lines[-1] + gap + piece) <= width:
            lines[-1] += gap + piece
        else:
            lines.append(piece)
    return lines
