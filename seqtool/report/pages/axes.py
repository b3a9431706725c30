"""A plot's axis: round ticks, their labels, and where a value lies between its ends."""

from __future__ import annotations

import math
from decimal import Decimal

import numpy as np

LARGEST = 1e300  # beyond it, the distance between two values may overflow


class Axis:
    """`ticks` maps each tick's value to its label."""

    def __init__(self, low: float, high: float, ticks: dict[float, str], log: bool = False) -> None:
        self._log, self.ticks = log, ticks
        self._low, self._high = self._scaled(low), self._scaled(high)

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high one. A lone value lies in the middle."""
        span = self._high - self._low
        return (self._scaled(value) - self._low) / span if span else 0.5

    @property
    def label_length(self) -> int:
        return max(map(len, self.ticks.values()))

    def _scaled(self, value: float) -> float:
        return math.log2(value) if self._log else float(value)


def value_axis(values: np.ndarray, percent: bool = False) -> Axis:
    """It holds all the values, with about five gaps between its ticks."""
    low, high = float(values.min()), float(values.max())
    size = max(abs(low), abs(high))
    if high - low <= max(1e-7 * size, 1 / LARGEST):  # a flat line, but for rounding
        room = size / 10 if size > 1 / LARGEST else 1.0
        ceiling = 1.0 if percent and high <= 1 else math.inf
        low, high = max(low - room, 0.0 if low >= 0 else -math.inf), min(high + room, ceiling)
    step = _round_step((high - low) / 5)
    # A value just past a tick should not add a whole empty gap.
    first, last = math.floor(low / float(step) + 0.1), math.ceil(high / float(step) - 0.1)
    ticks = [n * step for n in range(first, last + 1)]
    labels = _labels([tick.scaleb(2 * percent) for tick in ticks], step.scaleb(2 * percent))
    named = {float(tick): text + "%" * percent for tick, text in zip(ticks, labels, strict=True)}
    return Axis(min(low, float(ticks[0])), max(high, float(ticks[-1])), named)


def count_axis(values: np.ndarray) -> Axis:
    """For steps: it spans the values exactly, and has ticks at whole numbers only."""
    low, high = math.floor(values.min()), math.ceil(values.max())
    step = int(_round_step(max((high - low) / 6, 1)))
    ticks = range(-(-low // step) * step, high + 1, step)
    gaps = np.diff(np.unique(values))
    if 1 < len(gaps) <= 6 and not np.ptp(gaps) and high < 10_000:  # a few evenly spaced checkpoints
        ticks = range(low, high + 1, max(int(gaps[0]), 1))
    return Axis(low, high, {tick: _count(tick, step, high) for tick in ticks})


def doubling_axis(values: np.ndarray) -> Axis:
    """A logarithmic one for counts of 1 or more, with ticks at powers of two."""
    first, last = math.floor(math.log2(values.min())), math.ceil(math.log2(values.max()))
    powers = range(first, last + 1, max(math.ceil((last - first) / 8), 1))
    return Axis(2**first, 2**last, {2**power: f"{2**power:,}" for power in powers}, log=True)


def decade_axis(values: np.ndarray) -> Axis:
    """A logarithmic one for values above 0, with ticks at powers of ten."""
    first, last = math.floor(math.log10(values.min())), math.ceil(math.log10(values.max()))
    powers = range(last, first - 1, -max(math.ceil((last - first) / 6), 1))[::-1]
    ticks = {10.0**n: f"{10.0**n:g}" if -3 <= n < 6 else f"1e{n}" for n in powers}
    return Axis(10.0**first, 10.0**last, ticks, log=True)


def _round_step(least: float) -> Decimal:
    """1, 2 or 5 times a power of ten. As a Decimal, its multiples print without float noise."""
    power = math.floor(math.log10(least))
    steps = (Decimal(factor).scaleb(power) for factor in (1, 2, 5, 10))
    return next(step for step in steps if step >= least * (1 - 1e-9)).normalize()


def _labels(ticks: list[Decimal], step: Decimal) -> list[str]:
    """All in one notation, with the digits that tell neighbours apart."""
    power = max(map(abs, ticks)).adjusted()
    if -3 <= power < 6:
        return [f"{tick:,.{max(-step.adjusted(), 0)}f}" for tick in ticks]
    decimals = max(power - step.adjusted(), 0)
    return [f"{tick.scaleb(-power):.{decimals}f}e{power}" if tick else "0" for tick in ticks]


def _count(tick: int, step: int, high: int) -> str:
    for unit, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if tick and high >= max(unit, 10_000) and step * 10 >= unit:
            return f"{tick / unit:,.10g}{suffix}"
    return f"{tick:,}"
