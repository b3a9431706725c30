"""How numbers and users' text read, the same in the console and in a page."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rich.cells import cell_len

from seqtool.messages import printable

MISSING = "–"
DARKEST = 12.0  # the surprise, in nats, at which a token's shading is full


def figure(value: float | None, decimals: int = 4, signed: bool = False) -> str:
    if value is None:
        return MISSING
    sign = "+" if signed and value else ""
    if abs(value) >= 1e6 or 0 < abs(value) < 10**-decimals:
        return f"{value:{sign}.2e}"
    return f"{value:{sign},.{0 if abs(value) >= 1000 else decimals}f}"


def interval(ends: list[float] | None, decimals: int = 4, signed: bool = False) -> str:
    return " to ".join(figure(end, decimals, signed) for end in ends) if ends else MISSING


def percent(share: float | None, signed: bool = False) -> str:
    return MISSING if share is None else f"{share:{'+' if signed and share else ''}.1%}"


def probability(share: float) -> str:
    """In percent, with two significant digits however small it is."""
    return f"{share:.1%}" if share >= 0.01 else f"{100 * share:.2g}%"


def percent_interval(ends: list[float] | None, signed: bool = False) -> str:
    return (
        " to ".join(percent(end, signed) for end in ends).replace("%", "", 1) if ends else MISSING
    )


def formatted(value: float | None, style: str) -> str:
    """By a `Figure`'s format, or as `figure` does if that is empty."""
    if not style or value is None:
        return figure(value)
    text = format(value, style)
    return text if re.search("[1-9]", text) else format(abs(value), style)  # never "-0.0000"


def formatted_interval(ends: list[float] | None, style: str) -> str:
    if not ends:
        return MISSING
    return f"{formatted(ends[0], style).removesuffix('%')} to {formatted(ends[1], style)}"


def quoted(text: str) -> str:
    """A token on one line, in quotes so that its spaces can be seen."""
    return '"{}"'.format(printable(text).replace("\n", "\\n").replace("\t", "\\t"))


def label(text: str, width: int = 60) -> str:
    """A user's name for something, on one line. A long one keeps both of its ends."""
    text = printable(text).replace("\n", "\\n").replace("\t", "\\t") or '""'
    head = width // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def capitalised(text: str) -> str:
    """Start a label with a capital. "KL" stays as it is, and so does a key such as acc_norm."""
    if re.match(r"acc(_|\b)", text):
        return text
    return text[:1].upper() + text[1:]


def packed(pieces: Iterable[str], width: int, gap: str) -> list[str]:
    """Join pieces into lines of at most `width` cells. A wider piece gets a line to itself."""
    lines: list[str] = []
    for piece in pieces:
        if lines and cell_len(lines[-1] + gap + piece) <= width:
            lines[-1] += gap + piece
        else:
            lines.append(piece)
    return lines
