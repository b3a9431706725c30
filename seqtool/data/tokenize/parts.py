"""Cut a part into its windows, and measure the text that ends up scored."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from seqtool.data.cut_parts import CutPart, Windows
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
    """Count bytes and words. A long text goes in slices, so that its words are never all held."""
    if len(text) <= _COUNTED_AT_ONCE and words == "split":
        return len(text.encode()), len(text.split())
    num_bytes = num_words = 0
    for start in range(0, len(text), _COUNTED_AT_ONCE):
        piece = text[start : start + _COUNTED_AT_ONCE]
        num_bytes += len(piece.encode())
        num_words += len(piece.split())
        if start > 0 and not (text[start - 1].isspace() or piece[0].isspace()):
            num_words -= 1  # The slice starts inside a word, which is counted already.
    if words == "regex":  # `re.split` also gives an empty piece at each blank end
        num_words += text[:1].isspace() + text[-1:].isspace() + (not text)
    return num_bytes, num_words


def padded_offsets(offsets: Ints, added: int, length: int, text: str) -> Ints:
    """Pad offsets to [length, 2], with an empty span for each token put around the text."""
    if len(offsets) == length:
        return offsets
    padded = np.full((length, 2), len(text), np.int64)
    padded[:added] = 0
    padded[added : added + len(offsets)] = offsets
    return padded


def runs_of(mask: Bools) -> list[list[int]]:
    """Return the start and the end of each run of True in `mask` [n]."""
    # The mask changes at the start and at the end of each run, so the changes pair up.
    changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return list(changes.reshape(-1, 2).tolist())


class PartBuilder:
    """The builder makes the Part of a tokenised sequence, whole or cut into windows."""

    def __init__(self, tokenizer: TextTokenizer | None, words: str, spans: bool) -> None:
        self._tokenizer = tokenizer
        self._words = words
        self._spans = spans

    def whole(self, uncut: TokenizedSequence) -> Part:
        if isinstance(uncut, Continuation):
            return self.cut(uncut, [Window(0, 1, len(uncut.targets))], [])
        part = Part([Example(uncut.tokens, uncut.targets, uncut.images)])
        return self._described(part, uncut, uncut.targets, uncut.size)

    def cut(
        self, uncut: TokenizedSequence, windows: Iterable[Window], head: Sequence[int] | Ints
    ) -> Part:
        """Cut a sequence into `windows`. `head` goes before each that does not start it."""
        targets = uncut.targets
        scored, bounds = _with_targets(windows, targets)
        if isinstance(uncut, Continuation):
            prompt, rest = uncut.prompt.tokens, uncut.rest.tokens
        else:
            prompt, rest = uncut.tokens[:0], uncut.tokens
        # These are copies, as a view would keep a Continuation's joined arrays alive.
        lazy = Windows(prompt, rest, scored[len(prompt) :].copy(), np.array(head, np.int64), bounds)
        if uncut.images:
            for number in range(len(lazy)):
                window = Window(*lazy.bounds_of(number))
                lazy.images[number] = _images(uncut, window, len(lazy.tokens_of(number)))
        total_length = sum(bounds[2::3]) - sum(bounds[::3])  # the ends, less the starts
        part: Part
        if total_length <= _MOST_REPEATS * len(rest):
            part = Part(lazy.as_arrays())
        else:
            part = CutPart(lazy)
        kept = scored[targets]
        if kept.all():
            return self._described(part, uncut, scored, uncut.size)
        part.kept = kept
        return self._described(part, uncut, scored, size=None)

    def _described(
        self, part: Part, uncut: TokenizedSequence, scored: Bools, size: tuple[int, int] | None
    ) -> Part:
        """Fill in what `part` says of its targets. Their `size` is measured if it is not known."""
        text = uncut.text
        if text is not None:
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
        """Sum the bytes and words of each run of scored tokens. A stop token has neither."""
        assert self._tokenizer is not None
        scored = scored.copy()
        scored[list(uncut.stops)] = False
        runs = runs_of(scored)
        offsets = self._offsets(uncut, text) if runs else None
        num_bytes = num_words = 0
        for start, end in runs:
            if offsets is None:
                piece = self._tokenizer.decode(uncut.tokens[start:end])
            else:
                # From the end of the token before, so that a space that no token holds counts.
                piece = text[offsets[start - 1, 1] : offsets[end - 1, 1]]
                num_bytes += self.carried(uncut, offsets, start)
                num_bytes -= self.carried(uncut, offsets, end)
            piece_bytes, piece_words = size_of(piece, self._words)
            num_bytes += piece_bytes
            num_words += piece_words
        return num_bytes, num_words

    def _offsets(self, uncut: TokenizedSequence, text: str) -> Ints | None:
        """Return the offsets. Few rows need them, so those that do are tokenised again."""
        if uncut.offsets is not None:
            return uncut.offsets
        assert self._tokenizer is not None
        (again,) = self._tokenizer.encode([text], offsets=True)
        text_ids = uncut.tokens[uncut.added : uncut.added + len(again.ids)]
        if again.offsets is None or not np.array_equal(text_ids, again.ids):
            return None
        return padded_offsets(again.offsets, uncut.added, len(uncut.tokens), text)

    def carried(self, uncut: TokenizedSequence, offsets: Ints, position: int) -> int:
        """Count the bytes from `position` on of a character that an earlier token began."""
        assert self._tokenizer is not None
        if position == len(offsets) or offsets[position, 0] >= offsets[position - 1, 1]:
            return 0
        spelled = "".join(self._tokenizer.pieces(uncut.tokens[position : position + 3]))
        count = cursor = 0
        while count < 3:  # A character has at most three continuation bytes.
            byte = _CONTINUATION.match(spelled, cursor)
            if byte is None:
                break
            count += 1
            cursor = byte.end()
        return count


def _with_targets(windows: Iterable[Window], targets: Bools) -> tuple[Bools, array[int]]:
    """Return the mask [n] of what is scored, and the bounds [W * 3] of the windows that score it.

    If no window has a target, the first one is kept.
    """
    scored = np.zeros(len(targets), np.bool_)
    bounds = array("q")
    first_window = None
    for window in windows:
        if first_window is None:
            first_window = window
        new = slice(window.first, window.end)
        if np.count_nonzero(targets[new]):
            scored[new] = targets[new]
            bounds.extend(window)
    if not bounds and first_window is not None:
        bounds.extend(first_window)
    return scored, bounds


def _images(uncut: TokenizedSequence, window: Window, length: int) -> dict[str, Tensor] | None:
    if not uncut.images or not holds_images(uncut, window):
        return None
    head_length = length - (window.end - window.start)
    kept = [*range(head_length), *range(window.start, window.end)]
    return images_at(uncut.images, kept)


def images_at(images: dict[str, Tensor], kept: Sequence[int] | Ints) -> dict[str, Tensor]:
    """Return the processor's tensors for a sequence that holds the tokens at `kept`."""
    fields = dict(images)
    for name, value in images.items():
        if name.endswith("token_type_ids"):  # Only these have an entry for each token.
            fields[name] = value[kept]
    return fields
