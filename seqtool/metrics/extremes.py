"""The hardest and the easiest documents of a stream, each kept as a short excerpt."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from seqtool.metrics.documents import Document

KEPT = 4
EXCERPT_TOKENS = 200
CONTEXT_TOKENS = 24
# The mean of a few tokens is mostly noise, so shorter documents only fill spare places.
SHORT = 10
# A loss is multiplied by one of these signs, so that the wanted extreme is the lowest.
_HARDEST = -1
_EASIEST = 1


class Window(NamedTuple):
    """Window is the window that is shown, where a document has several."""

    number: int  # from 1
    among: int
    loss: float
    tokens: int


@dataclass(slots=True)
class Excerpt:
    """An excerpt is the part of a document that is shown token by token."""

    dataset: str
    place: str
    loss: float  # of the whole document
    tokens: int
    ids: list[int]
    losses: list[float | None]  # for each id; None where it is only context
    window: Window | None = None


class Extremes:
    """Extremes keeps an excerpt of the KEPT hardest documents, and of the KEPT easiest."""

    def __init__(self) -> None:
        self._hardest: list[Excerpt] = []
        self._easiest: list[Excerpt] = []
        self._seen = 0

    def add(self, dataset: str, documents: Sequence[Document]) -> None:
        self._seen += len(documents)
        tokens = np.array([document.tokens for document in documents])
        losses = np.array([document.nll for document in documents]) / tokens
        for kept, sign in ((self._hardest, _HARDEST), (self._easiest, _EASIEST)):
            # Only the KEPT that `_rank` puts first can stay. Equal ones keep their order.
            places = np.lexsort([sign * losses, tokens < SHORT])[:KEPT]
            _keep_extremes(kept, dataset, [documents[place] for place in places], sign)

    def hardest(self) -> list[Excerpt]:
        """Return the hardest, but at most half of the documents, so that some are left as easy."""
        return self._hardest[: max(self._seen // 2, 1)]

    def easiest(self) -> list[Excerpt]:
        """Return the easiest that are not among the hardest. A lone one may show another window."""
        shown = self.hardest()
        if self._seen == 1:
            return [excerpt for excerpt in self._easiest if excerpt not in shown]
        # A document's two excerpts differ if they show different windows.
        document_of = attrgetter("dataset", "place", "loss", "tokens")
        shown_documents = [document_of(excerpt) for excerpt in shown]
        return [excerpt for excerpt in self._easiest if document_of(excerpt) not in shown_documents]


def _rank(loss: float, tokens: int, sign: int) -> tuple[bool, float]:
    """Return a key by which the extreme that `sign` names sorts first, and short texts last."""
    return tokens < SHORT, sign * loss


def _keep_extremes(
    kept: list[Excerpt], dataset: str, documents: Sequence[Document], sign: int
) -> None:
    """Update `kept`, which has the KEPT most extreme excerpts in order, with these documents."""
    ranks = [_rank(excerpt.loss, excerpt.tokens, sign) for excerpt in kept]
    for document in documents:
        rank = _rank(document.nll / document.tokens, document.tokens, sign)
        place = bisect_right(ranks, rank)
        if place < KEPT:  # Few documents get this far, so few excerpts are made.
            kept.insert(place, _excerpt(dataset, document, sign))
            ranks.insert(place, rank)
            del kept[KEPT:]
            del ranks[KEPT:]


def _excerpt(dataset: str, document: Document, sign: int) -> Excerpt:
    """Cut out the start of the document's easiest or hardest window, as `sign` says."""
    windows = list(document.windows())
    ranks = [_rank(nll / size, size, sign) for nll, size in windows]
    chosen = ranks.index(min(ranks))
    nll, size = windows[chosen]
    example = next(islice(document.examples(), chosen, None))
    start = max(int(np.argmax(example.targets)) - CONTEXT_TOKENS, 0)
    shown = slice(start, start + EXCERPT_TOKENS)
    first_target = sum(document.sizes[:chosen])
    losses = iter(document.losses[first_target : first_target + EXCERPT_TOKENS].tolist())
    window = None
    if len(windows) > 1:
        window = Window(chosen + 1, len(windows), nll / size, size)
    return Excerpt(
        dataset=dataset,
        place=document.encoded.row.place,
        loss=document.nll / document.tokens,
        tokens=document.tokens,
        ids=example.tokens[shown].tolist(),
        losses=[next(losses) if target else None for target in example.targets[shown]],
        window=window,
    )
