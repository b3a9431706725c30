"""How users' text and tokens read, the same in every medium. Figures format their own numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from rich.cells import cell_len

from seqtool.messages import printable
from seqtool.runs.outputs import image_note

DARKEST = 12.0  # At this surprise, in nats, a token's shading is full.


def probability(share: float) -> str:
    """Write a token's probability in percent, with two significant digits however small it is."""
    return f"{share:.1%}" if share >= 0.01 else f"{100 * share:.2g}%"


def quoted(text: str) -> str:
    """Put a token on one line, in quotes so that its spaces can be seen."""
    return f'"{one_line(text)}"'


def label(text: str, width: int = 60) -> str:
    """Put a user's name for something on one line. A long one keeps both of its ends."""
    text = one_line(text) or '""'
    if len(text) <= width:
        return text
    head = width // 3
    tail = width - head - 1
    return f"{text[:head]}…{text[-tail:]}"


def one_line(text: str) -> str:
    """Spell out line breaks, tabs and whatever else could steer a terminal."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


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


def image_note_advice(copy: Path, folder: Path) -> str:
    """Say that the image paths in a clean file or a selection still start from `folder`."""
    return (
        f"Relative image paths in {copy} still start from {folder}. "
        f"Keep {image_note(copy).name} beside it, or move it into that folder."
    )
