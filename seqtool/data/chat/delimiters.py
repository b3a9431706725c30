"""Learn a template's headers and end tokens, its own text around a reply, from trial chats."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from seqtool.data.chat.template import (
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALLED,
    REPLY,
    RESULT,
    THOUGHT,
    USER,
    Template,
)
from seqtool.data.tokenizer import common_length
from seqtool.errors import BadRecord

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
# The words and signs that tell an opening tag from its closing one, as in <|call_begin|> and
# <|call_end|>.
_SIDE = re.compile(r"begin|start|prefix|suffix|end|[^a-z]")
_MOST_WORDS_OF_A_HEADER = 2


def marker_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Compile a pattern for markers: control tokens, and text that is spelt like one."""
    added = [token for token in tokenizer.get_added_vocab() if token.strip()]
    added.sort(key=len, reverse=True)  # The first alternative that matches wins.
    alternatives = [re.escape(token) for token in added]
    return re.compile("|".join([*alternatives, _TAG]))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of `texts`, and never matches if there are none."""
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


class Delimiters:
    """Delimiters start and end a reply. A turn starts where the generation prompt ends."""

    def __init__(self, template: Template, markers: re.Pattern[str], eos: str | None) -> None:
        self._template = template
        self._markers = markers
        self._eos = eos
        chat = template.attempt([USER, REPLY, USER, REPLY]) or template.plain_text
        gaps = re.split(f"{ASKED}|{ANSWERED}", chat)
        if len(gaps) not in (3, 5):
            raise BadRecord(
                "the chat template does not write a user's and an assistant's message once each, "
                "so the assistant's turns cannot be found. Check model.chat_template"
            )
        # A user's text is followed by one thing at the end of a chat, by another in a generation
        # prompt, and by a third before a reply.
        self._closed = template.attempt([USER]).rpartition(ASKED)[2]
        self.prompt = template.attempt([USER], prompt=True).rpartition(ASKED)[2]
        self._gap = gaps[1]
        self._opening = gaps[0]  # before the first question
        self._mid = gaps[2]  # after an earlier reply
        self._last = gaps[-1]  # after the last reply
        self.epilogue = self._find_epilogue()
        self._closed = self._closed.removesuffix(self.epilogue)

        # Each step adds only what the headers so far do not cover.
        self.headers = self._reply_headers()
        self.headers += self._reasoning_headers()
        self.headers += self._call_headers()
        stops = self._reply_stops()
        self.last_stops = tuple(stop for stop in stops if stop in self._last)
        stops += self._call_stops(stops)
        self.stop = any_of(stops)

    @cached_property
    def result_prompt(self) -> str | None:
        """Find the text that follows a tool's result in a generation prompt."""
        text = self._template.attempt(self._template.result_trial, prompt=True)
        if RESULT not in text:
            return None
        return text.partition(RESULT)[2]

    @cached_property
    def result_endings(self) -> list[str]:
        """List what comes between a result and a reply that has no header, the likeliest first."""
        endings = self._prompted_result_endings()
        # Apertus goes on right after a result, though its prompt would add a header there.
        text = self._template.attempt([*self._template.result_trial, REPLY])
        written = text.partition(RESULT)[2].partition(ANSWERED)[0]
        if written:
            endings.append(written)
        return endings

    def _prompted_result_endings(self) -> list[str]:
        prompt = self.result_prompt
        if prompt is None:
            return []
        markers = list(self._markers.finditer(prompt))
        if not markers:
            return [prompt]
        endings = [prompt[markers[-1].start() :]]
        if self._template.attempt(self._template.result_trial).endswith(RESULT + prompt):
            # All of it closes the results, and DeepSeek V3 leaves the last tag out before a call.
            for marker in reversed(markers[:-1]):
                endings.append(marker[0])
        return endings

    @cached_property
    def call_ending(self) -> str:
        """Find the last tag or character of a tool call, for a template with no token after it."""
        tail = self._around_call[1].rstrip()
        markers: list[str] = self._markers.findall(tail)
        if markers and tail.endswith(markers[-1]):
            return markers[-1]
        return tail[-1:]

    @cached_property
    def reply_closer(self) -> str:
        """Find the tag that follows a reply once the chat goes on, or "" if plain text does.

        Apertus writes its end token only then. GLM has none, and stops at the user's tag.
        """
        return self._leading_marker(self._mid)

    @cached_property
    def call_closer(self) -> str:
        """Find the tag that follows a call once the chat goes on, as `reply_closer` does.

        The next turn's tag counts only if the template has no token that ends a turn.
        """
        if not self._template.calls:
            return ""
        text = self._template.attempt(self._template.result_trial).rpartition(ARGUMENT)[2]
        closer = self._leading_marker(text.removeprefix(self._around_call[1].rstrip()))
        has_end_token = self.last_stops or self.stop.search(self._mid)
        if has_end_token and not self.stop.search(closer):
            return ""
        return closer

    def _leading_marker(self, text: str) -> str:
        """Return the marker that `text` starts with, and any whitespace before it."""
        marker = self._markers.search(text)
        if marker is None or text[: marker.start()].strip():
            return ""
        return text[: marker.end()]

    @cached_property
    def _around_call(self) -> tuple[str, str]:
        """Find the template's text before and after the argument of a call that ends a chat."""
        if not self._template.calls:
            return "", ""
        text = self._template.attempt(self._template.calls.trial[:2]).rpartition(ASKED)[2]
        before, _, after = text.rpartition(ARGUMENT)
        return before[common_length(before, self.prompt) :], after.removesuffix(self.epilogue)

    def _find_epilogue(self) -> str:
        """Find the header that some templates put at the end of every chat, asked for or not.

        Command R+ puts a whole system turn there, which tells the model how to call tools.
        """
        last, closed = self._last, self._closed
        parting = common_length(last, self._mid)
        rest = last[parting:]
        # Such a header also follows a user's message, where it leads on to the reply.
        leads_on = common_length(closed, self._gap) > len(closed) - len(rest)
        is_a_turn = len(self._markers.sub(" ", rest).split()) > _MOST_WORDS_OF_A_HEADER
        if not (rest.strip() and closed.endswith(rest) and (leads_on or is_a_turn)):
            return ""
        # The header's first tags may be common to all roles. If so, they also open the chat.
        words = (piece for piece in self._markers.split(self._opening) if piece.strip())
        openers = self._opening.partition(next(words, ASKED))[0]
        start = parting
        for marker in self._markers.finditer(last):
            if marker.end() > parting or (marker[0] in openers and marker[0] != self._eos):
                start = min(marker.start(), parting)
                break
        if closed.endswith(last[start:]):
            return last[start:]
        return rest

    def _reply_headers(self) -> list[str]:
        """List the texts that can come just before a reply."""
        closed, prompt, gap = self._closed, self.prompt, self._gap
        asking = prompt[common_length(closed, prompt) :]
        opening = gap[common_length(closed, gap) :]
        if asking.strip() and gap.startswith(prompt):
            # A call can follow the bare header, where the prompt adds a tag that opens text.
            if self.epilogue:
                return [asking, self.epilogue]
            return [asking]
        if asking.strip():
            # A prompt may go further than a turn does, such as by opening a <think> block.
            if opening.strip():
                return [asking, self._without_opener(opening, asking)]
            return [asking, gap]
        # A template that knows of prompts, and adds none, has the header in the user's turn.
        in_question = "add_generation_prompt" in self._template.words or not opening.strip()
        if in_question and closed.strip() and gap.startswith(closed):
            return [closed]
        if opening.strip():
            return [opening]
        return [gap]

    def _without_opener(self, opening: str, asking: str) -> str:
        """Return a turn's `opening`, less the tags at its end that the model must write itself.

        Command R7B's prompt ends with an empty plan. Its turns have no plan, but a tag that opens
        the reply's text, and no prompt ever has that tag. The </think> that answers a prompt's
        <think> is different: it ends the prompt that switches thinking off.
        """
        end = self._shared_length(opening, asking)
        prompted = self._tag_names(asking)
        for marker in self._markers.finditer(opening, end):
            if _tag_name(marker[0]) in prompted:
                end = marker.end()
        if not end:
            return opening
        opener = opening[end:].lstrip()
        return opening.removesuffix(opener)

    def _tag_names(self, text: str) -> set[str]:
        """Return the names of the markers in `text`, but for those that are only signs."""
        names = {_tag_name(marker) for marker in self._markers.findall(text)}
        return names - {""}

    def _reasoning_headers(self) -> list[str]:
        """List the header of a turn with reasoning, unless a known header comes before that."""
        if not self._template.takes_reasoning:
            return []
        text = self._template.attempt([USER, {**REPLY, "reasoning_content": THOUGHT}])
        gap = text.partition(THOUGHT)[0].rpartition(ASKED)[2]
        if any(header in gap for header in self.headers):
            return []
        return [gap[common_length(self._closed, gap) :]]

    def _call_headers(self) -> list[str]:
        """List the header of a turn with a call, where it is spaced otherwise or is shorter."""
        if not self._template.calls:
            return []
        text = self._template.attempt(self._template.calls.trial[:2])
        gap = text.rpartition(ASKED)[2].partition(CALLED)[0]
        if any(header in gap for header in self.headers):
            return []
        start = self._shared_length(gap, self._closed)
        end = self._shared_length(gap, self._gap)
        header = gap[start:end].strip()
        if header:
            return [header]
        return []

    def _shared_length(self, text: str, other: str) -> int:
        """Measure how far `text` has the tags and words that `other` has, however spaced."""
        pieces = re.compile(rf"{self._markers.pattern}|\w+|\S")
        length = 0
        for piece, other_piece in zip(pieces.finditer(text), pieces.finditer(other), strict=False):
            if piece[0] != other_piece[0]:
                break
            length = piece.end()
        return length

    def _reply_stops(self) -> list[str]:
        """List the end-of-turn tokens of replies."""
        last = self._last.removesuffix(self.epilogue)
        if self._eos and self._eos in self._mid and self._eos in last:
            return [self._eos]
        earlier = self._markers.findall(self._mid)
        final = self._markers.findall(last)
        # Of several closing tags, the model must write all, and stops at the last.
        shared = common_length(earlier, final)
        if shared:
            return [final[shared - 1]]
        # Harmony ends the last reply with a token of its own, and Apertus with none.
        stops = final[:1] or last.split()[:1]
        if self._eos and self._eos in earlier[:2]:
            return [*stops, self._eos]
        like_user = stops and earlier[:1] == self._markers.findall(self._closed)[:1]
        if earlier and (like_user or self._closes(earlier[0])):
            return [*stops, earlier[0]]
        return stops

    def _closes(self, marker: str) -> bool:
        """Tell whether the first marker after an earlier reply ends it, or opens the next turn."""
        before, _, after = self._mid.partition(marker)
        if before.strip() or not after.strip():
            return False
        if marker not in self._opening:
            return True
        # It can also end a default system prompt.
        said = self._markers.sub("", self._opening.partition(marker)[0]).strip()
        return bool(said) and self._gap.lstrip().startswith(marker)

    def _call_stops(self, stops: list[str]) -> list[str]:
        """List a token that ends only a turn with a call. The call's own closing tag is not one."""
        before, after = self._around_call
        ending = self.call_ending
        if any(stop in after for stop in stops) or not self._markers.fullmatch(ending):
            return []
        closes = ending.startswith(("</", "[/")) or _tag_name(ending) in self._tag_names(before)
        if closes and ending != self._eos:
            return []
        return [ending]


def _tag_name(marker: str) -> str:
    """Return what an opening tag and its closing one have in common."""
    return _SIDE.sub("", marker.lower())
