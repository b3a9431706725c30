"""Which of N values a rule picks. NaN stands for a record without a value, and is never picked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from seqtool.types import Bools

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Picked:
    """Picked says which records a rule took."""

    mask: Bools  # [N]
    cut_off: float | None = None  # the value of the last record that a ranking took
    ties_left_out: int = 0  # the records that have this value too, and came too late


@dataclass(frozen=True)
class Ranking:
    """A ranking takes the lowest or highest values. Among equal ones, the earlier records win."""

    amount: int | Fraction  # a count, or a share of the records that have a value
    highest: bool

    def pick(self, values: Values) -> Picked:
        known = int(np.count_nonzero(~np.isnan(values)))
        if isinstance(self.amount, Fraction):
            count = math.floor(self.amount * known)
        else:
            count = min(self.amount, known)
        if count == 0:
            return Picked(np.zeros(len(values), np.bool_))
        # numpy sorts NaN last, so the known values have the first places.
        place = known - count if self.highest else count - 1
        cut_off = float(np.partition(values, place)[place])
        mask = values > cut_off if self.highest else values < cut_off
        room = count - int(np.count_nonzero(mask))
        ties = np.flatnonzero(values == cut_off)
        mask[ties[:room]] = True
        return Picked(mask, cut_off, len(ties) - room)


@dataclass(frozen=True)
class Bounds:
    """Bounds take the values that lie strictly within them."""

    above: float | None
    below: float | None

    def pick(self, values: Values) -> Picked:
        mask = ~np.isnan(values)
        if self.above is not None:
            mask &= values > self.above
        if self.below is not None:
            mask &= values < self.below
        return Picked(mask)
