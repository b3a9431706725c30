"""Text to ids in batches, whatever the tokenizer's own padding and truncation say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import tee, zip_longest
from typing import Any

import numpy as np

from seqtool.errors import ConfigError
from seqtool.types import Ints

# A tokenizer call takes some hundred bytes a character, so a longer text goes in pieces.
_PIECE = 2**17
_OVERLAP = 2**11
_FEWEST_DISTINCT = 4  # tokens in a seam: pieces of one repeated character agree by chance
_CALL = 2**20  # characters in one call, where a prompt is repeated for each completion
# Counted back from a prompt's end, in tokens: each completion is tokenised with the prompt from
# _TAIL on, and must give the prompt's own tokens from _PROOF up to _SEAM.
_TAIL, _PROOF, _SEAM = 64, 48, 16

Spans = list[tuple[int, int]]


@dataclass(slots=True, eq=False)
class Tokenised:
    """A text's own n tokens, with no special token added."""

    ids: Ints  # [n]
    offsets: Ints | None = None  # [n, 2] characters
    # Of a prompt with its completion:
    first: int = 0  # the first token that holds some of the completion
    borrowed: str = ""  # what that token holds of the prompt
    front: Tokenised | None = None  # tokens before `ids`, which a group's completions share

    def all_ids(self) -> Ints:
        return self.ids if self.front is None else np.concatenate([self.front.ids, self.ids])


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
        each = zip(texts, joins, self._encodings(texts), strict=True)
        return [self._joined(text, join, encoding, offsets) for text, join, encoding in each]

    def encode_group(self, prompt: str, completions: list[str]) -> list[Tokenised]:
        """The tokens and offsets of `prompt + completion` for each, with one `front` for all.

        The prompt is tokenised once, and each completion with only the prompt's tail. One whose
        tail does not prove the front right is tokenised again with the whole prompt.
        """
        # Only an encoding knows the words, and a prompt that goes in pieces has none.
        ending = self._backend.encode(prompt[-_PIECE:]) if self._backend else None
        whole = ending is not None and len(prompt) <= _PIECE
        alone = _from(ending, True) if whole else self.encode([prompt], offsets=True)[0]
        if len(alone.ids) <= _TAIL:
            joins = [len(prompt)] * len(completions)
            return self.encode_joined([prompt + each for each in completions], joins, True)
        spans = None if alone.offsets is None else alone.offsets[:-_SEAM]
        front, results = Tokenised(alone.ids[:-_SEAM], spans), []
        tails = self._after_tail(prompt, alone, ending, completions)
        for completion, rest in zip_longest(completions, tails):
            if rest is None:
                (joint,) = self.encode_joined([prompt + completion], [len(prompt)], True)
                if not _starts_with(joint, front):
                    results.append(joint)
                    continue
                rest = _from_on(joint, len(front.ids))
            rest.front = front
            results.append(rest)
        return results

    def _after_tail(
        self, prompt: str, alone: Tokenised, ending: Any, completions: list[str]
    ) -> Iterator[Tokenised | None]:
        """Each completion's tokens from the seam on, or None where they may not be the joint ones.

        They are if tail and prompt agree on a stretch of tokens before the seam, in one of two
        cases. A word starts there in both, and no token depends on another word. Or the tokenizer
        is a BPE that knows no words, whose result is fixed by which tokens may be neighbours.
        Where the prompt allows neither, nothing is yielded.
        """
        if self._backend is None or alone.offsets is None or len(ending) < _PROOF:
            return
        count = _PROOF - _SEAM
        proof = _marks(ending, len(ending) - _PROOF, count, max(len(prompt) - _PIECE, 0))
        own = np.column_stack([alone.ids[-_PROOF:-_SEAM], alone.offsets[-_PROOF:-_SEAM]])
        has_words = proof[-1][3] > 0
        if not (np.array_equal(np.array(proof)[:, :3], own) and (has_words or self._wordless_bpe)):
            return
        start = int(alone.offsets[-_TAIL, 0])
        texts, again = tee(prompt[start:] + completion for completion in completions)
        for text, encoding in zip(texts, self._encodings(again), strict=True):
            if not len(encoding):  # the completion is so long that it must go in pieces
                yield None
                continue
            rest = self._joined(text, len(prompt) - start, encoding, True)
            assert rest.offsets is not None
            rest.offsets += start
            # The tokens of one character have the same start, so the stretch may begin at any.
            places = np.flatnonzero(rest.offsets[: rest.first, 0] == proof[0][1]).tolist()
            at = next((at for at in places if _marks(encoding, at, count, start) == proof), None)
            yield None if at is None or rest.first <= at + count else _from_on(rest, at + count)

    @cached_property
    def _wordless_bpe(self) -> bool:
        assert self._backend is not None
        words = set(self._backend.encode("One, two\n3 four").word_ids)
        return len(words) == 1 and type(self._backend.model).__name__ == "BPE"

    def _encodings(self, texts: Iterable[str]) -> Iterator[Any]:
        """In calls of bounded size. A text that must go in pieces gets an empty encoding."""
        assert self._backend is not None
        batch, size = [], 0
        for text in texts:
            batch.append(text if len(text) <= _PIECE else "")
            size += len(text)
            if size >= _CALL:
                yield from self._backend.encode_batch(batch)
                batch, size = [], 0
        yield from self._backend.encode_batch(batch)

    def _joined(self, text: str, join: int, encoding: Any, offsets: bool) -> Tokenised:
        if (first := encoding.char_to_token(join)) is not None:
            result, start = _from(encoding, offsets), encoding.token_to_chars(first)[0]
        else:  # a long text, an empty completion, or a character that no token holds
            result = _from(encoding, True) if len(encoding) else self._in_pieces(text, True)
            assert result.offsets is not None
            first = int(np.searchsorted(result.offsets[:, 1], join, side="right"))
            start = result.offsets[first, 0] if first < len(result.ids) else join
        result.first, result.borrowed = first, text[start:join]
        return result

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


def _marks(encoding: Any, at: int, count: int, shift: int) -> list[tuple[int, int, int, int]]:
    """For `count` tokens from `at` on: id, start, end, and words since the first of them."""
    ids, spans, words = (
        v[at : at + count] for v in (encoding.ids, encoding.offsets, encoding.word_ids)
    )
    return [
        (token, start + shift, end + shift, word - words[0])
        for token, (start, end), word in zip(ids, spans, words, strict=True)
    ]


def _starts_with(joint: Tokenised, front: Tokenised) -> bool:
    """And a token of context follows."""
    count = len(front.ids)
    if joint.first <= count or not np.array_equal(joint.ids[:count], front.ids):
        return False
    if joint.offsets is None or front.offsets is None:
        return True
    return np.array_equal(joint.offsets[:count], front.offsets)


def _from_on(joint: Tokenised, at: int) -> Tokenised:
    """A copy, which lets go of the tokens before `at`."""
    offsets = None if joint.offsets is None else joint.offsets[at:].copy()
    return Tokenised(joint.ids[at:].copy(), offsets, joint.first - at, joint.borrowed)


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
