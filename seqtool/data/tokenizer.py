"""Text to ids in batches, whatever the tokenizer's own padding and truncation say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqtool.errors import ConfigError
from seqtool.types import Ints

# A tokenizer call takes some hundred bytes a character, so a longer text goes in pieces.
_PIECE = 2**17
_OVERLAP = 2**11
_FEWEST_DISTINCT = 4  # tokens in a seam: pieces of one repeated character agree by chance

Spans = list[tuple[int, int]]


@dataclass(slots=True, eq=False)
class Tokenised:
    """A text's own n tokens, with no special token added."""

    ids: Ints  # [n]
    offsets: Ints | None = None  # [n, 2] characters
    # Of a prompt with its completion:
    first: int = 0  # the first token that holds some of the completion
    borrowed: str = ""  # what that token holds of the prompt


class TextTokenizer:
    """The user's tokenizer, which it never changes, and the special tokens that matter."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = _bare_backend(tokenizer) if getattr(tokenizer, "is_fast", False) else None
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.start = self.eos if self.bos is None else self.bos
        self.head, self.tail = self._own_additions()
        special = set(tokenizer.all_special_ids)
        if self._backend is not None:
            added = self._backend.get_added_tokens_decoder()
            special |= {index for index, token in added.items() if token.special}
        special -= {tokenizer.unk_token_id} - {self.bos, self.eos}  # ordinary text gives it too
        self._is_special = np.zeros(max(special, default=0) + 2, np.bool_)
        self._is_special[list(special)] = True

    @property
    def has_offsets(self) -> bool:
        return self._backend is not None

    def is_special(self, ids: Ints) -> Any:
        """[n] bool"""
        return self._is_special.take(ids, mode="clip")

    def decode(self, ids: Any) -> str:
        ids = [int(index) for index in ids]
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def pieces(self, ids: Ints) -> list[str]:
        """The tokens as the vocabulary spells them."""
        return list(self._tokenizer.convert_ids_to_tokens(ids.tolist()))

    @contextmanager
    def settings_kept(self) -> Iterator[None]:
        """For code that calls the user's tokenizer, which resets its padding and truncation."""
        backend = self._tokenizer.backend_tokenizer if self.has_offsets else None
        padding, truncation = (backend.padding, backend.truncation) if backend else (None, None)
        try:
            yield
        finally:
            if backend and padding:
                backend.enable_padding(**padding)
            if backend and truncation:
                backend.enable_truncation(**truncation)

    def encode(self, texts: list[str], offsets: bool = False) -> list[Tokenised]:
        """A slow tokenizer gives no offsets."""
        if self._backend is None:
            return [Tokenised(self._slow_ids(text)) for text in texts]
        call = self._backend.encode_batch if offsets else self._backend.encode_batch_fast
        encodings = call([text if len(text) <= _PIECE else "" for text in texts])
        return [
            _from(encoding, offsets) if len(text) <= _PIECE else self._in_pieces(text, offsets)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def encode_spanned(self, texts: list[str]) -> Iterator[tuple[list[int], Spans | None]]:
        """Each text's ids and character spans as plain lists, which are quicker to search.

        The texts are tokenised at once. The lists are made as they are asked for, since a whole
        batch of them would keep the garbage collector busy.
        """
        if self._backend is None:
            return iter([(self._slow_ids(text).tolist(), None) for text in texts])
        return ((each.ids, each.offsets) for each in self._backend.encode_batch(texts))

    def encode_joined(self, texts: list[str], joins: list[int], offsets: bool) -> list[Tokenised]:
        """Each text is a prompt of `join` characters followed by its completion."""
        if self._backend is None:
            return [self._slow_joined(*both) for both in zip(texts, joins, strict=True)]
        encodings = self._backend.encode_batch([t if len(t) <= _PIECE else "" for t in texts])
        results = []
        for text, join, encoding in zip(texts, joins, encodings, strict=True):
            if (first := encoding.char_to_token(join)) is not None:
                result, start = _from(encoding, offsets), encoding.token_to_chars(first)[0]
            else:  # a long text, an empty completion, or a character that no token holds
                result = _from(encoding, True) if len(encoding) else self._in_pieces(text, True)
                assert result.offsets is not None
                first = int(np.searchsorted(result.offsets[:, 1], join, side="right"))
                start = result.offsets[first, 0] if first < len(result.ids) else join
            result.first, result.borrowed = first, text[start:join]
            results.append(result)
        return results

    def _in_pieces(self, text: str, offsets: bool) -> Tokenised:
        """The ids of one whole call, from overlapping pieces that are joined where they agree."""
        kept_ids, kept_offsets = [], []
        start, stop, seam = 0, _PIECE, 0
        ids, spans = self._piece(text, start, stop)
        while stop < len(text):
            following = self._piece(text, stop - _OVERLAP, stop - _OVERLAP + _PIECE)
            if not _agree((ids, spans), following, stop - _OVERLAP * 3 // 4, stop - _OVERLAP // 4):
                stop += stop - start  # at worst the piece grows to be the rest of the text
                ids, spans = self._piece(text, start, stop)
                continue
            keep = (spans[:, 0] >= seam) & (spans[:, 0] < stop - _OVERLAP // 2)
            kept_ids.append(ids[keep])
            if offsets:
                kept_offsets.append(spans[keep])
            start, seam = stop - _OVERLAP, stop - _OVERLAP // 2
            (ids, spans), stop = following, start + _PIECE
        keep = spans[:, 0] >= seam
        all_offsets = np.concatenate([*kept_offsets, spans[keep]]) if offsets else None
        return Tokenised(np.concatenate([*kept_ids, ids[keep]]), all_offsets)

    def _piece(self, text: str, start: int, stop: int) -> tuple[Ints, Ints]:
        assert self._backend is not None
        encoding = self._backend.encode(text[start:stop])
        return np.array(encoding.ids, np.int64), _offsets(encoding) + start

    def _slow_ids(self, text: str, add_special_tokens: bool = False) -> Ints:
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(ids, np.int64)

    def _slow_joined(self, text: str, join: int) -> Tokenised:
        """Without offsets, the join is where the tokens no longer spell the prompt."""
        ids, alone = self._slow_ids(text), self._slow_ids(text[:join])
        first = shared = common_length(ids.tolist(), alone.tolist())
        rest = self.decode(alone[shared:])
        while rest and first < len(ids) and rest.startswith(self.decode(ids[shared : first + 1])):
            first += 1
        return Tokenised(ids, None, first, rest[len(self.decode(ids[shared:first])) :])

    def _own_additions(self) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before and after a text."""
        if self._backend is None:
            bare, whole = self._slow_ids("a").tolist(), self._slow_ids("a", True).tolist()
        else:
            encoding = self._backend.encode("a")
            processor = self._tokenizer.backend_tokenizer.post_processor
            bare, whole = encoding.ids, (processor.process(encoding) if processor else encoding).ids
        for start in range(len(whole) - len(bare) + 1):
            if whole[start : start + len(bare)] == bare:
                return whole[:start], whole[start + len(bare) :]
        raise ConfigError("This tokenizer changes a text's own ids when it adds special tokens.")


def _bare_backend(tokenizer: Any) -> Any:
    """The Rust tokenizer without padding, truncation, added BOS or trimmed offsets.

    Calling the user's own would reset its padding and truncation. This one shares its vocabulary,
    which takes no time, where a copy of a large one takes a second.
    """
    original = tokenizer.backend_tokenizer
    backend = type(original)(original.model)
    backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
    added = original.get_added_tokens_decoder()
    backend.add_tokens([added[index] for index in sorted(added)])
    if backend.get_added_tokens_decoder() != added:
        backend = type(original).from_str(original.to_str())
        backend.post_processor = None
        backend.no_padding()
        backend.no_truncation()
    backend.encode_special_tokens = bool(tokenizer.split_special_tokens)
    return backend


def _from(encoding: Any, offsets: bool) -> Tokenised:
    return Tokenised(np.array(encoding.ids, np.int64), _offsets(encoding) if offsets else None)


def _offsets(encoding: Any) -> Ints:
    return np.array(encoding.offsets, np.int64).reshape(-1, 2)


def _agree(left: tuple[Ints, Ints], right: tuple[Ints, Ints], low: int, high: int) -> bool:
    """Both pieces have the same tokens at the same places between two characters."""
    a, b = (
        np.column_stack([ids, spans])[(spans[:, 0] >= low) & (spans[:, 0] < high)]
        for ids, spans in (left, right)
    )
    return np.array_equal(a, b) and len(np.unique(a[:, 0])) >= _FEWEST_DISTINCT


def common_length(some: Sequence[object], others: Sequence[object]) -> int:
    # os.path.commonprefix must be able to order the items, and messages have no order.
    pairs = enumerate(zip(some, others, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(some), len(others)))
