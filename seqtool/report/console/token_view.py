"""A few short records in the terminal, with a row for each token or word."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seqtool.errors import counted
from seqtool.report.formats import DARKEST, label, probability, quoted
from seqtool.scoring.passages import Passage


def print_passages(console: Console, passages: Sequence[Passage]) -> None:
    for passage in passages:
        if len(passages) > 1:
            figures = f"log-prob {passage.logprob:.2f} on {counted(passage.tokens, 'token')}"
            console.print(Text.assemble((label(passage.name, 100), "bold"), f": {figures}"))
        console.print((_word_table if passage.words else _token_table)(passage, console), "")


def _token_table(passage: Passage, console: Console) -> Table:
    """In a narrow terminal the probability and the bar give way to the tokens."""
    has_top = any(piece.top for piece in passage.pieces)
    is_wide = console.width >= (76 if has_top else 56)
    table = _table("token", "log-prob", *["probability"] * is_wide)
    table.collapse_padding = not is_wide
    if is_wide:
        table.add_column("surprise", no_wrap=True, style="red")
    if has_top:
        table.add_column("likeliest", overflow="fold")
    for piece in passage.pieces:
        if piece.logprob is None:
            table.add_row(quoted(piece.text), "context", style="dim")
            continue
        cells = [f"{piece.logprob:.2f}"]
        if is_wide:
            cells += [probability(math.exp(piece.logprob)), _bar(-piece.logprob, console)]
        if has_top:
            top = (f"{quoted(text)} {probability(math.exp(p))}" for text, p in piece.top)
            cells.append(_fold(top, console.width - 62 if is_wide else 0))
        several = f" ({piece.tokens} tokens)" if piece.tokens > 1 else ""
        table.add_row(_shaded(quoted(piece.text), -piece.logprob).append(several, "dim"), *cells)
    return table


def _word_table(passage: Passage, console: Console) -> Table:
    table = _table("word", "surprisal", "uncorrected")
    table.add_column("", style="red", overflow="crop")
    for text, corrected, uncorrected in passage.words:
        nats = uncorrected if corrected is None else corrected
        shown = "partial" if corrected is None else f"{corrected:.4f}"
        table.add_row(_shaded(label(text), nats), shown, f"{uncorrected:.4f}", _bar(nats, console))
    return table


def _table(first: str, *numeric: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(first, overflow="fold", max_width=36)
    for header in numeric:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _fold(alternatives: Iterable[str], width: int) -> str:
    """Lines break between alternatives. Left to rich, they would break inside a quoted token."""
    lines: list[str] = []
    for each in alternatives:
        if lines and len(lines[-1]) + len(each) + 2 <= width:
            lines[-1] += f"  {each}"
        else:
            lines.append(each)
    return "\n".join(lines)


def _bar(nats: float, console: Console) -> str:
    """A block for each nat."""
    return ("#" if console.options.ascii_only else "█") * round(min(nats, DARKEST))


def _shaded(text: str, nats: float) -> Text:
    """Both colours are set, so that it reads on a dark terminal and on a light one."""
    share = min(max(nats / DARKEST, 0.0), 1.0)
    style = f"black on rgb(255,{round(255 - 150 * share)},{round(255 - 225 * share)})"
    return Text.assemble((text, style))
