"""The scores that are shown token by token: the first of a run, its hardest and its easiest."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from seqtool.data.tokenize.spelling import Speller
from seqtool.metrics.extremes import CONTEXT_TOKENS, KEPT, SHORT
from seqtool.scoring.lines import strict_json
from seqtool.scoring.words import Words
from seqtool.types import Part, ScoredRecord, TokenScores, total

FIRST_SCORES = 12
MOST_TOKENS = 300  # of one passage, and of all that the terminal shows
MOST_ALTERNATIVES = 10


@dataclass(slots=True)
class Piece:
    """A piece is a token, the fewest tokens that make whole characters, or a stretch of context."""

    text: str
    logprob: float | None = None  # summed; None for context
    tokens: int = 1
    top: list[tuple[str, float]] = field(default_factory=list)  # at its first token


@dataclass(slots=True)
class Passage:
    """A passage is the start of one score, ready to be shown."""

    name: str
    logprob: float  # of the whole score, as is the next
    tokens: int
    pieces: list[Piece]  # its first MOST_TOKENS targets
    # Under output.unit=word, as many words: each with its surprisal, corrected and uncorrected.
    words: list[tuple[str, float | None, float]] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Passage:
        pieces = [Piece(**piece) for piece in stored["pieces"]]
        return cls(stored["name"], stored["logprob"], stored["tokens"], pieces, stored["words"])


class _Ranked(NamedTuple):
    rank: tuple[bool, float]
    passage: Passage


class Passages:
    """Passages keeps a run's first, hardest and easiest scores, in bounded memory."""

    def __init__(self) -> None:
        self.first: list[Passage] = []
        self._hardest: list[_Ranked] = []
        self._easiest: list[_Ranked] = []
        self._scores = 0
        self._tokens = 0

    def add(
        self,
        scored: ScoredRecord,
        logprobs: list[float],
        line: dict[str, Any],
        speller: Speller | None,
        words: list[Words | None],
    ) -> None:
        """Consider each score of a record, whose sums are `logprobs`. Its `line` names it."""
        for number, scores in enumerate(scored.scores):
            tokens = len(scores.logprobs)
            if not tokens:
                continue
            self._scores += 1
            self._tokens += tokens
            passage = None  # Spelling is slow, so only a score that is kept gets a passage.
            if self._scores <= FIRST_SCORES:
                passage = _passage(scored, number, line, speller)
                passage.words = _shown_words(words[number])
                self.first.append(passage)
            for kept, sign in ((self._hardest, -1), (self._easiest, 1)):
                # The lowest rank comes first. Short scores only fill spare places.
                rank = (tokens < SHORT, sign * -logprobs[number] / tokens)
                if len(kept) < KEPT or rank < kept[-1].rank:
                    if passage is None:
                        passage = _passage(scored, number, line, speller)
                    insort(kept, _Ranked(rank, passage), key=lambda ranked: ranked.rank)
                    del kept[KEPT:]

    def all_if_few(self) -> list[Passage]:
        """Return every score of the run if the terminal has room for all, or else none."""
        return self.first if self._scores <= FIRST_SCORES and self._tokens <= MOST_TOKENS else []

    def sections(self) -> dict[str, list[Passage]]:
        """Return the page's passages under their headings."""
        if self._scores <= FIRST_SCORES:
            return {"Tokens": self.first}
        hardest = [ranked.passage for ranked in self._hardest]
        easiest = [ranked.passage for ranked in self._easiest if ranked.passage not in hardest]
        sections = {
            "Highest loss": hardest,
            "Lowest loss": easiest,
            "First in the data": self.first,
        }
        return {title: passages for title, passages in sections.items() if passages}


def _shown_words(words: Words | None) -> list[tuple[str, float | None, float]]:
    if words is None:
        return []
    rows = zip(words.texts, strict_json(words.surprisal), words.uncorrected.tolist(), strict=True)
    return list(islice(rows, MOST_TOKENS))


def _passage(
    scored: ScoredRecord, number: int, line: dict[str, Any], speller: Speller | None
) -> Passage:
    record = scored.encoded
    scores = scored.scores[number]
    names = [f"{key} {line[key]}" for key in ("dataset", "index", "id") if key in line]
    name = ", ".join(names) + record.part_name(number)
    pieces = _pieces(record.parts[number], scores, speller)
    return Passage(name, total(scores.logprobs), len(scores.logprobs), pieces)


def _pieces(part: Part, scores: TokenScores, speller: Speller | None) -> list[Piece]:
    pieces: list[Piece] = []
    done = 0  # the number of targets in earlier stretches
    for is_target, ids in _stretches(part):
        if not is_target:
            pieces.append(_context_piece(ids, speller))
            continue
        for span, text in _spelled(ids, speller):
            logprobs = scores.logprobs[done + span.start : done + span.stop]
            top = _alternatives(scores, done + span.start, speller)
            pieces.append(Piece(text, total(logprobs), len(logprobs), top))
        done += len(ids)
    return pieces


def _context_piece(ids: list[int], speller: Speller | None) -> Piece:
    """Make one piece of a stretch of context, of which only the end is shown."""
    shown = ids[-CONTEXT_TOKENS:]
    text = text_of(shown, speller)
    if len(ids) > len(shown):
        text = "…" + text
    return Piece(text, tokens=len(ids))


def text_of(ids: list[int], speller: Speller | None) -> str:
    """Return the text of tokens. Without a tokenizer, that is their ids."""
    if speller:
        return speller.text(ids)
    return "".join(map(_numbered, ids))


def _spelled(ids: list[int], speller: Speller | None) -> Iterable[tuple[slice, str]]:
    """Return each piece's span in `ids` with its text. Without a tokenizer, that is its id."""
    if speller:
        return speller.pieces(ids)
    return [(slice(index, index + 1), _numbered(token)) for index, token in enumerate(ids)]


def _stretches(part: Part) -> list[tuple[bool, list[int]]]:
    """Return the runs of context and of targets, as (is_target, ids), up to MOST_TOKENS targets.

    A window's overlap with the one before it is left out.
    """
    tokens: list[tuple[bool, int]] = []
    room = MOST_TOKENS
    for example in part.examples:
        if not room:
            break
        places = np.flatnonzero(example.targets)[:room]
        if not len(places):
            continue
        shown = slice(places[0] if example.continues else 0, places[-1] + 1)
        tokens += zip(example.targets[shown].tolist(), example.tokens[shown].tolist(), strict=True)
        room -= len(places)
    stretches = []
    for is_target, run in groupby(tokens, key=itemgetter(0)):
        stretches.append((is_target, [token for _, token in run]))
    return stretches


def _alternatives(
    scores: TokenScores, target: int, speller: Speller | None
) -> list[tuple[str, float]]:
    """Return the likeliest tokens at one target, each as its text and its log-prob."""
    if scores.top_ids is None:
        return []
    texts = map(speller.token if speller else _numbered, scores.top_ids[target].tolist())
    return list(zip(texts, scores.top_logprobs[target, :MOST_ALTERNATIVES].tolist(), strict=False))


def _numbered(token: int) -> str:
    return f" {token}"
