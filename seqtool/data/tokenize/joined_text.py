"""Join rows into one text, and cut a long one into pieces that are tokenised apart.

The pieces' tokens, end to end, are those of the whole text. A cut is made only where the tokenizer
shows on the text around it that no token depends on the cut.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from seqtool.data.records import TextRecord
from seqtool.data.tokenize.parts import size_of
from seqtool.data.tokenizer import TextTokenizer
from seqtool.types import Row

PIECE_LENGTH = 120_000  # characters
_WHOLE_UP_TO = 8  # A text no longer than this many pieces is not cut.
# The characters on each side of a cut that it is tried on. This is a prime, so that stretches which
# start or end this far apart disagree inside a run that is split by counting, as digits are.
_MARGIN = 199
_NEAREST = 8  # The tokens this near a cut may be only what is left over of a long run.
_END_OF_WORD = re.compile(r"(?<=\S) \S")


@dataclass(slots=True, kw_only=True)
class Piece(Row):
    """A piece is a stretch of a joined text. Its own fields decide its tokens.

    `index` is the first joined row's, and `place` names the rows that it has text of. Only the
    last piece has `fields`, which are those of the whole text.
    """

    text: str
    # The text just before it, which is tokenised with it, and the tokens to drop for that. A
    # tokenizer treats the start of its input differently, for example by adding a space.
    context: str = ""
    context_ids: tuple[int, ...] = ()
    first_ids: tuple[int, ...] = ()  # the whole text's first token, which decides what closes it
    is_last: bool = False
    weight: float | None = None  # the last weight other than 1 among the rows read for it
    whole_place: str = ""  # on the last piece, the place of the whole text

    @property
    def is_first(self) -> bool:
        return not self.context

    def size_of(self, text: str, words: str) -> tuple[int, int]:
        """Count the bytes and words of its `text`, so that all pieces add up to the whole's."""
        num_bytes, num_words = size_of(text)
        if not (self.is_first or text[:1].isspace()):
            num_words -= 1  # No cut follows a space, so this word began in the piece before.
        if words == "regex":  # `re.split` also gives an empty piece at each blank end.
            num_words += self.is_first and text[:1].isspace()
            num_words += self.is_last and text[-1:].isspace()
        return num_bytes, num_words


class Joiner:
    """A joiner takes the good rows in order, and gives either one row or pieces.

    Without a `tokenizer`, it never cuts. A `weight_column` is named only for training.
    """

    def __init__(
        self,
        separator: str,
        text_column: str,
        weight_column: str | None,
        tokenizer: TextTokenizer | None,
        piece_length: int = PIECE_LENGTH,
    ) -> None:
        self._separator = separator
        self._text_column = text_column
        self._weight_column = weight_column
        self._tokenizer = tokenizer
        self._piece_length = max(piece_length, 2 * _MARGIN)
        self.rows = 0
        self._first_row: Row | None = None
        self._first_is_plain = True
        self._length = 0  # of all the text so far, in which every position here is counted

        # These describe the text that is in no piece yet.
        self._start = 0
        self._texts: list[str] = []
        self._places: deque[tuple[int, str]] = deque()  # where each of its rows ends, and its place
        self._size = 0
        self._weight: float | None = None
        self._context = ""
        self._context_ids: tuple[int, ...] = ()
        self._first_ids: tuple[int, ...] = ()
        self._next_try = self._piece_length

    def add(self, row: Row, record: TextRecord) -> Iterator[Piece]:
        """Take a row, and yield the pieces that it completes."""
        if self._first_row is None:
            self._first_row = row
            has_remarks = record.flags or record.cut or record.unread
            self._first_is_plain = not has_remarks and record.weight is None
        else:
            self._texts.append(self._separator)
            self._length += len(self._separator)
        self._texts.append(record.text)
        self._length += len(record.text)
        self._places.append((self._length, row.place))
        self._size += row.size
        self.rows += 1
        if record.weight not in (None, 1):
            self._weight = record.weight
        if self.rows > 1 and self._can_cut():
            yield from self._pieces()

    def finish(self) -> Iterator[Row]:
        """Yield the remaining pieces, or the one row of a text that was not cut."""
        first = self._first_row
        if first is None:
            return
        # A lone row keeps its other columns, and those may change what is scored of it.
        if self.rows == 1 and self._first_is_plain and self._can_cut():
            yield from self._pieces()
        text = "".join(self._texts)
        self._texts = []  # Or a text that stays whole would be held twice while it is tokenised.
        if not self._start:
            yield self._whole(first, text)
            return
        whole = self._whole(first, "")
        last = self._piece(text, self._size)
        yield replace(last, fields=whole.fields, is_last=True, whole_place=whole.place)

    def _whole(self, first: Row, text: str) -> Row:
        """Return the one row that stands for all of them, and that has `text`."""
        if self.rows == 1:
            return first
        fields: dict[str, Any] = {self._text_column: text}
        if self._weight_column is not None:  # Any one row's weight gets the text flagged.
            fields.setdefault(self._weight_column, self._weight)
        return Row(first.index, _place(first.place, self.rows), fields, size=self._size)

    def _can_cut(self) -> bool:
        """Tell whether the text is long enough to be cut, and goes far enough past the next try."""
        if self._tokenizer is None or self._length <= _WHOLE_UP_TO * self._piece_length:
            return False
        return self._length >= self._next_try + 2 * _MARGIN

    def _pieces(self) -> Iterator[Piece]:
        """Yield all the pieces that can be cut off the waiting text."""
        assert self._tokenizer is not None
        text = "".join(self._texts)
        shift = self._start  # The places below are in `text`, which starts here in the whole text.
        while self._can_cut():
            earliest = self._start + self._piece_length - shift
            tried = _next_word_end(text, self._next_try - shift)
            cut = tried
            context_ids = _proved_context(self._tokenizer, text, cut)
            if context_ids is None and self._separator in text[earliest:tried]:
                # A separator that is a special token may be the only place that can be proved.
                cut = text.rindex(self._separator, earliest, tried) + len(self._separator)
                context_ids = _proved_context(self._tokenizer, text, cut)
            if context_ids is None:
                # The steps grow, so that a long run of one character takes few tries.
                self._next_try = shift + tried + 1 + (tried - earliest) // 8
            else:
                yield self._cut_off(text[self._start - shift : cut], context_ids)
        self._texts = [text[self._start - shift :]]

    def _cut_off(self, text: str, next_context_ids: tuple[int, ...]) -> Piece:
        """Make a piece of `text`, with which the waiting text starts, and go on after it."""
        assert self._tokenizer is not None
        # Rows do not end where pieces do, so a piece takes its share of their size.
        piece = self._piece(text, self._size * len(text) // (self._length - self._start))
        if piece.is_first:
            self._first_ids = tuple(self._tokenizer.ids(text[: 2 * _MARGIN])[:1])
        self._start += len(text)
        self._next_try = self._start + self._piece_length
        self._size -= piece.size
        self._weight = None
        self._context = text[-_MARGIN:]
        self._context_ids = next_context_ids
        return piece

    def _piece(self, text: str, size: int) -> Piece:
        """Make a piece of the start of the waiting text, and forget the rows that end in it."""
        assert self._first_row is not None
        end = self._start + len(text)
        _, place = self._places[0]
        rows = 1
        while self._places[0][0] < end:
            self._places.popleft()
            rows += 1
        return Piece(
            self._first_row.index,
            _place(place, rows),
            {},
            size=size,
            text=text,
            context=self._context,
            context_ids=self._context_ids,
            first_ids=self._first_ids,
            weight=self._weight,
        )


def _place(first: str, rows: int) -> str:
    if rows == 1:
        return first
    return f"{first} and the {rows - 1:,} rows joined to it"


def _next_word_end(text: str, start: int) -> int:
    """Return where a word ends soon after `start`, or else `start`. Tokens often end there."""
    word_end = _END_OF_WORD.search(text, start, start + _MARGIN)
    if word_end is None:
        return start
    return word_end.start()


def _proved_context(tokenizer: TextTokenizer, text: str, cut: int) -> tuple[int, ...] | None:
    """Return the tokens of the context for a piece that starts at `cut`, or None if none may.

    The text before the cut must have the same tokens whether it ends there or goes on, and the
    tokens around the cut must be the same from two different starts.
    """
    far, near, end = cut - 2 * _MARGIN, cut - _MARGIN, cut + _MARGIN
    # How whitespace is split can depend on what follows it, however far away.
    if text[cut - 1].isspace() or text[cut:end].isspace():
        return None
    across = tokenizer.ids(text[far:end])
    before = tokenizer.ids(text[far:cut])
    after = across[len(before) :]
    if before + after != across:
        return None
    context = tokenizer.ids(text[near:cut])
    if tokenizer.ids_if_parted(text[near:end], len(context), _MARGIN) != context + after:
        return None
    # A stretch's edge can split a word, so only the half that is nearer to the cut counts.
    shared = context[len(context) // 2 :]
    if before[len(before) - len(shared) :] != shared:
        return None
    # In a run of one token, the stretches may agree by chance, and differ from the whole text.
    if len(set(shared[:-_NEAREST])) < 2 or len(set(after[_NEAREST : len(after) // 2])) < 2:
        return None
    return tuple(context)
