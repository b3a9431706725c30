"""The scores that are shown token by token: the first of a run, its hardest and its easiest."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass, field
from itertools import groupby, islice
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
    """A token, or the fewest that make whole characters, or a stretch of context."""

    text: str
    logprob: float | None = None  # summed; None for context
    tokens: int = 1
    top: list[tuple[str, float]] = field(default_factory=list)  # at its first token


@dataclass(slots=True)
class Passage:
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
    """Its memory is bounded, whatever it is given."""

    def __init__(self) -> None:
        self.first: list[Passage] = []
        self._extremes: dict[int, list[_Ranked]] = {-1: [], 1: []}  # by the sign of their loss
        self._scores = self._tokens = 0

    def add(
        self,
        scored: ScoredRecord,
        line: dict[str, Any],
        speller: Speller | None,
        words: list[Words | None],
    ) -> None:
        """`line` is the record's in scores.jsonl, and gives its name."""
        for number, found in enumerate(scored.scores):
            if not (tokens := len(found.logprobs)):
                continue
            self._scores, self._tokens = self._scores + 1, self._tokens + tokens
            logprob, passage = total(found.logprobs), None
            if self._scores <= FIRST_SCORES:
                self.first.append(passage := _passage(scored, number, line, speller))
                if own := words[number]:
                    columns = own.texts, strict_json(own.surprisal), own.uncorrected.tolist()
                    passage.words = list(islice(zip(*columns, strict=True), MOST_TOKENS))
            for sign, kept in self._extremes.items():
                rank = tokens < SHORT, sign * -logprob / tokens
                if len(kept) < KEPT or rank < kept[-1].rank:
                    passage = passage or _passage(scored, number, line, speller)
                    insort(kept, _Ranked(rank, passage), key=lambda each: each.rank)
                    del kept[KEPT:]

    def all_if_few(self) -> list[Passage]:
        return self.first if self._scores <= FIRST_SCORES and self._tokens <= MOST_TOKENS else []

    def sections(self) -> dict[str, list[Passage]]:
        if self._scores <= FIRST_SCORES:
            return {"Tokens": self.first}
        hardest, easiest = ([each.passage for each in kept] for kept in self._extremes.values())
        easiest = [passage for passage in easiest if passage not in hardest]
        found = {"Highest loss": hardest, "Lowest loss": easiest, "First in the data": self.first}
        return {title: passages for title, passages in found.items() if passages}


def _passage(
    scored: ScoredRecord, number: int, line: dict[str, Any], speller: Speller | None
) -> Passage:
    record, found = scored.encoded, scored.scores[number]
    names = [f"{key} {line[key]}" for key in ("dataset", "index", "id") if key in line]
    name = ", ".join(names) + record.part_name(number)
    pieces = _pieces(record.parts[number], found, speller)
    return Passage(name, total(found.logprobs), len(found.logprobs), pieces)


def _pieces(part: Part, found: TokenScores, speller: Speller | None) -> list[Piece]:
    pieces: list[Piece] = []
    done = 0  # targets
    for is_target, ids in _stretches(part):
        if not is_target:
            shown = ids[-CONTEXT_TOKENS:]
            text = speller.text(shown) if speller else "".join(map(_numbered, shown))
            pieces.append(Piece("…" * (len(ids) > len(shown)) + text, tokens=len(ids)))
            continue
        bare = ((slice(at, at + 1), _numbered(token)) for at, token in enumerate(ids))
        for span, text in speller.pieces(ids) if speller else bare:
            logprobs = found.logprobs[done + span.start : done + span.stop]
            top = _alternatives(found, done + span.start, speller)
            pieces.append(Piece(text, total(logprobs), len(logprobs), top))
        done += len(ids)
    return pieces


def _stretches(part: Part) -> list[tuple[bool, list[int]]]:
    """Context and targets in turn, up to MOST_TOKENS targets. A window's overlap is left out."""
    tokens: list[tuple[bool, int]] = []
    room = MOST_TOKENS
    for example in part.examples:
        if not room:
            break
        if len(places := np.flatnonzero(example.targets)[:room]):
            shown = slice(places[0] if example.continues else 0, places[-1] + 1)
            tokens += zip(
                example.targets[shown].tolist(), example.tokens[shown].tolist(), strict=True
            )
            room -= len(places)
    stretches = groupby(tokens, key=lambda each: each[0])
    return [(is_target, [token for _, token in own]) for is_target, own in stretches]


def _alternatives(found: TokenScores, at: int, speller: Speller | None) -> list[tuple[str, float]]:
    if found.top_ids is None:
        return []
    texts = map(speller.token if speller else _numbered, found.top_ids[at].tolist())
    return list(zip(texts, found.top_logprobs[at, :MOST_ALTERNATIVES].tolist(), strict=False))


def _numbered(token: int) -> str:
    return f" {token}"
