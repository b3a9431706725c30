"""The chats that every template is tried on, in each form that transformers might render."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import product
from typing import Any

Message = dict[str, Any]

_PLACE = {"type": "string", "description": "A town."}
_DAYS = {"type": "integer", "description": "How far ahead."}
_SCHEMA = {"type": "object", "properties": {"place": _PLACE, "zdays": _DAYS}, "required": ["place"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "forecast", "description": "The weather.", "parameters": _SCHEMA},
    }
]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _reply(text: str, **more: Any) -> Message:
    return {"role": "assistant", "content": text, **more}


def _tool_use(*places: str, text: str = "", **more: Any) -> list[Message]:
    """A reply with a call for each place, and then their results."""
    calls, results = [], []
    for place in places:
        number = place.ljust(9, "0")  # Mistral's ids have 9 characters
        function = {"name": "forecast", "arguments": {"place": f"{place} town", "zdays": 2}}
        calls.append({"id": number, "type": "function", "function": function})
        content = f"Fog over {place}."
        results.append(
            {"role": "tool", "tool_call_id": number, "name": "forecast", "content": content}
        )
    return [_reply(text, tool_calls=calls, **more), *results]


_ASK, _ANSWER = _user("Is it dry?"), _reply("Take a coat.")
_MORE, _LAST = _user("And boots?"), _reply("Those too.")
THOUGHT = "Fog is damp."
_THOUGHT = {"reasoning_content": THOUGHT}

# No text of a chat occurs twice in it, so the oracle can find each by searching.
CHATS: dict[str, list[Message]] = {
    "plain": [_ASK, _ANSWER, _MORE, _LAST],
    "system": [{"role": "system", "content": "Speak tersely."}, _ASK, _ANSWER, _MORE, _LAST],
    "reasoning": [_ASK, _ANSWER, _MORE, _LAST | _THOUGHT],
    "think tags": [_ASK, _reply(f"<think>\n{THOUGHT}\n</think>\n\nTake a coat.")],
    "call": [_ASK, *_tool_use("Oslo"), _ANSWER, _MORE, _LAST],
    "call last": [_ASK, _tool_use("Oslo")[0] | {"content": None}],
    "call with text": [_ASK, *_tool_use("Oslo", text="Let me look."), _ANSWER],
    "call with reasoning": [_ASK, *_tool_use("Oslo", **_THOUGHT), _ANSWER],
    "two calls and two results": [_ASK, *_tool_use("Oslo", "Lima"), _ANSWER],
    "two rounds of calls": [_ASK, *_tool_use("Oslo"), *_tool_use("Lima"), _ANSWER],
}


def texts_of(message: Message) -> list[str]:
    """What a render must hold of a message."""
    texts = [message.get("reasoning_content", "")]
    texts += (message["content"] or "").removeprefix("<think>").split("</think>")
    texts += [call["function"]["arguments"]["place"] for call in message.get("tool_calls", ())]
    return [text.strip() for text in texts if text.strip()]


def forms_of(chat: list[Message]) -> Iterator[list[Message]]:
    """The same chat in each spelling that some template wants."""
    calls = any("tool_calls" in message for message in chat)
    thinks = any("reasoning_content" in message for message in chat)
    for parts, strings, null, thought in product(
        (False, True),
        (False, True)[: 1 + calls],
        ("empty", "null", "absent")[: 1 + 2 * calls],
        ("reasoning_content", "thinking", "part")[: 1 + 2 * thinks],
    ):
        yield [_spelt(message, parts, strings, null, thought) for message in chat]


def _spelt(message: Message, parts: bool, strings: bool, null: str, thought: str) -> Message:
    spelt = json.loads(json.dumps(message))
    text, reasoning = spelt["content"], spelt.pop("reasoning_content", None)
    spelt["content"] = [{"type": "text", "text": text or ""}] if parts else text or ""
    if not text and null == "null":
        spelt["content"] = None
    elif not text and null == "absent":
        del spelt["content"]
    if reasoning and thought == "part":
        spelt["content"] = [{"type": "thinking", "thinking": reasoning}]
        spelt["content"] += [{"type": "text", "text": text}] if text else []
    elif reasoning:
        spelt[thought] = reasoning
    for call in spelt.get("tool_calls", ()) if strings else ():
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return dict(spelt)
