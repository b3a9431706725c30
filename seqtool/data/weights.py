"""Check a weight, whether a record's or a turn's, and multiply the two."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.errors import BadRecord
from seqtool.types import Floats, Part

_NUMBER_WITH_COMMA = re.compile(r"[-+]?[\d.]*,\d[\d.,]*(e[-+]?\d+)?")
_LEAST = float(np.finfo(np.float32).tiny)
_MOST = float(np.finfo(np.float32).max)


def cell_number(value: Any) -> float:
    """Return the number that a cell holds or spells, as a table's cells are text. True is 1.

    Raises BadRecord for a number with a comma, since "1,500" is 1.5 in some countries and 1500 in
    others. For a cell that is no number at all, it raises ValueError or TypeError.
    """
    if not isinstance(value, str):
        return float(value)
    text = value.strip().casefold()
    if _NUMBER_WITH_COMMA.fullmatch(text):
        raise BadRecord(f"{value!r:.40} has a comma. Write numbers like 0.5 or 1500")
    return float({"false": 0, "true": 1}.get(text, text))


def checked_weight(number: float, what: str) -> float:
    """Return `number` if it is not negative and fits float32. `what` names it in the error."""
    if not 0 <= number < float("inf"):
        raise BadRecord(f"{what} must be a finite number from 0, not {number!r:.40}")
    if number and not _LEAST <= number <= _MOST:
        raise BadRecord(
            f"{what} is {number!r:.40}, beyond float32's range of {_LEAST:.1e} to {_MOST:.1e}"
        )
    return float(number)


def unless_ones(weights: NDArray[Any]) -> Floats | None:
    """Return the weights as float32, or None if all of them are 1."""
    weights = weights.astype(np.float32, copy=False)
    if (weights == 1).all():
        return None
    return weights


def weights_of(part: Part) -> Floats:
    """Return the weights [k] of a part's k targets, also where all are 1."""
    if part.weights is None:
        return np.ones(part.num_targets, np.float32)
    return part.weights


def weigh(part: Part, factor: float) -> None:
    """Multiply the weights of a part's turns by its record's."""
    weights = weights_of(part).astype(np.float64) * factor
    if len(weights):
        for extreme in (weights.min(), weights.max()):
            checked_weight(float(extreme), "the record's weight times a reply's")
    part.weights = unless_ones(weights)
