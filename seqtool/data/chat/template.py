"""Render a chat template, and learn by trying what it has a place for."""

from __future__ import annotations

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from seqtool.config import DataConfig
from seqtool.data.chat.messages import REASONING_KEYS, Message
from seqtool.errors import BadRecord, ConfigError

Tools = list[dict[str, Any]] | None

# Texts for trial chats, which no template holds by itself.
ASKED, ANSWERED, THOUGHT = "3917-1", "3917-2", "3917-3"
CALLED, ARGUMENT, RESULT = "called3917", "argument3917", "result3917"
USER: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": ANSWERED}

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": []}
_TOOL = {"name": "tool3917", "description": "A tool.", "parameters": _SCHEMA}
_OWN_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


class CallStyle(NamedTuple):
    """How a template wants a tool call."""

    objects: bool  # it takes arguments as an object
    strings: bool  # it takes them as a JSON string
    ids: bool  # it needs an id on each call, and that id and the name on its result
    trial: list[Message]  # a question, a call and its result in that style


class Template:
    """One chat template, with what has been learnt about it by rendering probes."""

    def __init__(self, source: str, tokenizer: Any, data: DataConfig) -> None:
        from jinja2 import TemplateError

        # apply_chat_template compiles with this too, but gives no way to pin the clock.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self._compiled = _compile_jinja_template(source)
        except TemplateError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error}") from None
        try:
            today = datetime.fromisoformat(data.template_date)
        except ValueError:
            raise ConfigError(
                f"data.template_date must be like 2025-01-31, not '{data.template_date}'."
            ) from None
        if taken := [name for name in _OWN_ARGUMENTS if name in data.template_args]:
            raise ConfigError(f"data.template_args cannot set '{taken[0]}': the record decides it.")
        self._variables = {
            **self._compiled.globals,
            **tokenizer.special_tokens_map,
            "documents": None,
            "strftime_now": lambda pattern: today.strftime(pattern),
            **data.template_args,
        }

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """What `apply_chat_template` gives. `prompt` is its `add_generation_prompt`."""
        named = [
            {**m, **dict.fromkeys(REASONING_KEYS, m["reasoning_content"])}
            if "reasoning_content" in m
            else m
            for m in messages
        ]
        given = {"messages": named, "tools": tools, "add_generation_prompt": prompt}
        # Jinja's `render` would copy the globals first, which takes as long as a short chat.
        context = self._compiled.new_context(self._variables | given, shared=True)
        try:
            return "".join(self._compiled.root_render_func(context))
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(f"the chat template refuses this chat: {error}") from None

    def attempt(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """The render of a trial chat; empty if the template refuses it."""
        try:
            return self.render([self.with_content(m) for m in messages], tools, prompt)
        except BadRecord:
            # A model's separate template for tools can fail without any.
            spare = [{"type": "function", "function": _TOOL}]
            return "" if tools else self.attempt(messages, spare, prompt)

    def with_content(self, message: Message) -> Message:
        """`message`, with its text as a content part if the template reads nothing else."""
        if self.needs_parts and isinstance(message["content"], str):
            return {**message, "content": [{"type": "text", "text": message["content"]}]}
        return message

    @cached_property
    def needs_parts(self) -> bool:
        try:
            takes_text = ASKED in self.render([USER, REPLY])
        except BadRecord:
            takes_text = False
        return not takes_text and self.takes_parts

    @cached_property
    def takes_parts(self) -> bool:
        chat = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in (USER, REPLY)]
        try:
            text = self.render(chat)
        except BadRecord:
            return False
        return ASKED in text and f"'{ASKED}'" not in text  # quoted, it is the list's repr

    @cached_property
    def plain_text(self) -> str:
        return self.attempt([USER, REPLY])

    @cached_property
    def is_harmony(self) -> bool:
        return "<|channel|>final<|message|>" in self.plain_text

    @cached_property
    def takes_reasoning(self) -> bool:
        return THOUGHT in self.attempt([USER, {**REPLY, "reasoning_content": THOUGHT}])

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a function's schema may come without its {"type", "function"} wrapper."""
        return "tool3917" in self.attempt([USER, REPLY], [_TOOL])

    @cached_property
    def calls(self) -> CallStyle | None:
        """None if the template has no place for tool calls."""
        styles = []
        for ids in (False, True):
            as_object = _tool_use({"key": ARGUMENT}, ids)
            as_string = _tool_use(json.dumps({"key": ARGUMENT}), ids)
            from_object, from_string = self.attempt(as_object[:2]), self.attempt(as_string[:2])
            if ARGUMENT in from_object:
                styles.append(CallStyle(True, from_string == from_object, ids, as_object))
            elif ARGUMENT in from_string:
                styles.append(CallStyle(False, True, ids, as_string))
        return max(styles, key=lambda style: RESULT in self.attempt(style.trial), default=None)

    @cached_property
    def result_trial(self) -> list[Message]:
        """A trial chat that ends in a tool's result."""
        return self.calls.trial if self.calls else [USER, REPLY, _tool_use({}, False)[2]]

    @cached_property
    def takes_results(self) -> bool:
        return RESULT in self.attempt([*self.result_trial, REPLY])

    @cached_property
    def quotes_results(self) -> bool:
        """Whether it writes a tool's result as JSON."""
        return f'"{RESULT}"' in self.attempt(self.result_trial)


def _tool_use(arguments: Any, ids: bool) -> list[Message]:
    call = {"type": "function", "function": {"name": CALLED, "arguments": arguments}}
    result = {"role": "tool", "content": RESULT}
    if ids:
        call["id"] = result["tool_call_id"] = "call00001"
        result["name"] = CALLED
    return [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
