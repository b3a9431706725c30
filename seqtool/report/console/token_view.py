"""A few short records in the terminal, with a row for each token."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seqtool.errors import counted
from seqtool.report.figures import DARKEST, label, probability, quoted
from seqtool.scoring.passages import Passage, Piece

_BAR = 12  # characters at DARKEST


def print_passages(console: Console, passages: Sequence[Passage]) -> None:
    for passage in passages:
        if len(passages) > 1:
            figures = f"log-prob {passage.logprob:.2f} on {counted(passage.tokens, 'token')}"
            console.print(Text.assemble((label(passage.name, 100), "bold"), f": {figures}"))
        console.print(_table(passage, "#" if console.options.ascii_only else "█"), "")


def _table(passage: Passage, block: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("token", overflow="fold", max_width=36)
    for header in ("log-prob", "probability"):
        table.add_column(header, justify="right", no_wrap=True)
    table.add_column("surprise", no_wrap=True, style="red")
    if has_top := any(piece.top for piece in passage.pieces):
        table.add_column("likeliest", overflow="fold")
    for piece in passage.pieces:
        if piece.logprob is None:
            table.add_row(quoted(piece.text), "", "context", style="dim")
            continue
        share = min(-piece.logprob / DARKEST, 1.0)
        cells = [f"{piece.logprob:.2f}", probability(math.exp(piece.logprob))]
        cells.append(block * round(share * _BAR))
        top = "  ".join(f"{quoted(text)} {probability(math.exp(p))}" for text, p in piece.top)
        table.add_row(_shaded(piece, share), *cells, *[top] * has_top)
    return table


def _shaded(piece: Piece, share: float) -> Text:
    """Both colours are set, so that it reads on a dark terminal and on a light one."""
    style = f"black on rgb(255,{round(255 - 150 * share)},{round(255 - 225 * share)})"
    several = f" ({piece.tokens} tokens)" if piece.tokens > 1 else ""
    return Text.assemble((quoted(piece.text), style), (several, "dim"))
