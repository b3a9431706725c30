"""The summary of a score-logprobs run."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqtool.metrics.documents import Document, known_sum
from seqtool.metrics.intervals import perplexity
from seqtool.metrics.perplexity import LN2
from seqtool.metrics.proportions import is_win, share_interval
from seqtool.metrics.reference import ReferenceTotals
from seqtool.types import SCORE_COLUMNS, Floats, Part, ScoredRecord, TokenScores, all_true

_SHARES = ("chosen_win_rate", "dpo_accuracy", "accuracy", "accuracy_normalised")


class ScoreSummary:
    """A summary holds sums and counts over scored records, which `result` divides once."""

    def __init__(self, percentiles: bool = False) -> None:
        """With a reference, `percentiles` adds those of its figures, which take some megabytes."""
        self._reference = ReferenceTotals(percentiles)
        self._counts: dict[str, int] = defaultdict(int)
        self._flags: Counter[str] = Counter()
        self._shapes: Counter[str] = Counter()
        self._bytes: int | None = 0  # None once some score has no text
        self._sums: dict[str, float] = {}  # each is divided by the count of the same name
        # These are the lowest and the highest of a token's log-prob minus the sampler's.
        self._log_ratios = [math.inf, -math.inf]

    def add(self, scored: ScoredRecord, totals: list[float], document: Document | None) -> None:
        """Count a record. `totals` has the summed log-prob of each of its scores.

        `document` is the same record, measured. Only the figures against a reference need it.
        """
        record = scored.encoded
        self._counts["records"] += 1
        for flag in record.flags:
            self._flags[flag] += 1
        filled = []  # the parts that have targets, each with its scores
        for part, scores, logprob in zip(record.parts, scored.scores, totals, strict=False):
            if len(scores.logprobs):
                filled.append((part, scores))
                self._add_part(part, scores, logprob)
        if not filled:
            self._counts["skipped"] += 1
            return
        self._shapes[str(record.shape)] += 1
        if document is not None:
            self._reference.add(document)
        if record.shape != "pair" and record.label is None:
            return
        if len(filled) < len(record.parts):  # A side without tokens would win with a log-prob of 0.
            self._counts["unranked"] += 1
        elif record.label is None:
            self._add_pair(totals, scored.scores)
        else:
            lengths = [part.num_bytes or len(scores.logprobs) for part, scores in filled]
            self._add("accuracy", np.argmax(totals) == record.label)
            self._add("accuracy_normalised", np.argmax(np.divide(totals, lengths)) == record.label)

    def _add_pair(self, totals: list[float], sides: Sequence[TokenScores]) -> None:
        """Rank a pair. `totals` and `sides` each have the chosen side, then the rejected one."""
        self._add("chosen_win_rate", totals[0] > totals[1])
        chosen = sides[0].reference_logprobs
        rejected = sides[1].reference_logprobs
        if chosen is None or rejected is None:
            return
        reference_gap = chosen.sum(dtype=np.float64) - rejected.sum(dtype=np.float64)
        margin = totals[0] - totals[1] - reference_gap
        self._add("dpo_margin", margin)
        self._add("dpo_accuracy", is_win(margin, len(chosen) + len(rejected)))

    def _add_part(self, part: Part, scores: TokenScores, logprob: float) -> None:
        """Count a part that has targets."""
        tokens = len(scores.logprobs)
        self._add("mean_logprob", logprob)
        self._add("mean_token_logprob", logprob, tokens)
        self._bytes = known_sum((self._bytes, part.num_bytes))
        self._add("greedy_rate", all_true(scores.greedy))
        for name, values in scores.arrays().items():
            mean = SCORE_COLUMNS[name].mean
            if mean:
                self._add(mean, values.sum(dtype=np.float64), tokens)
        if scores.reference_logprobs is not None:
            reference_logprob = scores.reference_logprobs.sum(dtype=np.float64)
            self._add("loss_difference", reference_logprob - logprob, tokens)
        if part.sampler_logprobs is not None:
            self._add_sampler(scores.logprobs, part.sampler_logprobs)

    def _add_sampler(self, model: Floats, sampler: Floats) -> None:
        known = ~np.isnan(sampler)  # A sampler may give no log-prob for some tokens.
        if not known.any():
            return
        log_ratio = model[known].astype(np.float64) - sampler[known]
        self._add("sampler_mean_gap", np.abs(log_ratio).sum(), len(log_ratio))
        # r - 1 - log r is never negative, and its mean over sampled tokens is KL(sampler || model).
        with np.errstate(over="ignore"):
            self._add("sampler_kl", (np.expm1(log_ratio) - log_ratio).sum(), len(log_ratio))
        lowest, highest = self._log_ratios
        self._log_ratios = [min(lowest, log_ratio.min()), max(highest, log_ratio.max())]

    def _add(self, name: str, amount: Any, count: int = 1) -> None:
        self._sums[name] = self._sums.get(name, 0.0) + float(amount)
        self._counts[name] += count

    def result(self) -> dict[str, Any]:
        """A figure is present only where the data has what it needs."""
        counts = self._counts
        result: dict[str, Any] = {
            "records": counts["records"],
            "skipped": counts["skipped"],
            "scores": counts["mean_logprob"],
            "tokens": counts["mean_token_logprob"],
        }
        for name, amount in self._sums.items():
            result[name] = amount / counts[name] if math.isfinite(amount) else None
        shares = list(_SHARES)
        # The parts of one record are not independent, so the greedy rate has an interval only if
        # every record has one part.
        if counts["greedy_rate"] == counts["records"] - counts["skipped"]:
            shares.append("greedy_rate")
        for name in shares:
            if name in self._sums:
                result[f"{name}_ci"] = share_interval(round(self._sums[name]), counts[name])
        if "mean_logprob" in result:
            result["score_perplexity"] = perplexity(-result["mean_logprob"])
            result["perplexity"] = perplexity(-result["mean_token_logprob"])
            if self._bytes:
                result["bits_per_byte"] = -self._sums["mean_logprob"] / self._bytes / LN2
        if "sampler_kl" in result:
            result["sampler_max_gap"] = float(np.abs(self._log_ratios).max())
            result["importance_ratio_range"] = [perplexity(end) for end in self._log_ratios]
        if counts["unranked"]:
            result["unranked"] = counts["unranked"]
        if self._reference:
            result["reference"] = self._reference.result()
        result["shapes"] = dict(sorted(self._shapes.items()))
        return result | {"flags": dict(sorted(self._flags.items()))}
