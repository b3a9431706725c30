"""Judge what a sequence teaches from its tokens and targets alone, whoever made them.

A sequence is a chat if it has the headers of the tokenizer's template. Otherwise it is a completion
if some of its text is only context, and else plain text, which may start and end anywhere.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from seqtool.data.chat.token_turns import TokenChat, TokenTexts, chat_format
from seqtool.data.records import TokenRecord
from seqtool.data.tokenizer import TextTokenizer
from seqtool.types import Bools, Ints

_QUOTED_TOKENS = 8
_PADS_IN_A_ROW = 8  # A few may be the separators of empty documents.
_OPEN_REPLY = "the last reply has no end token"
_OPEN_COMPLETION = "the completion has no end token"
_NO_END_TOKEN = (_OPEN_REPLY, _OPEN_COMPLETION)  # Any other detail is of one that is masked.


class TokenRules:
    """These rules are prompt-target, missing-eos, cross-document and double-bos."""

    def __init__(self, tokenizer: Any, text_tokenizer: TextTokenizer) -> None:
        self._tokenizer = text_tokenizer
        self._pad: int | None = tokenizer.pad_token_id
        self._texts = TokenTexts(text_tokenizer, len(tokenizer))
        self._format = chat_format(tokenizer, self._texts)
        # A separator stands between two documents, and never between two turns of one chat.
        self._separators: list[int] = []
        between_turns = self._format.between_turns if self._format else ""
        for token in dict.fromkeys([text_tokenizer.bos, text_tokenizer.eos, self._pad]):
            if token is not None and self._texts[token].strip() not in between_turns:
                self._separators.append(token)

    @property
    def knows_turns(self) -> bool:
        return self._format is not None

    def flag(self, record: TokenRecord) -> None:
        """Add the faults of a token row's sequences to its flags."""
        for index, side in enumerate(record.sides):
            faults = self.faults(side.tokens, side.targets, record.is_document)
            if record.shape == "batch":
                faults |= self.unmarked_padding(side.tokens, side.targets)
            if index in record.cut:  # The row itself says that sampling ended before the reply did.
                faults.pop("missing-eos", None)
            # A sampler stops at an end token or at its limit, so a rollout without one was cut.
            if record.may_be_cut and faults.get("missing-eos", "").startswith(_NO_END_TOKEN):
                del faults["missing-eos"]
            for rule, detail in faults.items():
                if record.is_document and len(record.sides) > 1:
                    detail = f"in sequence {index}, {detail}"
                record.flags.setdefault(rule, detail)

    def faults(self, tokens: Ints, targets: Bools, is_document: bool = True) -> dict[str, str]:
        """Return the rules that `tokens` [n] and `targets` [n] break, each with its detail.

        All the tokens attend to each other. Unless `is_document`, they are known to be one prompt
        and its reply.
        """
        if not targets.any():
            return {}
        chat = self._format.read(tokens) if self._format else None
        details = {"double-bos": self._double_bos(tokens, chat is not None)}
        if chat is not None:
            details["prompt-target"] = self._prompt_targets(tokens, targets, chat)
            details["missing-eos"] = self._open_reply(tokens, targets, chat)
            if is_document:
                details["cross-document"] = self._joined_chats(tokens, chat)
        elif not is_document:
            details["missing-eos"] = self._open_completion(tokens, targets)
        elif not targets[1:].all():
            prompts = self._prompt_positions(tokens, targets)
            if len(prompts):
                details["missing-eos"] = self._open_completion(tokens, targets)
                details["cross-document"] = self._joined_completions(tokens, targets, prompts)
            else:
                details["missing-eos"] = self._masked_eos(tokens, targets)
        return {rule: detail for rule, detail in details.items() if detail is not None}

    def unmarked_padding(self, tokens: Ints, targets: Bools) -> dict[str, str]:
        """Return padding-target if a trainer scores the pads at either end of `tokens` [n]."""
        is_scored_pad = targets[1:] & (tokens[1:] == self._pad)
        count = np.count_nonzero(is_scored_pad)
        if count < _PADS_IN_A_ROW:
            return {}
        if not (is_scored_pad[:_PADS_IN_A_ROW].all() or is_scored_pad[-_PADS_IN_A_ROW:].all()):
            return {}
        detail = f"{count:,} pad tokens are targets, usually because the rows came padded already"
        return {"padding-target": detail}

    def _double_bos(self, tokens: Ints, is_chat: bool) -> str | None:
        bos = self._tokenizer.bos
        if len(tokens) <= 2 or not tokens[0] == tokens[1] == bos:
            return None
        if bos == self._tokenizer.eos and not is_chat:
            return None  # Packed text has two separators around an empty document.
        return (
            "the sequence starts with two BOS tokens, usually because text that has one was "
            "tokenised without add_special_tokens=False"
        )

    # Chats

    def _prompt_targets(self, tokens: Ints, targets: Bools, chat: TokenChat) -> str | None:
        count = 0
        first: tuple[str, list[int]] | None = None
        for turn in chat.turns:
            if turn.role == "assistant":
                continue
            scored = tokens[turn.start : turn.end][targets[turn.start : turn.end]].tolist()
            # A template may score the line break before a reply's header.
            if any(self._texts[token].strip() for token in scored):
                count += len(scored)
                first = first or (turn.role, scored)
        if first is None:
            return None
        role, scored = first
        text = self._tokenizer.decode(scored[:_QUOTED_TOKENS]).strip()
        share = f"{count:,} of {np.count_nonzero(targets):,} targets"
        return f"{share} are in prompts, the first in a {role} turn: {text!r}"

    def _open_reply(self, tokens: Ints, targets: Bools, chat: TokenChat) -> str | None:
        """Say how the last reply that has targets fails to finish with an end token, if it does."""
        for turn in reversed(chat.turns):
            if turn.role == "assistant" and targets[turn.start : turn.end].any():
                break
        else:
            return None
        # Under a template without an end token, the model stops at the next header's first token.
        stops = chat.stops[(chat.stops >= turn.start) & (chat.stops <= turn.end)]
        if targets[stops].any():
            return None
        if len(stops):
            return self._masked(int(tokens[stops[0]]))
        if self._ends_in_control_token(tokens[: turn.end][targets[: turn.end]]):
            return None  # A call may end with a token that no trial chat shows.
        detail = f"{_OPEN_REPLY}, usually because it was cut at max_length"
        if self._pad is not None and self._pad == self._tokenizer.eos:
            detail += ", or masked as padding, since the pad_token is the EOS"
        return detail

    def _joined_chats(self, tokens: Ints, chat: TokenChat) -> str | None:
        """Say what shows that a second chat follows the first, if anything does."""
        replies = [turn for turn in chat.turns if turn.role == "assistant"]
        last_prompt = [turn for turn in chat.turns if turn.role != "assistant"][-1]
        for separator in self._separators:
            if separator in tokens[chat.turns[0].start : last_prompt.start]:
                return f"another chat starts after {self._texts[separator].strip()!r}"
        if not replies or replies[0].start > last_prompt.start:
            return None
        # One chat may well have a second system turn, but hardly the same one again.
        systems = []
        for turn in chat.turns:
            if turn.role == "system":
                systems.append(tokens[turn.start : turn.end].tobytes())
        if len(set(systems)) < len(systems):
            return "another chat starts, with the same system turn"
        assert self._format is not None
        if any(self._texts[token].strip() in self._format.opening for token in self._separators):
            return None  # A second chat would have started with that token.
        # A cut to a length limit takes only one end of a chat.
        starts_midway = len(chat.stops) > 0 and chat.stops[0] < chat.turns[0].start - 1
        if starts_midway and chat.stops[-1] < chat.turns[-1].start:
            return "it starts and ends in the middle of a turn, as a piece of joined chats does"
        return None

    # Completions and plain text

    def _prompt_positions(self, tokens: Ints, targets: Bools) -> Ints:
        """Return where there is text that is only context for later targets."""
        is_special = self._tokenizer.is_special(tokens)
        is_prompt = ~targets & ~is_special
        # Plain text may leave out each document's first token, which nothing predicts.
        is_prompt[0] = False
        is_prompt[1:] &= ~is_special[:-1]
        last_target = np.flatnonzero(targets)[-1]
        return np.flatnonzero(is_prompt[:last_target])

    def _open_completion(self, tokens: Ints, targets: Bools) -> str | None:
        end = int(np.flatnonzero(targets)[-1]) + 1
        start = int(np.flatnonzero(~targets[:end])[-1]) + 1
        completion = tokens[start:end]
        if self._tokenizer.eos in completion or self._ends_in_control_token(completion):
            return None
        if end < len(tokens) and tokens[end] == self._tokenizer.eos:
            return self._masked(int(tokens[end]))
        return f"{_OPEN_COMPLETION}: it was cut at max_length, or none was added"

    def _joined_completions(self, tokens: Ints, targets: Bools, prompts: Ints) -> str | None:
        # A chat in a format of its own has an EOS after each reply, so a BOS is the surer sign.
        head = self._tokenizer.head
        separator = head[0] if head else self._tokenizer.eos
        between = tokens[targets.argmax() : prompts[-1]]
        if separator not in self._separators or separator not in between:
            return None
        return f"another prompt starts after {self._texts[separator].strip()!r}"

    def _masked_eos(self, tokens: Ints, targets: Bools) -> str | None:
        """Plain text need not have an EOS, but one that it has must be learnt."""
        eos = self._tokenizer.eos
        follows_target = (tokens[1:] == eos) & targets[:-1]
        if eos is None or not follows_target.any() or eos in tokens[targets]:
            return None
        if self._ends_in_control_token(tokens[targets]):
            return None  # The text ends with another token, and EOS only pads it.
        return self._masked(eos)

    def _ends_in_control_token(self, tokens: Ints) -> bool:
        """Tell whether the last of `tokens` [n] that is not whitespace is a special token."""
        for position in range(len(tokens) - 1, -1, -1):
            if not self._texts[int(tokens[position])].isspace():
                return bool(self._tokenizer.is_special(tokens[position]))
        return False

    def _masked(self, stop: int) -> str:
        detail = f"the end token {self._texts[stop].strip()!r} is no target"
        if stop == self._pad or (self._pad is None and stop == self._tokenizer.eos):
            return f"{detail}, usually because it is the pad_token too, and was masked as padding"
        return f"{detail}, usually because the mask or the template's generation tag ends before it"
