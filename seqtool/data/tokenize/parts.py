"""Cut a part into its windows, and measure the text that ends up scored."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from seqtool.data.tokenize.cut_parts import CutPart, Windows
from seqtool.data.tokenize.windows import Window, holds_images
from seqtool.data.tokenizer import TextTokenizer
from seqtool.data.weights import unless_ones
from seqtool.types import Bools, Continuation, Example, Ints, Part, TokenizedSequence

if TYPE_CHECKING:
    from torch import Tensor

_COUNTED_AT_ONCE = 2**18
_MOST_REPEATS = 2  # windows that hold each token more often than this are made only when read
# UTF-8's continuation bytes (0x80 to 0xBF), as byte-level and byte-fallback tokens spell them.
_CONTINUATION = re.compile(r"(?:[\u0122-\u0143\u00a1-\u00ac\u00ae-\u00bf]|<0x[89AB][0-9A-F]>)")


def size_of(text: str, words: str = "split") -> tuple[int, int]:
    """Bytes and words. A long text is counted in slices, so that its words are never all held."""
    if len(text) <= _COUNTED_AT_ONCE and words == "split":
        return len(text.encode()), len(text.split())
    num_bytes = num_words = 0
    for start in range(0, len(text), _COUNTED_AT_ONCE):
        piece = text[start : start + _COUNTED_AT_ONCE]
        num_bytes += len(piece.encode())
        parts_a_word = start > 0 and not (text[start - 1].isspace() or piece[0].isspace())
        num_words += len(piece.split()) - parts_a_word
    if words == "regex":  # `re.split` also gives an empty piece at each blank end
        num_words += text[:1].isspace() + text[-1:].isspace() + (not text)
    return num_bytes, num_words


def padded_offsets(offsets: Ints, added: int, length: int, text: str) -> Ints:
    """[length, 2] with an empty span for each token that was put before or after the text."""
    if len(offsets) == length:
        return offsets
    padded = np.full((length, 2), len(text), np.int64)
    padded[:added] = 0
    padded[added : added + len(offsets)] = offsets
    return padded


class PartBuilder:
    """Makes the Part of a tokenised sequence, whole or cut into windows."""

    def __init__(self, tokenizer: TextTokenizer | None, words: str, spans: bool) -> None:
        self._tokenizer, self._words, self._spans = tokenizer, words, spans

    def whole(self, uncut: TokenizedSequence) -> Part:
        if isinstance(uncut, Continuation):
            return self.cut(uncut, [Window(0, 1, len(uncut.targets))], [])
        part = Part([Example(uncut.tokens, uncut.targets, uncut.images)])
        return self._described(part, uncut, uncut.targets, uncut.size)

    def cut(
        self, uncut: TokenizedSequence, windows: Iterable[Window], head: Sequence[int] | Ints
    ) -> Part:
        """`head` is put before each window that does not start the sequence."""
        targets = uncut.targets
        scored, bounds = _with_targets(windows, targets)
        if isinstance(uncut, Continuation):
            prompt, own = uncut.prompt.tokens, uncut.rest.tokens
        else:
            prompt, own = uncut.tokens[:0], uncut.tokens
        # Copies, as a view would keep a Continuation's joined arrays alive.
        made = Windows(prompt, own, scored[len(prompt) :].copy(), np.array(head, np.int64), bounds)
        for number in range(len(made)) if uncut.images else ():
            window = Window(*bounds[3 * number : 3 * number + 3])
            made.images[number] = _images(uncut, window, len(made.tokens_of(number)))
        part: Part = CutPart(made)
        if sum(bounds[2::3]) - sum(bounds[::3]) <= _MOST_REPEATS * len(own):
            part = Part(made.as_arrays())
        kept = scored[targets]
        part.kept = None if kept.all() else kept
        return self._described(part, uncut, scored, uncut.size if part.kept is None else None)

    def _described(
        self, part: Part, uncut: TokenizedSequence, scored: Bools, size: tuple[int, int] | None
    ) -> Part:
        if (text := uncut.text) is not None:
            part.num_bytes, part.num_words = size or self._measure(uncut, text, scored)
        if self._spans and uncut.offsets is not None:
            part.spans = uncut.offsets[scored]
        if uncut.channels is not None:
            part.channels = [uncut.channels[index] for index in np.flatnonzero(scored)]
        if uncut.sampler_logprobs is not None:
            part.sampler_logprobs = uncut.sampler_logprobs[scored]
        if uncut.weights is not None:
            part.weights = unless_ones(uncut.weights[scored])
        return part

    def _measure(self, uncut: TokenizedSequence, text: str, scored: Bools) -> tuple[int, int]:
        """Bytes and words of each run of scored tokens, summed. A stop token has neither."""
        assert self._tokenizer is not None
        scored = scored.copy()
        scored[list(uncut.stops)] = False
        runs = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2)
        offsets = self._offsets(uncut, text) if len(runs) else None
        num_bytes = num_words = 0
        for start, end in runs.tolist():
            if offsets is None:
                piece = self._tokenizer.decode(uncut.tokens[start:end])
            else:
                # From the end of the token before, so that a space that no token holds counts.
                piece = text[offsets[start - 1, 1] : offsets[end - 1, 1]]
                num_bytes += self._carried(uncut, offsets, start) - self._carried(
                    uncut, offsets, end
                )
            size = size_of(piece, self._words)
            num_bytes, num_words = num_bytes + size[0], num_words + size[1]
        return num_bytes, num_words

    def _offsets(self, uncut: TokenizedSequence, text: str) -> Ints | None:
        """Few rows need offsets, so those that turn out to are tokenised again."""
        if uncut.offsets is not None:
            return uncut.offsets
        assert self._tokenizer is not None
        (again,) = self._tokenizer.encode([text], offsets=True)
        own = uncut.tokens[uncut.added : uncut.added + len(again.ids)]
        if again.offsets is None or not np.array_equal(own, again.ids):
            return None
        return padded_offsets(again.offsets, uncut.added, len(uncut.tokens), text)

    def _carried(self, uncut: TokenizedSequence, offsets: Ints, position: int) -> int:
        """Bytes from `position` on that belong to a character which an earlier token began."""
        assert self._tokenizer is not None
        if position == len(offsets) or offsets[position, 0] >= offsets[position - 1, 1]:
            return 0
        spelled = "".join(self._tokenizer.pieces(uncut.tokens[position : position + 3]))
        count = at = 0
        while count < 3 and (found := _CONTINUATION.match(spelled, at)):
            count, at = count + 1, found.end()
        return count


def _with_targets(windows: Iterable[Window], targets: Bools) -> tuple[Bools, array[int]]:
    """[n] what is scored, and [W * 3] the windows that score any of it, or else the first."""
    scored, bounds, opening = np.zeros(len(targets), np.bool_), array("q"), None
    for window in windows:
        opening, new = opening or window, slice(window.first, window.end)
        if np.count_nonzero(targets[new]):
            scored[new] = targets[new]
            bounds.extend(window)
    return scored, bounds or array("q", opening or ())


def _images(uncut: TokenizedSequence, window: Window, length: int) -> dict[str, Tensor] | None:
    if not uncut.images or not holds_images(uncut, window):
        return None
    kept = [*range(length - (window.end - window.start)), *range(window.start, window.end)]
    return images_at(uncut.images, kept)


def images_at(images: dict[str, Tensor], kept: Sequence[int] | Ints) -> dict[str, Tensor]:
    """The processor's tensors for a sequence that holds the tokens at `kept`."""
    return {
        name: value[kept] if name.endswith("token_type_ids") else value
        for name, value in images.items()
    }
