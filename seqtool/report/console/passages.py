"""The part of the terminal's renderer that prints tokens: their scores, and their masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from seqtool.errors import counted
from seqtool.messages import printable
from seqtool.report.formats import DARKEST, label, packed, probability, quoted
from seqtool.report.views import Masks, ShadedText

if TYPE_CHECKING:
    from seqtool.audit.view import Segment
    from seqtool.scoring.passages import Piece

_GAP = "   "
_WIDEST_TOKEN = 36
_WIDTH_FOR_BARS = 56  # A narrower terminal shows only the tokens and their log-probs.
_ALTERNATIVES_INDENT = "    "

_ROLE_STYLES = {
    "context": "",
    "shared": "cyan",
    "target": "bold green",
    "padding": "dim",
    "scored padding": "bold red",
}
_MOST_SEQUENCES = 3  # of a batch
_MOST_SEGMENTS = 8  # of a sequence
_MOST_TOKENS = 24  # of a segment


# Scores


def print_shaded_text(console: Console, view: ShadedText, width: int) -> None:
    if view.words:
        console.print(_word_table(view.words, console))
        return
    for line in _token_lines(view.pieces, console, width):
        line.rstrip()
        console.print(line, overflow="fold")


def _token_lines(pieces: Sequence[Piece], console: Console, width: int) -> list[Text]:
    """Return a table with a row for each token.

    A token's likeliest alternatives end its row if they all fit there. Otherwise they get the
    whole width of the line below, and since a rich table cannot do that, this one is set by hand.
    """
    headings = "log-prob"
    bar_width = 0
    if width >= _WIDTH_FOR_BARS:
        bars = [_bar(-piece.logprob, console) for piece in pieces if piece.logprob is not None]
        bar_width = max(map(len, ["surprise", *bars]))
        headings = _GAP.join(["log-prob", "probability", "surprise".ljust(bar_width)])
    tokens = [_token_text(piece) for piece in pieces]
    widest = max(len("token"), *(token.cell_len for token in tokens))
    token_width = max(min(widest, _WIDEST_TOKEN, width - len(_GAP + headings)), 1)
    row_width = token_width + len(_GAP + headings)

    alternatives = [_alternatives(piece) for piece in pieces]
    alternatives_width = max(cell_len("  ".join(texts)) for texts in alternatives)
    are_beside = row_width + len(_GAP) + alternatives_width <= width

    header = "token".ljust(token_width) + _GAP + headings
    if alternatives_width and are_beside:
        header += _GAP + "likeliest"
        row_width += len(_GAP) + alternatives_width
    lines = [Text(header, "bold")]
    if not are_beside:
        lines.append(Text(_ALTERNATIVES_INDENT + "likeliest", "bold"))
        row_width = min(width, max(row_width, len(_ALTERNATIVES_INDENT) + alternatives_width))
    lines.append(Text(("-" if console.options.ascii_only else "─") * row_width))

    for piece, token, texts in zip(pieces, tokens, alternatives, strict=True):
        first, *folded = token.wrap(console, token_width, overflow="fold")
        padding = " " * (token_width - first.cell_len)
        row = Text.assemble(first, padding, _GAP, _token_figures(piece, console, bar_width))
        if are_beside:
            row.append(_GAP + "  ".join(texts))
        lines += [row, *folded]
        if not are_beside:
            # Lines break between alternatives. Left to rich, they would break inside a token.
            for line in packed(texts, width - len(_ALTERNATIVES_INDENT), "  "):
                lines.append(Text(_ALTERNATIVES_INDENT + line, "dim"))
    return lines


def _token_text(piece: Piece) -> Text:
    if piece.logprob is None:
        return Text.assemble((quoted(piece.text), "dim"))
    text = _shaded(quoted(piece.text), -piece.logprob)
    if piece.tokens > 1:
        text.append(f" ({piece.tokens} tokens)", "dim")
    return text


def _token_figures(piece: Piece, console: Console, bar_width: int) -> Text:
    """Return a token's cells, each as wide as its heading. With no `bar_width`, there is one."""
    if piece.logprob is None:
        return Text(f"{'context':>8}", "dim")
    figures = Text(f"{piece.logprob:>8.2f}")
    if bar_width:
        figures.append(f"{_GAP}{probability(math.exp(piece.logprob)):>11}{_GAP}")
        figures.append(_bar(-piece.logprob, console).ljust(bar_width), "red")
    return figures


def _alternatives(piece: Piece) -> list[str]:
    return [f"{quoted(text)} {probability(math.exp(logprob))}" for text, logprob in piece.top]


def _word_table(words: Sequence[tuple[str, float | None, float]], console: Console) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("word", overflow="fold", max_width=_WIDEST_TOKEN)
    table.add_column("surprisal", justify="right", no_wrap=True)
    table.add_column("uncorrected", justify="right", no_wrap=True)
    table.add_column("", style="red", overflow="crop")
    for text, corrected, uncorrected in words:
        if corrected is None:
            nats = uncorrected
            surprisal = "partial"
        else:
            nats = corrected
            surprisal = f"{corrected:.4f}"
        word = _shaded(label(text), nats)
        table.add_row(word, surprisal, f"{uncorrected:.4f}", _bar(nats, console))
    return table


def _bar(nats: float, console: Console) -> str:
    """Return a bar with a block for each nat."""
    block = "#" if console.options.ascii_only else "█"
    return block * round(min(nats, DARKEST))


def _shaded(text: str, nats: float) -> Text:
    # Both colours are set, so that the text reads on a dark terminal and on a light one.
    share = min(max(nats / DARKEST, 0.0), 1.0)
    style = f"black on rgb(255,{round(255 - 150 * share)},{round(255 - 225 * share)})"
    return Text.assemble((text, style))


# Masks


def print_masks(console: Console, view: Masks) -> None:
    """Print each run of tokens after the name of its role."""
    sequences = view.sequences if view.whole else view.excerpt(_MOST_SEQUENCES)
    title = printable(view.title)
    if len(sequences) < len(view.sequences):
        title += f" (showing {len(sequences)})"
    console.print(Text(title, "bold"))
    for sequence in sequences:
        console.print(Text(f"  {printable(view.heading(sequence))}"))
        console.print(Padding.indent(_segment_grid(sequence.segments, view), 4))


def _segment_grid(segments: Sequence[Segment], view: Masks) -> Table:
    roles = Column(style="dim", no_wrap=True, min_width=len("context"))
    grid = Table.grid(roles, Column(overflow="fold"), padding=(0, 2))
    most_tokens = None if view.whole else _MOST_TOKENS

    # A long chat shows its start and its end. Hiding one segment would save no line.
    hidden = range(0)
    if not view.whole and len(segments) > _MOST_SEGMENTS + 1:
        hidden = range(_MOST_SEGMENTS // 2, len(segments) - _MOST_SEGMENTS // 2)
    for place, segment in enumerate(segments):
        if place not in hidden:
            grid.add_row(segment.role, _segment_text(segment, view.tokenizer, most_tokens))
        elif place == hidden.start:
            grid.add_row("", Text(f"({counted(len(hidden), 'more run')})", "dim"))
    return grid


def _segment_text(segment: Segment, tokenizer: Any, most_tokens: int | None) -> Text:
    """Return a segment's text in quotes, so that the spaces at a mask's edges show."""
    pieces = []
    for piece in segment.text(tokenizer, most_tokens):
        if isinstance(piece, int):
            pieces.append(Text(f"({counted(piece, 'more token')})", "dim"))
        else:
            # Backslashes are doubled, to tell a newline from the two characters that spell it.
            pieces.append(Text(quoted(piece.replace("\\", "\\\\")), _ROLE_STYLES[segment.role]))
    return Text(" ").join(pieces)
