"""Harmony, the chat format of gpt-oss: rendered text back to messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Each field ends at the next "<" and gives nothing back, so a search is linear in the text.
HEADER = re.compile(
    r"<\|(?:start\|>(?P<role>[^<]*+)(?:<\|channel\|>|(?=<))|channel\|>)(?P<channel>[^<]*+)"
    r"(?:<\|constrain\|>(?P<type>[^<]*+))?<\|message\|>"
)
TERMINATOR = re.compile(r"<\|(?:end|call|return)\|>")
CHANNELS = ("analysis", "commentary", "final")
NO_CHANNEL = "text"

_GENERATION_PROMPT = "<|start|>assistant"
_RECIPIENT = re.compile(r"\s*+to=[^\s<]++\s*+(?=<\|channel\|>)")


def parse_harmony(text: str) -> list[dict[str, str]]:
    """Parse a rendered conversation, or a model's completion, into its messages.

    Each has `role`, `channel` and `content`, and `recipient` and `content_type` where its header
    gives them. The role is assistant until a header says otherwise. A message without a channel
    is on channel `text`, as is any text outside a message. Only whitespace between messages and
    a closing `<|start|>assistant`, which merely asks for a reply, yield nothing.
    """
    role = "assistant"
    if not _has_markers(text):
        return [{"role": role, "channel": NO_CHANNEL, "content": text}]
    messages: list[dict[str, str]] = []
    fields: dict[str, str] | None = None
    # The prompt ends after the role, so a completion can open with the rest of that header.
    opening = _RECIPIENT.match(text)
    if opening and HEADER.match(text, opening.end()):
        text = _GENERATION_PROMPT + " " + text
    if text.rstrip().endswith(_GENERATION_PROMPT):
        text = text[: text.rindex(_GENERATION_PROMPT)]

    position = 0
    # Each round takes the text before a header. The closing None stands for the end of the text.
    for header in [*HEADER.finditer(text), None]:
        end = header.start() if header else len(text)
        pieces = TERMINATOR.split(text[position:end])
        if fields is not None:
            messages.append({**fields, "content": pieces.pop(0)})
        for stray in pieces:
            if stray.strip():
                messages.append({"role": role, "channel": NO_CHANNEL, "content": stray})
        if header:
            fields = read_header(header, role)
            role = fields["role"]
            position = header.end()
    return messages


def _has_markers(text: str) -> bool:
    if HEADER.search(text) or TERMINATOR.search(text):
        return True
    return text.rstrip().endswith(_GENERATION_PROMPT)


def read_header(header: re.Match[str], role: str = "assistant") -> dict[str, str]:
    """Read the fields of a match of HEADER. `role` holds where the header names none."""
    fields = {"role": role, "channel": NO_CHANNEL}
    type_words = []
    for group in ("role", "channel", "type"):
        for index, word in enumerate((header[group] or "").split()):
            if word.startswith("to=") and "recipient" not in fields:
                fields["recipient"] = word.removeprefix("to=")
            elif index == 0 and group != "type":
                fields[group] = word
            else:
                type_words.append(word)
    if type_words:
        fields["content_type"] = " ".join(type_words)
    return fields


def split_harmony(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Expand each assistant message into one for each of its channels, keeping its other keys.

    Other roles' messages, and content that is not text, pass unparsed on channel `text`. A message
    without markers keeps a channel that it already has.
    """
    split: list[dict[str, Any]] = []
    for message in messages:
        content = message.get("content")
        marked = isinstance(content, str) and _has_markers(content)
        if message.get("role") == "assistant" and marked:
            parts = parse_harmony(message["content"]) or [{"channel": NO_CHANNEL, "content": ""}]
            split += [{**message, **part} for part in parts]
        else:
            split.append({**message, "channel": message.get("channel") or NO_CHANNEL})
    return split
