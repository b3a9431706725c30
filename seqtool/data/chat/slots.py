"""Where each message's text stands in a render.

Searching the render for a text fails when a reply quotes other text. So the texts are wrapped in
marks and rendered again, and the marks count only if removing them gives back the real render.
Plain chats skip that second render: the template's own text around their messages, the frame, is
learnt once for each pattern of roles, and counts only if filling it in gives the real render.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from seqtool.data.chat.messages import Message
from seqtool.data.chat.template import Template, Tools
from seqtool.errors import BadRecord

Kind = Literal["content", "thought", "call", "argument"]

# ASCII without letters or quotes, so that a template's `tojson` or `upper` leaves them alone.
_OPEN, _CLOSE = "@86421_{}_@", "@97531@"
_MARKED = re.compile(r"@86421_(\d+)_@(.*?)@97531@", re.DOTALL)
_THINK_TAGS = re.compile(r"(</?think>)")
_MOST_TRIALS = 256

_Pattern = tuple[tuple[str, str, str], ...]  # each message's role, and the whitespace at its ends


class TextPiece(NamedTuple):
    """A text piece is a part of a message's text, without the whitespace around it."""

    message: int
    kind: Kind
    text: str


class SlotMap(NamedTuple):
    """A slot map lists a chat's texts, the fields, and where each stands in the render."""

    fields: list[TextPiece]
    slots: list[tuple[int, int, int]]  # a field's number, start and end, in the render's order
    unmarked: Collection[int] = ()  # fields that the template examines, whose place is unknown


class SlotFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._frame = lru_cache(maxsize=4096)(self._learn_frame)

    def find(self, messages: list[Message], tools: Tools, text: str) -> SlotMap:
        """Find the slots in `text`, the render of `messages` and `tools`, cheapest way first."""
        return (
            self._from_frame(messages, text)
            or self._from_marks(messages, tools, text, ())
            or self._from_fewer_marks(messages, tools, text)
        )

    def _from_frame(self, messages: list[Message], text: str) -> SlotMap | None:
        fields, pattern = [], []
        for index, message in enumerate(messages):
            content = message["content"]
            if len(message) > 2 or not isinstance(content, str):
                return None
            before, core, after = _trim(content)
            fields.append(TextPiece(index, "content", core))
            pattern.append((message["role"], before, after))
        frame = self._frame(tuple(pattern))
        if frame is None:
            return None
        opening, after_slots = frame
        pieces = [opening]
        slots = []
        position = len(opening)
        for number, following in after_slots:
            core = fields[number].text
            slots.append((number, position, position + len(core)))
            pieces += (core, following)
            position += len(core) + len(following)
        if "".join(pieces) == text:
            return SlotMap(fields, slots)
        return None

    def _learn_frame(self, pattern: _Pattern) -> tuple[str, list[tuple[int, str]]] | None:
        """Return the text before the first slot, then each slot's message and the text after it."""
        chat = [
            {"role": role, "content": before + _OPEN.format(index) + _CLOSE + after}
            for index, (role, before, after) in enumerate(pattern)
        ]
        try:
            pieces = _MARKED.split(self._template.render(chat))
        except BadRecord:
            return None
        # After the opening text, the split gives three pieces a slot: number, text, what follows.
        numbers = [int(number) for number in pieces[1::3]]
        return pieces[0], list(zip(numbers, pieces[3::3], strict=True))

    def _from_marks(
        self, messages: list[Message], tools: Tools, text: str, unmarked: Collection[int]
    ) -> SlotMap | None:
        """Render again with all texts but the `unmarked` in marks. Returns None if that differs."""
        marker = _Marker(unmarked)
        try:
            pieces = _MARKED.split(self._template.render(marker.mark(messages), tools))
        except BadRecord:
            return None
        numbers = [int(number) for number in pieces[1::3]]
        del pieces[1::3]  # The template's text and the slots' texts now take turns.
        if "".join(pieces) != text:
            return None
        slots, seen = [], set()
        position = len(pieces[0])
        for number, core, following in zip(numbers, pieces[1::2], pieces[2::2], strict=True):
            # A call's name can come again, such as in the header of its result.
            if number not in seen or marker.fields[number].kind != "call":
                slots.append((number, position, position + len(core)))
            seen.add(number)
            position += len(core) + len(following)
        return SlotMap(marker.fields, slots, unmarked)

    def _from_fewer_marks(self, messages: list[Message], tools: Tools, text: str) -> SlotMap:
        """Try without the marks that change the render, as when a template compares a text."""
        marker = _Marker(())
        marker.mark(messages)
        numbers = set(range(len(marker.fields)))
        if len(numbers) <= _MOST_TRIALS:
            unmarked = set()
            for number in numbers:
                # Each trial marks this one field alone.
                if self._from_marks(messages, tools, text, numbers - {number}) is None:
                    unmarked.add(number)
            slot_map = self._from_marks(messages, tools, text, unmarked)
            if slot_map is not None:
                return slot_map
        raise BadRecord("the chat template rewrites the messages so that their place is unknown")


class _Marker:
    """A marker copies messages with their texts in marks, and lists those texts."""

    def __init__(self, unmarked: Collection[int]) -> None:
        self.fields: list[TextPiece] = []
        self._unmarked = unmarked
        self._index = 0

    def mark(self, messages: list[Message]) -> list[Message]:
        marked = []
        for index, message in enumerate(messages):
            self._index = index
            copy = dict(message)
            if "reasoning_content" in message:
                copy["reasoning_content"] = self._wrap(message["reasoning_content"], "thought")
            if isinstance(message["content"], str):
                copy["content"] = self._content(message["content"], message)
            elif isinstance(message["content"], list):
                copy["content"] = [self._part(part, message) for part in message["content"]]
            else:  # It is None, or a tool's result that was parsed from JSON.
                copy["content"] = self._arguments(message["content"])
            if "tool_calls" in message:
                copy["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
            marked.append(copy)
        return marked

    def _part(self, part: dict[str, Any], message: Message) -> dict[str, Any]:
        if "text" not in part:
            return part
        return {**part, "text": self._content(part["text"], message)}

    def _content(self, text: str, message: Message) -> str:
        if "tool_calls" in message and not text.strip():
            return text
        if message["role"] != "assistant" or "</think>" not in text:
            return self._wrap(text, "content")
        # Templates cut a reply at these tags, so no pair of marks may span one.
        thoughts, tag, answer = text.rpartition("</think>")
        pieces = _THINK_TAGS.split(thoughts)
        for index in range(0, len(pieces), 2):  # The odd pieces are the tags.
            if pieces[index].strip():
                pieces[index] = self._wrap(pieces[index], "thought")
        return "".join(pieces) + tag + self._content(answer, message)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name = self._wrap(call["function"]["name"], "call")
        arguments = self._arguments(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "name": name, "arguments": arguments}}

    def _arguments(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._arguments(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._arguments(item) for item in value]
        if isinstance(value, str) and value.strip():
            return self._wrap(value, "argument")
        return value

    def _wrap(self, text: str, kind: Kind) -> str:
        """Put marks around a text. Its whitespace stays outside, where a template can trim it."""
        before, core, after = _trim(text)
        number = len(self.fields)
        self.fields.append(TextPiece(self._index, kind, core))
        if number in self._unmarked:
            return text
        return before + _OPEN.format(number) + core + _CLOSE + after


def _trim(text: str) -> tuple[str, str, str]:
    """Split a text into its leading whitespace, its core and its trailing whitespace."""
    core = text.strip()
    if len(core) == len(text):
        return "", core, ""
    start = len(text) - len(text.lstrip())
    return text[:start], core, text[start + len(core) :]
