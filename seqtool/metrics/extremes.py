"""The hardest and the easiest documents of a stream, each kept as a short excerpt."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from seqtool.metrics.documents import Document

KEPT = 4
EXCERPT_TOKENS = 200
CONTEXT_TOKENS = 24
# The mean of a few tokens is mostly noise, so shorter documents only fill spare places.
SHORT = 10


class Window(NamedTuple):
    """The window that is shown, where a document has several."""

    number: int  # from 1
    among: int
    loss: float
    tokens: int


@dataclass(slots=True)
class Excerpt:
    dataset: str
    place: str
    loss: float  # of the whole document
    tokens: int
    ids: list[int]
    losses: list[float | None]  # for each id; None where it is only context
    window: Window | None = None


class Extremes:
    def __init__(self) -> None:
        self._hardest: list[Excerpt] = []
        self._easiest: list[Excerpt] = []
        self._seen = 0

    def add(self, dataset: str, documents: Sequence[Document]) -> None:
        self._seen += len(documents)
        for kept, sign in ((self._hardest, -1), (self._easiest, 1)):
            rank = _ranking(sign)
            bar = rank(kept[-1]) if len(kept) == KEPT else None
            for each in documents:
                if bar is None or (each.tokens < SHORT, sign * each.nll / each.tokens) < bar:
                    insort(kept, _excerpt(dataset, each, sign), key=rank)
                    del kept[KEPT:]
                    bar = rank(kept[-1]) if len(kept) == KEPT else None

    def hardest(self) -> list[Excerpt]:
        return self._hardest[: max(self._seen // 2, 1)]

    def easiest(self) -> list[Excerpt]:
        """The easiest that are not among the hardest. A lone document may show another window."""
        shown = self.hardest()
        if self._seen == 1:
            return [excerpt for excerpt in self._easiest if excerpt not in shown]
        document = attrgetter("dataset", "place", "loss", "tokens")
        return [each for each in self._easiest if document(each) not in map(document, shown)]


def _ranking(sign: int) -> Callable[[Excerpt], tuple[bool, float]]:
    return lambda excerpt: (excerpt.tokens < SHORT, sign * excerpt.loss)


def _excerpt(dataset: str, document: Document, sign: int) -> Excerpt:
    """The start of the document's easiest window (`sign` 1) or of its hardest (-1)."""
    windows = list(document.windows())
    ranks = ((size < SHORT, sign * nll / size) for nll, size in windows)
    chosen, _ = min(enumerate(ranks), key=itemgetter(1))
    nll, size = windows[chosen]
    example = next(islice(document.examples(), chosen, None))
    start = max(int(np.argmax(example.targets)) - CONTEXT_TOKENS, 0)
    shown = slice(start, start + EXCERPT_TOKENS)
    losses = iter(document.losses[sum(document.sizes[:chosen]) :][:EXCERPT_TOKENS].tolist())
    return Excerpt(
        dataset,
        document.encoded.row.place,
        document.nll / document.tokens,
        document.tokens,
        example.tokens[shown].tolist(),
        [next(losses) if target else None for target in example.targets[shown]],
        Window(chosen + 1, len(windows), nll / size, size) if len(windows) > 1 else None,
    )
