"""Adapt messages and tools to the form that a template reads, changing as little as possible."""

from __future__ import annotations

import json
from typing import Any

from seqtool.data.chat.keys import CALL_TEXT, CUT, UNREAD
from seqtool.data.chat.messages import NO_TEXT, Message
from seqtool.data.chat.template import CallStyle, Template, Tools
from seqtool.errors import BadRecord

_Call = dict[str, Any]
_OWN_KEYS = (UNREAD, CUT, "weight")  # which a template never sees
_INSTRUCTIONS = "# Instructions\n\n"


def fit_messages(
    template: Template, messages: list[Message], harmony: bool, flags: dict[str, str]
) -> list[Message]:
    """Copy `messages`, one for one, into the form that the template can read."""
    fitted = []
    waiting: list[_Call] = []  # the calls that have no result yet
    for index, message in enumerate(messages):
        # Most messages have only a role and content, and need no copy.
        if len(message) > 2 or message["role"] == "tool":
            message = {key: value for key, value in message.items() if key not in _OWN_KEYS}
            if "tool_calls" in message:
                waiting = _fit_calls(template, message, index, harmony, flags)
            if harmony and "reasoning_content" in message:
                _fit_analysis(template, message)
            if "tool_calls" in message and not message["content"]:
                message["content"] = _no_content(template.calls, message["content"])
            if message["role"] == "tool":
                _fit_result(template, message, waiting, flags)
                if harmony and template.is_harmony and template.quotes_results:
                    message["content"] = _unquoted(message["content"])
        fitted.append(template.with_content(message))
    return fitted


def join_results(unfitted: list[Message], fitted: list[Message]) -> tuple[list[Message], list[int]]:
    """Merge tool results that became user turns, and any user turn after them, into one turn.

    Also returns, for each of those messages, its first index in `unfitted`.
    """
    joined: list[Message] = []
    origins = []
    for index, message in enumerate(fitted):
        follows_result = index > 0 and unfitted[index - 1]["role"] == "tool"
        if follows_result and message["role"] == joined[-1]["role"] == "user":
            content = _join_contents(joined[-1]["content"], message["content"])
            joined[-1] = {**joined[-1], "content": content}
        else:
            joined.append(message)
            origins.append(index)
    return joined, origins


def _join_contents(first: Any, second: Any) -> Any:
    """Join two contents with a line break. The result is a list of parts if either is one."""
    if isinstance(first, str) and isinstance(second, str):
        return "\n".join([first, second])
    if isinstance(first, str):
        first = [_text_part(first)]
    if isinstance(second, str):
        second = [_text_part(second)]
    return [*first, _text_part("\n"), *second]


def fit_tools(template: Template, tools: Tools) -> Tools:
    """Wrap each bare function schema, unless the template takes it as it is."""
    if tools is None or template.takes_bare_tools:
        return tools
    wrapped = []
    for tool in tools:
        if "name" in tool:
            tool = {"type": "function", "function": tool}
        wrapped.append(tool)
    return wrapped


def fit_harmony_opening(template: Template, messages: list[Message]) -> list[Message]:
    """Merge Harmony's system and developer messages into the one system prompt of a template."""
    count = 0
    while count < len(messages) and messages[count]["role"] in ("system", "developer"):
        count += 1
    texts = []
    for message in messages[:count]:
        text = message["content"]
        if not template.is_harmony:
            texts.append(text)
        # Harmony's template writes its own system message, and the instructions' heading.
        elif f"<|message|>{text}<|end|>" not in template.plain_text:
            texts.append(text.removeprefix(_INSTRUCTIONS))
    if not texts:
        return messages[count:]
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages[count:]]


def add_flag(flags: dict[str, str], rule: str, detail: str) -> None:
    """Add a flag. If the rule is flagged already, a new detail is appended to the old."""
    if rule not in flags:
        flags[rule] = detail
    elif detail not in flags[rule]:
        flags[rule] += f"; {detail}"


def _fit_calls(
    template: Template, message: Message, index: int, harmony: bool, flags: dict[str, str]
) -> list[_Call]:
    """Adapt a message's tool calls. Returns them if the template needs their ids on the results."""
    as_written = message.pop(CALL_TEXT, None)
    style = template.calls
    has_text = message["content"] or (harmony and "reasoning_content" in message)
    if style is None or (has_text and not style.with_text):
        calls = message.pop("tool_calls")
        calls_text = as_written or "\n".join(_call_as_text(call) for call in calls)
        if not isinstance(message["content"], str):
            raise BadRecord("the chat template has no place for tool calls")
        if message["content"]:
            message["content"] = f"{message['content']}\n{calls_text}"
        else:
            message["content"] = calls_text
        add_flag(flags, "dropped-tools", "the template has no tool calls: they are kept as text")
        return []
    fitted = []
    for number, call in enumerate(message["tool_calls"]):
        fitted.append(_fit_call(style, call, spare_id=f"c{index:05}{number:03}"))
    message["tool_calls"] = fitted
    if not style.ids:
        return []
    return list(fitted)


def _call_as_text(call: _Call) -> str:
    function = call["function"]
    return _dumps({"name": function["name"], "arguments": _parsed(function["arguments"])})


def _no_content(style: CallStyle | None, content: str) -> str | None:
    """Choose None or "" as the content of a message that has calls and no text."""
    if style is None:
        return ""
    if not style.with_text or (style.with_null and content is NO_TEXT):
        return None
    return ""


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _fit_call(style: CallStyle, call: _Call, spare_id: str) -> _Call:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) and not style.strings:
        arguments = _parsed(arguments)
    elif not isinstance(arguments, str) and not style.objects:
        arguments = _dumps(arguments)
    fitted = {**call, "function": {**call["function"], "arguments": arguments}}
    if style.ids:
        fitted.setdefault("id", spare_id)
    return fitted


def _fit_analysis(template: Template, message: Message) -> None:
    """Give Harmony's analysis a place in any template, as it is text to be scored."""
    analysis, content = message["reasoning_content"], message["content"]
    if not isinstance(content, str):
        return
    if not template.takes_reasoning:
        del message["reasoning_content"]
        message["content"] = f"<think>\n{analysis}\n</think>\n\n{content}"
    elif template.is_harmony and "tool_calls" in message and content:
        # gpt-oss has one place for what comes before a call, and refuses to get both.
        message.update(reasoning_content=f"{analysis}\n\n{content}", content="")


def _fit_result(
    template: Template, message: Message, waiting: list[_Call], flags: dict[str, str]
) -> None:
    """Give a tool's result the id and name of the call that it names, or else of the oldest."""
    if waiting:
        call = waiting[0]
        for candidate in waiting:
            if candidate["id"] == message.get("tool_call_id"):
                call = candidate
                break
        waiting.remove(call)
        message.setdefault("tool_call_id", call["id"])
        message.setdefault("name", call["function"]["name"])
    if not template.takes_results:
        message["role"] = "user"
        add_flag(flags, "dropped-tools", "the template has no tool results: they are user turns")


def _unquoted(result: Any) -> Any:
    """Parse a result that is JSON already, or the template would quote it twice.

    A list becomes a tuple, since a list as content would be taken for content parts.
    """
    if not isinstance(result, str):
        return result
    value = _parsed(result)
    if value is None:
        return result
    if isinstance(value, list):
        return tuple(value)
    return value


def _parsed(arguments: Any) -> Any:
    """Parse arguments that are JSON. Any others, such as code, stay as they are."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
