"""Where the windows of a long sequence lie. This is arithmetic alone: no tokens, no text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Window(NamedTuple):
    """Tokens `start:end`, of which those from `first` on are scored here."""

    start: int
    first: int
    end: int


def lay_out(layout: str, length: int, window: int, stride: int, head: int) -> list[Window]:
    """A protocol's windows. Each that does not start at 0 has room for `head` tokens before it."""
    if layout == "strided":
        return list(_strided(length, window, stride, head))
    if layout == "chunks":
        return list(_chunks(length, window, head))
    return list(slide(0, length, window + 1, stride, head, fill_last=layout == "rolling"))


def slide(
    start: int, end: int, size: int, stride: int, head: int, fill_last: bool = False
) -> Iterator[Window]:
    """Windows of up to `size` tokens that score each token after `start` once.

    The first is full, and each later one has `stride` new targets after as much context as fits.
    """
    done = min(end, start + size - (head if start else 0))
    yield Window(start, start + 1, done)
    while done < end:
        stop = min(end, done + stride)
        yield Window((stop if fill_last else done + stride) - size + head, done, stop)
        done = stop


def _strided(length: int, window: int, stride: int, head: int) -> Iterator[Window]:
    """A window starts every `stride` tokens, and scores what is new but for its first token."""
    done = 0
    for start in range(0, length, stride):
        end = min(start + window, length)
        yield Window(min(start + head, end) if start else 0, max(done, start + max(head, 1)), end)
        done = end
        if end == length:
            return


def _chunks(length: int, window: int, head: int) -> Iterator[Window]:
    """Whole chunks, scored after their middle. BOS takes the place of a chunk's first token."""
    for start in range(0, length - window + 1, window):
        yield Window(start + head if start else 0, start + window // 2 + 1, start + window)
