"""Find the turns of a chat in its token ids alone, by the headers that its template writes.

The search runs on the tokens' text, since a header such as Mistral's [INST] is plain text, whose
ids depend on its neighbours.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.chat.delimiters import Delimiters, marker_pattern
from seqtool.data.chat.rendering import template_source
from seqtool.data.chat.template import (
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALLED,
    REPLY,
    RESULT,
    USER,
    Template,
)
from seqtool.data.tokenizer import TextTokenizer
from seqtool.errors import BadRecord, ConfigError
from seqtool.types import Ints

_INSTRUCTED = "3917-4"
_SYSTEM = {"role": "system", "content": _INSTRUCTED}
# A header ends where a template goes on to what varies: a date, a tool's name or its JSON.
_END_OF_HEADER = re.compile(rf"\n|[\"{{]|{CALLED}|call00001")


class TokenTurn(NamedTuple):
    """A turn's tokens are `start:end`. They follow its header, and reach up to the next one."""

    role: str  # "system", "user", "tool" or "assistant"
    start: int
    end: int


class TokenChat(NamedTuple):
    """A token chat says where the turns of a sequence lie."""

    turns: list[TokenTurn]
    stops: Ints  # the positions of the tokens that can end a reply


class TokenTexts(dict[int, str]):
    """This maps an id to its text in the middle of a sequence. Each id is decoded only once."""

    def __init__(self, tokenizer: TextTokenizer, size: int) -> None:
        self._decode = tokenizer.decode
        self._size = size
        # Some tokenizers decode a leading space only after another token.
        self._lead = tokenizer.encode(["a"])[0].ids
        self._lead_text = self._decode(self._lead)

    def __missing__(self, token: int) -> str:
        text = ""
        if 0 <= token < self._size:
            text = self._decode([*self._lead, token]).removeprefix(self._lead_text)
        self[token] = text
        return text


class ChatFormat:
    """A format knows how one template marks its turns. Raises BadRecord if it does not."""

    def __init__(self, template: Template, tokenizer: Any, texts: TokenTexts) -> None:
        self._texts = texts
        self._markers = marker_pattern(tokenizer)
        delimiters = Delimiters(template, self._markers, tokenizer.eos_token)
        self._own_stop = delimiters.stop
        chat = template.attempt([USER, REPLY, USER, REPLY])
        self.opening = chat.partition(ASKED)[0]
        # This is all that the template writes from the first question to the last.
        self.between_turns = chat.partition(ASKED)[2].rpartition(ASKED)[0]
        after_reply = self.between_turns.partition(ANSWERED)[2]
        self._closes_replies = bool(self._own_stop.search(after_reply))

        self._roles = self._learn_roles(template, delimiters, after_reply, tokenizer.bos_token)
        # Each header is a group of the pattern, so that a match tells its role. The longest wins.
        headers = sorted(self._roles, key=len, reverse=True)
        self._group_roles = [self._roles[header] for header in headers]
        self._header = re.compile("|".join(f"{self._spaced(header)}()" for header in headers))

        stops = [self._own_stop.pattern]
        for stop in (tokenizer.eos_token, delimiters.reply_closer, delimiters.call_closer):
            if stop and stop.strip() and (stop == tokenizer.eos_token or not self._closes_replies):
                stops.append(re.escape(stop.strip()))
        self._stop = re.compile("|".join(stops))
        self._is_in_header = _control_tokens(headers, tokenizer.get_added_vocab())

    def read(self, tokens: Ints) -> TokenChat | None:
        """Return the turns of `tokens` [n], or None if they are no chat in this format."""
        is_in_header = self._is_in_header
        if is_in_header is not None and not is_in_header.take(tokens, mode="clip").any():
            return None
        pieces = list(map(self._texts.__getitem__, tokens.tolist()))
        text = "".join(pieces)
        headers = self._find_headers(text)
        if not headers:
            return None
        ends = np.fromiter(map(len, pieces), np.int64, len(pieces)).cumsum()

        # A token that holds any of a header belongs to the header.
        firsts = ends.searchsorted([match.start() for _, match in headers], "right").tolist()
        lasts = ends.searchsorted([match.end() for _, match in headers]).tolist()
        turns = []
        for (role, _), last, end in zip(headers, lasts, [*firsts[1:], len(tokens)], strict=True):
            turns.append(TokenTurn(role, last + 1, max(end, last + 1)))

        # Other text may mention a header. A chat has both sides, unless it is cut before its reply.
        has_reply = any(turn.role == "assistant" for turn in turns)
        has_prompt = any(turn.role != "assistant" for turn in turns)
        opens_as_chat = text[: headers[0][1].start()].strip() in self.opening
        if not (has_prompt and (has_reply or opens_as_chat)):
            return None
        stops = ends.searchsorted([match.end() for match in self._stop.finditer(text)])
        return TokenChat(turns, stops)

    def _find_headers(self, text: str) -> list[tuple[str, re.Match[str]]]:
        """Return each header with its role, but for those that a reply only quotes."""
        headers = []
        searched_to = None  # While a reply is open, it has no end token before this character.
        for match in self._header.finditer(text):
            assert match.lastindex is not None
            role = self._group_roles[match.lastindex - 1]
            is_quoted = searched_to is not None and not self._stop.search(
                text, searched_to, match.end()
            )
            if is_quoted and role != "assistant":
                searched_to = match.start()
                continue
            headers.append((role, match))
            searched_to = None
            if role == "assistant" and self._closes_replies:
                searched_to = match.end()
        return headers

    def _learn_roles(
        self, template: Template, delimiters: Delimiters, after_reply: str, bos: str | None
    ) -> dict[str, str]:
        """Return each header's role. One that several roles share counts as the user's."""
        roles = {}
        instructed = template.attempt([_SYSTEM, USER, REPLY])
        if _INSTRUCTED in instructed:
            # Harmony writes a turn of its own before the one with the instructions.
            before_system = self._own_stop.split(instructed.partition(_INSTRUCTED)[0])[-1]
            if bos and bos not in self.between_turns:
                before_system = before_system.removeprefix(bos)
            roles[_header_in(before_system)] = "system"

        roles |= self._tool_roles(template, delimiters.headers)
        user_header = _header_in(self._after_stop(after_reply))
        roles[user_header] = "user"
        for header in delimiters.headers:
            roles[header.strip()] = "assistant"
        roles.pop("", None)
        if roles.get(user_header) != "user" or "assistant" not in roles.values():
            raise BadRecord("the chat template gives its turns no headers")
        return roles

    def _tool_roles(self, template: Template, reply_headers: list[str]) -> dict[str, str]:
        """Return the headers around a tool's result, or none unless both its ends are known."""
        answered = template.attempt([*template.result_trial, REPLY])
        before_result, has_result, after_result = answered.partition(RESULT)
        after_call = re.split(f"{ARGUMENT}|{ANSWERED}", before_result)[-1]
        stop = self._own_stop.search(after_call)
        if not has_result or stop is None:
            return {}
        header = _header_in(after_call[stop.end() :])
        closers = self._markers.findall(after_result.partition(ANSWERED)[0])
        if not self._markers.search(header) and stop[0] not in self.between_turns:
            # Gemma 4 stops at the tag that opens a result, and its reply goes on after the result.
            header = stop[0]
            closers = closers[:1]
        elif any(reply_header.strip() in after_result for reply_header in reply_headers):
            return {header: "tool"}
        if not closers:
            return {}
        # The reply has no header here, so the tags that close the result stand for one.
        return dict.fromkeys(closers, "assistant") | {header: "tool"}

    def _after_stop(self, text: str) -> str:
        stop = self._own_stop.search(text)
        if stop is None:
            return text
        return text[stop.end() :]

    def _spaced(self, header: str) -> str:
        """Return a pattern for the header's tags and words, however a tokenizer spaces them."""
        parts = re.findall(rf"{self._markers.pattern}|\w+|\S", header)
        return r"\s*".join(map(re.escape, parts))


def chat_format(tokenizer: Any, texts: TokenTexts) -> ChatFormat | None:
    """Return the format of the tokenizer's chats, or None if no template of its own marks turns."""
    try:
        source = template_source(tokenizer, "Turns are looked for")
        return ChatFormat(Template(source, tokenizer, DataConfig()), tokenizer, texts)
    except (BadRecord, ConfigError):
        return None


def _header_in(text: str) -> str:
    """Return the header that `text` starts with."""
    return _END_OF_HEADER.split(text.strip())[0].strip()


def _control_tokens(headers: Iterable[str], added: dict[str, int]) -> Any:
    """Return a table of the ids without which no header occurs, or None if one is plain text."""
    ids: list[int] = []
    for header in headers:
        in_header = [index for token, index in added.items() if token.strip() and token in header]
        if not in_header:
            return None
        ids += in_header
    # Larger ids are clipped to the spare False at the table's end.
    table = np.zeros(max(ids) + 2, np.bool_)
    table[ids] = True
    return table
