"""95% intervals for a share of items, and for the difference of two shares on the same items.

Both are score intervals, which stay honest with few items and near 0 or 1. docs/statistics.md
gives their coverage.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any

_Z = NormalDist().inv_cdf(0.975)
# The rounding error of one token's log-prob in fp32. That of a sum grows with the square root of
# its length.
_ROUNDING = 2e-5


def is_win(margin: Any, tokens: Any) -> Any:
    """Say whether a pair's margin over a reference is more than a tie. Tensors work too."""
    return margin > _ROUNDING * tokens**0.5


def share_interval(hits: int, items: int) -> list[float]:
    """Return Wilson's score interval for `hits / items`."""
    centre = hits + _Z**2 / 2
    margin = _Z * math.sqrt(hits * (items - hits) / items + _Z**2 / 4)
    lower = (centre - margin) / (items + _Z**2)
    upper = (centre + margin) / (items + _Z**2)
    # At 0 and at 1 the end is exact, which rounding would miss.
    return [lower if hits else 0.0, upper if hits < items else 1.0]


def paired_interval(gained: int, lost: int, items: int) -> list[float]:
    """Return Tango's score interval for (gained - lost) / items, from the items that flipped."""
    return [-_upper_end(lost, gained, items), _upper_end(gained, lost, items)]


def _upper_end(gained: int, lost: int, items: int) -> float:
    """Find by bisection the largest difference that a score test accepts."""
    low, high = (gained - lost) / items, 1.0
    for _ in range(60):
        difference = (low + high) / 2
        # The likeliest share of lost items, were this the true difference, solves a quadratic.
        linear = (2 * items - gained + lost) * difference - gained - lost
        constant = -lost * difference * (1 - difference)
        losing = (math.sqrt(max(linear**2 - 8 * items * constant, 0)) - linear) / (4 * items)
        variance = items * (2 * losing + difference * (1 - difference))
        if (items * difference - gained + lost) ** 2 <= _Z**2 * variance:
            low = difference
        else:
            high = difference
    return low


def mean_of(results: Sequence[Mapping[str, Any]], key: str) -> dict[str, Any]:
    """Return the unweighted mean of `key` over the results, and its interval as `<key>_ci`.

    Their errors are independent, so the margins on each side add in squares.
    """
    if any(result.get(key) is None for result in results):
        return {}
    mean = fmean(result[key] for result in results)
    ends = None
    if all(result[f"{key}_ci"] for result in results):
        below = math.hypot(*[result[f"{key}_ci"][0] - result[key] for result in results])
        above = math.hypot(*[result[f"{key}_ci"][1] - result[key] for result in results])
        ends = [mean - below / len(results), mean + above / len(results)]
    return {key: mean, f"{key}_ci": ends}
