"""Word surprisal, corrected for the space that begins the next word.

A tokenizer that marks a word's start leaves its end unsaid: " sketch" may yet become " sketches".
So a word's probability must include that of a boundary after it, and must not include that of the
boundary before it (Pimentel and Meister, 2024; Oh and Schuler, 2024):

    surprisal(w | c) = -log p(tokens of w | c) - log m(c + w) + log m(c)

The head gives the mass `m` at every target. After the last target of a stretch there is none, so
`WordEnds` adds an example that asks for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqtool.data.loader import RowEncoder
from seqtool.data.tokenize.parts import images_at
from seqtool.data.tokenize.spelling import Speller
from seqtool.data.tokenizer import TextTokenizer
from seqtool.errors import ConfigError
from seqtool.types import (
    Bools,
    EncodedRecord,
    Example,
    Ints,
    Part,
    Row,
    ScoredRecord,
    TokenizerInfo,
    TokenScores,
)


class Words(NamedTuple):
    """The W words of one part."""

    texts: list[str]
    sizes: list[int]  # in tokens
    surprisal: NDArray[np.float64]  # [W] in nats; NaN for a partial word
    uncorrected: NDArray[np.float64]  # [W]
    partial: Bools  # [W] whether some of the word's tokens are not scored


class WordSplitter:
    """Knows which of a model's V tokens begin a word, and which end one."""

    def __init__(self, vocabulary: TokenizerInfo) -> None:
        if vocabulary.tokenizer is None:
            raise ConfigError("output.unit=word needs a tokenizer. Name one with model.tokenizer.")
        tokenizer, ids = TextTokenizer(vocabulary.tokenizer), np.arange(vocabulary.size)
        # An embedding often has spare rows that stand for no token.
        known = ids[: len(vocabulary.tokenizer), None].tolist()
        texts = Speller(vocabulary.tokenizer).decode(known) + [""] * (len(ids) - len(known))
        self._special: Bools = tokenizer.is_special(ids)
        self._context = vocabulary.context
        spaced = np.array([text[:1] == " " for text in texts])
        self._boundary = spaced | self._special
        self.token_sets = np.stack([self._boundary, ~spaced])  # [2, V], as the head takes them
        self._opens = self._special | [text[:1].isspace() for text in texts]
        # A token that ends in a line break or tab, such as ".\n", says that the word is over.
        self._closes = self._special | [text.rstrip(" ")[-1:].isspace() for text in texts]
        self._is_blank = np.array([text.isspace() for text in texts])

        probe = tokenizer.encode(["a zqxjkvwzqx a"])[0].ids
        if np.count_nonzero(spaced[probe[1:]]) not in (2, 3) or not spaced[probe[-2:]].any():
            raise ConfigError(
                "output.unit=word needs a tokenizer that marks the start of a word with a space, "
                "as byte-level and SentencePiece ones do, and this one does not. "
                "Use output.unit=token."
            )

    def with_ends(self, encoder: RowEncoder) -> RowEncoder:
        return WordEnds(encoder, self._special, self._context)

    def split(
        self, scored: ScoredRecord, speller: Speller
    ) -> tuple[ScoredRecord, list[Words | None]]:
        """The record without the parts that `with_ends` added, and the words of each own part."""
        count = len(scored.encoded.parts) // 2
        record = replace(scored.encoded, parts=scored.encoded.parts[:count])
        scores, ends = scored.scores[:count], scored.scores[count:]
        words = [
            self._words(part, own, end, speller) if len(own.logprobs) else None
            for part, own, end in zip(record.parts, scores, ends, strict=False)
        ]
        return ScoredRecord(record, scores), words

    def _words(self, part: Part, scores: TokenScores, ends: TokenScores, speller: Speller) -> Words:
        """`ends` are the scores of `WordEnds`' examples for this part."""
        ids, fresh = part.target_ids(), _after_gaps(part)
        # [k] log m after each target, which is that before the next unless a stretch ends there.
        after = np.roll(scores.boundary_logprobs, -1).astype(np.float64)
        if len(ends.logprobs):
            after[np.roll(fresh, -1) & ~self._special[ids]] = ends.boundary_logprobs
        after[self._closes[ids]] = 0.0
        before = np.where(self._boundary[ids], scores.boundary_logprobs, scores.unspaced_logprobs)

        starts = np.flatnonzero(fresh | self._opens[ids] | np.roll(self._closes[ids], 1))
        bounds, listed = np.append(starts, len(ids)), ids.tolist()
        texts = [speller.text(listed[a:b]).strip() for a, b in pairwise(bounds.tolist())]
        uncorrected = -np.add.reduceat(scores.logprobs, starts, dtype=np.float64)
        corrected = uncorrected - after[bounds[1:] - 1] + before[starts]
        is_word = np.array(list(map(bool, texts))) & ~self._special[ids[starts]]
        partial = self._partial(part, ids, fresh)
        partial = partial[0, starts] | partial[1, bounds[1:] - 1]
        corrected[partial] = np.nan
        return Words(
            [text for text, kept in zip(texts, is_word, strict=True) if kept],
            np.diff(bounds)[is_word].tolist(),
            corrected[is_word],
            uncorrected[is_word],
            partial[is_word],
        )

    def _partial(self, part: Part, ids: Ints, fresh: Bools) -> Bools:
        """[2, k] whether a target's word goes on into an unscored token before it, and after it."""
        neighbours = []
        for example in part.examples:
            following = -1 if example.next_token is None else example.next_token
            tokens, at = np.append(example.tokens, following), np.flatnonzero(example.targets)
            neighbours.append([tokens[at - 1], tokens[at + 1]])
        before, after = np.concatenate(neighbours, axis=1)
        joins_before = ~(self._closes[before] | self._is_blank[before] | self._opens[ids])
        joins_after = (after >= 0) & ~(self._closes[ids] | self._opens[after])
        return np.stack([fresh & joins_before, np.roll(fresh, -1) & joins_after])


def _after_gaps(part: Part) -> Bools:
    """[k] whether a target begins a stretch, so that the token before it is not a target."""
    pieces = []
    for example in part.examples:
        targets = example.targets
        pieces.append(fresh := ~targets[:-1][targets[1:]])
        if example.continues:
            fresh[0] = False
    return np.concatenate(pieces)


class WordEnds(RowEncoder):
    """After a record's own parts, this adds as many whose targets follow their stretches.

    Such an example repeats its part's tokens, so where prefixes are shared it costs one position.
    """

    has_perplexity = False

    def __init__(self, inner: RowEncoder, special: Bools, context: int | None) -> None:
        self._inner, self._special, self._context = inner, special, context

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        return self._inner.blocks(rows, scale)

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records = self._inner.encode(rows)
        for record in records:
            record.parts += [Part(list(self._examples(part))) for part in record.parts]
        return records

    def _examples(self, part: Part) -> Iterator[Example]:
        for example, following in pairwise(chain(part.examples, [None])):
            assert example is not None
            tokens, targets = example.tokens, example.targets
            in_word = targets & ~self._special[tokens]
            if (gaps := np.append(False, in_word[:-1] & ~targets[1:])).any():
                yield Example(tokens, gaps, example.images)
            if in_word[-1:].any() and not (following and following.continues):
                yield self._one_longer(example)

    def _one_longer(self, example: Example) -> Example:
        """Only the distribution at the new target matters, so any token will do for it."""
        kept = np.append(np.arange(len(example.tokens)), -1)
        if self._context and len(example.tokens) > self._context and not example.images:
            kept = np.delete(kept, int(self._special[example.tokens[0]]))  # BOS stays
        images = example.images and images_at(example.images, kept)
        return Example(example.tokens[kept], kept < 0, images)
