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
    *("model_loss", "loss", "loss_difference", "kl", "top1_agreement"),
    *("probability_change", "squared_change"),
)
_ROUNDING = 1e-12  # a variance that is a smaller share of the mean square is rounding alone


class ReferenceTotals:
    """Documents that a model and a reference both scored, to the "reference" object of a result."""

    def __init__(self, percentiles: bool = True) -> None:
        """Percentiles take some megabytes, which a thousand groups cannot each have."""
        self._means = {name: Estimate() for name in _MEANS}
        self._products = np.zeros((2, 2))  # of the model's and the reference's token losses
        self._percentiles = {
            name: Percentiles() for name in ("kl", "probability_change") if percentiles
        }

    def __bool__(self) -> bool:
        return self._means["loss"].documents.units > 0

    def add(self, document: Document) -> None:
        """A document without targets, or without a reference's scores, is passed over."""
        scores = document.scores
        if not document.tokens or scores.reference_logprobs is None:
            return
        sums, end = np.empty((len(_MEANS), len(document.sizes))), 0
        # A window at a time, so that a long document takes no more memory than it has already.
        for window, size in enumerate(document.sizes):
            span, end = slice(end, end + size), end + size
            ours, theirs = document.losses[span], -scores.reference_logprobs[span].astype(float)
            kl, change = scores.kl[span], np.exp(-ours) - np.exp(-theirs)
            agrees = scores.top1_agrees[span]
            values = np.array([ours, theirs, ours - theirs, kl, agrees, change, change**2])
            sums[:, window] = values.sum(axis=1)
            self._products += (values[:2, None] * values[:2]).sum(axis=2)
            for name, percentiles in self._percentiles.items():
                percentiles.add(values[_MEANS.index(name)])
        for estimate, own in zip(self._means.values(), sums, strict=True):
            amounts = own.tolist()
            estimate.add(sum(amounts), document.tokens, zip(amounts, document.sizes, strict=True))

    def result(self) -> dict[str, Any]:
        """Call this only if a document was added."""
        result: dict[str, Any] = {}
        for name, bounds in (
            ("loss", (0.0,)),
            ("loss_difference", ()),
            ("kl", (0.0,)),
            ("top1_agreement", (0.0, 1.0)),
            ("probability_change", (-1.0, 1.0)),
        ):
            result[name] = self._mean(name)
            result[f"{name}_ci"] = self._means[name].interval(*bounds)
        for name, exponent in (("perplexity", "loss"), ("perplexity_ratio", "loss_difference")):
            result[name] = perplexity(result[exponent])
            result[f"{name}_ci"] = perplexity_interval(result[f"{exponent}_ci"])
        difference, ends = self._perplexity_difference()
        squares = self._means["squared_change"].interval(0.0, 1.0)
        return result | {
            "perplexity_difference": difference,
            "perplexity_difference_ci": ends,
            "probability_change_rms": math.sqrt(self._mean("squared_change")),
            "probability_change_rms_ci": squares and [math.sqrt(end) for end in squares],
            "loss_correlation": self._correlation(),
            **{f"{name}_percentiles": each.result() for name, each in self._percentiles.items()},
        }

    def _mean(self, name: str) -> float:
        sample = self._means[name].documents
        return sample.amount / sample.size

    def _perplexity_difference(self) -> tuple[float | None, list[float] | None]:
        """With its interval by the delta method, as the margin of `a * model_loss - b * loss`."""
        a, b = perplexity(self._mean("model_loss")), perplexity(self._mean("loss"))
        if a is None or b is None:
            return None, None
        ours, theirs, paired = (self._means[name].margin() for name in _MEANS[:3])
        if ours is None or theirs is None or paired is None:
            return a - b, None
        # The margin of the losses' difference stands in for their covariance.
        square = (a - b) * (a * ours**2 - b * theirs**2) + a * b * paired**2
        margin = math.sqrt(max(square, 0.0))
        return a - b, [a - b - margin, a - b + margin] if math.isfinite(margin) else None

    def _correlation(self) -> float | None:
        """Pearson's, over tokens. None if either model gives all tokens the same loss."""
        means = np.array([self._mean("model_loss"), self._mean("loss")])
        moments = self._products / self._means["loss"].documents.size
        covariance = moments - np.outer(means, means)
        variances = covariance.diagonal()
        if (variances <= _ROUNDING * moments.diagonal()).any():
            return None
        return float(np.clip(covariance[0, 1] / math.sqrt(variances.prod()), -1, 1))
