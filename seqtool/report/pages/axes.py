"""A plot's axis: round ticks, their labels, and where a value lies between its ends."""

from __future__ import annotations

import math
from decimal import Decimal

import numpy as np

LARGEST = 1e300  # Beyond it, the distance between two values may overflow.


class Axis:
    """An axis runs from `low` to `high`. `ticks` maps each tick's value to its label."""

    def __init__(self, low: float, high: float, ticks: dict[float, str], log: bool = False) -> None:
        self.ticks = ticks
        self._log = log
        self._low = self._scaled(low)
        self._high = self._scaled(high)

    def share(self, value: float) -> float:
        """Return a value's place, from 0 at the low end to 1 at the high one."""
        span = self._high - self._low
        if not span:
            return 0.5  # A lone value lies in the middle.
        return (self._scaled(value) - self._low) / span

    @property
    def label_length(self) -> int:
        return max(map(len, self.ticks.values()))

    def _scaled(self, value: float) -> float:
        return math.log2(value) if self._log else float(value)


def value_axis(values: np.ndarray, percent: bool = False) -> Axis:
    """Return an axis that holds all the values, with about five gaps between its ticks."""
    low, high = _value_range(values, percent)
    step = _round_step((high - low) / 5)
    # A value just past a tick should not add a whole empty gap.
    first = math.floor(low / float(step) + 0.1)
    last = math.ceil(high / float(step) - 0.1)
    ticks = [multiple * step for multiple in range(first, last + 1)]
    if percent:
        hundredths = [tick.scaleb(2) for tick in ticks]
        labels = [f"{text}%" for text in _labels(hundredths, step.scaleb(2))]
    else:
        labels = _labels(ticks, step)
    labelled = dict(zip(map(float, ticks), labels, strict=True))
    return Axis(min(low, float(ticks[0])), max(high, float(ticks[-1])), labelled)


def _value_range(values: np.ndarray, percent: bool) -> tuple[float, float]:
    """Return the lowest and the highest value, with some room around a flat line."""
    low = float(values.min())
    high = float(values.max())
    size = max(abs(low), abs(high))
    if high - low > max(1e-7 * size, 1 / LARGEST):  # Any less is rounding.
        return low, high
    room = size / 10 if size > 1 / LARGEST else 1.0
    # The room must not suggest values that cannot be: negative ones, or shares above 100%.
    floor = 0.0 if low >= 0 else -math.inf
    ceiling = 1.0 if percent and high <= 1 else math.inf
    return max(low - room, floor), min(high + room, ceiling)


def count_axis(values: np.ndarray) -> Axis:
    """Return an axis for steps, which spans the values exactly and has only whole ticks."""
    low = math.floor(values.min())
    high = math.ceil(values.max())
    step = int(_round_step(max((high - low) / 6, 1)))
    ticks = range(math.ceil(low / step) * step, high + 1, step)
    gaps = np.diff(np.unique(values))
    if 1 < len(gaps) <= 6 and not np.ptp(gaps) and high < 10_000:
        # A few evenly spaced checkpoints get a tick each.
        ticks = range(low, high + 1, max(int(gaps[0]), 1))
    return Axis(low, high, {tick: _count_label(tick, step, high) for tick in ticks})


def doubling_axis(values: np.ndarray) -> Axis:
    """Return a logarithmic axis for counts of 1 or more, with ticks at powers of two."""
    first = math.floor(math.log2(values.min()))
    last = math.ceil(math.log2(values.max()))
    stride = max(math.ceil((last - first) / 8), 1)
    ticks = {2**power: f"{2**power:,}" for power in range(first, last + 1, stride)}
    return Axis(2**first, 2**last, ticks, log=True)


def decade_axis(values: np.ndarray) -> Axis:
    """Return a logarithmic axis for values above 0, with ticks at powers of ten."""
    first = math.floor(math.log10(values.min()))
    last = math.ceil(math.log10(values.max()))
    stride = max(math.ceil((last - first) / 6), 1)
    ticks = {}
    # The powers are counted from the top, so that the highest has a tick.
    for power in reversed(range(last, first - 1, -stride)):
        tick = 10.0**power
        ticks[tick] = f"{tick:g}" if _reads_plainly(power) else f"1e{power}"
    return Axis(10.0**first, 10.0**last, ticks, log=True)


def _reads_plainly(power: int) -> bool:
    """Say whether a number of this power of ten is short enough without an exponent."""
    return -3 <= power < 6


def _round_step(least: float) -> Decimal:
    """Return the first of 1, 2, 5 and 10 times a power of ten that reaches `least`.

    It is a Decimal, so that its multiples print without float noise.
    """
    power = math.floor(math.log10(least))
    for factor in (1, 2, 5):
        step = Decimal(factor).scaleb(power)
        if step >= least * (1 - 1e-9):
            return step
    return Decimal(1).scaleb(power + 1)


def _labels(ticks: list[Decimal], step: Decimal) -> list[str]:
    """Write all ticks in one notation, with the digits that tell neighbours apart."""
    power = max(map(abs, ticks)).adjusted()
    if _reads_plainly(power):
        decimals = max(-step.adjusted(), 0)
        return [f"{tick:,.{decimals}f}" for tick in ticks]
    decimals = max(power - step.adjusted(), 0)
    return [f"{tick.scaleb(-power):.{decimals}f}e{power}" if tick else "0" for tick in ticks]


def _count_label(tick: int, step: int, high: int) -> str:
    """Write a count in thousands or more, where one decimal tells it from its neighbours."""
    for unit, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if tick and high >= max(unit, 10_000) and step * 10 >= unit:
            return f"{tick / unit:,.10g}{suffix}"
    return f"{tick:,}"
