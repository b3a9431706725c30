"""A seeded percentile bootstrap of a mean, over a stream of any length."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable

import numpy as np


class Bootstrap:
    """Keeps a uniform sample of at most `cap` values: those that drew the lowest random keys."""

    def __init__(self, iterations: int, cap: int, seed: int) -> None:
        self._iterations, self._cap = iterations, cap
        self._seed = seed % 2**64  # numpy takes no negative seed
        self._random = np.random.default_rng([self._seed, 0])
        self._waiting = array("d")
        self._kept, self._keys = np.empty(0), np.empty(0)
        self._count, self._total = 0, 0.0

    def add(self, values: Iterable[float]) -> None:
        self._waiting.extend(values)
        if len(self._waiting) >= self._cap:
            self._thin()

    def interval(self) -> tuple[float, float] | tuple[None, None]:
        """The 95% interval of the mean of all the values, kept or not."""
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
        new, self._waiting = np.array(self._waiting), array("d")
        self._count += len(new)
        self._total += float(new.sum())
        keys = np.concatenate([self._keys, self._random.random(len(new))])
        lowest = np.argsort(keys)[: self._cap]
        self._kept, self._keys = np.concatenate([self._kept, new])[lowest], keys[lowest]
