"""Tokenise documents, and prompts with their completions: special tokens, targets and flags."""

from __future__ import annotations

import numpy as np

from seqtool.config import ProtocolConfig
from seqtool.data.records import PromptRecord, TextRecord
from seqtool.data.tokenize.parts import padded_offsets, size_of
from seqtool.data.tokenize.settings import TokenSettings
from seqtool.data.tokenize.spaces import lacks_space, words_run_together
from seqtool.data.tokenizer import TextTokenizer, Tokenised
from seqtool.errors import BadRecord
from seqtool.types import Continuation, TokenizedSequence

_NO_START = "the tokenizer has neither BOS nor EOS to start from, so the first token has no score."
# A prompt that would be repeated for fewer characters is quicker to tokenise with each completion.
_SHARED_FROM = 2**13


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
        self._eos_text = "" if tokenizer.eos is None else tokenizer.decode([tokenizer.eos])

    def documents(self, records: list[TextRecord]) -> list[list[TokenizedSequence] | BadRecord]:
        if not self._settings.opening and self._protocol.bos in ("auto", "always", "prefix"):
            return [BadRecord(f"{_NO_START} Accept that with protocol.bos=never.")] * len(records)
        for record in records:
            record.text = self._ended(record.text, bool(record.cut))
        leaves_gaps = self._protocol.layout in ("strided", "chunks")
        texts = self._tokenizer.encode([r.text for r in records], self._offsets or leaves_gaps)
        self._flag_special_tokens(records, texts)
        return [[self._document(*both)] for both in zip(records, texts, strict=True)]

    def completions(self, records: list[PromptRecord]) -> list[list[TokenizedSequence] | BadRecord]:
        for record in records if self._settings.add_space else ():
            record.sides = [" " * lacks_space(record.prompt, side) + side for side in record.sides]
        for record in records:
            for index, side in enumerate(record.sides):
                record.sides[index] = self._ended(side, index in record.cut)
        short = [record for record in records if not _shares_prompt(record)]
        texts = [record.prompt + side for record in short for side in record.sides]
        joins = [len(record.prompt) for record in short for _ in record.sides]
        joint = iter(self._tokenizer.encode_joined(texts, joins, self._offsets))
        tokenised = [
            self._tokenizer.encode_group(record.prompt, record.sides)
            if _shares_prompt(record)
            else [next(joint) for _ in record.sides]
            for record in records
        ]
        owners = [record for record in records for _ in record.sides]
        self._flag_special_tokens(owners, [side for sides in tokenised for side in sides])
        return [self._sides(*both) for both in zip(records, tokenised, strict=True)]

    def _ended(self, text: str, is_cut: bool) -> str:
        """A text that spells out its EOS ends there, or before it if sampling was cut off.

        Templates put a line break after EOS, which would else get a second EOS appended to it.
        """
        if not (self._eos_text and (is_cut or self._settings.append_eos)):
            return text
        stripped = text.rstrip()
        if not stripped.endswith(self._eos_text):
            return text
        return stripped.removesuffix(self._eos_text) if is_cut else stripped

    def _sides(
        self, record: PromptRecord, sides: list[Tokenised]
    ) -> list[TokenizedSequence] | BadRecord:
        opening = self._tokenizer.head
        # If one side needs a start token, all get it: their scores are compared.
        if not opening and any(side.first == 0 for side in sides):
            if self._tokenizer.start is None:
                return BadRecord(f"the prompt has no token of its own, and {_NO_START}")
            opening = [self._tokenizer.start]
        prompt, parts = None, []
        for index, (text, own) in enumerate(zip(record.sides, sides, strict=True)):
            if "missing-space" not in record.flags:
                self._flag_missing_space(record, text, own)
            append_eos = self._settings.append_eos and index not in record.cut
            wanted = [] if own.front else opening
            part = self._completion(record, record.prompt + text, own, wanted, append_eos)
            if own.front:
                prompt = prompt or self._prompt(record, own.front, opening)
                part.text = text
                part = Continuation(prompt, part)
            parts.append(part)
        return parts

    def _prompt(self, record: PromptRecord, own: Tokenised, wanted: list[int]) -> TokenizedSequence:
        opening = self._unless_present(wanted, own, record.flags)
        return self._assemble(record.prompt, own, opening, [], len(opening) + len(own.ids), False)

    def _flag_missing_space(self, record: PromptRecord, completion: str, own: Tokenised) -> None:
        if not (words := words_run_together(record.prompt, completion)):
            return
        if own.borrowed:
            # The vocabulary is the dictionary: one word, split in two, takes fewer tokens whole.
            whole, apart = self._tokenizer.encode([f" {gap.join(words)}" for gap in ("", " ")])
            if len(whole.ids) < len(apart.ids):
                return
        record.flags["missing-space"] = f"prompt and completion join as {''.join(words)!r}"

    def _document(self, record: TextRecord, own: Tokenised) -> TokenizedSequence:
        opening, closing = self._settings.opening, []
        if self._protocol.bos == "prefix" and own.ids[:1].tolist() == opening[:1]:
            opening = opening[:1]  # lm-eval then tells the tokenizer to add nothing
        elif self._verbatim:
            closing = self._tokenizer.tail
        else:
            opening = self._unless_present(opening, own, record.flags)
        first = 1 if self._verbatim else max(len(self._settings.opening), 1)
        append_eos = self._settings.append_eos and len(own.ids) > 0 and not record.cut
        uncut = self._assemble(record.text, own, opening, closing, first, append_eos)
        if first <= len(opening) and not self._spells_stop(uncut, own):
            uncut.size = size_of(record.text if len(own.ids) else "", self._protocol.words)
        return uncut

    def _completion(
        self, record: PromptRecord, text: str, own: Tokenised, wanted: list[int], append_eos: bool
    ) -> TokenizedSequence:
        opening = self._unless_present(wanted, own, record.flags)
        first = max(len(opening) + own.first, len(wanted))
        uncut = self._assemble(text, own, opening, [], first, append_eos)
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
        pieces = [*texts, *{text.front for text in texts if text.front}]
        if not texts or not tokenizer.is_special(np.concatenate([p.ids for p in pieces])).any():
            return
        for record, text in zip(records, texts, strict=True):
            special = tokenizer.is_special(ids := text.all_ids())
            special[:1] &= ids[:1] != tokenizer.start
            special[-1:] &= ids[-1:] != tokenizer.eos
            if self._protocol.join:  # the user's own separator
                special &= ~np.isin(ids, tokenizer.encode([self._protocol.join])[0].ids)
            if special.any():
                token = tokenizer.decode(ids[special][:1])
                record.flags["special-token"] = f"the text holds the special token {token!r}"


def _shares_prompt(record: PromptRecord) -> bool:
    return len(record.prompt) * (len(record.sides) - 1) >= _SHARED_FROM
