"""Why a sampler's log-probs differ from the model's.

Each cause predicts the sampler's log-probs from the model's distributions. The one that predicts
them best is named, but only if no more than rounding is left over. A cause with more settings to
fit must do clearly better than one with fewer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqtool.types import Floats

Cause = Literal["rounding", "temperature", "truncated", "shifted", "unknown"]
Values = NDArray[Any]

NEGLIGIBLE = 0.003  # nats. Outlines, and log-probs that were saved with few digits, err this much.

_TEMPERATURES = np.geomspace(0.1, 4, 17)  # The search starts with these, and then narrows.
_NARROWINGS = 8
_SAME_TEMPERATURE = 0.01  # as a ratio. Rounded weights can scale the logits by nearly this much.
_TOP_KS = np.array([1, 2, 3, 4, 5, 8, 10, 15, 20, 25, 30, 32, 40, 50, 64, 80, 100, 128])
_TOP_PS = np.array([1, 0.99, 0.98, 0.97, 0.95, 0.92, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5])
_PRICE_OF_A_SETTING = 4.0  # in log-likelihood, which is a gain of almost three standard errors
_TOLERANCE = 3  # A mean gap of up to this many times that of simulated rounding is rounding.
_LEAST_TOKENS = 8  # Some setting would fit fewer by chance.
_LEAST_TOKENS_FOR_SIGNS = 32  # Fewer gaps can all have one sign by chance.


class Diagnosis(NamedTuple):
    cause: Cause
    temperature: float | None = None  # the sampler's, where it is not the run's

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"sampler_cause": self.cause}
        if self.temperature is not None:
            result["sampler_temperature"] = round(self.temperature, 3)
        return result


class GapTotals(NamedTuple):
    """GapTotals describe the absolute gaps of a whole data set."""

    tokens: int
    total: float
    largest: Sequence[float]  # the worst first


@dataclass(frozen=True)
class Outlines:
    """The model's distributions at n targets, as `engine/head/outline.py` makes them."""

    target_logits: Floats  # [n]
    levels: Floats  # [n, L] logits, from the largest down
    counts: Floats  # [n, L] how many tokens lie at each level

    def softmax(self, temperature: float) -> tuple[Values, Values]:
        """Return the targets' log-probs [n], and the probability [n, L] down to each level."""
        top = self.levels[:, 0]
        weights = self.counts * np.exp((self.levels - top[:, None]) / np.float32(temperature))
        sums = weights.cumsum(1, dtype=np.float64)
        logprobs = (self.target_logits - top) / temperature - np.log(sums[:, -1])
        return logprobs, sums / sums[:, -1:]

    def logprobs(self, temperature: float) -> Values:
        return self.softmax(temperature)[0]

    def truncated_logprobs(self, temperature: float) -> Values:
        """Return the targets' log-probs [n, settings] under each top-k, followed by each top-p."""
        logprobs, masses = self.softmax(temperature)
        last_levels = np.minimum(np.append(_TOP_KS, masses.shape[1]), masses.shape[1]) - 1
        wanted = (masses[:, last_levels, None] * _TOP_PS).reshape(len(masses), -1)
        # With each row moved beyond the one before it, a single search serves them all.
        offsets = 2.0 * np.arange(len(masses))[:, None]
        found = np.searchsorted((masses + offsets).ravel(), wanted + offsets)
        # Top-p keeps the whole token that reaches it. Within a bin, that token adds very little.
        kept = np.where(self.counts.ravel()[found] == 1, masses.ravel()[found], wanted)
        truncated: Values = logprobs[:, None] - np.log(kept)
        return truncated

    def highest_logprobs(self, temperature: float, margin: float) -> Values:
        """Return the targets' log-probs [n] under the narrowest truncation that keeps each.

        It must keep all tokens whose log-prob lies more than `margin` above the target's.
        """
        logprobs, masses = self.softmax(temperature)
        is_likelier = self.levels > self.target_logits[:, None] + margin * temperature
        likelier = (np.diff(masses, prepend=0) * is_likelier).sum(1)
        highest: Values = logprobs - np.log(likelier + np.exp(logprobs))
        return highest


class _Fit(NamedTuple):
    cause: Cause
    temperature: float
    settings: int  # how many were fitted
    gap: float  # the mean that is left


def diagnose(
    sampler: Sequence[Floats],
    exact: Outlines,
    rounded: Outlines,
    totals: GapTotals,
    temperature: float,
) -> Diagnosis:
    """Name the cause for a run at `temperature`, from a sample of its rollouts.

    `sampler` has each rollout's log-probs [k]. `exact` outlines all their targets in order, and
    `rounded` the same under bf16's rounding.
    """
    sample = _Sample(sampler, exact, rounded)
    if not sample.size:
        return Diagnosis("unknown")
    fits = sample.fits(temperature)
    best = min(fits, key=sample.cost)
    if best.cause == "rounding":
        if _is_all_rounding(totals, sample.rounding_gaps(temperature)):
            return Diagnosis("rounding")
    elif best.gap <= _allowed_gap(sample.rounding_gaps(best.temperature)):
        if best.temperature == temperature:
            return Diagnosis(best.cause)
        return Diagnosis(best.cause, best.temperature)
    if sample.fits_some_truncation(temperature):
        return Diagnosis("truncated")
    return Diagnosis("unknown")


def common_diagnosis(diagnoses: Sequence[Diagnosis]) -> Diagnosis:
    """Return the diagnosis of several data sets together, which is unknown unless they agree."""
    first = diagnoses[0]
    for other in diagnoses[1:]:
        is_as_warm = math.isclose(other.temperature or 0, first.temperature or 0, rel_tol=0.02)
        if other.cause != first.cause or not is_as_warm:
            return Diagnosis("unknown")
    return first


class _Sample:
    """A sample holds the sampler's log-probs and the model's distributions, for the same tokens."""

    def __init__(self, sampler: Sequence[Floats], exact: Outlines, rounded: Outlines) -> None:
        self._exact = exact
        self._rounded = rounded
        self._sampler = np.concatenate(sampler).astype(np.float64)
        self._known = ~np.isnan(self._sampler)
        self.size = int(self._known.sum())
        # A shift puts a token's log-prob at the token after it, or at the one before.
        self._shifted = [
            np.concatenate([np.append(values[1:], np.nan) for values in sampler]),
            np.concatenate([np.append(np.nan, values[:-1]) for values in sampler]),
        ]
        # A token that both sides are sure of fits every cause, so it is no evidence for any.
        lower = np.minimum(self._sampler, exact.logprobs(1.0))[self._known]
        self._evidence = float(-np.expm1(lower).sum())

    def rounding_gaps(self, temperature: float) -> Values:
        """Return the absolute gaps that simulated rounding leaves."""
        gaps = self._rounded.logprobs(temperature) - self._exact.logprobs(temperature)
        known_gaps: Values = np.abs(gaps[self._known & np.isfinite(gaps)])
        return known_gaps

    def cost(self, fit: _Fit) -> float:
        """Return a fit's negative log-likelihood under Laplace noise, plus its settings' price."""
        return self._evidence * math.log(fit.gap + NEGLIGIBLE) + fit.settings * _PRICE_OF_A_SETTING

    def fits(self, temperature: float) -> list[_Fit]:
        """Fit each cause, at the run's `temperature` and at the one that suits it best."""
        fits = [_Fit("rounding", temperature, 0, self._plain_gap(temperature))]
        if self.size < _LEAST_TOKENS:
            return fits
        fits.append(_Fit("truncated", temperature, 1, self._truncated_gap(temperature)))
        fits.append(_Fit("shifted", temperature, 1, self._shifted_gap(temperature)))
        searches: list[tuple[Cause, int, Callable[[float], float]]] = [
            ("temperature", 1, self._plain_gap),
            ("shifted", 2, self._shifted_gap),
        ]
        # Where a truncation leaves one token, its log-prob is 0 at any temperature. Only the other
        # tokens can show the temperature, and a greedy sampler has a few of them, from ties.
        choices = int((self._sampler[self._known] < -NEGLIGIBLE).sum())
        if choices >= _LEAST_TOKENS:
            searches.append(("truncated", 2, self._truncated_gap))
        for cause, settings, gap_at in searches:
            best, gap = _best_temperature(gap_at)
            if abs(math.log(best / temperature)) > _SAME_TEMPERATURE:
                fits.append(_Fit(cause, best, settings, gap))
        return fits

    def _plain_gap(self, temperature: float) -> float:
        return float(np.abs(self._sampler - self._exact.logprobs(temperature))[self._known].mean())

    def _truncated_gap(self, temperature: float) -> float:
        predicted = self._exact.truncated_logprobs(temperature)[self._known]
        return float(np.abs(self._sampler[self._known, None] - predicted).mean(0).min())

    def _shifted_gap(self, temperature: float) -> float:
        logprobs = self._exact.logprobs(temperature)
        least = math.inf
        for shifted in self._shifted:
            gaps = np.abs(shifted - logprobs)[~np.isnan(shifted)]
            if len(gaps) >= _LEAST_TOKENS:
                least = min(least, float(gaps.mean()))
        return least

    def fits_some_truncation(self, temperature: float) -> bool:
        """Tell whether a truncation that was not tried, such as min-p, could give the log-probs.

        They are then often higher than the model's, and never lower. But so are those of a policy
        that training has sharpened, so none may be higher than a truncation can make it.
        """
        excess = (self._sampler - self._exact.logprobs(temperature))[self._known]
        rounding = self.rounding_gaps(temperature)
        if self.size < _LEAST_TOKENS_FOR_SIGNS or not len(rounding):
            return False
        if excess.mean() <= _allowed_gap(rounding) or np.median(excess) <= 0:
            return False
        margin = 2 * float(rounding.max()) + NEGLIGIBLE
        beyond = (self._sampler - self._exact.highest_logprobs(temperature, margin))[self._known]
        return bool(excess.min() >= -margin and beyond.max() <= margin)


def _best_temperature(gap_at: Callable[[float], float]) -> tuple[float, float]:
    """Return the temperature that leaves the least gap, and that gap."""
    gap, best = min((gap_at(start), start) for start in _TEMPERATURES.tolist())
    step = float(_TEMPERATURES[1] / _TEMPERATURES[0])
    for _ in range(_NARROWINGS):
        step = math.sqrt(step)
        lower, higher = best / step, best * step
        gap, best = min((gap, best), (gap_at(lower), lower), (gap_at(higher), higher))
    return best, gap


def _allowed_gap(rounding_gaps: Values) -> float:
    """Return the largest mean gap that is put down to rounding."""
    return _TOLERANCE * float(rounding_gaps.sum()) / max(len(rounding_gaps), 1) + NEGLIGIBLE


def _is_all_rounding(totals: GapTotals, rounding_gaps: Values) -> bool:
    """Tell whether rounding accounts for a whole data set: its mean gap, and its largest too."""
    if totals.total / totals.tokens > _allowed_gap(rounding_gaps):
        return False
    # Rounding's gaps have a long tail, above all where it sends a token to other experts.
    limit = max(1.0, 5 * float(rounding_gaps.max(initial=0)))
    # But a sampler that is exact on nearly all tokens does not round that coarsely.
    worst = totals.largest[: totals.tokens // 10]
    usual_gap = (totals.total - sum(worst)) / (totals.tokens - len(worst))
    return totals.largest[0] <= min(limit, 1000 * usual_gap + NEGLIGIBLE)
