"""Turn rows into examples that fit the model.

Row -> Record (shapes) -> TokenizedSequences (texts, chat, token_rows) -> EncodedRecord
"""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from seqtool.config import DataConfig, ProtocolConfig
from seqtool.config.fields import Binds, bound_settings
from seqtool.data import chat
from seqtool.data.cells import IdOutOfRange
from seqtool.data.columns import ColumnMap, named_columns
from seqtool.data.loader import RowEncoder, in_blocks
from seqtool.data.records import ChatRecord, PromptRecord, Record, TextRecord, TokenRecord
from seqtool.data.records.shapes import RecordReader
from seqtool.data.records.token_rules import TokenRules
from seqtool.data.records.trainer_batches import ONLY_AUDITED, ShiftedLabels
from seqtool.data.records.unread import flag_token_lists
from seqtool.data.records.verdicts import has_rewards
from seqtool.data.records.weight_column import weight_column
from seqtool.data.tokenize.joined_record import JoinedRecord
from seqtool.data.tokenize.joined_text import PIECE_LENGTH, Joiner, Piece
from seqtool.data.tokenize.joining import joined, joined_replies
from seqtool.data.tokenize.parts import PartBuilder
from seqtool.data.tokenize.plain_ids import encode_plain_ids
from seqtool.data.tokenize.settings import (
    resolve_settings,
    within_trained_length,
    within_trained_window,
)
from seqtool.data.tokenize.texts import TextEncoder
from seqtool.data.tokenize.vocabulary import template_digest
from seqtool.data.tokenize.windows import Window, fit, lay_out
from seqtool.data.tokenizer import TextTokenizer
from seqtool.data.weights import weigh
from seqtool.errors import BadRecord, ConfigError, SeqtoolError
from seqtool.types import (
    Continuation,
    EncodedRecord,
    Example,
    Part,
    Purpose,
    Row,
    TokenizedSequence,
    TokenizerInfo,
)


class Encoder(RowEncoder):
    """An encoder tokenises records for one model and purpose, and keeps nothing between calls.

    With `offsets`, a part's `spans` index the document, the prompt joined to the completion, or
    the rendered chat, which under `data.turns=each` ends with the target's own reply. With
    `chosen_only`, a pair's rejected side is only there to be shown, and has no say in how the
    chosen side is cut. `also_read` names the columns that an objective reads itself, which are
    never flagged as unread. If `action_log_probs` is among them, values that do not fit a
    completion make a bad record. Raises ConfigError for settings that cannot work with this model.

    Under `protocol.join`, a long text comes in pieces of about `piece_length` characters, unless
    `whole_join` keeps it one row.
    """

    def __init__(
        self,
        vocabulary: TokenizerInfo,
        data: DataConfig,
        protocol: ProtocolConfig,
        purpose: Purpose,
        offsets: bool = False,
        chosen_only: bool = False,
        *,
        also_read: Sequence[str] = (),
        whole_join: bool = False,
        piece_length: int = PIECE_LENGTH,
    ) -> None:
        asked = protocol
        protocol = within_trained_window(asked, data, purpose, vocabulary)
        data = within_trained_length(data, asked, purpose, vocabulary)
        tokenizer = None
        if vocabulary.tokenizer is not None:
            tokenizer = TextTokenizer(vocabulary.tokenizer)
            if offsets and not tokenizer.has_offsets:
                raise ConfigError("score.offsets needs a fast tokenizer, and this one is slow.")
        self._vocabulary = vocabulary
        self._data = data
        self._protocol = protocol
        self._purpose = purpose
        self._offsets = offsets
        self._tokenizer = tokenizer
        self._chosen_only = chosen_only
        self._settings = resolve_settings(data, protocol, purpose, vocabulary.context, tokenizer)
        self._reader = RecordReader(data, also_read, weighs=purpose == "train")
        self._needs_prompt = purpose == "train" or bool(also_read)  # Only objectives ask for it.
        self._has_rewards = has_rewards(also_read)
        self._texts: TextEncoder | None = None
        if tokenizer is not None:
            self._texts = TextEncoder(tokenizer, protocol, self._settings, offsets)
        self._builder = PartBuilder(tokenizer, protocol.words, offsets)
        self._also_read = tuple(also_read)
        self._whole_join = whole_join
        self._piece_length = piece_length
        # score-logprobs writes out every token of a row, so pieces would save it nothing.
        stays_whole = whole_join or offsets or purpose == "score" or tokenizer is None
        self.has_pieces = protocol.join is not None and not stays_whole
        self.reopening = self._settings.reopening  # what is put before a text's later windows

    def blocks(self, rows: Iterable[Row], scale: int = 1) -> Iterator[list[Row]]:
        return in_blocks(self.prepare(rows), scale, self.has_images)

    def has_images(self, row: Row) -> bool:
        if self._vocabulary.processor is None or self._protocol.join is not None:
            return False
        try:
            record = self._read(row)
        except BadRecord:
            return False
        return isinstance(record, ChatRecord) and any(side.has_images for side in record.sides)

    def prepare(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows as they are. If the protocol joins them: each bad one, and the text.

        A short text is one row, which comes last. A long one is pieces, among the bad rows.
        """
        if self._protocol.join is None:
            yield from rows
            return
        columns = self._data.columns
        joiner = Joiner(
            self._protocol.join,
            columns.text or "text",
            weight_column(columns) if self._purpose == "train" else None,
            self._tokenizer if self.has_pieces else None,
            self._piece_length,
        )
        for row in rows:
            try:
                record = self._read(row)
            except BadRecord as error:
                yield replace(row, error=str(error))
                continue
            assert isinstance(record, TextRecord)
            if joiner.rows and self._purpose == "score":
                raise ConfigError(
                    f"protocol={self._protocol.name} joins all rows into one text, so they have "
                    "no scores of their own. Use protocol=default, or eval-ppl."
                )
            yield from joiner.add(row, record)
        yield from joiner.finish()

    def joined_windows(self, length: int) -> Iterator[Window]:
        """Yield the windows that have targets, of a joined text with `length` tokens in all.

        `reopening` goes before each that does not start at 0.
        """
        assert self._texts is not None
        settings, layout = self._settings, self._protocol.layout
        windows = lay_out(layout, length, settings.window, settings.stride, len(self.reopening))
        if length <= settings.window and layout != "chunks":
            windows = iter([Window(0, 1, length)])
        for window in windows:
            if max(window.first, self._texts.first_target) < window.end:
                yield window

    def rejoined(self, records: Iterable[EncodedRecord]) -> Iterator[EncodedRecord]:
        whole = None
        for record in records:
            if not isinstance(record.row, Piece):
                yield record
                continue
            if whole is None:
                assert self._tokenizer is not None
                whole = JoinedRecord(self._tokenizer, self._builder, self._protocol.words)
            whole.add(record.row, record)
        if whole is not None:
            yield whole.as_bad_record() or self._finish_joined(whole)

    def _finish_joined(self, whole: JoinedRecord) -> EncodedRecord:
        first, last = map(self._with_offsets, whole.end_pieces)
        return whole.finish(self.joined_windows(whole.num_tokens), self.reopening, first, last)

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        done = self._plain_ids(rows) | self._pieces(rows)
        # The other rows are encoded in one batch, and then put back in their places.
        other_rows = [row for index, row in enumerate(rows) if index not in done]
        others = iter(self._encode_each(other_rows))
        records = []
        for index in range(len(rows)):
            if index in done:
                records.append(done[index])
            else:
                records.append(next(others))
        return records

    def _plain_ids(self, rows: Sequence[Row]) -> dict[int, EncodedRecord]:
        """Encode the rows that can take the fast path for bare ids, by their index in `rows`."""
        data, settings = self._data, self._settings
        masks = data.mask_token is not None or data.mask_left is not None
        if masks or self._purpose == "train" or self._protocol.join is not None:
            return {}
        longest = settings.max_ids or sys.maxsize
        if self._protocol.window is not None:
            longest = min(longest, settings.window + 1)
        bos = None if self._tokenizer is None else self._tokenizer.bos
        return encode_plain_ids(rows, ColumnMap(data.columns), self._vocabulary.size, longest, bos)

    def _pieces(self, rows: Sequence[Row]) -> dict[int, EncodedRecord]:
        """Encode the pieces of a joined text, by their index in `rows`."""
        if not self.has_pieces:
            return {}
        assert self._texts is not None
        pieces = {index: row for index, row in enumerate(rows) if isinstance(row, Piece)}
        records = [_record_of(piece) for piece in pieces.values()]
        # Training does not measure its text.
        offsets = self._texts.leaves_gaps and self._purpose != "train"
        sequences = self._texts.pieces(list(pieces.values()), records, offsets)
        results = {}
        for (index, piece), record, uncut in zip(pieces.items(), records, sequences, strict=True):
            result = EncodedRecord(piece, "text", flags=record.flags)
            results[index] = result
            if isinstance(uncut, BadRecord):
                _fail(result, uncut)
                continue
            try:
                self._check(record, uncut, is_cut=not piece.is_last, opens=piece.is_first)
            except BadRecord as error:
                _fail(result, error)
                continue
            if record.weight is not None:
                self._flag_weight(record)
            size = uncut.size or piece.size_of(record.text, self._protocol.words)
            part = Part([Example(uncut.tokens, uncut.targets)], *size)
            if uncut.offsets is not None:
                part.spans = uncut.offsets[uncut.targets]
            result.parts = [part]
            if self._purpose == "train":
                result.stop_ids = _stop_ids([uncut])
        return results

    def _with_offsets(self, piece: Piece) -> TokenizedSequence:
        """Tokenise again a piece that has no fault."""
        assert self._texts is not None
        (uncut,) = self._texts.pieces([piece], [_record_of(piece)], offsets=True)
        assert not isinstance(uncut, BadRecord)
        return uncut

    def _encode_each(self, rows: Sequence[Row]) -> list[EncodedRecord]:
        results = [EncodedRecord(row) for row in rows]
        by_kind: dict[type, list[tuple[EncodedRecord, Any]]] = {}
        for result in results:
            try:
                record = self._read(result.row)
            except BadRecord as error:
                _fail(result, error)
                continue
            result.shape = record.shape
            result.label = record.label
            result.flags = record.flags  # One dict, so that later flags reach the result too.
            if isinstance(record, TokenRecord) and self._needs_prompt:
                result.prompt_ids = record.prompt_ids
            by_kind.setdefault(type(record), []).append((result, record))
        for members in by_kind.values():
            tokenised = self._tokenise([record for _, record in members])
            for (result, record), parts in zip(members, tokenised, strict=True):
                if isinstance(parts, BadRecord):
                    _fail(result, parts)
                    continue
                try:
                    result.parts = self._finish(record, parts)
                    if self._purpose == "train":
                        result.stop_ids = _stop_ids(_sequences(parts))
                        result.weight = record.weight
                except BadRecord as error:
                    _fail(result, error)
        return results

    def protocol(self) -> dict[str, Any]:
        """Return the protocol as resolved, with a fingerprint of its rules.

        The fingerprint is the same for any tokenizer and model: where the window is the model's
        own, or the stride all that fits, it covers that rule and not the number it comes to.
        """
        settings, asked = self._settings, self._protocol
        resolved = {**asdict(asked), "window": settings.window, "stride": settings.stride}
        identity = {**resolved, "name": None, "window": None, "stride": None}
        if asked.window or self._data.max_length:
            identity["window"] = settings.window
        if asked.stride != settings.window:
            identity["stride"] = asked.stride
        return {**resolved, "fingerprint": _digest(identity)}

    def settings(self) -> dict[str, Any]:
        protocol = self.protocol()
        del protocol["name"], protocol["fingerprint"]
        template = getattr(self._vocabulary.tokenizer, "chat_template", None)
        if not template:
            template = getattr(self._vocabulary.processor, "chat_template", None)
        trains = self._purpose == "train"
        return {
            **{f"protocol.{key}": value for key, value in protocol.items()},
            **bound_settings(self._data, Binds.TOKENS, prefix="data."),
            "data.turns": chat.resolved_turns(self._data, self._vocabulary, trains),
            "data.max_length": self._settings.max_length,
            "data.truncate": self._settings.truncate,
            "text_is_cut": self._settings.cuts_text,
            "data.append_eos": self._settings.append_eos,
            "data.columns": named_columns(self._data.columns),
            "data.format": "harmony" if self._data.format == "harmony" else None,
            "start_token": self._settings.opening[0] if self._settings.opening else None,
            "tokenizer_adds_bos": bool(self._tokenizer and self._tokenizer.head),
            "chat_template": template_digest(template),
        }

    def identity(self) -> object:
        data = bound_settings(self._data, Binds.ROWS | Binds.TOKENS)
        del data["limit"]
        return {
            "tokens": self._settings,  # This has the window and the stride as resolved.
            "protocol": replace(self._protocol, name=""),
            "purpose": self._purpose,
            "offsets": self._offsets,
            "chosen_only": self._chosen_only,
            "also_read": self._also_read,
            "whole_join": self._whole_join,
            "vocabulary_size": self._vocabulary.size,
            "data": data,
            "max_record_bytes": self._data.max_record_bytes,  # It decides which rows are bad.
        }

    def _read(self, row: Row) -> Record:
        record = self._reader.read(row)
        if record.shape == "batch" and self._purpose != "train":
            raise BadRecord(ONLY_AUDITED)
        if self._protocol.join is not None and not isinstance(record, TextRecord):
            raise BadRecord(
                f"protocol={self._protocol.name} joins plain text, and this is a {record.shape} "
                "record. Use protocol=default."
            )
        if self._purpose == "eval" and record.shape == "pair":
            _keep_side(record, 0)
        elif self._purpose == "eval" and record.label is not None and not self._has_rewards:
            _keep_side(record, record.label)
        return record

    def _tokenise(self, records: list[Any]) -> Sequence[list[TokenizedSequence] | BadRecord]:
        """Tokenise records of one kind, in one batch."""
        if isinstance(records[0], TokenRecord):
            return [self._marked(record) for record in records]
        if self._texts is None:
            raise ConfigError(
                "The data has text, and the model has no tokenizer, so it takes only token ids. "
                "Name one with model.tokenizer."
            )
        if isinstance(records[0], TextRecord):
            return self._texts.documents(records)
        if isinstance(records[0], PromptRecord):
            return self._texts.completions(records)
        encoded = self._chats.encode_records([record.sides for record in records])
        return [_chat_parts(record, sides) for record, sides in zip(records, encoded, strict=True)]

    @cached_property
    def _chats(self) -> chat.ChatEncoder:
        assert self._tokenizer is not None
        trains = self._purpose == "train"
        return chat.ChatEncoder(
            self._vocabulary, self._tokenizer, self._data, self._offsets, trains
        )

    @cached_property
    def _token_rules(self) -> TokenRules:
        assert self._tokenizer is not None
        return TokenRules(self._vocabulary.tokenizer, self._tokenizer)

    def _marked(self, record: TokenRecord) -> list[TokenizedSequence]:
        """Note the row's own BOS, which a cut keeps as it does a text's, and its last EOS."""
        if self._tokenizer is None:
            return record.sides
        head = self._settings.reopening if record.is_document else self._tokenizer.head
        # Sides that share a prompt are cut alike, so the head counts only if they all have it.
        has_head = all(part.tokens[: len(head)].tolist() == head for part in record.sides)
        for index, part in enumerate(record.sides):
            if index in record.cut:
                _unscore_ending(part, self._tokenizer)
            if record.is_document:
                has_head = part.tokens[: len(head)].tolist() == head
            part.head = len(head) if has_head else 0
            if self._tokenizer.eos is not None:
                is_stop = part.targets & (part.tokens == self._tokenizer.eos)
                part.stops = tuple(is_stop.nonzero()[0][-1:])
        return record.sides

    def _finish(self, record: Record, uncut: list[TokenizedSequence]) -> list[Part]:
        """Check a record's tokens, fit them to the length limit, and apply its weight."""
        sequences = _sequences(uncut)
        for index, side in enumerate(uncut):
            for sequence in chat.sequences_of(side):
                self._check(record, sequence, index in record.cut)
        if isinstance(record, TokenRecord) and self._purpose == "train" and self._tokenizer:
            self._token_rules.flag(record)
        flags = record.flags
        if record.weight not in (None, 1):
            self._flag_weight(record)
        if record.unread:
            flag_token_lists(record, uncut)
        if "undesirable" in flags and self._purpose != "score":
            # Nothing else is worth reporting of a row that is left out.
            for rule in flags.keys() - {"undesirable"}:
                del flags[rule]
            return [self._shown(record, _without_targets(part), "right") for part in uncut]
        parts = self._parts(record, uncut)
        if not any(part.num_targets for part in parts):
            if any(sequence.targets.any() for sequence in sequences):
                flags["no-targets"] = "no target is left within the limit"
            else:
                flags["no-targets"] = "nothing is a target"
        if record.weight is not None and record.weight != 1:
            for part in parts:
                weigh(part, record.weight)
        return parts

    def _parts(self, record: Record, uncut: list[TokenizedSequence]) -> list[Part]:
        """Cut a record's sequences, or lay them out in windows, as its kind demands."""
        flags, truncate = record.flags, self._settings.truncate
        if isinstance(record, TextRecord):
            return [self._document(uncut[0], flags)]
        if isinstance(record, TokenRecord) and record.is_document:
            return [joined([self._token_document(part, flags) for part in uncut], uncut)]
        if self._chosen_only and record.shape == "pair":
            parts = self._fitted([uncut[0]], self._limit(record), truncate, flags)
            if len(uncut) > 1:
                parts.append(self._shown(record, uncut[1], truncate))
            return parts
        return self._fitted(uncut, self._limit(record), truncate, flags)

    def _flag_weight(self, record: Record) -> None:
        name = weight_column(self._data.columns)
        if self._protocol.join is not None:
            record.weight = None
            record.flags["unread-column"] = (
                f"{name!r} is not read, as protocol={self._protocol.name} joins all rows into "
                "one text"
            )
        elif record.weight == 0:
            record.flags.setdefault("undesirable", f"{name!r} is 0")

    def _check(
        self, record: Record, part: TokenizedSequence, is_cut: bool, opens: bool = True
    ) -> None:
        """Only a later piece of a joined text does not open its sequence."""
        tokens, size = part.tokens, self._vocabulary.size
        # As unsigned numbers, negative ids are too large as well.
        if len(tokens) and tokens.view("u8").max() >= size:
            raise self._out_of_range(record, part)
        if self._tokenizer is None or isinstance(record, ChatRecord):
            return
        if isinstance(record, TokenRecord) and self._purpose == "train":
            return  # TokenRules judges these.
        if opens and len(tokens) > 2 and tokens[0] == tokens[1] == self._tokenizer.bos:
            record.flags["double-bos"] = "the sequence starts with two BOS tokens"
        if self._purpose == "train" and not (part.stops or is_cut) and part.targets.any():
            record.flags["missing-eos"] = "no EOS is a target, so the model never learns to stop"

    def _out_of_range(self, record: Record, part: TokenizedSequence) -> SeqtoolError:
        """Make the error for an id that the model lacks.

        The record is at fault only if it holds the token. Otherwise no record would do.
        """
        size = self._vocabulary.size
        position = int(np.argmax(part.tokens.view("u8") >= size))
        wrong = int(part.tokens[position])
        cause = f"token id {wrong} is outside the model's 0 to {size - 1}."
        if isinstance(record, TokenRecord):
            return IdOutOfRange(cause)
        assert self._tokenizer is not None
        token = self._tokenizer.decode([wrong])
        if isinstance(record, ChatRecord):
            is_added = all(token.strip() not in str(side) for side in record.sides)
            use = "the chat template writes"
            other_way = ", or a template with model.chat_template"
        elif position < part.added:
            is_added = True
            use = "is put before the text, to score its first token"
            other_way = ""
            if isinstance(record, TextRecord):
                other_way = ", or set protocol.bos=never, which leaves that token unscored"
        else:
            is_added = wrong == self._tokenizer.eos and token not in (part.text or "")
            use = "is put after the text"
            other_way = ", or set data.append_eos=false, so that the model does not learn to stop"
        if not is_added:
            return IdOutOfRange(f"{cause} The tokenizer reads the text {token!r} as that token.")
        return ConfigError(
            f"The tokenizer does not fit the model: {token!r}, which {use}, has the id {wrong}, "
            f"and the model has only 0 to {size - 1}. Name the model's own tokenizer with "
            f"model.tokenizer{other_way}."
        )

    def _document(self, uncut: TokenizedSequence, flags: dict[str, str]) -> Part:
        settings, layout = self._settings, self._protocol.layout
        length = len(uncut.tokens)
        if settings.cuts_text and settings.max_length and length > settings.max_length:
            length = self._end_after_cut(uncut, settings.max_length, flags)
        elif length <= settings.window and layout != "chunks":
            return self._builder.whole(uncut)
        windows = lay_out(layout, length, settings.window, settings.stride, len(settings.reopening))
        return self._builder.cut(uncut, windows, settings.reopening)

    def _token_document(self, uncut: TokenizedSequence, flags: dict[str, str]) -> Part:
        """Fit a row of ids. As with text, `protocol.window` makes windows of what a cut leaves."""
        settings = self._settings
        if self._protocol.window is None:
            return self._fitted([uncut], settings.max_ids, settings.truncate, flags)[0]
        if not (settings.cuts_text and settings.max_ids and len(uncut.tokens) > settings.max_ids):
            return self._fitted([uncut], settings.window + 1, "left", flags)[0]
        end = self._end_after_cut(uncut, settings.max_ids, flags)
        kept = replace(uncut, tokens=uncut.tokens[:end], targets=uncut.targets[:end], stops=())
        (part,) = self._fitted([kept], settings.window + 1, "left", {})
        part.kept = np.flatnonzero(uncut.targets) < end
        return part

    def _end_after_cut(self, uncut: TokenizedSequence, limit: int, flags: dict[str, str]) -> int:
        """Find where a document that is over `limit` ends, if `data.truncate` lets it be cut."""
        (windows,) = fit([uncut], limit, self._settings.truncate, None, flags)
        return windows[0].end

    def _limit(self, record: Record) -> int | None:
        settings = self._settings
        if isinstance(record, TokenRecord):
            return settings.max_ids
        return settings.max_length

    def _shown(self, record: Record, uncut: TokenizedSequence, truncate: str) -> Part:
        """Fit a part that nothing learns from, so that its length is no fault of the record."""
        try:
            return self._fitted([uncut], self._limit(record), truncate, {})[0]
        except BadRecord:
            return self._fitted([uncut], self._limit(record), "right", {})[0]

    def _fitted(
        self, uncut: list[TokenizedSequence], limit: int | None, cut: str, flags: dict[str, str]
    ) -> list[Part]:
        """Make one part for each side. Their first sequences share a prompt, and so its cut."""
        sides = [chat.sequences_of(side) for side in uncut]
        if all(len(side) == 1 for side in sides):
            return self._cut_alike(uncut, limit, cut, flags)
        firsts = self._cut_alike([side[0] for side in sides], limit, cut, flags)
        parts = []
        for first, side in zip(firsts, sides, strict=True):
            pieces = [first]
            for sequence in side[1:]:
                pieces += self._cut_alike([sequence], limit, cut, flags)
            parts.append(joined_replies(pieces, side))
        if limit is not None:
            over = sum(len(sequence.tokens) > limit for sequence in _sequences(uncut))
            if over > 1:
                flags["truncated"] += f", in the last of {over} sequences that were cut"
        return parts

    def _cut_alike(
        self, uncut: list[TokenizedSequence], limit: int | None, cut: str, flags: dict[str, str]
    ) -> list[Part]:
        """Fit sequences that share a prompt into `limit`, so that each keeps the same of it."""
        if limit is None or all(len(part.tokens) <= limit for part in uncut):
            return [self._builder.whole(part) for part in uncut]
        windows = fit(uncut, limit, cut, self._protocol.stride, flags)
        head = uncut[0].tokens[: uncut[0].head]
        parts = []
        for sequence, kept in zip(uncut, windows, strict=True):
            parts.append(self._builder.cut(sequence, kept, head))
        return parts


def _record_of(piece: Piece) -> TextRecord:
    record = TextRecord("text", piece.text, weight=piece.weight)
    if piece.is_first:  # The reader flags a text by how it opens.
        row = Row(piece.index, piece.place, {"text": piece.text})
        record.flags = RecordReader(DataConfig()).read(row).flags
    return record


def _keep_side(record: Record, index: int) -> None:
    """Leave only the chosen or right side. A model should find the others unlikely."""
    assert not isinstance(record, TextRecord)
    del record.sides[index + 1 :]
    del record.sides[:index]
    record.cut = {0} if index in record.cut else ()
    record.label = None


def _sequences(sides: list[TokenizedSequence]) -> list[TokenizedSequence]:
    sequences: list[TokenizedSequence] = []
    for side in sides:
        sequences += chat.sequences_of(side)
    return sequences


def _stop_ids(parts: list[TokenizedSequence]) -> tuple[int, ...]:
    ids = set()
    for part in parts:
        for position in part.stops:
            ids.add(int(part.tokens[position]))
    return tuple(ids)


def _unscore_ending(part: TokenizedSequence, tokenizer: TextTokenizer) -> None:
    """End tokens and padding after a reply that was cut off were not sampled, so are no targets."""
    reply = part.rest if isinstance(part, Continuation) else part
    for position in np.flatnonzero(reply.targets)[::-1]:
        token = reply.tokens[position : position + 1]
        if tokenizer.is_special(token)[0]:
            reply.targets[position:] = False
        elif not tokenizer.decode(token).isspace():  # Templates put a line break after the end.
            break


def _without_targets(part: TokenizedSequence) -> TokenizedSequence:
    return TokenizedSequence(part.tokens, np.zeros_like(part.targets), part.text)


def _chat_parts(
    record: ChatRecord, sides: list[chat.ChatTokens | BadRecord]
) -> list[TokenizedSequence] | BadRecord:
    parts: list[TokenizedSequence] = []
    for side in sides:
        if isinstance(side, BadRecord):
            return side
        record.flags.update(side.flags)
        parts.append(side)
    return parts


def _fail(result: EncodedRecord, error: BadRecord) -> None:
    result.error = str(error)
    if isinstance(error, IdOutOfRange):
        result.flags["id-out-of-range"] = result.error
    elif isinstance(error, ShiftedLabels):
        result.flags["shifted-labels"] = result.error
    elif isinstance(error, chat.ImageMismatch):
        result.flags["image-mismatch"] = result.error


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
