"""Find what a render leaves out of a chat, and what else is worth a flag."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from seqtool.data.chat.fitting import add_flag
from seqtool.data.chat.keys import CALL_TEXT, CUT, UNREAD, is_harmless, unread_note
from seqtool.data.chat.messages import Message
from seqtool.data.chat.slots import SlotMap
from seqtool.data.chat.template import Template, Tools
from seqtool.errors import BadRecord

_MESSAGE_KEYS = frozenset(
    {"role", "content", "reasoning_content", "tool_calls", "weight", CALL_TEXT, CUT, UNREAD}
    | {"channel", "recipient", "content_type"}
)
_CALL_KEYS = frozenset({"function"})
_FUNCTION_KEYS = frozenset({"arguments", "content_type"})
_MOST_KEYS = 8  # that a flag names


def flag_unread(
    template: Template,
    originals: list[Message],
    messages: list[Message],
    tools: Tools,
    text: str,
    flags: dict[str, str],
) -> None:
    """Flag the keys of messages and calls that neither seqtool nor the template reads.

    `originals` is the chat as it was read, and `text` is the render of `messages`.
    """
    notes: dict[str, None] = {}  # a set that keeps its order
    tried = set()
    for message in originals:
        if len(message) == 2:  # It has only a role and content.
            continue
        notes.update(dict.fromkeys(message.get(UNREAD, ())))
        for what, key in _other_keys(message):
            if (what, key) not in tried and len(notes) < _MOST_KEYS:
                tried.add((what, key))
                if not _template_reads(template, key, what, messages, tools, text):
                    notes[unread_note(key, what)] = None
    for note in list(notes)[:_MOST_KEYS]:
        add_flag(flags, "unknown-key", note)


def flag_unused_weights(messages: list[Message], flags: dict[str, str]) -> None:
    for message in messages:
        weight = message.get("weight")
        if weight and len(message) > 2:
            note = f"a reply has a weight of {weight:g}, but only training weighs replies"
            add_flag(flags, "unknown-key", note)
            return


def _other_keys(message: Message) -> Iterator[tuple[str, str]]:
    """Yield each unknown key of a message and of its calls, after the name of what holds it."""
    places = [("a message", message, _MESSAGE_KEYS)]
    for call in message.get("tool_calls", ()):
        places += [
            ("a tool call", call, _CALL_KEYS),
            ("a tool call", call["function"], _FUNCTION_KEYS),
        ]
    for what, fields, known in places:
        for key, value in fields.items():
            if key not in known and not is_harmless(key, value):
                yield what, key


def _template_reads(
    template: Template, key: str, what: str, messages: list[Message], tools: Tools, text: str
) -> bool:
    """Tell whether the render changes without that key, or with another value for it."""
    if key not in template.words and key not in text:
        return False

    def changed(fields: dict[str, Any], replacement: dict[str, str]) -> dict[str, Any]:
        if key not in fields:
            return fields
        rest = dict(fields)
        del rest[key]
        return rest | replacement

    def changed_message(message: Message, replacement: dict[str, str]) -> Message:
        if what == "a message":
            return changed(message, replacement)
        if not message.get("tool_calls"):
            return message
        calls = []
        for call in message["tool_calls"]:
            function = changed(call["function"], replacement)
            calls.append({**changed(call, replacement), "function": function})
        return {**message, "tool_calls": calls}

    replacements: list[dict[str, str]] = [{}, {key: "3917"}]
    for replacement in replacements:
        trial = [changed_message(message, replacement) for message in messages]
        try:
            if template.render(trial, tools) != text:
                return True
        except BadRecord:
            return True
    return False


def flag_empty_replies(
    template: Template,
    messages: list[Message],
    scored: Collection[int],
    is_side: bool,
    flags: dict[str, str],
) -> None:
    """Flag empty replies, unless all are and the record is flagged `empty-side` already."""
    replies = [index for index in scored if messages[index]["role"] == "assistant"]
    empty = [index for index in replies if _is_empty(template, messages[index])]
    if empty and not (is_side and len(empty) == len(replies)):
        flags["empty-reply"] = f"the reply in message {min(empty)} is empty or blank"


def _is_empty(template: Template, message: Message) -> bool:
    content = message["content"]
    if not isinstance(content, str) or content.strip() or "tool_calls" in message:
        return False
    # A template can take a reply's text from a key of its own, as OLMo does with its calls.
    reads_other_key = any(key in template.words for _, key in _other_keys(message))
    return not (reads_other_key or message.get("reasoning_content", "").strip())


def account_for_losses(
    template: Template,
    messages: list[Message],
    slot_map: SlotMap,
    scored: Collection[int],
    harmony: bool,
    flags: dict[str, str],
    new_from: int | None = None,
) -> bool:
    """Refuse a scored turn whose text the template leaves out, and flag such a loss elsewhere.

    `new_from` is given for the render of one reply. The messages before it were in an earlier
    reply's render, and the model is meant to run without what the template drops of its history.
    Returns whether anything is left out.
    """
    shown = _shown_fields(slot_map)
    if len(shown) == len(slot_map.fields):
        return False
    last_question = 0
    for index, message in enumerate(messages):
        if message["role"] == "user":
            last_question = index
    for number, (index, kind, text) in enumerate(slot_map.fields):
        if number in shown or not text:
            continue
        message = messages[index]
        if new_from is not None and index not in scored:
            before_call = kind == "content" and "tool_calls" in message
            if index < new_from or kind == "thought" or before_call:
                continue
        if kind == "thought":
            # Reasoning models are meant to run without the thoughts on earlier questions.
            if index >= last_question or harmony or not template.takes_reasoning:
                add_flag(flags, "dropped-content", "the template leaves out reasoning")
            continue
        what = "the text" if kind == "content" else "a tool call"
        # gpt-oss takes what is said before a call for a thought, so the turn is still there.
        if index in scored and (kind != "content" or "tool_calls" not in message):
            raise BadRecord(f"the chat template leaves out {what} of the reply in message {index}")
        is_tool_use = kind != "content" or message["role"] == "tool"
        rule = "dropped-tools" if is_tool_use else "dropped-content"
        add_flag(flags, rule, f"the template leaves out {what} of a {message['role']} message")
    return True


def _shown_fields(slot_map: SlotMap) -> set[int]:
    """Return the numbers of the fields that the template writes, or at least examines."""
    return {number for number, _, _ in slot_map.slots}.union(slot_map.unmarked)


def flag_lost_reasoning(
    template: Template,
    messages: list[Message],
    slot_map: SlotMap,
    scored: Collection[int],
    flags: dict[str, str],
) -> None:
    """Flag the scored replies whose reasoning only a render of their own would hold."""
    shown = _shown_fields(slot_map)
    lost = set()
    for number, (index, kind, text) in enumerate(slot_map.fields):
        if not text or number in shown or index not in scored:
            continue
        message = messages[index]
        is_last = index == len(messages) - 1
        # gpt-oss takes what is said before a call for reasoning, and drops it in the same way.
        if kind == "content" and not is_last and template.writes_text_of_last_call:
            lost.add(index)
        if kind != "thought":
            continue
        inline = text != message.get("reasoning_content", "").strip()
        if not is_last and template.writes_last_thought(inline, "tool_calls" in message):
            lost.add(index)
        else:
            add_flag(flags, "dropped-content", "the template leaves out reasoning")
    if lost:
        if len(lost) == 1:
            whose = "a scored reply"
        else:
            whose = f"{len(lost)} scored replies"
        flags["lost-reasoning"] = f"the template leaves out the reasoning of {whose}"
