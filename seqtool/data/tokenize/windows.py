"""Fit a long sequence into a length limit: where its windows lie, or where it is cut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seqtool.errors import BadRecord
from seqtool.types import TokenizedSequence


class Window(NamedTuple):
    """A window holds the tokens `start:end`, and scores those from `first` on."""

    start: int
    first: int
    end: int


def lay_out(layout: str, length: int, window: int, stride: int, head: int) -> Iterator[Window]:
    """Lay out a protocol's windows. Each that does not start at 0 has room for `head` tokens."""
    if layout == "strided":
        return _strided(length, window, stride, head)
    if layout == "chunks":
        return _chunks(length, window, head)
    return slide(0, length, window + 1, stride, head, fill_last=layout == "rolling")


def slide(
    start: int, end: int, size: int, stride: int, head: int, fill_last: bool = False
) -> Iterator[Window]:
    """Yield windows of up to `size` tokens that score each token after `start` once.

    The first is full, and each later one has `stride` new targets after as much context as fits.
    """
    done = min(end, start + size - (head if start else 0))
    yield Window(start, start + 1, done)
    while done < end:
        stop = min(end, done + stride)
        # With `fill_last`, a last window with fewer targets gets more context in their place.
        full_end = stop if fill_last else done + stride
        yield Window(full_end - size + head, done, stop)
        done = stop


def _strided(length: int, window: int, stride: int, head: int) -> Iterator[Window]:
    """Start a window every `stride` tokens. Each scores what is new, but for its first token."""
    done = 0
    for start in range(0, length, stride):
        end = min(start + window, length)
        after_head = min(start + head, end) if start else 0
        first = max(done, start + max(head, 1))
        yield Window(after_head, first, end)
        done = end
        if end == length:
            return


def _chunks(length: int, window: int, head: int) -> Iterator[Window]:
    """Score whole chunks after their middle. BOS takes the place of a chunk's first token."""
    for start in range(0, length - window + 1, window):
        yield Window(start + head if start else 0, start + window // 2 + 1, start + window)


def fit(
    parts: list[TokenizedSequence],
    limit: int,
    truncate: str,
    stride: int | None,
    flags: dict[str, str],
) -> list[list[Window]]:
    """Find each part's windows of at most `limit` tokens, where at least one part is longer.

    `stride` is for targets that must be windowed; None takes all that fit.
    """
    longest = max(len(part.tokens) for part in parts)
    if truncate == "error":
        flags["truncated"] = f"{longest} tokens, over the limit of {limit}"
        raise BadRecord(
            f"the record has {longest} tokens, over data.max_length={limit}. Raise the limit, "
            "or cut with data.truncate=left or right."
        )
    if truncate == "right":
        windows = []
        lost = 0
        for part in parts:
            end = _end_outside_images(part, limit)
            windows.append([Window(0, 1, end)])
            lost += int(part.targets[end:].sum())
        what = f"the end was dropped, with {lost} targets"
    else:
        windows, what = _keep_targets(parts, limit, stride)
    for part, kept in zip(parts, windows, strict=True):
        if part.stops and part.stops[-1] >= kept[-1].end:
            flags["missing-eos"] = "the cut dropped the stop token"
        loses_images = part.images and not any(holds_images(part, window) for window in kept)
        if loses_images and not what.endswith("images"):
            what += ", and so were the images"
    flags["truncated"] = f"{longest} tokens, over the limit of {limit}: {what}"
    return windows


def holds_images(part: TokenizedSequence, window: Window) -> bool:
    extent = _image_extent(part)
    return extent is None or (window.start <= extent[0] and extent[1] <= window.end)


def _image_extent(part: TokenizedSequence) -> tuple[int, int] | None:
    """Span from the first image token to past the last. A part's images stay or go together."""
    if part.image_tokens is None:
        return None
    positions = np.flatnonzero(part.image_tokens)
    if not len(positions):
        return None
    return int(positions[0]), int(positions[-1]) + 1


def _end_outside_images(part: TokenizedSequence, end: int) -> int:
    """Move a cut that falls among the images back to before them."""
    extent = _image_extent(part)
    if extent and extent[0] < end < extent[1]:
        return extent[0]
    return min(end, len(part.tokens))


def _keep_targets(
    parts: list[TokenizedSequence], limit: int, stride: int | None
) -> tuple[list[list[Window]], str]:
    """Drop the same oldest context from every part, and window what still does not fit.

    Returns each part's windows, and what was done, in words.
    """
    head = parts[0].head
    if limit < head + 2:
        raise BadRecord(f"data.max_length={limit} has no room for BOS, context and a target.")
    start, ends = _kept_range(parts, limit, head)
    most = limit - 1 - head
    stride = min(stride or most, most)
    windows = []
    for part, end in zip(parts, ends, strict=True):
        if end == 0:  # It has no targets, and keeps what fits in one window.
            end = _end_outside_images(part, start + limit - head)
        kept = list(slide(start, end, limit, stride, head))
        extent = _image_extent(part)
        if extent:
            keeps_images = start < extent[1] and extent[0] < end
            if keeps_images and (len(kept) > 1 or start > extent[0]):
                raise BadRecord(
                    f"the record has {len(part.tokens)} tokens, and cannot be cut to "
                    f"data.max_length={limit} without cutting among its images. Raise the limit."
                )
        windows.append(kept)

    done = []
    if any(len(kept) > 1 for kept in windows):
        done.append("the targets were split into windows")
    if start:
        done.append(f"{start - head} tokens of the oldest context were dropped")
    return windows, " and ".join(done) or "what follows the last target was dropped"


def _kept_range(parts: list[TokenizedSequence], limit: int, head: int) -> tuple[int, list[int]]:
    """Find the start that all parts share, and the end of each, which is 0 without targets."""
    first_targets = []
    ends = []
    for part in parts:
        positions = np.flatnonzero(part.targets)
        if len(positions):
            first_targets.append(int(positions[0]))
            # What follows the last target changes no score, so it goes first.
            ends.append(_needed_end(part, int(positions[-1]) + 1))
        else:
            ends.append(0)
    first = min(first_targets, default=1)
    # The first target keeps at least one token of context.
    start = min(max(ends) - limit + head, first - 1)
    for part in parts:
        extent = _image_extent(part)
        if extent and extent[0] < start < extent[1] < first:
            start = extent[1]
    if start <= head:
        start = 0
    return start, ends


def _needed_end(part: TokenizedSequence, end: int) -> int:
    """Move an end that falls among the images on to after them."""
    extent = _image_extent(part)
    if extent and extent[0] < end < extent[1]:
        return extent[1]
    return end
