"""Word surprisal, corrected for the space that begins the next word.

A tokenizer that marks a word's start leaves its end unsaid: " sketch" may yet become " sketches".
So a word's probability must include that of a boundary after it, and must not include that of the
boundary before it (Pimentel and Meister, 2024; Oh and Schuler, 2024):

    surprisal(w | c) = -log p(tokens of w | c) - log m(c + w) + log m(c)

The head gives the mass `m` at every target. After the last target of a stretch there is none, so
`WordEnds` adds an example that asks for it.

`m` is the probability that the next token begins with a space or is special. If a word's first
token has no space, as at the start of a line, `m(c)` is that of all tokens without a space. A word
before a line break gets the value that it would have at the end of the text.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqtool.data.loader import RowEncoder
from seqtool.data.tokenize.parts import images_at, runs_of
from seqtool.data.tokenize.spelling import INCOMPLETE, Speller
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

_CHARACTER_TOKENS = 4  # the most that one character is split into


class Words(NamedTuple):
    """Words holds the W words of one part."""

    texts: list[str]
    sizes: list[int]  # in tokens
    surprisal: NDArray[np.float64]  # [W] in nats; NaN for a partial word
    uncorrected: NDArray[np.float64]  # [W]
    partial: Bools  # [W] whether some of the word's tokens are not scored
    last_targets: Ints  # [W] the place of its last token among the part's targets


class WordSplitter:
    """A WordSplitter knows which of a model's V tokens begin a word, and which end one."""

    def __init__(self, vocabulary: TokenizerInfo) -> None:
        if vocabulary.tokenizer is None:
            raise ConfigError("output.unit=word needs a tokenizer. Name one with model.tokenizer.")
        tokenizer = TextTokenizer(vocabulary.tokenizer)
        ids = np.arange(vocabulary.size)
        # An embedding often has spare rows that stand for no token.
        known = ids[: len(vocabulary.tokenizer), None].tolist()
        texts = Speller(vocabulary.tokenizer).decode(known) + [""] * (len(ids) - len(known))
        self._special: Bools = tokenizer.is_special(ids)
        self._context = vocabulary.context
        spaced = np.array([text[:1] == " " for text in texts])
        self._boundary = spaced | self._special
        self.token_sets = np.stack([self._boundary, ~spaced])  # [2, V], as the head takes them
        self._opens = self._special | [text[:1].isspace() for text in texts]
        self._closes = self._special | [_ends_word(text) for text in texts]
        self._is_fragment = np.array([INCOMPLETE in text for text in texts])  # of a character

        # The nonsense word is split into several tokens, and only its first may have a space.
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
        """Return the record without the parts that `with_ends` added, and each part's words."""
        count = len(scored.encoded.parts) // 2
        record = replace(scored.encoded, parts=scored.encoded.parts[:count])
        scores, ends = scored.scores[:count], scored.scores[count:]
        words: list[Words | None] = []
        for part, part_scores, part_ends in zip(record.parts, scores, ends, strict=False):
            if len(part_scores.logprobs):
                words.append(self._words(part, part_scores, part_ends, speller))
            else:
                words.append(None)
        return ScoredRecord(record, scores), words

    def _words(self, part: Part, scores: TokenScores, ends: TokenScores, speller: Speller) -> Words:
        """Group a part's k targets into words. `ends` are the scores of its `WordEnds` examples."""
        ids = part.target_ids()
        begins_stretch = _after_gaps(part)
        opens, closes = self._edges(ids, speller)

        # These are the two corrections, each [k]. log m after a target is that before the next,
        # unless a stretch ends there. A token that ends its word needs no boundary after it.
        mass_after = np.roll(scores.boundary_logprobs, -1).astype(np.float64)
        if len(ends.logprobs):
            ends_stretch = np.roll(begins_stretch, -1)
            mass_after[ends_stretch & ~self._special[ids]] = ends.boundary_logprobs
        mass_after[closes] = 0.0
        mass_before = np.where(
            self._boundary[ids], scores.boundary_logprobs, scores.unspaced_logprobs
        )

        # The targets are cut into runs, of which each is one word as a rule.
        starts = np.flatnonzero(begins_stretch | opens | np.roll(closes, 1))
        bounds = np.append(starts, len(ids))
        lasts = bounds[1:] - 1
        id_list = ids.tolist()
        runs = [
            speller.text(id_list[start:end]).split() for start, end in pairwise(bounds.tolist())
        ]
        uncorrected = -np.add.reduceat(scores.logprobs, starts, dtype=np.float64)
        corrected = uncorrected - mass_after[lasts] + mass_before[starts]
        joins_before, joins_after = self._joins(part, begins_stretch, speller)
        partial = (joins_before & ~opens)[starts] | (joins_after & ~closes)[lasts]

        # A run of tokens holds no word if it is blank, and several if a token has whitespace
        # inside it. Those words have no surprisals of their own.
        counts = np.array([len(words) for words in runs])
        counts[self._special[ids[starts]]] = 0
        partial |= counts > 1
        corrected[partial] = np.nan
        texts: list[str] = []
        for words, count in zip(runs, counts, strict=True):
            texts += words[:count]
        run_of_word = np.repeat(np.arange(len(runs)), counts)
        is_first = np.diff(run_of_word, prepend=-1) > 0  # The first word gets its run's totals.
        return Words(
            texts,
            np.where(is_first, np.diff(bounds)[run_of_word], 0).tolist(),
            corrected[run_of_word],
            np.where(is_first, uncorrected[run_of_word], 0.0),
            partial[run_of_word],
            lasts[run_of_word],
        )

    def _edges(self, ids: Ints, speller: Speller) -> tuple[Bools, Bools]:
        """Return two masks [k]: whitespace comes before the token, and the token ends its word.

        A wide or thin space is one token in some vocabularies and several in others, so tokens
        that share a character are judged by the text that they make together.
        """
        opens, closes = self._opens[ids], self._closes[ids]
        for start, end in runs_of(self._is_fragment[ids]):
            for place, text in speller.pieces(ids[start:end].tolist()):
                opens[start + place.start] |= text[:1].isspace()
                closes[start + place.stop - 1] |= _ends_word(text)
        return opens, closes

    def _joins(self, part: Part, begins_stretch: Bools, speller: Speller) -> tuple[Bools, Bools]:
        """Return two masks [k]: an unscored token of a word is just before a target, or after."""
        joins_before, joins_after = np.zeros_like(begins_stretch), np.zeros_like(begins_stretch)
        ends_stretch = np.roll(begins_stretch, -1)
        done = 0  # the number of targets in earlier examples
        for example in part.examples:
            tokens = example.tokens
            positions = np.flatnonzero(example.targets)
            if example.next_token is not None:
                tokens = np.append(tokens, example.next_token)
            for number in np.flatnonzero(begins_stretch[done : done + len(positions)]):
                before = tokens[: positions[number]][-_CHARACTER_TOKENS:]
                if not self._special[before[-1]]:
                    joins_before[done + number] = not speller.text(before.tolist())[-1:].isspace()
            for number in np.flatnonzero(ends_stretch[done : done + len(positions)]):
                after = tokens[positions[number] + 1 :][:_CHARACTER_TOKENS]
                if len(after) and not self._special[after[0]]:
                    joins_after[done + number] = not speller.text(after.tolist())[:1].isspace()
            done += len(positions)
        return joins_before, joins_after


def _ends_word(text: str) -> bool:
    """Return whether a token ends its word, as ".\\n" does. Bare spaces begin a word."""
    return text[-1:].isspace() and bool(text.strip(" "))


def _after_gaps(part: Part) -> Bools:
    """Return a mask [k] of the targets that begin a stretch: no target comes just before them."""
    pieces = []
    for example in part.examples:
        targets = example.targets
        after_gap = ~targets[:-1][targets[1:]]
        if example.continues:  # The token before its first target was the last window's target.
            after_gap[0] = False
        pieces.append(after_gap)
    return np.concatenate(pieces)


class WordEnds(RowEncoder):
    """After a record's own parts, this adds as many whose targets follow their stretches.

    Such an example repeats its part's tokens, so where prefixes are shared it costs one position.
    """

    has_perplexity = False

    def __init__(self, inner: RowEncoder, special: Bools, context: int | None) -> None:
        self._inner = inner
        self._special = special
        self._context = context

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        return self._inner.blocks(rows, scale)

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        records = self._inner.encode(rows)
        for record in records:
            record.parts += [Part(list(self._examples(part))) for part in record.parts]
        return records

    def _examples(self, part: Part) -> Iterator[Example]:
        """Yield examples whose targets are the tokens just after each stretch of `part`."""
        for example, following in pairwise(chain(part.examples, [None])):
            assert example is not None
            tokens, targets = example.tokens, example.targets
            in_word = targets & ~self._special[tokens]
            after_stretch = np.append(False, in_word[:-1] & ~targets[1:])
            if after_stretch.any():
                yield Example(tokens, after_stretch, example.images, is_word_end=True)
            is_continued = following is not None and following.continues
            if in_word[-1:].any() and not is_continued:
                yield self._one_longer(example)

    def _one_longer(self, example: Example) -> Example:
        """Return the example with one more token, which is its only target.

        Only the distribution at that target matters, so the last token is simply repeated.
        """
        kept = np.append(np.arange(len(example.tokens)), -1)
        if self._context and len(example.tokens) > self._context and not example.images:
            # The model has no room for one more, so the first token that is not BOS goes.
            dropped = 1 if self._special[example.tokens[0]] else 0
            kept = np.delete(kept, dropped)
        images = example.images and images_at(example.images, kept)
        return Example(example.tokens[kept], kept < 0, images, is_word_end=True)
