"""Percentiles of a stream of fp32 values, in bounded memory and whatever their order.

Up to EXACT_UP_TO values are kept, and give exact percentiles. Beyond that they are counted in
bins, each of the floats that share their sign, their exponent and 9 bits of their mantissa. A
bin is at most 1/512 as wide as its values are large, so its middle is within 0.1% of each.
"""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

EXACT_UP_TO = 2**20
# Each percentile's key in a result file. They are those that llama.cpp prints.
LEVELS = {
    "min": 0.0,
    **{f"{level:g}": level for level in (0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9)},
    "max": 100.0,
}
_DROPPED_BITS = 14
_BINS = 2 ** (32 - _DROPPED_BITS)


class Percentiles:
    """Percentiles holds about 4 MiB of values and 2 MiB of counts at most."""

    def __init__(self) -> None:
        self._kept = array("f")
        self._counts: NDArray[np.int64] | None = None
        self._lowest, self._highest = np.inf, -np.inf

    def add(self, values: NDArray[Any]) -> None:
        """Add `values` [k], which must be finite."""
        self._kept.frombytes(values.astype(np.float32).tobytes())
        if len(self._kept) > EXACT_UP_TO:
            self._count_kept()

    def result(self) -> dict[str, float]:
        """Return each of LEVELS, by linear interpolation between the two nearest values."""
        if self._counts is None:
            exact = np.percentile(np.array(self._kept, np.float64), list(LEVELS.values()))
            return dict(zip(LEVELS, exact.tolist(), strict=True))
        self._count_kept()
        bins = np.flatnonzero(self._counts)
        middles = _middles(bins)
        order = middles.argsort()  # The bins are in the order of their bits, not of their values.
        middles = middles[order].clip(self._lowest, self._highest)
        cumulative_counts = self._counts[bins][order].cumsum()
        ranks = np.array(list(LEVELS.values())) / 100 * (cumulative_counts[-1] - 1)
        below = middles[cumulative_counts.searchsorted(np.floor(ranks), "right")]
        above = middles[cumulative_counts.searchsorted(np.ceil(ranks), "right")]
        estimates = below + (above - below) * (ranks % 1)
        extremes = {"min": self._lowest, "max": self._highest}
        return dict(zip(LEVELS, estimates.tolist(), strict=True)) | extremes

    def _count_kept(self) -> None:
        """Move the kept values into the bins."""
        values = np.frombuffer(self._kept, np.float32)
        self._kept = array("f")
        counts = np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        self._counts = counts if self._counts is None else self._counts + counts
        self._lowest = min(self._lowest, float(values.min(initial=np.inf)))
        self._highest = max(self._highest, float(values.max(initial=-np.inf)))


def _middles(bins: NDArray[Any]) -> NDArray[np.float64]:
    """Return the middle value of each bin. A bin's number is the leading bits of its floats."""
    edges = bins.astype(np.uint32) << _DROPPED_BITS
    half_width = 1 << (_DROPPED_BITS - 1)
    middles: NDArray[np.float64] = (edges | half_width).view(np.float32).astype(np.float64)
    middles[edges.view(np.float32) == 0] = 0.0  # Equal models give exact zeros.
    return middles
