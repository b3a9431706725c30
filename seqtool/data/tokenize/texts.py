"""Tokenise documents, and prompts with their completions: special tokens, targets and flags."""

from __future__ import annotations

import numpy as np

from seqtool.config import ProtocolConfig
from seqtool.data.records import PromptRecord, TextRecord
from seqtool.data.tokenize.parts import padded_offsets, size_of
from seqtool.data.tokenize.settings import TokenSettings
from seqtool.data.tokenizer import TextTokenizer, Tokenised
from seqtool.errors import BadRecord
from seqtool.types import TokenizedSequence

_NO_START = "the tokenizer has neither BOS nor EOS to start from, so the first token has no score."


class TextEncoder:
    """Each method tokenises its records in one call. A result is a record's parts, or its fault."""

    def __init__(
        self,
        tokenizer: TextTokenizer,
        protocol: ProtocolConfig,
        settings: TokenSettings,
        offsets: bool,
    ) -> None:
        self._tokenizer, self._protocol, self._settings = tokenizer, protocol, settings
        self._offsets = offsets
        # Another tool's protocol takes the tokenizer's output as it comes, faults and all.
        self._verbatim = protocol.bos in ("tokenizer", "prefix")

    def documents(self, records: list[TextRecord]) -> list[list[TokenizedSequence] | BadRecord]:
        if not self._settings.opening and self._protocol.bos in ("auto", "always", "prefix"):
            return [BadRecord(f"{_NO_START} Accept that with protocol.bos=never.")] * len(records)
        leaves_gaps = self._protocol.layout in ("strided", "chunks")
        texts = self._tokenizer.encode([r.text for r in records], self._offsets or leaves_gaps)
        self._flag_special_tokens(records, texts)
        return [[self._document(*both)] for both in zip(records, texts, strict=True)]

    def completions(self, records: list[PromptRecord]) -> list[list[TokenizedSequence] | BadRecord]:
        owners = [record for record in records for _ in record.sides]
        texts = [record.prompt + side for record in records for side in record.sides]
        joins = [len(record.prompt) for record in owners]
        tokenised = self._tokenizer.encode_joined(texts, joins, self._offsets)
        self._flag_special_tokens(owners, tokenised)
        sides = zip(texts, tokenised, strict=True)
        results: list[list[TokenizedSequence] | BadRecord] = []
        for record in records:
            own = [next(sides) for _ in record.sides]
            opening = self._tokenizer.head
            # If one side needs a start token, all get it: their scores are compared.
            if not opening and any(side.first == 0 for _, side in own):
                if self._tokenizer.start is None:
                    results.append(
                        BadRecord(f"the prompt has no token of its own, and {_NO_START}")
                    )
                    continue
                opening = [self._tokenizer.start]
            results.append([self._completion(record, *side, opening) for side in own])
        return results

    def _document(self, record: TextRecord, own: Tokenised) -> TokenizedSequence:
        opening, closing = self._settings.opening, []
        if self._protocol.bos == "prefix" and own.ids[:1].tolist() == opening[:1]:
            opening = opening[:1]  # lm-eval then tells the tokenizer to add nothing
        elif self._verbatim:
            closing = self._tokenizer.tail
        else:
            opening = self._unless_present(opening, own, record.flags)
        first = 1 if self._verbatim else max(len(self._settings.opening), 1)
        append_eos = self._settings.append_eos and len(own.ids) > 0
        uncut = self._assemble(record.text, own, opening, closing, first, append_eos)
        if first <= len(opening) and not self._spells_stop(uncut, own):
            uncut.size = size_of(record.text if len(own.ids) else "", self._protocol.words)
        return uncut

    def _completion(
        self, record: PromptRecord, text: str, own: Tokenised, wanted: list[int]
    ) -> TokenizedSequence:
        opening = self._unless_present(wanted, own, record.flags)
        first = max(len(opening) + own.first, len(wanted))
        uncut = self._assemble(text, own, opening, [], first, self._settings.append_eos)
        uncut.head = len(self._tokenizer.head)
        if own.borrowed:
            token = self._tokenizer.decode(own.ids[own.first : own.first + 1])
            record.flags["boundary-merge"] = f"the token {token!r} spans prompt and completion"
        if first == len(opening) + own.first and not self._spells_stop(uncut, own):
            scored = own.borrowed + text[len(record.prompt) :]
            uncut.size = size_of(scored if own.first < len(own.ids) else "")
        return uncut

    def _assemble(
        self,
        text: str,
        own: Tokenised,
        opening: list[int],
        closing: list[int],
        first: int,
        append_eos: bool,
    ) -> TokenizedSequence:
        """Everything from position `first` on is a target."""
        eos, end = self._tokenizer.eos, len(opening) + len(own.ids)
        ends_with_eos = end > first and len(own.ids) > 0 and own.ids[-1] == eos
        if append_eos and eos is not None and not (ends_with_eos or eos in closing):
            closing = [*closing, eos]
        tokens = np.empty(end + len(closing), np.int64)
        tokens[: len(opening)], tokens[len(opening) : end] = opening, own.ids
        if closing:
            tokens[end:] = closing
        targets = np.zeros(len(tokens), np.bool_)
        targets[first:] = True
        uncut = TokenizedSequence(tokens, targets, text, added=len(opening))
        if len(tokens) > first and tokens[-1] == eos:
            uncut.stops = (len(tokens) - 1,)
        if own.offsets is not None:
            uncut.offsets = padded_offsets(own.offsets, len(opening), len(tokens), text)
        return uncut

    def _spells_stop(self, uncut: TokenizedSequence, own: Tokenised) -> bool:
        """The text ends with EOS written out, whose spelling does not count as scored text."""
        return not self._verbatim and uncut.stops == (uncut.added + len(own.ids) - 1,)

    def _unless_present(
        self, opening: list[int], own: Tokenised, flags: dict[str, str]
    ) -> list[int]:
        """A text that starts with BOS gets no second one."""
        if not opening or own.ids[: len(opening)].tolist() != opening:
            return opening
        if self._tokenizer.head:
            flags["double-bos"] = "the text has the BOS that the tokenizer adds; only one was kept"
        return []

    def _flag_special_tokens(
        self, records: list[TextRecord] | list[PromptRecord], texts: list[Tokenised]
    ) -> None:
        tokenizer = self._tokenizer
        if not texts or not tokenizer.is_special(np.concatenate([t.ids for t in texts])).any():
            return
        for record, text in zip(records, texts, strict=True):
            special = tokenizer.is_special(text.ids)
            special[:1] &= text.ids[:1] != tokenizer.start
            special[-1:] &= text.ids[-1:] != tokenizer.eos
            if special.any():
                token = tokenizer.decode(text.ids[special][:1])
                record.flags["special-token"] = f"the text holds the special token {token!r}"
