"""The 95% interval of a ratio of sums, such as loss over tokens.

Tokens of one document are correlated, so the document is the unit. The variance is the
jackknife's, and the quantile is Student's with fewer degrees of freedom the more a few long
documents outweigh the rest. docs/statistics.md gives the evidence for both choices.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable

import numpy as np

from seqtool.errors import counted

MIN_UNITS = 5


class RatioSample:
    """A sample holds units of (amount, size), pooled by size so that memory hardly grows."""

    def __init__(self) -> None:
        self.units = 0
        self.amount = 0.0
        self.size = 0
        self._pools: dict[int, tuple[int, float, float]] = {}  # count, mean, squared deviations

    def add(self, amount: float, size: int) -> None:
        self.units += 1
        self.amount += amount
        self.size += size
        # This is Welford's update of a running mean and its squared deviations.
        count, mean, squares = self._pools.get(size, (0, 0.0, 0.0))
        new_mean = mean + (amount - mean) / (count + 1)
        self._pools[size] = (count + 1, new_mean, squares + (amount - mean) * (amount - new_mean))

    def ratio(self) -> float | None:
        return self.amount / self.size if self.size else None

    def margin(self) -> float | None:
        """Return half the interval's width, or None with too few units."""
        if self.units < MIN_UNITS or max(self._pools) == self.size:
            return None
        sizes = np.array(list(self._pools), np.float64)
        counts, means, squares = np.array(list(self._pools.values())).T
        residuals = squares + counts * (means - sizes * (self.amount / self.size)) ** 2
        # Leaving a unit out moves the ratio by its residual over the size that remains.
        variance = (residuals / (self.size - sizes) ** 2).sum() * (1 - 1 / self.units)
        effective_units = self.size**2 / (counts * sizes**2).sum()
        return t_quantile(max(effective_units - 1, 1.0)) * math.sqrt(variance)


class Estimate:
    """An estimate is a ratio with an interval by document, or by window if documents are few."""

    def __init__(self) -> None:
        self.documents = RatioSample()
        self._windows = RatioSample()

    def add(self, amount: float, size: int, windows: Iterable[tuple[float, int]] = ()) -> None:
        """Add a document, with the (amount, size) of each of its windows."""
        self.documents.add(amount, size)
        if self.documents.units < MIN_UNITS:
            for window in windows:
                self._windows.add(*window)

    def value(self) -> float | None:
        return self.documents.ratio()

    def margin(self) -> float | None:
        return self._sample().margin()

    def interval(self, lowest: float = -math.inf, highest: float = math.inf) -> list[float] | None:
        value, margin = self.value(), self.margin()
        if value is None or margin is None:
            return None
        return [max(value - margin, lowest), min(value + margin, highest)]

    def basis(self) -> dict[str, str | int | None]:
        """Say what the interval rests on, or why there is none."""
        documents = self.documents.units
        sample = self._sample()
        unit: str | None = "document"
        reason = None
        if sample.units < MIN_UNITS:
            unit = None
            reason = (
                f"it takes {MIN_UNITS} documents or windows, "
                f"and the data has {counted(documents, 'document')} "
                f"in {counted(sample.units, 'window')}"
            )
        elif sample is not self.documents:
            unit = "window"
            reason = f"there are fewer than {MIN_UNITS} documents"
        return {"unit": unit, "units": sample.units if unit else None, "reason": reason}

    def _sample(self) -> RatioSample:
        # Windows stand in only if they cover every document.
        whole = self._windows.size == self.documents.size
        return self._windows if self.documents.units < MIN_UNITS and whole else self.documents


def perplexity(loss: float | None) -> float | None:
    """Return exp(loss), or None where no float holds it."""
    try:
        return None if loss is None else math.exp(loss)
    except OverflowError:
        return None


def perplexity_interval(loss_interval: list[float] | None) -> list[float | None] | None:
    if not loss_interval:
        return None
    ends = [perplexity(end) for end in loss_interval]
    return None if None in ends else ends


def t_quantile(freedom: float) -> float:
    """Return Student's 97.5% point, for any real `freedom` from 1 up, to five digits."""
    # With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine.
    # It is integrated up to t = 13, which is past the largest such point, 12.71.
    angles = np.linspace(0, math.atan(13 / math.sqrt(freedom)), 4097)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    density = scale * np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    mass = np.cumsum(density) * angles[1]
    return math.sqrt(freedom) * math.tan(np.interp(0.475, mass, angles[1:]))


class Bootstrap:
    """A bootstrap keeps a uniform sample: the `cap` values that drew the lowest random keys."""

    def __init__(self, iterations: int, cap: int, seed: int) -> None:
        self._iterations = iterations
        self._cap = cap
        self._seed = seed % 2**64  # numpy takes no negative seed.
        self._random = np.random.default_rng([self._seed, 0])
        self._waiting = array("d")
        self._kept = np.empty(0)
        self._keys = np.empty(0)
        self._count = 0
        self._total = 0.0

    def add(self, values: Iterable[float]) -> None:
        self._waiting.extend(values)
        if len(self._waiting) >= self._cap:
            self._thin()

    def interval(self) -> tuple[float, float] | tuple[None, None]:
        """Return the 95% interval of the mean of all the values, kept or not."""
        self._thin()
        kept = self._kept
        if len(kept) < 2:
            return None, None
        random = np.random.default_rng([self._seed, 1])
        means = [random.choice(kept, len(kept)).mean() for _ in range(self._iterations)]
        # The sample gives the shape. The centre and the scale are the whole population's.
        spread = np.quantile(means, [0.025, 0.975]) - kept.mean()
        lower, upper = self._total / self._count + spread * math.sqrt(len(kept) / self._count)
        return float(lower), float(upper)

    def _thin(self) -> None:
        """Draw a key for each waiting value, and keep the `cap` values with the lowest keys."""
        new = np.array(self._waiting)
        self._waiting = array("d")
        self._count += len(new)
        self._total += float(new.sum())
        keys = np.concatenate([self._keys, self._random.random(len(new))])
        lowest = np.argsort(keys)[: self._cap]
        self._kept = np.concatenate([self._kept, new])[lowest]
        self._keys = keys[lowest]
