"""Documents to loss and perplexity. Sums and counts are carried, and divided once at the end."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqtool.config import IntervalConfig
from seqtool.metrics.documents import Document, in_slices, known_sum
from seqtool.metrics.intervals import (
    Bootstrap,
    Estimate,
    RatioSample,
    perplexity,
    perplexity_interval,
)
from seqtool.metrics.reference import ReferenceTotals

LN2 = math.log(2)
NAMED_ROWS = 20  # of each flag; documents.jsonl names them all


class LossTotals:
    """LossTotals adds up the headline figures of any set of documents that have targets."""

    def __init__(self, percentiles: bool = False) -> None:
        """`percentiles` adds those of the comparison with a reference."""
        self._loss = Estimate()
        self._per_byte = RatioSample()
        self._bytes: int | None = 0
        self._words: int | None = 0
        self._sequences = 0
        self._reference = ReferenceTotals(percentiles)

    def add(self, documents: Sequence[Document]) -> None:
        self._bytes = known_sum([self._bytes] + [document.num_bytes for document in documents])
        self._words = known_sum([self._words] + [document.num_words for document in documents])
        for document in documents:
            self._loss.add(document.nll, document.tokens, document.windows())
            if self._bytes is not None:
                self._per_byte.add(document.nll, document.num_bytes or 0)
            self._sequences += len(document.sizes)
            if document.scores.reference_logprobs is not None:
                self._reference.add(document)

    def result(self) -> dict[str, Any]:
        sample = self._loss.documents
        loss = self._loss.value()
        interval = self._loss.interval(0.0)
        bits_per_byte = None
        if self._bytes:
            bits_per_byte = sample.amount / self._bytes / LN2
        word_perplexity = None
        if self._words:
            word_perplexity = perplexity(sample.amount / self._words)
        result: dict[str, Any] = {
            "loss": loss,
            "loss_ci": interval,
            "perplexity": perplexity(loss),
            "perplexity_ci": perplexity_interval(interval),
            "bits_per_byte": bits_per_byte,
            "bits_per_byte_ci": self._bits_per_byte_interval(),
            "word_perplexity": word_perplexity,
            "interval": self._loss.basis(),
            "nll": sample.amount,
            "tokens": sample.size,
            "sequences": self._sequences,
            "documents": sample.units,
            "bytes": self._bytes,
            "words": self._words,
        }
        if self._reference:
            result["reference"] = self._reference.result()
        return result

    def _bits_per_byte_interval(self) -> list[float] | None:
        interval = self._loss.interval(0.0)
        if not self._bytes or interval is None:
            return None
        margin = self._per_byte.margin()
        if margin is None:
            # By window. A window's bytes are not known, so tokens per byte is taken as fixed.
            return [end * self._loss.documents.size / self._bytes / LN2 for end in interval]
        nats = self._per_byte.amount / self._bytes
        return [max(nats - margin, 0.0) / LN2, (nats + margin) / LN2]


class PerplexityTotals:
    """PerplexityTotals turns documents into the "overall" object of results.json."""

    def __init__(self, interval: IntervalConfig | None = None, seed: int = 0) -> None:
        interval = interval or IntervalConfig()
        settings = (interval.iterations, interval.max_population, seed)
        self._by_sequence = Bootstrap(*settings) if interval.sequences else None
        self._by_token = Bootstrap(*settings) if interval.tokens else None
        self._totals = LossTotals(percentiles=True)
        self._sequence_losses = 0.0
        self._channels: defaultdict[str, RatioSample] = defaultdict(RatioSample)
        self._records = 0
        self._skipped = 0
        self._without_targets = 0
        self._flags: Counter[str] = Counter()
        self._flagged_rows: defaultdict[str, list[int]] = defaultdict(list)

    def add_documents(self, documents: Sequence[Document]) -> None:
        self._records += len(documents)
        with_targets = []
        has_channels = False
        for document in documents:
            encoded = document.encoded
            flags = encoded.flags if encoded.error is None else ["bad-record"]
            for flag in flags:
                self._flags[flag] += 1
                if self._flags[flag] <= NAMED_ROWS:
                    self._flagged_rows[flag].append(encoded.row.index)
            if encoded.error is not None:
                self._skipped += 1
            elif not document.tokens:
                self._without_targets += 1
            else:
                with_targets.append(document)
                for part in encoded.parts:
                    if part.channels is not None:
                        has_channels = True
        self._totals.add(with_targets)
        for document in with_targets:
            if len(document.sizes) == 1 and not (self._by_sequence or self._by_token):
                self._sequence_losses += document.nll / document.tokens
            else:
                self._add_sequences(document)
            if has_channels:
                self._add_channels(document)

    def _add_sequences(self, document: Document) -> None:
        """Add each window's mean loss, and feed the bootstraps."""
        means = [nll / size for nll, size in document.windows()]
        self._sequence_losses += sum(means)
        if self._by_sequence:
            self._by_sequence.add(means)
        if self._by_token:
            for losses in in_slices(document.losses):
                self._by_token.add(losses.tolist())

    def result(self) -> dict[str, Any]:
        """With no targets at all, the figures are None."""
        result = self._totals.result()
        sequences = result["sequences"]
        result["loss_sequences"] = self._sequence_losses / sequences if sequences else None
        for name, bootstrap in (("sequences", self._by_sequence), ("tokens", self._by_token)):
            lower, upper = bootstrap.interval() if bootstrap else (None, None)
            result[f"loss_{name}_lower_95"] = lower
            result[f"loss_{name}_upper_95"] = upper
        if self._channels:
            result["channels"] = {
                name: {"loss": sums.ratio(), "tokens": sums.size}
                for name, sums in sorted(self._channels.items())
            }
        result["records"] = self._records
        result["skipped"] = self._skipped
        result["without_targets"] = self._without_targets
        result["flags"] = {}
        for flag, count in sorted(self._flags.items()):
            result["flags"][flag] = {"count": count, "rows": list(self._flagged_rows[flag])}
        return result

    def _add_channels(self, document: Document) -> None:
        start = 0
        for part in document.encoded.parts:
            losses = document.losses[start : start + part.num_targets]
            start += len(losses)
            channels = np.array(part.channels or [])
            for name in set(part.channels or []):
                channel_losses = losses[channels == name]
                self._channels[name].add(float(channel_losses.sum()), len(channel_losses))
