"""Find the prompt that a pair's sides share, and what is amiss with the sides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seqtool.data.chat import Message
from seqtool.data.tokenizer import common_length
from seqtool.types import Shape

_ASSISTANT_MARK = "\n\nAssistant:"


def implicit_prompt_length(chosen: str, rejected: str) -> int:
    """Return the length of the prompt that both sides start with.

    That is their common prefix, cut back to its last assistant mark, else to the end of a word.
    """
    common = chosen[: common_length(chosen, rejected)]
    mark = common.rfind(_ASSISTANT_MARK)
    if mark >= 0:
        return mark + len(_ASSISTANT_MARK)
    end = len(common)
    next_characters = chosen[end : end + 1] + rejected[end : end + 1]
    may_split_word = bool(next_characters.strip())
    if chosen == rejected:  # Equal sides keep their last word, to have a score.
        end = len(common.rstrip())
    if chosen == rejected or may_split_word:
        while end and not common[end - 1].isspace():
            end -= 1
    return len(common[:end].rstrip())


def implicit_prompt_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Count the whole messages that the sides share. Equal sides keep their last one."""
    if chosen == rejected:
        return max(len(chosen) - 1, 0)
    return common_length(chosen, rejected)


def side_flags(shape: Shape, sides: Sequence[Any], blank: Sequence[bool]) -> dict[str, str]:
    """Return the flags for sides that are identical or empty.

    `sides` are what follows the prompt, and `blank` tells which of them say nothing.
    """
    flags = {}
    if shape == "pair" and sides[0] == sides[1]:
        flags["identical-pair"] = "chosen and rejected are the same"
    if any(blank):
        names = [side_name(shape, index) for index, empty in enumerate(blank) if empty]
        flags["empty-side"] = f"empty or blank: {', '.join(names[:8])}"
    return flags


def side_name(shape: Shape, index: int) -> str:
    if shape == "pair":
        return ("chosen", "rejected")[index]
    if shape == "group":
        return f"completions[{index}]"
    return "completion"


def says_nothing(messages: list[Message]) -> bool:
    """Tell whether no assistant message has text, reasoning or a tool call."""
    for message in messages:
        if message["role"] != "assistant":
            continue
        for key in ("content", "reasoning_content", "tool_calls"):
            if _has_substance(message.get(key, "")):
                return False
    return True


def _has_substance(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_substance, value))
    if isinstance(value, dict) and value.get("type") == "text":
        value = value.get("text")
    return bool(value.strip() if isinstance(value, str) else value)
