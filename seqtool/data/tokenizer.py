"""Turn text into ids in batches, whatever the tokenizer's own padding and truncation say."""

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
_TAIL = 64
_PROOF = 48
_SEAM = 16

Spans = list[tuple[int, int]]


@dataclass(slots=True, eq=False)
class Tokenised:
    """A tokenised text has its own n tokens, with no special token added."""

    ids: Ints  # [n]
    offsets: Ints | None = None  # [n, 2] characters
    # Of a prompt with its completion:
    first: int = 0  # the first token that holds some of the completion
    borrowed: str = ""  # what that token holds of the prompt
    front: Tokenised | None = None  # tokens before `ids`, which a group's completions share

    def all_ids(self) -> Ints:
        if self.front is None:
            return self.ids
        return np.concatenate([self.front.ids, self.ids])

    def after(self, tokens: int, characters: int) -> Tokenised:
        """Return what follows the first `tokens` tokens, which hold that many `characters`."""
        if self.offsets is None:
            return Tokenised(self.ids[tokens:])
        return Tokenised(self.ids[tokens:], np.maximum(self.offsets[tokens:] - characters, 0))


class TextTokenizer:
    """A text tokenizer wraps the user's, which it never changes, and knows its special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend: Any = None  # A slow tokenizer has none.
        if getattr(tokenizer, "is_fast", False):
            self._backend = _bare_backend(tokenizer)
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.start = self.eos if self.bos is None else self.bos
        self.head, self.tail = self._own_additions()
        special = set(tokenizer.all_special_ids)
        if self._backend is not None:
            for index, token in self._backend.get_added_tokens_decoder().items():
                if token.special:
                    special.add(index)
        if tokenizer.unk_token_id not in (self.bos, self.eos):
            special.discard(tokenizer.unk_token_id)  # Ordinary text gives it too.
        # The table ends with a spare False, to which `is_special` clips all larger ids.
        self._is_special = np.zeros(max(special, default=0) + 2, np.bool_)
        self._is_special[list(special)] = True

    @property
    def has_offsets(self) -> bool:
        return self._backend is not None

    def is_special(self, ids: Ints) -> Any:
        """Return a mask [n] of the special tokens among `ids` [n]."""
        return self._is_special.take(ids, mode="clip")

    def decode(self, ids: Any) -> str:
        ids = [int(index) for index in ids]
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def pieces(self, ids: Ints) -> list[str]:
        """Return the tokens as the vocabulary spells them."""
        return list(self._tokenizer.convert_ids_to_tokens(ids.tolist()))

    @contextmanager
    def settings_kept(self) -> Iterator[None]:
        """Restore the user's padding and truncation, which a call of their tokenizer resets."""
        if not self.has_offsets:
            yield
            return
        backend = self._tokenizer.backend_tokenizer
        padding, truncation = backend.padding, backend.truncation
        try:
            yield
        finally:
            if padding:
                backend.enable_padding(**padding)
            if truncation:
                backend.enable_truncation(**truncation)

    def ids(self, text: str) -> list[int]:
        """Tokenise a short text on this thread, which starts none of the tokenizer's own."""
        if self._backend is None:
            return list(self._slow_ids(text).tolist())
        return list(self._backend.encode(text).ids)

    def ids_if_parted(self, text: str, tokens: int, characters: int) -> list[int] | None:
        """Do as `ids` does, or return None if the text may not be cut after so many tokens.

        Those must end within `characters`, which an unknown token may not. Unigram must also end a
        word there: it adds up scores along a word, and their rounding decides between equal splits.
        """
        if self._backend is None:
            return self.ids(text)
        encoding = self._backend.encode(text)
        if not 0 < tokens < len(encoding) or encoding.offsets[tokens - 1][1] > characters:
            return None
        is_unigram = type(self._backend.model).__name__ == "Unigram"
        if is_unigram and encoding.word_ids[tokens - 1] == encoding.word_ids[tokens]:
            return None
        return list(encoding.ids)

    def encode(self, texts: list[str], offsets: bool = False) -> list[Tokenised]:
        """Tokenise texts in one batch. A slow tokenizer gives no offsets."""
        if self._backend is None:
            return [Tokenised(self._slow_ids(text)) for text in texts]
        call = self._backend.encode_batch if offsets else self._backend.encode_batch_fast
        # An empty text holds the place of one that must go in pieces.
        encodings = call([text if len(text) <= _PIECE else "" for text in texts])
        results = []
        for text, encoding in zip(texts, encodings, strict=True):
            if len(text) <= _PIECE:
                results.append(_from_encoding(encoding, offsets))
            else:
                results.append(self._in_pieces(text, offsets))
        return results

    def encode_spanned(self, texts: list[str]) -> Iterator[tuple[list[int], Spans | None]]:
        """Give each text's ids and character spans as plain lists, which are quicker to search.

        The texts are tokenised at once. The lists are made as they are asked for, since a whole
        batch of them would keep the garbage collector busy.
        """
        if self._backend is None:
            return iter([(self._slow_ids(text).tolist(), None) for text in texts])
        return ((encoding.ids, encoding.offsets) for encoding in self._backend.encode_batch(texts))

    def encode_joined(self, texts: list[str], joins: list[int], offsets: bool) -> list[Tokenised]:
        """Tokenise texts that are each a prompt of `join` characters and then its completion."""
        if self._backend is None:
            return [self._slow_joined(text, join) for text, join in zip(texts, joins, strict=True)]
        results = []
        for text, join, encoding in zip(texts, joins, self._encodings(texts), strict=True):
            results.append(self._joined(text, join, encoding, offsets))
        return results

    def encode_group(self, prompt: str, completions: list[str]) -> list[Tokenised]:
        """Tokenise `prompt + completion` for each, with offsets, and with one `front` for all.

        The prompt is tokenised once, and each completion with only the prompt's tail. One whose
        tail does not prove the front right is tokenised again with the whole prompt.
        """
        # Only an encoding knows the words, and a prompt that goes in pieces has none.
        ending = None
        if self._backend:
            ending = self._backend.encode(prompt[-_PIECE:])
        if ending is not None and len(prompt) <= _PIECE:
            alone = _from_encoding(ending, offsets=True)
        else:
            (alone,) = self.encode([prompt], offsets=True)
        if len(alone.ids) <= _TAIL:
            texts = [prompt + completion for completion in completions]
            return self.encode_joined(texts, [len(prompt)] * len(texts), offsets=True)
        front = Tokenised(alone.ids[:-_SEAM])
        if alone.offsets is not None:
            front.offsets = alone.offsets[:-_SEAM]
        results = []
        tails = self._after_tail(prompt, alone, ending, completions)
        for completion, rest in zip_longest(completions, tails):
            if rest is None:
                (joint,) = self.encode_joined([prompt + completion], [len(prompt)], offsets=True)
                if not _starts_with(joint, front):
                    results.append(joint)
                    continue
                rest = _without_first(joint, len(front.ids))
            rest.front = front
            results.append(rest)
        return results

    def _after_tail(
        self, prompt: str, alone: Tokenised, ending: Any, completions: list[str]
    ) -> Iterator[Tokenised | None]:
        """Yield each completion's tokens from the seam on, or None where they are in doubt.

        They are the joint tokens if tail and prompt agree on a stretch of tokens before the seam,
        in one of two cases. A word starts there in both, and no token depends on another word. Or
        the tokenizer is a BPE that knows no words, whose result is fixed by which tokens may be
        neighbours. Where the prompt allows neither, nothing is yielded.
        """
        if self._backend is None or alone.offsets is None or len(ending) < _PROOF:
            return
        count = _PROOF - _SEAM
        ending_start = max(len(prompt) - _PIECE, 0)
        proof = _token_rows(ending, len(ending) - _PROOF, count, ending_start)
        # `ending` may be only the prompt's last piece, so it must agree with the whole prompt.
        expected = np.column_stack([alone.ids[-_PROOF:-_SEAM], alone.offsets[-_PROOF:-_SEAM]])
        if not np.array_equal(np.array(proof)[:, :3], expected):
            return
        _, proof_start, _, _ = proof[0]
        _, _, _, new_words = proof[-1]
        if not (new_words > 0 or self._wordless_bpe):
            return
        start = int(alone.offsets[-_TAIL, 0])
        texts, again = tee(prompt[start:] + completion for completion in completions)
        for text, encoding in zip(texts, self._encodings(again), strict=True):
            if not len(encoding):  # The completion is so long that it must go in pieces.
                yield None
                continue
            rest = self._joined(text, len(prompt) - start, encoding, offsets=True)
            assert rest.offsets is not None
            rest.offsets += start
            # The tokens of one character have the same start, so the stretch may begin at any.
            seam = None
            for place in np.flatnonzero(rest.offsets[: rest.first, 0] == proof_start).tolist():
                if _token_rows(encoding, place, count, start) == proof:
                    seam = place + count
                    break
            if seam is None or rest.first <= seam:
                yield None
            else:
                yield _without_first(rest, seam)

    @cached_property
    def _wordless_bpe(self) -> bool:
        assert self._backend is not None
        words = set(self._backend.encode("One, two\n3 four").word_ids)
        return len(words) == 1 and type(self._backend.model).__name__ == "BPE"

    def _encodings(self, texts: Iterable[str]) -> Iterator[Any]:
        """Encode in calls of bounded size. A text that must go in pieces gets an empty encoding."""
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
        """Convert the encoding of a prompt with its completion, and find where the two meet."""
        first = encoding.char_to_token(join)
        if first is not None:
            result = _from_encoding(encoding, offsets)
            start = encoding.token_to_chars(first)[0]
        else:  # The text is long, the completion is empty, or no token holds its first character.
            if len(encoding):
                result = _from_encoding(encoding, offsets=True)
            else:
                result = self._in_pieces(text, offsets=True)
            assert result.offsets is not None
            first = int(np.searchsorted(result.offsets[:, 1], join, side="right"))
            start = result.offsets[first, 0] if first < len(result.ids) else join
        result.first = first
        result.borrowed = text[start:join]
        return result

    def _in_pieces(self, text: str, offsets: bool) -> Tokenised:
        """Give the ids of one whole call, from overlapping pieces joined where they agree."""
        kept_ids, kept_offsets = [], []
        start, stop = 0, _PIECE
        seam = 0  # The tokens that start before this character are kept already.
        ids, spans = self._piece(text, start, stop)
        while stop < len(text):
            next_start = stop - _OVERLAP
            following = self._piece(text, next_start, next_start + _PIECE)
            # A piece's edge can split a word, so only the middle half of the overlap is compared.
            if not _agree((ids, spans), following, stop - _OVERLAP * 3 // 4, stop - _OVERLAP // 4):
                stop += stop - start  # At worst the piece grows to be the rest of the text.
                ids, spans = self._piece(text, start, stop)
                continue
            next_seam = stop - _OVERLAP // 2
            keep = (spans[:, 0] >= seam) & (spans[:, 0] < next_seam)
            kept_ids.append(ids[keep])
            if offsets:
                kept_offsets.append(spans[keep])
            ids, spans = following
            start, stop = next_start, next_start + _PIECE
            seam = next_seam
        keep = spans[:, 0] >= seam
        result = Tokenised(np.concatenate([*kept_ids, ids[keep]]))
        if offsets:
            result.offsets = np.concatenate([*kept_offsets, spans[keep]])
        return result

    def _piece(self, text: str, start: int, stop: int) -> tuple[Ints, Ints]:
        assert self._backend is not None
        encoding = self._backend.encode(text[start:stop])
        return np.array(encoding.ids, np.int64), _offsets(encoding) + start

    def _slow_ids(self, text: str, add_special_tokens: bool = False) -> Ints:
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(ids, np.int64)

    def _slow_joined(self, text: str, join: int) -> Tokenised:
        """Tokenise without offsets. The join is where the tokens stop spelling the prompt."""
        ids = self._slow_ids(text)
        alone = self._slow_ids(text[:join])
        first = shared = common_length(ids.tolist(), alone.tolist())
        rest = self.decode(alone[shared:])
        while rest and first < len(ids) and rest.startswith(self.decode(ids[shared : first + 1])):
            first += 1
        borrowed = rest[len(self.decode(ids[shared:first])) :]
        return Tokenised(ids, None, first, borrowed)

    def _own_additions(self) -> tuple[list[int], list[int]]:
        """Find the ids that the tokenizer itself puts before and after a text."""
        if self._backend is None:
            bare = self._slow_ids("a").tolist()
            whole = self._slow_ids("a", add_special_tokens=True).tolist()
        else:
            encoding = self._backend.encode("a")
            processor = self._tokenizer.backend_tokenizer.post_processor
            bare = encoding.ids
            whole = processor.process(encoding).ids if processor else bare
        for start in range(len(whole) - len(bare) + 1):
            if whole[start : start + len(bare)] == bare:
                return whole[:start], whole[start + len(bare) :]
        raise ConfigError("This tokenizer changes a text's own ids when it adds special tokens.")


def _bare_backend(tokenizer: Any) -> Any:
    """Make the Rust tokenizer without padding, truncation, added BOS or trimmed offsets.

    Calling the user's own would reset its padding and truncation. This one shares its vocabulary,
    which takes no time, where a copy of a large one takes a second.
    """
    original = tokenizer.backend_tokenizer
    backend = type(original)(original.model)
    backend.normalizer = original.normalizer
    backend.pre_tokenizer = original.pre_tokenizer
    added = original.get_added_tokens_decoder()
    backend.add_tokens([added[index] for index in sorted(added)])
    if backend.get_added_tokens_decoder() != added:
        backend = type(original).from_str(original.to_str())
        backend.post_processor = None
        backend.no_padding()
        backend.no_truncation()
    backend.encode_special_tokens = bool(tokenizer.split_special_tokens)
    return backend


def _from_encoding(encoding: Any, offsets: bool) -> Tokenised:
    return Tokenised(np.array(encoding.ids, np.int64), _offsets(encoding) if offsets else None)


def _offsets(encoding: Any) -> Ints:
    return np.array(encoding.offsets, np.int64).reshape(-1, 2)


def _token_rows(
    encoding: Any, first: int, count: int, shift: int
) -> list[tuple[int, int, int, int]]:
    """List `count` tokens from `first` on: id, start, end, and words since the first of them."""
    ids = encoding.ids[first : first + count]
    spans = encoding.offsets[first : first + count]
    words = encoding.word_ids[first : first + count]
    rows = []
    for token, (start, end), word in zip(ids, spans, words, strict=True):
        rows.append((token, start + shift, end + shift, word - words[0]))
    return rows


def _starts_with(joint: Tokenised, front: Tokenised) -> bool:
    """Tell whether `joint` starts with the tokens of `front`, and a token of context follows."""
    count = len(front.ids)
    if joint.first <= count or not np.array_equal(joint.ids[:count], front.ids):
        return False
    if joint.offsets is None or front.offsets is None:
        return True
    return np.array_equal(joint.offsets[:count], front.offsets)


def _without_first(joint: Tokenised, count: int) -> Tokenised:
    """Drop the first `count` tokens. The result is a copy, so that they can be freed."""
    offsets = None if joint.offsets is None else joint.offsets[count:].copy()
    return Tokenised(joint.ids[count:].copy(), offsets, joint.first - count, joint.borrowed)


def _agree(left: tuple[Ints, Ints], right: tuple[Ints, Ints], low: int, high: int) -> bool:
    """Tell whether two pieces have the same tokens at the same places between two characters."""

    def between(ids: Ints, spans: Ints) -> Ints:
        inside = (spans[:, 0] >= low) & (spans[:, 0] < high)
        return np.column_stack([ids, spans])[inside]

    left_rows, right_rows = between(*left), between(*right)
    if not np.array_equal(left_rows, right_rows):
        return False
    return len(np.unique(left_rows[:, 0])) >= _FEWEST_DISTINCT


def common_length(some: Sequence[object], others: Sequence[object]) -> int:
    """Count the leading items that two sequences share."""
    # os.path.commonprefix must be able to order the items, and messages have no order.
    for index, (item, other) in enumerate(zip(some, others, strict=False)):
        if item != other:
            return index
    return min(len(some), len(others))
