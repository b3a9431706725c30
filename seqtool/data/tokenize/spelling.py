"""Turn token ids back into the text that each of them adds, for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

INCOMPLETE = "\ufffd"  # what part of a character decodes to
_LONGEST_PIECE = 8  # tokens, so that a text of real U+FFFDs is not one piece


class Speller:
    """A speller decodes tokens as they read inside a text. `lock` guards a shared tokenizer."""

    def __init__(self, tokenizer: Any, lock: AbstractContextManager[Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._lock = lock or nullcontext()
        self._anchor: list[int] | None = None
        self.token = cache(lambda token: self.decode([[token]])[0])

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode each sequence after another token, as SentencePiece drops a leading space."""
        with self._lock:
            if not self._anchor:
                self._anchor = self._tokenizer.encode("a", add_special_tokens=False)
            # The anchor is also decoded alone, to learn the text that must be taken off again.
            anchored = [list(self._anchor)]
            for ids in sequences:
                anchored.append([*self._anchor, *ids])
            anchor, *texts = self._tokenizer.decode(anchored, clean_up_tokenization_spaces=False)
        return [text.removeprefix(anchor) for text in texts]

    def text(self, ids: Sequence[int]) -> str:
        joined = "".join(map(self.token, ids))
        if INCOMPLETE in joined:  # Several tokens share a character, which none spells alone.
            return self.decode([ids])[0]
        return joined

    def pieces(self, ids: Sequence[int]) -> Iterator[tuple[slice, str]]:
        """Yield each token's place and text. Tokens that share a character make one piece."""
        start = 0
        for end in range(1, len(ids) + 1):
            text = self.text(ids[start:end])
            if not text.endswith(INCOMPLETE) or end == min(len(ids), start + _LONGEST_PIECE):
                yield slice(start, end), text
                start = end
