"""Fit a long sequence into a length limit: where its windows lie, or where it is cut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seqtool.errors import BadRecord
from seqtool.types import TokenizedSequence


class Window(NamedTuple):
    """Tokens `start:end`, of which those from `first` on are scored here."""

    start: int
    first: int
    end: int


def lay_out(layout: str, length: int, window: int, stride: int, head: int) -> Iterator[Window]:
    """A protocol's windows. Each that does not start at 0 has room for `head` tokens before it."""
    if layout == "strided":
        return _strided(length, window, stride, head)
    if layout == "chunks":
        return _chunks(length, window, head)
    return slide(0, length, window + 1, stride, head, fill_last=layout == "rolling")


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


def fit(
    parts: list[TokenizedSequence],
    limit: int,
    truncate: str,
    stride: int | None,
    flags: dict[str, str],
) -> list[list[Window]]:
    """Each part's windows of at most `limit` tokens, where at least one part is longer.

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
        windows = [[Window(0, 1, _end_outside_images(part, limit))] for part in parts]
        lost = sum(int(p.targets[w[0].end :].sum()) for p, w in zip(parts, windows, strict=True))
        what = f"the end was dropped, with {lost} targets"
    else:
        windows, what = _keep_targets(parts, limit, stride)
    for part, kept in zip(parts, windows, strict=True):
        if part.stops and part.stops[-1] >= kept[-1].end:
            flags["missing-eos"] = "the cut dropped the stop token"
        if part.images and not any(holds_images(part, window) for window in kept):
            what += "" if what.endswith("images") else ", and so were the images"
    flags["truncated"] = f"{longest} tokens, over the limit of {limit}: {what}"
    return windows


def holds_images(part: TokenizedSequence, window: Window) -> bool:
    extent = _image_extent(part)
    return extent is None or (window.start <= extent[0] and extent[1] <= window.end)


def _image_extent(part: TokenizedSequence) -> tuple[int, int] | None:
    """From the first image token to past the last. A part's images stay or go together."""
    if part.image_tokens is None or not len(where := np.flatnonzero(part.image_tokens)):
        return None
    return int(where[0]), int(where[-1]) + 1


def _end_outside_images(part: TokenizedSequence, end: int) -> int:
    extent = _image_extent(part)
    return extent[0] if extent and extent[0] < end < extent[1] else min(end, len(part.tokens))


def _keep_targets(
    parts: list[TokenizedSequence], limit: int, stride: int | None
) -> tuple[list[list[Window]], str]:
    """Drop the same oldest context from every part, and window what still does not fit."""
    head = parts[0].head
    if limit < head + 2:
        raise BadRecord(f"data.max_length={limit} has no room for BOS, context and a target.")
    scored = [np.flatnonzero(part.targets) for part in parts]
    # What follows the last target changes no score, so it goes first.
    ends = [
        _needed_end(p, int(at[-1]) + 1) if len(at) else 0
        for p, at in zip(parts, scored, strict=True)
    ]
    first = min((int(at[0]) for at in scored if len(at)), default=1)
    start = min(max(ends) - limit + head, first - 1)
    for part in parts:
        if (extent := _image_extent(part)) and extent[0] < start < extent[1] < first:
            start = extent[1]
    start = start if start > head else 0
    most = limit - 1 - head
    windows = []
    for part, end in zip(parts, ends, strict=True):
        end = end or _end_outside_images(part, start + limit - head)
        kept = list(slide(start, end, limit, min(stride or most, most), head))
        extent = _image_extent(part)
        if (
            extent
            and start < extent[1]
            and extent[0] < end
            and (len(kept) > 1 or start > extent[0])
        ):
            raise BadRecord(
                f"the record has {len(part.tokens)} tokens, and cannot be cut to "
                f"data.max_length={limit} without cutting among its images. Raise the limit."
            )
        windows.append(kept)
    done = [f"{start - head} tokens of the oldest context were dropped"] if start else []
    if any(len(kept) > 1 for kept in windows):
        done.insert(0, "the targets were split into windows")
    return windows, " and ".join(done) or "what follows the last target was dropped"


def _needed_end(part: TokenizedSequence, end: int) -> int:
    extent = _image_extent(part)
    return extent[1] if extent and extent[0] < end < extent[1] else end
