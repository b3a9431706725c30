"""Tokenise documents, and prompts with their completions: special tokens, targets and flags."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seqtool.config import ProtocolConfig
from seqtool.data.records import PromptRecord, TextRecord
from seqtool.data.tokenize.joined_text import Piece
from seqtool.data.tokenize.parts import padded_offsets, size_of
from seqtool.data.tokenize.settings import TokenSettings
from seqtool.data.tokenize.spaces import lacks_space, words_run_together
from seqtool.data.tokenizer import TextTokenizer, Tokenised
from seqtool.errors import BadRecord
from seqtool.types import Continuation, Ints, TokenizedSequence

_NO_START = "the tokenizer has neither BOS nor EOS to start from, so the first token has no score."
_NO_OPENING = f"{_NO_START} Accept that with protocol.bos=never."
_FAR_REACHING = (
    "the tokenizer splits the text here by what lies far from it, so a long joined text cannot be "
    "tokenised in pieces. Set protocol.join=null, or give the data as token ids."
)
# A prompt that would be repeated for fewer characters is quicker to tokenise with each completion.
_SHARED_FROM = 2**13


class TextEncoder:
    """A text encoder tokenises a batch of records into each one's sequences, or its fault."""

    def __init__(
        self,
        tokenizer: TextTokenizer,
        protocol: ProtocolConfig,
        settings: TokenSettings,
        offsets: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._protocol = protocol
        self._settings = settings
        self._offsets = offsets
        # Another tool's protocol takes the tokenizer's output as it comes, faults and all.
        self._verbatim = protocol.bos in ("tokenizer", "prefix")
        self._eos_text = "" if tokenizer.eos is None else tokenizer.decode([tokenizer.eos])
        # These layouts leave tokens unscored, so it takes offsets to measure the scored text.
        self.leaves_gaps = protocol.layout in ("strided", "chunks")
        self.first_target = 1 if self._verbatim else max(len(settings.opening), 1)  # of a document
        self._lacks_start = not settings.opening and protocol.bos in ("auto", "always", "prefix")

    def documents(self, records: list[TextRecord]) -> list[list[TokenizedSequence] | BadRecord]:
        if self._lacks_start:
            return [BadRecord(_NO_OPENING)] * len(records)
        for record in records:
            record.text = self._ended(record.text, bool(record.cut))
        texts = [record.text for record in records]
        tokenised = self._tokenizer.encode(texts, self._offsets or self.leaves_gaps)
        self._flag_special_tokens(records, tokenised)
        results: list[list[TokenizedSequence] | BadRecord] = []
        for record, encoded in zip(records, tokenised, strict=True):
            results.append([self._document(record, encoded)])
        return results

    def pieces(
        self, pieces: list[Piece], records: list[TextRecord], offsets: bool
    ) -> list[TokenizedSequence | BadRecord]:
        """Give each piece its run of the sequence that `documents` makes of the whole text."""
        if self._lacks_start:
            return [BadRecord(_NO_OPENING)] * len(records)
        texts = []
        for piece, record in zip(pieces, records, strict=True):
            if piece.is_last:
                record.text = self._ended(record.text, is_cut=False)
            texts.append(piece.context + record.text)
        tokenised = self._tokenizer.encode(texts, offsets)
        results: list[TokenizedSequence | BadRecord] = []
        for piece, record, encoded in zip(pieces, records, tokenised, strict=True):
            dropped = len(piece.context_ids)
            if tuple(encoded.ids[:dropped].tolist()) == piece.context_ids:
                without_context = encoded.after(dropped, len(piece.context))
                results.append(self._piece(piece, record, without_context))
            else:
                results.append(BadRecord(_FAR_REACHING))
        return results

    def completions(self, records: list[PromptRecord]) -> list[list[TokenizedSequence] | BadRecord]:
        for record in records:
            if self._settings.add_space:
                record.sides = [_with_space(record.prompt, side) for side in record.sides]
            for index, side in enumerate(record.sides):
                record.sides[index] = self._ended(side, index in record.cut)
        tokenised = self._tokenise_sides(records)

        owners: list[PromptRecord] = []
        all_sides: list[Tokenised] = []
        for record, sides in zip(records, tokenised, strict=True):
            owners += [record] * len(record.sides)
            all_sides += sides
        self._flag_special_tokens(owners, all_sides)
        return [
            self._sides(record, sides) for record, sides in zip(records, tokenised, strict=True)
        ]

    def _tokenise_sides(self, records: list[PromptRecord]) -> list[list[Tokenised]]:
        """Tokenise each side with its prompt: all in one batch, but for the large groups."""
        texts = []
        joins = []
        for record in records:
            if not _shares_prompt(record):
                for side in record.sides:
                    texts.append(record.prompt + side)
                    joins.append(len(record.prompt))
        joint = iter(self._tokenizer.encode_joined(texts, joins, self._offsets))
        tokenised = []
        for record in records:
            if _shares_prompt(record):
                tokenised.append(self._tokenizer.encode_group(record.prompt, record.sides))
            else:
                tokenised.append([next(joint) for _ in record.sides])
        return tokenised

    def _ended(self, text: str, is_cut: bool) -> str:
        """End a text at the EOS that it spells out, or before that if sampling was cut off.

        Templates put a line break after EOS, which would else get a second EOS appended to it.
        """
        if not (self._eos_text and (is_cut or self._settings.append_eos)):
            return text
        stripped = text.rstrip()
        if not stripped.endswith(self._eos_text):
            return text
        if is_cut:
            return stripped.removesuffix(self._eos_text)
        return stripped

    def _sides(
        self, record: PromptRecord, sides: list[Tokenised]
    ) -> list[TokenizedSequence] | BadRecord:
        opening = self._tokenizer.head
        # If one side needs a start token, all get it: their scores are compared.
        if not opening and any(side.first == 0 for side in sides):
            if self._tokenizer.start is None:
                return BadRecord(f"the prompt has no token of its own, and {_NO_START}")
            opening = [self._tokenizer.start]
        prompt = None
        parts = []
        for index, (text, encoded) in enumerate(zip(record.sides, sides, strict=True)):
            if "missing-space" not in record.flags:
                self._flag_missing_space(record, text, encoded)
            append_eos = self._settings.append_eos and index not in record.cut
            wanted = [] if encoded.front else opening
            part = self._completion(record, record.prompt + text, encoded, wanted, append_eos)
            if encoded.front:
                if prompt is None:
                    prompt = self._prompt(record, encoded.front, opening)
                part.text = text
                part = Continuation(prompt, part)
            parts.append(part)
        return parts

    def _prompt(
        self, record: PromptRecord, encoded: Tokenised, wanted: list[int]
    ) -> TokenizedSequence:
        opening = self._unless_present(wanted, encoded, record.flags)
        return self._assemble(
            record.prompt, encoded, opening, [], len(opening) + len(encoded.ids), False
        )

    def _flag_missing_space(
        self, record: PromptRecord, completion: str, encoded: Tokenised
    ) -> None:
        words = words_run_together(record.prompt, completion)
        if words is None:
            return
        if encoded.borrowed:
            # The vocabulary is the dictionary: one word, split in two, takes fewer tokens whole.
            last, first = words
            whole, apart = self._tokenizer.encode([f" {last}{first}", f" {last} {first}"])
            if len(whole.ids) < len(apart.ids):
                return
        record.flags["missing-space"] = f"prompt and completion join as {''.join(words)!r}"

    def _ends(
        self, record: TextRecord, encoded: Tokenised, first_ids: list[int]
    ) -> tuple[list[int], list[int]]:
        """Return the tokens that open and close a document whose own begin with `first_ids`."""
        opening = self._settings.opening
        if self._protocol.bos == "prefix" and first_ids == opening[:1]:
            return opening[:1], []  # lm-eval then tells the tokenizer to add nothing
        if self._verbatim:
            return opening, self._tokenizer.tail
        return self._unless_present(opening, encoded, record.flags), []

    def _piece(self, piece: Piece, record: TextRecord, encoded: Tokenised) -> TokenizedSequence:
        """Make a piece's sequence. Only the first gets the opening tokens, and the last the EOS."""
        self._flag_special_token(record, encoded.ids, piece.is_first, piece.is_last)
        if piece.is_first:
            opening, _ = self._ends(record, encoded, encoded.ids[:1].tolist())
            uncut = self._assemble(record.text, encoded, opening, [], self.first_target, False)
            is_all_scored = self.first_target <= len(opening)
        elif piece.is_last:
            _, closing = self._ends(record, Tokenised(encoded.ids[:0]), list(piece.first_ids))
            uncut = self._assemble(record.text, encoded, [], closing, 0, self._settings.append_eos)
            is_all_scored = not self._spells_stop(uncut, encoded)
        else:
            uncut = self._assemble(record.text, encoded, [], [], 0, False)
            is_all_scored = True
        if not piece.is_last:  # An EOS at its end is only a separator.
            uncut.stops = ()
        if is_all_scored:
            uncut.size = piece.size_of(record.text, self._protocol.words)
        return uncut

    def _document(self, record: TextRecord, encoded: Tokenised) -> TokenizedSequence:
        opening, closing = self._ends(record, encoded, encoded.ids[:1].tolist())
        first = self.first_target
        append_eos = self._settings.append_eos and len(encoded.ids) > 0 and not record.cut
        uncut = self._assemble(record.text, encoded, opening, closing, first, append_eos)
        if first <= len(opening) and not self._spells_stop(uncut, encoded):
            uncut.size = size_of(record.text if len(encoded.ids) else "", self._protocol.words)
        return uncut

    def _completion(
        self,
        record: PromptRecord,
        text: str,
        encoded: Tokenised,
        wanted: list[int],
        append_eos: bool,
    ) -> TokenizedSequence:
        opening = self._unless_present(wanted, encoded, record.flags)
        first = max(len(opening) + encoded.first, len(wanted))
        uncut = self._assemble(text, encoded, opening, [], first, append_eos)
        uncut.head = len(self._tokenizer.head)
        if encoded.borrowed:
            token = self._tokenizer.decode(encoded.ids[encoded.first : encoded.first + 1])
            record.flags["boundary-merge"] = f"the token {token!r} spans prompt and completion"
        if first == len(opening) + encoded.first and not self._spells_stop(uncut, encoded):
            scored = encoded.borrowed + text[len(record.prompt) :]
            uncut.size = size_of(scored if encoded.first < len(encoded.ids) else "")
        return uncut

    def _assemble(
        self,
        text: str,
        encoded: Tokenised,
        opening: list[int],
        closing: list[int],
        first: int,
        append_eos: bool,
    ) -> TokenizedSequence:
        """Put the added tokens around a text's. Everything from position `first` on is a target."""
        eos = self._tokenizer.eos
        end = len(opening) + len(encoded.ids)
        ends_with_eos = end > first and len(encoded.ids) > 0 and encoded.ids[-1] == eos
        if append_eos and eos is not None and not (ends_with_eos or eos in closing):
            closing = [*closing, eos]
        tokens = np.empty(end + len(closing), np.int64)
        tokens[: len(opening)] = opening
        tokens[len(opening) : end] = encoded.ids
        if closing:
            tokens[end:] = closing
        targets = np.zeros(len(tokens), np.bool_)
        targets[first:] = True
        uncut = TokenizedSequence(tokens, targets, text, added=len(opening))
        if len(tokens) > first and tokens[-1] == eos:
            uncut.stops = (len(tokens) - 1,)
        if encoded.offsets is not None:
            uncut.offsets = padded_offsets(encoded.offsets, len(opening), len(tokens), text)
        return uncut

    def _spells_stop(self, uncut: TokenizedSequence, encoded: Tokenised) -> bool:
        """Tell whether the text ends with EOS written out, which is not counted as scored text."""
        return not self._verbatim and uncut.stops == (uncut.added + len(encoded.ids) - 1,)

    def _unless_present(
        self, opening: list[int], encoded: Tokenised, flags: dict[str, str]
    ) -> list[int]:
        """Return `opening`, or nothing if the text starts with it, so that no BOS is doubled."""
        if not opening or encoded.ids[: len(opening)].tolist() != opening:
            return opening
        if self._tokenizer.head:
            flags["double-bos"] = "the text has the BOS that the tokenizer adds; only one was kept"
        return []

    def _flag_special_tokens(
        self, records: Sequence[TextRecord | PromptRecord], texts: list[Tokenised]
    ) -> None:
        tokenizer = self._tokenizer
        if not texts:
            return
        # Few batches hold any special token, so one look at all ids usually settles it.
        fronts = {text.front for text in texts if text.front}
        batch_ids = [piece.ids for piece in [*texts, *fronts]]
        if not tokenizer.is_special(np.concatenate(batch_ids)).any():
            return
        for record, text in zip(records, texts, strict=True):
            self._flag_special_token(record, text.all_ids())

    def _flag_special_token(
        self, record: TextRecord | PromptRecord, ids: Ints, opens: bool = True, closes: bool = True
    ) -> None:
        """`opens` and `closes` say whether `ids` [n] are at the start and the end of their text."""
        tokenizer = self._tokenizer
        special = tokenizer.is_special(ids)
        # A text may spell out its own start token and EOS.
        if opens:
            special[:1] &= ids[:1] != tokenizer.start
        if closes:
            special[-1:] &= ids[-1:] != tokenizer.eos
        if self._protocol.join:  # the user's own separator
            special &= ~np.isin(ids, tokenizer.ids(self._protocol.join))
        if special.any():
            token = tokenizer.decode(ids[special][:1])
            record.flags["special-token"] = f"the text holds the special token {token!r}"


def _with_space(prompt: str, completion: str) -> str:
    if lacks_space(prompt, completion):
        return " " + completion
    return completion


def _shares_prompt(record: PromptRecord) -> bool:
    return len(record.prompt) * (len(record.sides) - 1) >= _SHARED_FROM
