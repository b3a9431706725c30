"""Messages and tools as people store them, to the one form that chat templates read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from seqtool.errors import BadRecord

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A ShareGPT function_call turn as its file spells it, for templates without tool calls.
CALL_TEXT = "call_text"

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")


def read_messages(raw: list[Any]) -> list[Message]:
    """OpenAI or ShareGPT messages as role/content dicts.

    `content` is a string, or a list of parts where it holds an image. Reasoning is under
    `reasoning_content`. Keys whose value is None are left out.
    """
    messages = []
    for index, item in enumerate(raw):
        if (
            type(item) is dict
            and len(item) == 2
            and type(item.get("content")) is str
            and item.get("role") in _ROLES
        ):
            messages.append(item)
            continue
        try:
            messages.append(_read_message(item, raw))
        except BadRecord as error:
            raise BadRecord(f"message {index}: {error}") from None
        except RecursionError:
            raise BadRecord(f"message {index}: it is nested too deeply") from None
    return messages


def _read_message(item: Any, chat: Any) -> Message:
    fields = _present(item, "a message")
    role = fields.pop("role") if "role" in fields else fields.pop("from", None)
    if not isinstance(role, str) or not role.strip():
        raise BadRecord("it has no role (`role`, or ShareGPT's `from`)")
    role = role.strip().lower()
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    reasoning = next(filter(None, [fields.pop(key, None) for key in REASONING_KEYS]), "")
    if not isinstance(reasoning, str):
        raise BadRecord(f"its reasoning must be text, not {type(reasoning).__name__}")
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if role in ("function_call", "tool_call"):
        role = "assistant"
        if not calls:
            calls, content = content, None
            if isinstance(calls, str):
                fields[CALL_TEXT] = calls
    role = _ROLE_NAMES.get(role, role)
    if role == "assistant" and fields.get("weight", 1) not in (0, 1):
        raise BadRecord(f"its weight must be 0 or 1, not {repr(fields['weight'])[:40]}")
    if isinstance(calls, str):
        calls = _from_json(calls, "the tool calls")
    if content is None and not (calls or reasoning):
        raise BadRecord("it has no content (`content`, or ShareGPT's `value`)")

    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(_plain(content), ensure_ascii=False)
    elif isinstance(content, list | tuple):
        content, thoughts = _read_parts(content)
        reasoning += thoughts
    elif not isinstance(content, str | None):
        raise BadRecord(f"content must be text or a list of parts, not {type(content).__name__}")

    message = {"role": role, "content": content or "", **_plain(fields)}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        if role != "assistant":
            raise BadRecord(f"only the assistant calls tools, but its role is '{role}'")
        # A table gives every struct the keys of all the others. A null there is no argument.
        filled = any(isinstance(m, Mapping) and m.get("tool_calls", ()) is None for m in chat)
        listed = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_read_call(call, filled) for call in listed]
    return message


def _are_parts(content: Any) -> bool:
    """A tool's result can also be a list of its own data."""
    return (
        isinstance(content, list | tuple)
        and len(content) > 0
        and all(
            isinstance(p, Mapping) and p.get("type") in _TEXT_PARTS + _IMAGE_PARTS for p in content
        )
    )


def _read_parts(parts: Any) -> tuple[str | list[dict[str, Any]], str]:
    """The content, and any reasoning that was among its parts."""
    read: list[dict[str, Any]] = []
    thoughts = ""
    for given in parts:
        part = {"text": given} if isinstance(given, str) else _present(given, "a content part")
        kind = str(part.get("type", "image" if "image" in part else "text")).lower()
        text = part.get("text", part.get(kind))
        if kind in _IMAGE_PARTS:
            source = next((part[k] for k in (*_IMAGE_PARTS, "url", "path") if k in part), None)
            read.append({"type": "image"} if source is None else {"type": "image", "image": source})
        elif kind not in _TEXT_PARTS + REASONING_KEYS:
            raise BadRecord(f"content parts of type '{kind}' cannot be read, only text and images")
        elif not isinstance(text, str):
            raise BadRecord(f"a part of type '{kind}' has no text")
        elif kind in REASONING_KEYS:
            thoughts += text
        else:
            read.append({"type": "text", "text": text})
    if any(part["type"] == "image" for part in read):
        return read, thoughts
    return "".join(part["text"] for part in read), thoughts


def _read_call(given: Any, drop_nulls: bool) -> dict[str, Any]:
    call = _present(given, "a tool call")
    function = _present(call.pop("function"), "a function") if "function" in call else call
    name = function.pop("name", None)
    if not isinstance(name, str) or not name:
        raise BadRecord("a tool call has no name")
    arguments = function.pop("arguments" if "arguments" in function else "parameters", {})
    arguments = _plain(arguments, drop_nulls)
    others = {} if function is call else function
    function = {"name": name, "arguments": arguments, **_plain(others)}
    return {**_plain(call), "type": "function", "function": function}


def read_tools(raw: Any) -> list[dict[str, Any]] | None:
    """A row's tool definitions: a list, or one in a JSON string. None where there are none."""
    if isinstance(raw, str):
        raw = _from_json(raw, "the tools") if raw.strip() else None
    if raw is None:
        return None
    listed = raw if isinstance(raw, list | tuple) else [raw]
    tools = [_from_json(tool, "a tool") if isinstance(tool, str) else tool for tool in listed]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRecord("each tool must be an object with a name and parameters")
    return [_plain(tool, drop_nulls=True, keep=("default", "const")) for tool in tools] or None


@lru_cache(maxsize=1024)
def role_order_fault(roles: tuple[str, ...]) -> str | None:
    """What is odd about a chat's roles, if anything."""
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
        if previous not in follows[role]:
            return f"{role} follows {previous}" if previous else f"the chat opens with {role}"
    return None


def _present(value: Any, what: str) -> dict[str, Any]:
    """The keys that have a value, in lower case."""
    if not isinstance(value, Mapping):
        raise BadRecord(f"{what} must be an object, not {type(value).__name__}")
    given = [(str(key).lower(), item) for key, item in value.items() if item is not None]
    fields = dict(given)
    if len(fields) < len(given):
        raise BadRecord(f"{what} has keys that differ only in letter case")
    return fields


def _plain(value: Any, drop_nulls: bool = False, keep: tuple[str, ...] = ()) -> Any:
    """A copy in JSON's types. A template is foreign code, and must get no object with methods."""
    if isinstance(value, Mapping):
        return {
            str(key): _plain(item, drop_nulls, keep)
            for key, item in value.items()
            if item is not None or not drop_nulls or key in keep
        }
    if isinstance(value, list | tuple):
        return [_plain(item, drop_nulls, keep) for item in value]
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def _from_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{what} cannot be read as JSON: {error}") from None
