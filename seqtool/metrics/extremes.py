"""The hardest and the easiest documents of a stream, each kept as a short excerpt."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Sequence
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
        for kept, sign in ((self._hardest, -1), (self._easiest, 1)):
            rank = _ranking(sign)
            # A document must rank below `bar` to be kept. Its rank is written out here, so that
            # no excerpt is made for the many that do not.
            bar = rank(kept[-1]) if len(kept) == KEPT else None
            for document in documents:
                if (
                    bar is None
                    or (document.tokens < SHORT, sign * document.nll / document.tokens) < bar
                ):
                    insort(kept, _excerpt(dataset, document, sign), key=rank)
                    del kept[KEPT:]
                    bar = rank(kept[-1]) if len(kept) == KEPT else None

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


def _ranking(sign: int) -> Callable[[Excerpt], tuple[bool, float]]:
    """Return a sort key that puts the easiest first (`sign` 1), or the hardest (-1)."""
    return lambda excerpt: (excerpt.tokens < SHORT, sign * excerpt.loss)


def _excerpt(dataset: str, document: Document, sign: int) -> Excerpt:
    """Cut out the start of the document's easiest window (`sign` 1) or of its hardest (-1)."""
    windows = list(document.windows())
    ranks = [(size < SHORT, sign * nll / size) for nll, size in windows]
    chosen = ranks.index(min(ranks))
    nll, size = windows[chosen]
    example = next(islice(document.examples(), chosen, None))
    start = max(int(np.argmax(example.targets)) - CONTEXT_TOKENS, 0)
    shown = slice(start, start + EXCERPT_TOKENS)
    first_target = sum(document.sizes[:chosen])
    losses = iter(document.losses[first_target : first_target + EXCERPT_TOKENS].tolist())
    return Excerpt(
        dataset=dataset,
        place=document.encoded.row.place,
        loss=document.nll / document.tokens,
        tokens=document.tokens,
        ids=example.tokens[shown].tolist(),
        losses=[next(losses) if target else None for target in example.targets[shown]],
        window=Window(chosen + 1, len(windows), nll / size, size) if len(windows) > 1 else None,
    )
