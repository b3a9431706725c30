"""One scored record as sums and counts: what every total is made of."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqtool.errors import RunError
from seqtool.types import EncodedRecord, Example, ScoredRecord, TokenScores


@dataclass(slots=True, eq=False)
class Document:
    """A record's k targets, across all of its parts. With k = 0 it is only counted."""

    encoded: EncodedRecord
    scores: TokenScores
    losses: NDArray[np.float64]  # [k] negated log-probs
    nll: float = 0.0
    num_bytes: int | None = None
    num_words: int | None = None
    sizes: list[int] = field(default_factory=list)  # the targets in each window that has any

    @property
    def tokens(self) -> int:
        return len(self.losses)

    def examples(self) -> Iterator[Example]:
        """The windows that have targets."""
        return (example for example in self.encoded.examples() if example.num_targets)

    def windows(self) -> Iterable[tuple[float, int]]:
        """Each window's summed loss, with its count of targets."""
        return [(self.nll, self.tokens)] if len(self.sizes) == 1 else self.by_window(self.losses)

    def by_window(self, values: NDArray[Any]) -> Iterator[tuple[float, int]]:
        """Each window's sum of `values` [k], with its count of targets."""
        sums = np.add.reduceat(values, np.cumsum([0, *self.sizes[:-1]]), dtype=np.float64)
        return zip(map(float, sums), self.sizes, strict=True)

    def line(self) -> dict[str, Any]:
        """The record's line of documents.jsonl."""
        line: dict[str, Any] = {"index": self.encoded.row.index}
        if self.encoded.error is not None:
            return line | {"error": self.encoded.error}
        line |= {"nll": self.nll, "tokens": self.tokens}
        if self.tokens:
            digest = hashlib.blake2b(digest_size=8)
            for part in self.encoded.parts:
                digest.update(part.target_ids().astype("<i8").tobytes())
            line |= {"bytes": self.num_bytes, "words": self.num_words}
            line["targets_hash"] = digest.hexdigest()
        if len(self.sizes) > 1:
            line["windows"] = [list(window) for window in self.windows()]
        if self.scores.reference_logprobs is not None:
            line["reference_nll"] = -float(self.scores.reference_logprobs.sum(dtype=np.float64))
        if self.scores.kl is not None:
            line["kl_sum"] = float(self.scores.kl.sum(dtype=np.float64))
        if self.encoded.flags:
            line["flags"] = list(self.encoded.flags)
        return line


def measure(scored: ScoredRecord) -> Document:
    encoded = scored.encoded
    scores = TokenScores.join([score for score in scored.scores if len(score.logprobs)])
    document = Document(encoded, scores, np.negative(scores.logprobs, dtype=np.float64))
    if not document.tokens:
        return document
    document.nll = float(document.losses.sum())
    further = (scores.reference_logprobs, scores.kl)
    if not math.isfinite(document.nll) or any(
        values is not None and not np.isfinite(values).all() for values in further
    ):
        raise RunError(
            f"{encoded.row.place}: a score is NaN or infinite, so there is no loss. "
            "Check the model's weights."
        )
    document.sizes = [size for example in encoded.examples() if (size := example.num_targets)]
    parts = [p for p, s in zip(encoded.parts, scored.scores, strict=True) if len(s.logprobs)]
    document.num_bytes = known_sum(part.num_bytes for part in parts)
    document.num_words = known_sum(part.num_words for part in parts)
    return document


def known_sum(counts: Iterable[int | None]) -> int | None:
    """The sum, or None if any count is unknown: a part of it would be a wrong denominator."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
