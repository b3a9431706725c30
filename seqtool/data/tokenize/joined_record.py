"""Put the tokenised pieces of a joined text together, as the record that the whole text would give.

Whatever grows with the text is kept in temporary files, but for the bounds of its windows.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from seqtool.data.cut_parts import JoinedPart, Windows
from seqtool.data.tokenize.joined_text import Piece
from seqtool.data.tokenize.parts import PartBuilder, runs_of, size_of
from seqtool.data.tokenize.windows import Window
from seqtool.data.tokenizer import TextTokenizer
from seqtool.runtime.array_file import ArrayFile
from seqtool.types import Bools, EncodedRecord, Ints, Row, TokenizedSequence

# A whole text gets its flags in this order.
_FLAGS = ("literal-messages", "special-token", "double-bos", "missing-eos", "unread-column")
_LEAD = 8  # Tokens are decoded after this many others, as a decoder may drop a leading space.


@dataclass(frozen=True, slots=True)
class _Stored:
    """This says where a piece lies in the files. Its text there starts with its context."""

    tokens: slice
    text: slice  # in bytes
    context_length: int  # in characters
    context_tokens: int
    has_spans: bool


class JoinedRecord:
    """A joined record takes the records of all the pieces in order, and is then finished once."""

    def __init__(self, tokenizer: TextTokenizer, builder: PartBuilder, words: str) -> None:
        self._tokenizer = tokenizer
        self._builder = builder
        self._words = words
        self._tokens = ArrayFile(np.int64)
        # The text and the spans are for measuring the scored text, where that is not all of it.
        self._texts = ArrayFile(np.uint8)
        self._spans = ArrayFile(np.uint32)
        self._stored: list[_Stored] = []
        self.end_pieces: list[Piece] = []  # the first and the last
        self._flags: dict[str, str] = {}
        self._stop_ids: tuple[int, ...] = ()
        self._failed: EncodedRecord | None = None
        self._size = 0
        self._num_bytes = 0
        self._num_words = 0

    @property
    def num_tokens(self) -> int:
        return self._tokens.length

    def add(self, piece: Piece, record: EncodedRecord) -> None:
        """Take the next piece with its record. After a bad one, only the size still counts."""
        self._size += piece.size
        if self._failed is None and record.error is not None:
            self._failed = record
        if self._failed is not None:
            return
        if piece.is_first or piece.is_last:
            self.end_pieces.append(piece)
        self._flags = record.flags | self._flags  # The earliest detail of each flag stays.
        self._stop_ids = record.stop_ids
        (part,) = record.parts
        self._num_bytes += part.num_bytes or 0
        self._num_words += part.num_words or 0

        first_token, first_byte = self._tokens.length, self._texts.length
        self._tokens.append(part.examples[0].tokens)
        self._texts.append(np.frombuffer((piece.context + piece.text).encode(), np.uint8))
        has_spans = False
        if part.spans is not None and not (piece.is_first or piece.is_last):
            self._spans.append(part.spans)
            has_spans = True
        tokens = slice(first_token, self._tokens.length)
        text = slice(first_byte, self._texts.length)
        self._stored.append(
            _Stored(tokens, text, len(piece.context), len(piece.context_ids), has_spans)
        )

    def as_bad_record(self) -> EncodedRecord | None:
        """Return the whole text as a bad record, or None if all its pieces are good."""
        if self._failed is None:
            return None
        row = self._failed.row  # The place stays the piece's, which is nearer to the fault.
        return replace(self._failed, row=Row(row.index, row.place, {}, size=self._size))

    def finish(
        self,
        layout: Iterable[Window],
        reopening: list[int],
        first: TokenizedSequence,
        last: TokenizedSequence,
    ) -> EncodedRecord:
        """Return the record of a good text, whose windows with targets are `layout`.

        `first` and `last` are the sequences of `end_pieces`, with their offsets.
        """
        tokens = self._tokens.mapped()
        first_target = int(np.argmax(first.targets))
        scored, bounds = _scored(layout, first_target, len(tokens))
        windows = Windows(tokens[:0], tokens, scored, np.array(reopening, np.int64), bounds)
        part = JoinedPart(windows)

        num_targets = part.num_targets
        scores_all = num_targets == len(tokens) - first_target
        if scores_all and first.size is not None and last.size is not None:
            part.num_bytes, part.num_words = self._num_bytes, self._num_words
        else:
            part.num_bytes, part.num_words = self._measure(tokens, scored, first, last)
        flags = {rule: self._flags[rule] for rule in _FLAGS if rule in self._flags} | self._flags
        if not num_targets:
            flags["no-targets"] = "no target is left within the limit"
        piece = self.end_pieces[-1]
        row = Row(piece.index, piece.whole_place, piece.fields, size=self._size)
        return EncodedRecord(row, "text", [part], flags=flags, stop_ids=self._stop_ids)

    def _measure(
        self, tokens: Ints, scored: Bools, first: TokenizedSequence, last: TokenizedSequence
    ) -> tuple[int, int]:
        """Sum the bytes and words of each run of scored tokens, as PartBuilder does for a text."""
        runs = _Runs(self._words)
        left_over = ""  # the end of the text so far, which no token holds
        lead = tokens[:0]  # the last tokens of a run that may go on in the next piece
        for stored, uncut in self._sequences(tokens, scored, first, last):
            assert uncut.text is not None
            text, offsets = uncut.text, uncut.offsets
            mask = scored[stored.tokens].copy()
            mask[list(uncut.stops)] = False
            for start, end in runs_of(mask):
                if start or not len(lead):  # Otherwise the last piece's run goes on.
                    runs.begin()
                    lead = tokens[:0]
                if not self._tokenizer.has_offsets:
                    decoded = self._tokenizer.decode([*lead, *uncut.tokens[start:end]])
                    runs.extend(decoded.removeprefix(self._tokenizer.decode(lead)))
                elif offsets is None:  # The run goes on past the end of this piece.
                    runs.extend(left_over + text)
                else:
                    # A run starts where the token before it ends, and a token may hold only some
                    # of a character's bytes.
                    if start:
                        runs.extend(text[offsets[start - 1, 1] : offsets[end - 1, 1]])
                        runs.num_bytes += self._builder.carried(uncut, offsets, start)
                    else:
                        runs.extend(left_over + text[: offsets[end - 1, 1]])
                    runs.num_bytes -= self._builder.carried(uncut, offsets, end)
                lead = uncut.tokens[start:end][-_LEAD:]
            if not mask[-1]:
                lead = tokens[:0]
            left_over = "" if offsets is None else text[offsets[-1, 1] :]
        runs.end()
        return runs.num_bytes, runs.num_words

    def _sequences(
        self, tokens: Ints, scored: Bools, first: TokenizedSequence, last: TokenizedSequence
    ) -> Iterator[tuple[_Stored, TokenizedSequence]]:
        """Yield each piece's sequence. One that lies inside a run of targets needs no offsets."""
        texts = self._texts.mapped()
        spans = self._spans.mapped().reshape(-1, 2)
        yield self._stored[0], first
        for stored in self._stored[1:-1]:
            with_context = texts[stored.text].tobytes().decode()
            text = with_context[stored.context_length :]
            uncut = TokenizedSequence(tokens[stored.tokens], scored[stored.tokens], text)
            if stored.has_spans:
                uncut.offsets = spans[: len(uncut.tokens)].astype(np.int64)
                spans = spans[len(uncut.tokens) :]
            elif not scored[stored.tokens.start : stored.tokens.stop + 1].all():
                # A run of targets starts or ends here, and only offsets show where in the text.
                (again,) = self._tokenizer.encode([with_context], offsets=True)
                uncut.offsets = again.after(stored.context_tokens, stored.context_length).offsets
            yield stored, uncut
        yield self._stored[-1], last


class _Runs:
    """This adds up what `size_of` says of runs of text, each of which comes in stretches."""

    def __init__(self, words: str) -> None:
        self.num_bytes = 0
        self.num_words = 0
        self._words = words
        self._edges: str | None = None  # the open run's first and last character, if it has any

    def begin(self) -> None:
        self.end()
        self._edges = ""

    def extend(self, text: str) -> None:
        assert self._edges is not None
        if not text:
            return
        num_bytes, num_words = size_of(text)
        self.num_bytes += num_bytes
        self.num_words += num_words
        if self._edges and not (self._edges[-1].isspace() or text[0].isspace()):
            self.num_words -= 1  # The stretch starts inside a word, which is counted already.
        self._edges = (self._edges or text)[0] + text[-1]

    def end(self) -> None:
        edges = self._edges
        if edges is not None and self._words == "regex":
            # `re.split` also gives an empty piece at each blank end, and one for an empty text.
            self.num_words += edges[:1].isspace() + edges[-1:].isspace() + (not edges)
        self._edges = None


def _scored(windows: Iterable[Window], first_target: int, length: int) -> tuple[Bools, array[int]]:
    """Return the mask [length] of what the windows score, and their bounds [W * 3]."""
    mask = ArrayFile(np.bool_)
    bounds = array("q")
    for window in windows:
        bounds.extend(window)
        first = max(window.first, first_target)
        mask.append(np.arange(mask.length, window.end) >= first)
    mask.append(np.zeros(length - mask.length, np.bool_))
    return mask.mapped(), bounds
