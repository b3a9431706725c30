"""Which keys each query of a packed row may see, in the forms that attention kernels take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from seqtool.batching.layout import ceil_div
from seqtool.types import Bools, Ints

_MERGED_QUERIES = 96  # short sequences share a call, which costs less than a call for each
_MASKED_QUERIES = 192  # the fewest at which the CPU kernel takes its larger blocks
# The causal kernel skips keys 512 at a time, so below this length masked spans do less work.
_CAUSAL_FROM = 1536
# In a short run, skipping pairs matters more, so its spans have fewer queries.
_FINE_QUERIES = 64
_FINE_UP_TO = 512
_TALL_FROM = 256  # A run that ends at a lower position has too few keys for tall spans.
# On a GPU each call costs the host more than its pairs cost the device, so runs are longer.
_COARSE_MERGED_QUERIES = 2 * _MASKED_QUERIES - 1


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

    def continued(self, count: int) -> Visibility:
        """Make the row's last sequence `count` positions longer, all at its last place."""
        length = len(self.until)
        until = np.pad(self.until, (0, count), "edge")
        until[until == length] += count
        return replace(self, until=until, positions=np.pad(self.positions, (0, count), "edge"))

    def mask(self, start: int, end: int, keys: Ints) -> Bools:
        """Return a mask [end - start, keys] that is True where a query sees a key."""
        queries = np.arange(start, end)[:, None]
        visible: Bools = (keys <= queries) & (queries < self.until[keys])
        if self.window is not None:
            visible &= self.positions[queries] - self.positions[keys] < self.window
        return visible

    def spans(
        self, always_masked: bool, fine: bool = False, coarse: bool = False
    ) -> Iterator[Span]:
        """Cover the row, skipping nearly all pairs that cannot see each other.

        `fine` is for where a span costs little: on CPU, without gradients. `coarse` is for a GPU.
        """
        merged_queries = _COARSE_MERGED_QUERIES if coarse else _MERGED_QUERIES
        for start, end, is_one_sequence in self._runs(merged_queries):
            is_whole = is_one_sequence and self.positions[start] == 0 and not always_masked
            length = end - start
            if fine and length <= _FINE_UP_TO:
                queries = _FINE_QUERIES
            else:
                queries = _MASKED_QUERIES
            count = max(1, length // queries)
            fits_window = length <= (self.window or end)
            if is_whole and fits_window and (coarse or count == 1 or length >= _CAUSAL_FROM):
                yield Span(start, end, None)
                continue
            for first, last, keys in self._cut(start, end, count):
                yield Span(first, last, keys)

    def tall_spans(self, tallest: int) -> Iterator[tuple[int, int, Ints]]:
        """Yield the start, end and keys of spans that grow to about `tallest` queries.

        The more keys come before a span, the less it wastes on the pairs that are masked within it.
        """
        usual_depth = int(np.median(self.positions[self.carried :]))
        for start, end, _ in self._runs(max(_MERGED_QUERIES, min(usual_depth // 2, tallest))):
            queries = tallest if self.positions[end - 1] >= _TALL_FROM else _FINE_QUERIES
            yield from self._cut(start, end, max(1, round((end - start) / queries)))

    def _cut(self, start: int, end: int, count: int) -> Iterator[tuple[int, int, Ints]]:
        """Cut a run into `count` spans, and yield the start, end and keys of each."""
        step = ceil_div(end - start, count)
        for first in range(start, end, step):
            last = min(first + step, end)
            seen = self.until[:last] > first
            if self.window is not None:
                seen &= self.positions[:last] > self.positions[first:last].min() - self.window
            yield first, last, np.flatnonzero(seen)

    def _runs(self, merged_queries: int) -> Iterator[tuple[int, int, bool]]:
        """Yield each run's start and end, and whether it is one sequence. Short ones are merged."""
        # A sequence ends at a position that no later one sees.
        ends = np.flatnonzero(self.until == np.arange(1, len(self.until) + 1)) + 1
        start = self.carried
        previous_end = 0
        sequences = 0
        for end in ends.tolist():
            if sequences and end - start > merged_queries:
                yield start, previous_end, sequences == 1
                start = previous_end
                sequences = 0
            previous_end = end
            sequences += 1
        yield start, previous_end, sequences == 1

    def blocks(self, size: int) -> tuple[Bools, Bools]:
        """Mark the blocks that need the mask, and those wholly visible, in [T / size, T / size]."""
        until = self.until.reshape(-1, size)
        positions = self.positions.reshape(-1, size)
        keys = np.arange(len(until))
        queries = keys[:, None]
        some = (keys <= queries) & (until.max(1) > queries * size)
        whole = (keys < queries) & (until.min(1) >= (queries + 1) * size)
        if self.window is not None:
            some &= positions.min(1)[:, None] - positions.max(1) < self.window
            whole &= positions.max(1)[:, None] - positions.min(1) < self.window
        return some & ~whole, whole
