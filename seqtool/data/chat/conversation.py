"""A row's chat, and its full list of messages: the system prompt first, and Harmony text parsed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqtool.data.chat.fitting import add_flag
from seqtool.data.chat.harmony import CHANNELS, HEADER, parse_harmony
from seqtool.data.chat.keys import CUT
from seqtool.data.chat.messages import Message, read_messages
from seqtool.errors import BadRecord


@dataclass(slots=True)
class Conversation:
    """A conversation is one chat of a row, before any template has seen it.

    `messages` come from `read_messages`. `system`, `tools` and `images` are raw cells.
    """

    messages: list[Message]
    system: Any = None
    tools: Any = None
    images: Any = None
    folder: Path | None = None  # what relative image paths start from
    first_scored: int = 0  # assistant turns before this index are context
    harmony: bool = False  # the messages come from Harmony text
    template_args: dict[str, Any] | None = None  # the row's own, over `data.template_args`
    cut: bool = False  # sampling of the last reply was cut off, so its ending was never sampled

    @property
    def num_replies(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def image_column(self) -> list[Any]:
        if isinstance(self.images, list | tuple):
            return list(self.images)
        if self.images is None or (isinstance(self.images, str) and not self.images):
            return []
        return [self.images]

    @property
    def has_images(self) -> bool:
        in_parts = any(not isinstance(message["content"], str) for message in self.messages)
        return in_parts or bool(self.image_column)


def conversation_from_harmony(text: str) -> Conversation:
    if not HEADER.search(text):
        raise BadRecord("the text has no Harmony message, such as <|start|>user<|message|>...")
    return Conversation(read_messages(_from_channels(parse_harmony(text))), harmony=True)


def spell_out(
    conversation: Conversation, turns: str, flags: dict[str, str]
) -> tuple[list[Message], dict[int, float], bool]:
    """Put the system prompt first, and turn Harmony text and channels into plain messages.

    Returns all the messages, the weights of the scored ones by index, and whether any was Harmony.
    """
    originals = conversation.messages
    if not originals:
        raise BadRecord("the chat has no messages")
    replies = [index for index, message in enumerate(originals) if message["role"] == "assistant"]
    last_reply = replies[-1] if replies else None
    wanted = set(replies[-1:] if turns == "last" else replies)

    messages = _system_prompt(conversation.system, originals[0])
    scored: dict[int, float] = {}
    harmony = conversation.harmony
    parts: list[Message] = []  # the channels so far of a turn that has a message for each
    for index, message in enumerate(originals):
        start = len(messages)
        content = message["content"]
        weight = message.get("weight", 1)
        if "channel" in message and _is_part(message):
            parts.append(message)
            if index + 1 < len(originals) and _is_part(originals[index + 1]):
                continue
            weight = _turn_weight(parts, flags)
            messages += _from_channels(parts)
            parts = []
            harmony = True
        elif message["role"] == "assistant" and isinstance(content, str) and HEADER.search(content):
            messages += _expand(message)
            harmony = True
        else:
            messages.append(message)
        if CUT in message or (conversation.cut and index == last_reply):
            messages[-1] = {**messages[-1], CUT: True}
        if index in wanted and index >= conversation.first_scored and weight:
            for new_index in range(start, len(messages)):
                scored[new_index] = weight
    return messages, scored, harmony


def _turn_weight(parts: list[Message], flags: dict[str, str]) -> float:
    """Return the weight that the channels of one turn share, or 1 if they differ."""
    weights: list[float] = [part.get("weight", 1) for part in parts]
    if len(set(weights)) == 1:
        return weights[-1]
    if 0 in weights:
        raise BadRecord("the channels of one turn disagree on whether it counts")
    add_flag(flags, "unknown-key", "a turn's channels differ in weight, so it has 1")
    return 1


def _system_prompt(system: Any, first: Message) -> list[Message]:
    """Return the `system` column as a message, or none if the chat already opens with it."""
    if system is None or system == "":
        return []
    try:
        prompt = read_messages([{"role": "system", "content": system}])
    except BadRecord:
        raise BadRecord(f"the system prompt must be text, not {type(system).__name__}") from None
    if first["role"] != "system":
        return prompt
    if first["content"] != prompt[0]["content"]:
        raise BadRecord("the `system` column and the first message give different system prompts")
    return []


def _is_part(message: Message) -> bool:
    """Tell whether a message is one channel of a turn, as `split_harmony` gives them."""
    return (
        message["role"] == "assistant"
        and message.get("channel") in CHANNELS
        and isinstance(message["content"], str)
        and isinstance(message.get("recipient", ""), str)
        and not {"tool_calls", "reasoning_content"} & message.keys()
    )


def _expand(message: Message) -> list[Message]:
    """Parse an assistant message whose content is Harmony. Its own reasoning and calls are kept."""
    parts = parse_harmony(message["content"])
    reasoning = message.get("reasoning_content")
    if reasoning:
        parts.insert(0, {"role": "assistant", "channel": "analysis", "content": reasoning})
    expanded = _from_channels(parts)
    calls = message.get("tool_calls")
    if calls:
        if expanded[-1]["role"] != "assistant":
            expanded.append({"role": "assistant", "content": ""})
        expanded[-1].setdefault("tool_calls", []).extend(calls)
    return expanded


def _from_channels(parts: Iterable[dict[str, str]]) -> list[Message]:
    """Gather Harmony's messages into turns. A turn ends with its final answer or its call."""
    messages: list[Message] = []
    turn: Message | None = None
    for part in parts:
        role, content = part["role"], part["content"]
        if role in ("system", "developer", "user"):
            turn = None
            messages.append({"role": role, "content": content})
        elif role != "assistant":
            turn = None
            name = role.removeprefix("functions.")
            messages.append({"role": "tool", "name": name, "content": content})
        else:
            if turn is None:
                turn = {"role": "assistant", "content": ""}
                messages.append(turn)
            if part.get("recipient", "all") != "all":
                turn["tool_calls"] = [_tool_call(part)]
                turn = None
                continue
            if part["channel"] == "analysis":
                key = "reasoning_content"
            else:
                key = "content"
            turn[key] = f"{turn[key]}\n\n{content}" if turn.get(key) else content
            if part["channel"] == "final":
                turn = None
    return messages


def _tool_call(part: dict[str, str]) -> dict[str, Any]:
    """Make the tool call that a Harmony message with a recipient stands for."""
    function = {"name": part["recipient"].removeprefix("functions."), "arguments": part["content"]}
    if "content_type" in part:
        function["content_type"] = part["content_type"]
    return {"type": "function", "function": function}
