"""The span of each assistant turn: from after its header through its end-of-turn token.

Both are looked for only in the template's own text, between the slots, so nothing that a message
says can pass for one.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from seqtool.data.chat.messages import Message
from seqtool.data.chat.slots import SlotMap
from seqtool.data.chat.template import (
    ANSWERED,
    ARGUMENT,
    ASKED,
    REPLY,
    RESULT,
    THOUGHT,
    USER,
    Template,
)
from seqtool.data.tokenizer import common_length
from seqtool.errors import BadRecord

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class Turn(NamedTuple):
    message: int
    start: int
    stop: int  # where its end-of-turn token starts; `end` if it has none
    end: int


class TurnFinder:
    """Learns a template's headers and end-of-turn tokens from a few trial chats."""

    def __init__(self, template: Template, tokenizer: Any) -> None:
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        markers = re.compile("|".join([*map(re.escape, added), _TAG]))
        chat = template.attempt([USER, REPLY, USER, REPLY]) or template.plain_text
        gaps = re.split(f"{ASKED}|{ANSWERED}", chat)
        if len(gaps) not in (3, 5):
            raise BadRecord(
                "the chat template does not write a user's and an assistant's message once each, "
                "so the assistant's turns cannot be found. Check model.chat_template"
            )
        closed = template.attempt([USER]).rpartition(ASKED)[2]
        prompt = template.attempt([USER], prompt=True).rpartition(ASKED)[2]
        self._headers = _headers(closed, prompt, gaps[1])
        if template.takes_reasoning:
            thinking = template.attempt([USER, {**REPLY, "reasoning_content": THOUGHT}])
            gap = thinking.partition(THOUGHT)[0].rpartition(ASKED)[2]
            if not any(header in gap for header in self._headers):
                self._headers.append(gap[common_length(closed, gap) :])
        # Some templates go straight from a tool's result to the reply.
        after_result = template.attempt(template.result_trial, prompt=True).partition(RESULT)[2]
        found = list(markers.finditer(after_result))
        self._after_result = after_result[found[-1].start() :] if found else ""

        stops = _stops(markers, tokenizer.eos_token, closed, gaps[2], gaps[-1])
        if template.calls:
            after_call = template.attempt(template.calls.trial[:2]).rpartition(ARGUMENT)[2]
            if not any(stop in after_call for stop in stops):
                stops += markers.findall(after_call)[-1:]
        self._stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")

    def find(self, messages: list[Message], text: str, layout: SlotMap) -> list[Turn]:
        """The assistant's turns in order, but for those that the template leaves out."""
        fields, slots, unmarked = layout
        owned: dict[int, list[int]] = {}  # a message -> the indices of its slots
        for at, (number, _, _) in enumerate(slots):
            owned.setdefault(fields[number].message, []).append(at)
        hidden = unmarked and {
            fields[n].message for n in unmarked if fields[n].text and fields[n].kind != "call"
        }

        turns: list[Turn] = []
        cursor = 0  # the end of the last turn
        following = 0  # the first slot after all those of the messages so far
        for index, message in enumerate(messages):
            own = owned.get(index)
            if message["role"] != "assistant":
                following = max(following, own[0] + 1) if own else following
                continue
            if index in hidden or (own and own[-1] - own[0] >= len(own)):
                raise _unsure(index)
            if own and len(own) > 1 and len({slots[at][0] for at in own}) < len(own):
                raise _unsure(index, "the template writes its text twice")
            if not own and any(f.message == index and f.text for f in fields):
                continue
            first, following = (own[0], own[-1] + 1) if own else (following, following)
            floor = max(cursor, slots[first - 1][2] if first else 0)
            ceiling = slots[following][1] if following < len(slots) else len(text)
            previous = messages[index - 1]["role"] if index else None
            if own:
                start = self._start(text, floor, slots[first][1], previous, index)
            elif not hidden:
                start = self._start_of_empty(text, floor, ceiling, index)
            else:
                raise _unsure(index)
            written = slots[own[-1]][2] if own else start
            turns.append(Turn(index, start, *self._end(text, written, ceiling, message, index)))
            cursor = turns[-1].end
        return turns

    def _start(self, text: str, floor: int, slot: int, previous: str | None, index: int) -> int:
        start = -1
        for header in self._headers:
            # Whitespace alone cannot be told from a message's own, unless it is all there is.
            known = header.strip() or text[floor:slot] == header
            if known and (at := text.rfind(header, floor, slot)) >= 0:
                start = max(start, at + len(header))
        if start >= 0:
            return start
        if previous == "assistant" and not text[floor:slot].strip():
            return floor
        header = self._after_result
        if previous == "tool" and header and (at := text.rfind(header, floor, slot)) >= 0:
            return at + len(header)
        raise _unsure(index, "no assistant header comes before it")

    def _start_of_empty(self, text: str, floor: int, ceiling: int, index: int) -> int:
        found = [(text.find(header, floor, ceiling), -len(header)) for header in self._headers]
        if not (found := [pair for pair in found if pair[0] >= 0]):
            raise _unsure(index, "it is empty, and the template gives it no header")
        at, minus_length = min(found)
        return at - minus_length

    def _end(
        self, text: str, written: int, ceiling: int, message: Message, index: int
    ) -> tuple[int, int]:
        if stop := self._stop.search(text, written, ceiling):
            return stop.span()
        if "tool_calls" in message:
            raise _unsure(index, "no end-of-turn token follows its tool call")
        content = message["content"] if isinstance(message["content"], str) else ""
        trailing = content[len(content.rstrip()) :] if content.strip() else ""
        end = written + len(trailing) if text.startswith(trailing, written) else written
        return end, end


def _headers(closed: str, prompt: str, gap: str) -> list[str]:
    """What can come just before a reply.

    The arguments are what follows a user's text: in a finished chat, in a generation prompt, and
    before a reply. A turn starts where the generation prompt ends, as that is where the model
    takes over.
    """
    asking = prompt[common_length(closed, prompt) :]
    opening = gap[common_length(closed, gap) :]
    if asking.strip():
        # A prompt may go further than earlier turns do, such as by opening a <think> block.
        return [asking] if gap.startswith(prompt) else [asking, opening if opening.strip() else gap]
    if opening.strip():
        return [opening]
    return [closed if closed.strip() and gap.startswith(closed) else gap]


def _stops(markers: re.Pattern[str], eos: str | None, user: str, mid: str, last: str) -> list[str]:
    """The end-of-turn tokens, from what follows a user's text, an earlier reply and the last."""
    if eos and eos in mid and eos in last:
        return [eos]
    stops = markers.findall(last)[:1] or last.split()[:1]
    # Harmony ends only the last reply with <|return|>, and others as it ends a user's message.
    if stops and (earlier := markers.findall(mid)[:1]) == markers.findall(user)[:1]:
        stops += earlier
    return stops


def _unsure(index: int, why: str = "the template rewrites or moves its text") -> BadRecord:
    return BadRecord(f"the assistant's turn in message {index} cannot be located: {why}")
