"""How far a model is from a reference on the same tokens: the figures of llama.cpp's KL report."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from seqtool.metrics.documents import Document
from seqtool.metrics.intervals import Estimate, perplexity, perplexity_interval
from seqtool.metrics.percentiles import Percentiles

# Each is the mean of a value that every target has. `loss` is the reference's.
_MEANS = (
    "model_loss",
    "loss",
    "loss_difference",
    "kl",
    "top1_agreement",
    "probability_change",
    "squared_change",
)
# These means are reported with an interval, which is cut to the range that they can have.
_RANGES = {
    "loss": (0.0, math.inf),
    "loss_difference": (-math.inf, math.inf),
    "kl": (0.0, math.inf),
    "top1_agreement": (0.0, 1.0),
    "probability_change": (-1.0, 1.0),
}
_ROUNDING = 1e-12  # A variance that is a smaller share of the mean square is rounding alone.


class ReferenceTotals:
    """ReferenceTotals turns documents that two models scored into a result's "reference"."""

    def __init__(self, percentiles: bool = True) -> None:
        """Percentiles take some megabytes, which a thousand groups cannot each have."""
        self._means = {name: Estimate() for name in _MEANS}
        self._products = np.zeros((2, 2))  # of the model's and the reference's token losses
        self._percentiles: dict[str, Percentiles] = {}
        if percentiles:
            self._percentiles = {"kl": Percentiles(), "probability_change": Percentiles()}

    def __bool__(self) -> bool:
        return self._means["loss"].documents.units > 0

    def add(self, document: Document) -> None:
        """A document without targets, or without a reference's scores, is passed over."""
        scores = document.scores
        if not document.tokens or scores.reference_logprobs is None:
            return
        sums = np.empty((len(_MEANS), len(document.sizes)))
        start = 0
        # It takes a window at a time, so that a long document needs no more memory than it has.
        for window, size in enumerate(document.sizes):
            span = slice(start, start + size)
            start += size
            model_losses = document.losses[span]
            reference_losses = -scores.reference_logprobs[span].astype(float)
            change = np.exp(-model_losses) - np.exp(-reference_losses)
            # This is [len(_MEANS), size], with its rows in the order of _MEANS.
            values = np.array(
                [
                    model_losses,
                    reference_losses,
                    model_losses - reference_losses,
                    scores.kl[span],
                    scores.top1_agrees[span],
                    change,
                    change**2,
                ]
            )
            sums[:, window] = values.sum(axis=1)
            self._products += (values[:2, None] * values[:2]).sum(axis=2)
            for name, percentiles in self._percentiles.items():
                percentiles.add(values[_MEANS.index(name)])
        for estimate, window_sums in zip(self._means.values(), sums, strict=True):
            amounts = window_sums.tolist()
            estimate.add(sum(amounts), document.tokens, zip(amounts, document.sizes, strict=True))

    def result(self) -> dict[str, Any]:
        """Call this only if a document was added."""
        result: dict[str, Any] = {}
        for name, bounds in _RANGES.items():
            result[name] = self._mean(name)
            result[f"{name}_ci"] = self._means[name].interval(*bounds)
        for name, exponent in (("perplexity", "loss"), ("perplexity_ratio", "loss_difference")):
            result[name] = perplexity(result[exponent])
            result[f"{name}_ci"] = perplexity_interval(result[f"{exponent}_ci"])
        difference, ends = self._perplexity_difference()
        result["perplexity_difference"] = difference
        result["perplexity_difference_ci"] = ends
        squares = self._means["squared_change"].interval(0.0, 1.0)
        result["probability_change_rms"] = math.sqrt(self._mean("squared_change"))
        result["probability_change_rms_ci"] = (
            None if squares is None else [math.sqrt(end) for end in squares]
        )
        result["loss_correlation"] = self._correlation()
        for name, percentiles in self._percentiles.items():
            result[f"{name}_percentiles"] = percentiles.result()
        return result

    def _mean(self, name: str) -> float:
        sample = self._means[name].documents
        return sample.amount / sample.size

    def _perplexity_difference(self) -> tuple[float | None, list[float] | None]:
        """Return the model's perplexity `a` minus the reference's `b`, and its interval.

        By the delta method, its margin is that of `a * model_loss - b * loss`.
        """
        a = perplexity(self._mean("model_loss"))
        b = perplexity(self._mean("loss"))
        if a is None or b is None:
            return None, None
        model_margin = self._means["model_loss"].margin()
        reference_margin = self._means["loss"].margin()
        paired_margin = self._means["loss_difference"].margin()
        if model_margin is None or reference_margin is None or paired_margin is None:
            return a - b, None
        # The margin of the losses' difference stands in for their covariance.
        square = (a - b) * (
            a * model_margin**2 - b * reference_margin**2
        ) + a * b * paired_margin**2
        margin = math.sqrt(max(square, 0.0))
        if not math.isfinite(margin):
            return a - b, None
        return a - b, [a - b - margin, a - b + margin]

    def _correlation(self) -> float | None:
        """Return Pearson's r over tokens, or None if a model gives all tokens the same loss."""
        means = np.array([self._mean("model_loss"), self._mean("loss")])
        moments = self._products / self._means["loss"].documents.size
        covariance = moments - np.outer(means, means)
        variances = covariance.diagonal()
        if (variances <= _ROUNDING * moments.diagonal()).any():
            return None
        return float(np.clip(covariance[0, 1] / math.sqrt(variances.prod()), -1, 1))
