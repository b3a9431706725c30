"""One scored record as sums and counts: what every total is made of."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seqtool.data.cut_parts import JoinedPart
from seqtool.errors import RunError
from seqtool.runtime.array_file import ArrayFile
from seqtool.types import EncodedRecord, Example, ScoredRecord, TokenScores

_SLICE = 2**18  # targets


@dataclass(slots=True, eq=False)
class Document:
    """A document is a record's k targets, across all its parts. With k = 0 it is only counted."""

    encoded: EncodedRecord
    scores: TokenScores
    losses: NDArray[np.float64]  # [k] negated log-probs
    tokens: int
    nll: float = 0.0
    num_bytes: int | None = None
    num_words: int | None = None
    sizes: list[int] = field(default_factory=list)  # the targets in each window that has any

    def examples(self) -> Iterator[Example]:
        """Yield the windows that have targets."""
        return (example for example in self.encoded.examples() if example.num_targets)

    def windows(self) -> Iterable[tuple[float, int]]:
        """Return each window's summed loss, with its count of targets."""
        if len(self.sizes) == 1:
            return [(self.nll, self.tokens)]
        return self.by_window(self.losses)

    def by_window(self, values: NDArray[Any]) -> Iterator[tuple[float, int]]:
        """Return each window's sum of `values` [k], with its count of targets."""
        sums = np.add.reduceat(values, np.cumsum([0, *self.sizes[:-1]]), dtype=np.float64)
        return zip(map(float, sums), self.sizes, strict=True)

    def line(self) -> dict[str, Any]:
        """Return the record's line of documents.jsonl."""
        index = self.encoded.row.index
        if self.encoded.error is not None:
            return {"index": index, "error": self.encoded.error}
        line: dict[str, Any] = {"index": index, "nll": self.nll, "tokens": self.tokens}
        if self.tokens:
            line["bytes"] = self.num_bytes
            line["words"] = self.num_words
            line["targets_hash"] = record_targets_hash(self.encoded)
        if len(self.sizes) > 1:
            line["windows"] = [list(window) for window in self.windows()]
        if self.scores.reference_logprobs is not None:
            line["reference_nll"] = -float(self.scores.reference_logprobs.sum(dtype=np.float64))
        if self.scores.kl is not None:
            line["kl_sum"] = float(self.scores.kl.sum(dtype=np.float64))
        if self.encoded.flags:
            line["flags"] = list(self.encoded.flags)
        return line


def targets_hash(*parts: ArrayLike) -> str:
    """Hash the targets' ids, whatever their context. Files store this, so never change it."""
    return _hash_of_ids(parts)


def record_targets_hash(record: EncodedRecord) -> str:
    """Return `targets_hash` of a record's parts, without holding all the ids of a long one."""
    return _hash_of_ids(example.tokens[example.targets] for example in record.examples())


def _hash_of_ids(runs: Iterable[ArrayLike]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for ids in runs:
        digest.update(np.asarray(ids, "<i8").tobytes())
    return digest.hexdigest()


def in_slices(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield `values` [k] in slices that are short enough to copy."""
    for start in range(0, len(values), _SLICE):
        yield values[start : start + _SLICE]


def measure(block: Sequence[ScoredRecord]) -> list[Document]:
    """Measure a whole block at once, as numpy's calls take longer than a short record's sums."""
    joined = [_joined_scores(scored) for scored in block]
    # A zero leads each record's losses, so that `reduceat` adds as `sum` does, and takes k = 0.
    zero = np.array([-0.0], np.float32)
    pieces: list[NDArray[Any]] = []
    for scores in joined:
        pieces += [zero, scores.logprobs]
    # One more zero ends them, because `reduceat` takes no index past the last value.
    pieces.append(zero)
    if block and _is_joined(block[-1].encoded):  # A joined text is its data set's last record.
        losses = _negated_in_file(pieces)
    else:
        losses = np.negative(np.concatenate(pieces), dtype=np.float64)
    bounds = [0, *accumulate(len(scores.logprobs) + 1 for scores in joined)]
    sums = np.add.reduceat(losses, bounds).tolist()
    documents = []
    for index, (start, end) in enumerate(pairwise(bounds)):
        record_losses = losses[start + 1 : end]
        documents.append(_document(block[index], joined[index], record_losses, sums[index]))
    return documents


def _is_joined(record: EncodedRecord) -> bool:
    return any(isinstance(part, JoinedPart) for part in record.parts)


def _negated_in_file(pieces: list[NDArray[Any]]) -> NDArray[np.float64]:
    losses = ArrayFile(np.float64)
    for piece in pieces:
        for logprobs in in_slices(piece):
            losses.append(np.negative(logprobs, dtype=np.float64))
    return losses.mapped()


def _is_finite(values: NDArray[Any] | None) -> bool:
    return values is None or all(np.isfinite(some).all() for some in in_slices(values))


def _joined_scores(scored: ScoredRecord) -> TokenScores:
    if len(scored.scores) == 1:
        return scored.scores[0]
    return TokenScores.join([scores for scores in scored.scores if len(scores.logprobs)])


def _document(
    scored: ScoredRecord, scores: TokenScores, losses: NDArray[np.float64], nll: float
) -> Document:
    encoded = scored.encoded
    tokens = len(losses)
    if not tokens:
        return Document(encoded, scores, losses, 0)
    is_finite = math.isfinite(nll)
    if scores.reference_logprobs is not None or scores.kl is not None:
        is_finite = is_finite and _is_finite(scores.reference_logprobs) and _is_finite(scores.kl)
    if not is_finite:
        raise RunError(
            f"{encoded.row.place}: a score is NaN or infinite, so there is no loss. "
            "Check the model's weights."
        )
    # Most records are one example, and need none of the sums below.
    if len(encoded.parts) == 1 and len(encoded.parts[0].examples) == 1:
        part = encoded.parts[0]
        return Document(
            encoded, scores, losses, tokens, nll, part.num_bytes, part.num_words, [tokens]
        )
    counts = [example.num_targets for example in encoded.examples()]
    sizes = [count for count in counts if count]
    parts = []
    for part, part_scores in zip(encoded.parts, scored.scores, strict=True):
        if len(part_scores.logprobs):
            parts.append(part)
    num_bytes = known_sum(part.num_bytes for part in parts)
    num_words = known_sum(part.num_words for part in parts)
    return Document(encoded, scores, losses, tokens, nll, num_bytes, num_words, sizes)


def known_sum(counts: Iterable[int | None]) -> int | None:
    """Return the sum, or None if any count is unknown: a part would be a wrong denominator."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
