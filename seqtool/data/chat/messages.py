"""Bring messages and tools, as people store them, into the one form that chat templates read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from seqtool.data.cells import is_too_deep
from seqtool.data.chat.keys import CALL_TEXT, CUT, UNREAD, pop_weight, unread_keys
from seqtool.data.cuts import cut_keys, says_cut
from seqtool.data.image_sources import IMAGE_PARTS, IMAGE_SOURCES
from seqtool.errors import BadRecord

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_use", "tool_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


class _NoText(str):
    """Empty text, which remembers that the file had none. Some templates tell the two apart."""


NO_TEXT = _NoText()


def read_messages(raw: list[Any]) -> list[Message]:
    """Read OpenAI, ShareGPT or Anthropic messages as role/content dicts.

    `content` is a string, or a list of parts where it holds an image. Reasoning is under
    `reasoning_content`, and a reply has a `weight` unless that is 1. Keys whose value is None
    are left out. Each `tool_result` part becomes a message of its own.
    """
    messages = []
    for index, item in enumerate(raw):
        # Most messages are in that form already, and skip all the work below.
        if (
            type(item) is dict
            and len(item) == 2
            and type(item.get("content")) is str
            and item.get("role") in _ROLES
        ):
            messages.append(item)
            continue
        try:
            for fields in _split_results(item):
                messages.append(_read_message(fields, raw))
        except BadRecord as error:
            raise BadRecord(f"message {index}: {error}") from None
        except RecursionError:
            raise BadRecord(f"message {index}: it is nested too deeply") from None
    return messages


def _split_results(item: Any) -> list[dict[str, Any]]:
    """Return a message's fields, after those of a tool message for each result among its parts."""
    fields = _present(item, "a message")
    parts = fields.get("content")
    if not isinstance(parts, list | tuple):
        return [fields]
    results = []
    rest = []
    for raw_part in parts:
        part: dict[str, Any] = {}
        if isinstance(raw_part, Mapping):
            part = _present(raw_part, "a content part")
        if part.pop("type", None) != "tool_result":
            rest.append(raw_part)
            continue
        if str(fields.get("role", fields.get("from"))).lower() not in ("user", "human", "tool"):
            raise BadRecord("a tool_result part belongs in a user or tool message")
        if "tool_use_id" in part:
            part["tool_call_id"] = part.pop("tool_use_id")
        if not part.get("is_error"):
            part.pop("is_error", None)
        results.append({"content": part.pop("content", ""), **part, "role": "tool"})
    if not results or rest:
        return [*results, {**fields, "content": rest}]
    # The message held nothing but results, so they inherit its other keys.
    del fields["content"]
    fields.pop("from", None)
    return [fields | result for result in results]


def _read_message(fields: dict[str, Any], chat: Any) -> Message:
    notes: list[str] = []
    role = _pop_first(fields, ("role", "from"), "a message", notes)
    if not isinstance(role, str) or not role.strip():
        raise BadRecord("it has no role (`role`, or ShareGPT's `from`)")
    role = role.strip().lower()
    content = _pop_first(fields, ("content", "value"), "a message", notes)
    reasoning = _pop_first(fields, REASONING_KEYS, "a message", notes) or ""
    if not isinstance(reasoning, str):
        raise BadRecord(f"its reasoning must be text, not {type(reasoning).__name__}")
    calls = _pop_first(fields, ("tool_calls", "function_call"), "a message", notes)
    if role in ("function_call", "tool_call"):
        role = "assistant"
        if not calls:
            calls, content = content, None
            if isinstance(calls, str):
                fields[CALL_TEXT] = calls
    role = _ROLE_NAMES.get(role, role)
    weight = pop_weight(fields, role, notes)
    if weight != 1:
        fields["weight"] = weight
    if role == "assistant":
        for key in cut_keys(tuple(fields)):
            if says_cut(key, fields.pop(key)):
                fields[CUT] = True
    calls = _listed_calls(calls)
    if content is None and not (calls or reasoning):
        raise BadRecord("it has no content (`content`, or ShareGPT's `value`)")

    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(_plain(content), ensure_ascii=False)
    elif isinstance(content, list | tuple):
        content, thoughts, part_calls = _read_parts(content, notes)
        reasoning += thoughts
        # LangChain keeps a call both as a part and under `tool_calls`.
        listed_ids = [call.get("id") for call in calls if isinstance(call, Mapping)]
        for call in part_calls:
            if "id" not in call or call["id"] not in listed_ids:
                calls.append(call)
        if not content:
            content = None if part_calls else ""
    elif not isinstance(content, str | None):
        raise BadRecord(f"content must be text or a list of parts, not {type(content).__name__}")

    if content is None:
        content = NO_TEXT
    message = {"role": role, "content": content, **_plain(fields)}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        if role != "assistant":
            raise BadRecord(f"only the assistant calls tools, but its role is '{role}'")
        has_filler_nulls = _from_a_table(chat)
        message["tool_calls"] = [_read_call(call, has_filler_nulls, notes) for call in calls]
    if notes:
        message[UNREAD] = notes
    return message


def _listed_calls(calls: Any) -> list[Any]:
    """Make a list of a message's calls, which may be a list, a lone call, or either as JSON."""
    if isinstance(calls, str) and calls:
        calls = _from_json(calls, "the tool calls")
    if isinstance(calls, list | tuple):
        return list(calls)
    if not calls:
        return []
    return [calls]


def _pop_first(fields: dict[str, Any], keys: tuple[str, ...], what: str, notes: list[str]) -> Any:
    """Take a value that may be under any of `keys`. A second key that differs gets a note."""
    popped = {}
    for key in keys:
        if key in fields:
            popped[key] = fields.pop(key)
    if not popped:
        return None
    values = list(popped.values())
    chosen = values[0]
    if len(values) == 1:
        return chosen
    for value in values:
        if value:  # An empty value gives way to one that says something.
            chosen = value
            break
    differing = {key: value for key, value in popped.items() if value != chosen}
    notes += unread_keys(differing, what)
    return chosen


def _from_a_table(chat: Any) -> bool:
    """Tell whether the chat came from a table, which fills a struct's missing keys with nulls."""
    for message in chat:
        if not isinstance(message, Mapping):
            continue
        if _holds_null(message, "tool_calls"):
            return True
        content = message.get("content")
        if not isinstance(content, list | tuple):
            continue
        for part in content:
            if _holds_null(part, "input"):
                return True
    return False


def _holds_null(fields: Any, key: str) -> bool:
    return isinstance(fields, Mapping) and key in fields and fields[key] is None


def _are_parts(content: Any) -> bool:
    """Tell whether a tool's result is a list of content parts, and not a list of its own data."""
    if not isinstance(content, list | tuple) or not content:
        return False
    kinds = _TEXT_PARTS + IMAGE_PARTS
    return all(isinstance(part, Mapping) and part.get("type") in kinds for part in content)


def _read_parts(
    parts: Any, notes: list[str]
) -> tuple[str | list[dict[str, Any]], str, list[dict[str, Any]]]:
    """Return the content, and any reasoning and tool calls that were among its parts."""
    content: list[dict[str, Any]] = []
    thoughts = ""
    calls = []
    for raw_part in parts:
        if isinstance(raw_part, str):
            part: dict[str, Any] = {"text": raw_part}
        else:
            part = _present(raw_part, "a content part")
        kind = str(part.pop("type", "image" if "image" in part else "text")).lower()
        if kind in _CALL_PARTS:
            value: Any = part.pop("value", {})
            if isinstance(value, str):
                value = _from_json(value, "a tool call")
            calls.append(part | _present(value, "a tool call"))
            continue
        if kind in IMAGE_PARTS:
            source = _pop_first(part, IMAGE_SOURCES, "a content part", notes)
            image_part: dict[str, Any] = {"type": "image"}
            if source is not None:
                image_part["image"] = source
            content.append(image_part)
        elif kind not in _TEXT_PARTS + REASONING_KEYS:
            raise BadRecord(
                f"content parts of type '{kind}' cannot be read, only text, images and tool use"
            )
        else:
            text = _pop_first(part, ("text", kind, "value"), "a content part", notes)
            if not isinstance(text, str):
                raise BadRecord(f"a part of type '{kind}' has no text")
            if kind in REASONING_KEYS:
                thoughts += text
            else:
                content.append({"type": "text", "text": text})
        notes += unread_keys(part, "a content part")
    if any(part["type"] == "image" for part in content):
        return content, thoughts, calls
    return "".join(part["text"] for part in content), thoughts, calls


def _read_call(raw: Any, drop_nulls: bool, notes: list[str]) -> dict[str, Any]:
    call = _present(raw, "a tool call")
    function = _present(call.pop("function", {}), "a function")
    # A flat call has these keys beside `function`. One that disagrees with it stays on the call.
    for key in ("name", *_ARGUMENT_KEYS):
        if key in call and function.setdefault(key, call[key]) == call[key]:
            del call[key]
    name = function.pop("name", None)
    if not isinstance(name, str) or not name:
        raise BadRecord("a tool call has no name")
    arguments = _pop_first(function, _ARGUMENT_KEYS, "a tool call", notes)
    if arguments is None:
        arguments = {}
    function = {"name": name, "arguments": _plain(arguments, drop_nulls), **_plain(function)}
    return {**_plain(call), "type": "function", "function": function}


def read_template_args(raw: Any) -> dict[str, Any]:
    """Read a row's own variables for the template. A null is a key that only other rows have."""
    if not isinstance(raw, Mapping):
        raise BadRecord(f"chat_template_kwargs must be an object, not {type(raw).__name__}")
    return dict(_plain(raw, drop_nulls=True))


def read_tools(raw: Any) -> list[dict[str, Any]] | None:
    """Read a row's tool definitions from a list or a JSON string. Returns None if it has none."""
    if isinstance(raw, str):
        if not raw.strip():
            return None
        raw = _from_json(raw, "the tools")
    if raw is None:
        return None
    if not isinstance(raw, list | tuple):
        raw = [raw]
    tools = []
    for tool in raw:
        if isinstance(tool, str):
            tool = _from_json(tool, "a tool")
        tools.append(tool)
    if not tools:
        return None
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRecord("each tool must be an object with a name and parameters")
    # In a JSON schema, null is a real value of `default` and `const`.
    return [_plain(tool, drop_nulls=True, keep=("default", "const")) for tool in tools]


@lru_cache(maxsize=1024)
def role_order_fault(roles: tuple[str, ...]) -> str | None:
    """Say what is odd about a chat's roles, if anything."""
    opening = (None, "system", "developer")
    follows = {
        "system": opening,
        "developer": opening,
        "user": (*opening, "assistant", "tool"),
        "assistant": ("user", "tool"),
        "tool": ("assistant", "tool"),
    }
    for previous, role in zip((None, *roles), roles, strict=False):
        if role not in follows:
            return f"unknown role '{role}'"
        if previous in follows[role]:
            continue
        if previous is None:
            return f"the chat opens with {role}"
        return f"{role} follows {previous}"
    return None


def _present(value: Any, what: str) -> dict[str, Any]:
    """Return the keys that have a value, in lower case."""
    if not isinstance(value, Mapping):
        raise BadRecord(f"{what} must be an object, not {type(value).__name__}")
    fields = {}
    for key, item in value.items():
        if item is None:
            continue
        name = str(key).lower()
        if name in fields:
            raise BadRecord(f"{what} has keys that differ only in letter case")
        fields[name] = item
    return fields


def _plain(value: Any, drop_nulls: bool = False, keep: tuple[str, ...] = ()) -> Any:
    """Copy a value in JSON's types. A template is foreign code, and gets no object with methods."""
    if isinstance(value, Mapping):
        return {
            str(key): _plain(item, drop_nulls, keep)
            for key, item in value.items()
            if item is not None or not drop_nulls or key in keep
        }
    if isinstance(value, list | tuple):
        return [_plain(item, drop_nulls, keep) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    return str(value)


def _from_json(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{what} cannot be read as JSON: {error}") from None
    if is_too_deep(value):
        raise BadRecord(f"{what} is nested too deeply")
    return value
