"""Which keys each query of a packed row may see, in the forms that attention kernels take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seqtool.types import Bools, Ints

_MERGED_QUERIES = 96  # short sequences share a call, which costs less than a call for each
_MASKED_QUERIES = 192  # the fewest at which the CPU kernel takes its larger blocks
# The causal kernel skips keys 512 at a time, so below this length masked spans do less work.
_CAUSAL_FROM = 1536
_FINE_QUERIES, _FINE_UP_TO = 64, 512  # in a short run, skipping pairs matters more


@dataclass(frozen=True)
class Span:
    """Neighbouring queries, and the keys that any of them sees."""

    start: int
    end: int
    keys: Ints | None  # None for one whole sequence, which needs no mask but the causal one


@dataclass(frozen=True)
class Visibility:
    """Key j is visible to query i when `j <= i < until[j]` and it lies within the window."""

    until: Ints  # [T]
    positions: Ints  # [T]
    window: int | None = None
    carried: int = 0  # leading positions that have keys, but no queries

    def mask(self, start: int, end: int, keys: Ints) -> Bools:
        """[end - start, keys] True where a query sees a key."""
        queries = np.arange(start, end)[:, None]
        visible: Bools = (keys <= queries) & (queries < self.until[keys])
        if self.window is not None:
            visible &= self.positions[queries] - self.positions[keys] < self.window
        return visible

    def spans(self, always_masked: bool, fine: bool = False) -> Iterator[Span]:
        """Cover the row, skipping nearly all pairs that cannot see each other.

        `fine` is for where a span costs little: on CPU, without gradients.
        """
        for start, end, single in self._runs():
            whole = single and self.positions[start] == 0 and not always_masked
            length = end - start
            queries = _FINE_QUERIES if fine and length <= _FINE_UP_TO else _MASKED_QUERIES
            count = max(1, length // queries)
            if whole and length <= (self.window or end) and (count == 1 or length >= _CAUSAL_FROM):
                yield Span(start, end, None)
                continue
            step = -(-length // count)
            for first in range(start, end, step):
                last = min(first + step, end)
                seen = self.until[:last] > first
                if self.window is not None:
                    seen &= self.positions[:last] > self.positions[first:last].min() - self.window
                yield Span(first, last, np.flatnonzero(seen))

    def _runs(self) -> Iterator[tuple[int, int, bool]]:
        """Runs of positions: start, end, and whether it is one sequence. Short ones are merged."""
        ends = np.flatnonzero(self.until == np.arange(1, len(self.until) + 1)) + 1
        start, previous, count = self.carried, 0, 0
        for end in ends.tolist():
            if count and end - start > _MERGED_QUERIES:
                yield start, previous, count == 1
                start, count = previous, 0
            previous, count = end, count + 1
        yield start, previous, count == 1

    def blocks(self, size: int) -> tuple[Bools, Bools]:
        """[T / size, T / size] the blocks that need the mask, and those that are wholly visible."""
        until, positions = self.until.reshape(-1, size), self.positions.reshape(-1, size)
        keys = np.arange(len(until))
        queries = keys[:, None]
        some = (keys <= queries) & (until.max(1) > queries * size)
        whole = (keys < queries) & (until.min(1) >= (queries + 1) * size)
        if self.window is not None:
            some &= positions.min(1)[:, None] - positions.max(1) < self.window
            whole &= positions.max(1)[:, None] - positions.min(1) < self.window
        return some & ~whole, whole
