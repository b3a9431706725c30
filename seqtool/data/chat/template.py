"""Render a chat template, and find out by trial renders what it supports."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

from seqtool.config import DataConfig
from seqtool.data.chat.messages import REASONING_KEYS, Message
from seqtool.data.columns import misspelt
from seqtool.errors import BadRecord, ConfigError
from seqtool.messages import warn
from seqtool.private_api.transformers import compile_chat_template

Tools = list[dict[str, Any]] | None

# Texts for trial chats, chosen so that no template contains them.
ASKED, ANSWERED, THOUGHT = "3917-1", "3917-2", "3917-3"
CALLED, ARGUMENT, RESULT = "called3917", "argument3917", "result3917"
USER: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": ANSWERED}

_NO_REASONING: Message = dict.fromkeys(REASONING_KEYS, "")
_KEY = {"type": "string", "description": "A key."}
_SCHEMA = {"type": "object", "properties": {"key": _KEY}, "required": []}
_TOOL = {"name": "tool3917", "description": "A tool.", "parameters": _SCHEMA}
_SPARE_TOOLS = [{"type": "function", "function": {**_TOOL, "name": CALLED}}]
_OWN_ARGUMENTS = ("messages", "tools", "add_generation_prompt")
_FUNCTIONS = ("raise_exception", "strftime_now", "namespace", "range", "dict", "cycler", "joiner")


class CallStyle(NamedTuple):
    """A call style says how a template wants a tool call."""

    objects: bool  # it takes arguments as an object
    strings: bool  # it takes them as a JSON string
    ids: bool  # it needs an id on each call, and that id and the name on its result
    with_text: bool  # it writes a call whose message has text, even empty text
    with_null: bool  # it writes one whose content is None, and nothing for that None
    trial: list[Message]  # a question, a call and its result in that style


class Template:
    """A template renders chats, and keeps what trial renders have shown about it.

    What it learns holds for one set of variables, and for chats with tool definitions or without.
    """

    def __init__(
        self,
        source: str,
        tokenizer: Any,
        data: DataConfig,
        has_tools: bool = False,
        row_args: dict[str, Any] | None = None,
    ) -> None:
        from jinja2 import TemplateError

        try:
            # apply_chat_template would compile it too, but gives no way to pin the clock.
            self._compiled = compile_chat_template(source)
        except TemplateError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error}") from None
        try:
            today = datetime.fromisoformat(data.template_date)
        except ValueError:
            raise ConfigError(
                f"data.template_date must be like 2025-01-31, not '{data.template_date}'."
            ) from None
        taken = [name for name in _OWN_ARGUMENTS if name in data.template_args]
        if taken:
            raise ConfigError(f"data.template_args cannot set '{taken[0]}': the record decides it.")
        self.words = words_of(source)
        _check_unread_args(source, self._compiled.environment, tuple(data.template_args))
        self._has_tools = has_tools
        self._last_thoughts: dict[tuple[bool, bool], bool] = {}
        self._variables = {
            **self._compiled.globals,
            **tokenizer.special_tokens_map,
            "documents": None,
            "strftime_now": lambda pattern: today.strftime(pattern),
            **data.template_args,
            **(row_args or {}),
        }

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Render as `apply_chat_template` does. `prompt` is its `add_generation_prompt`."""
        prepared = []
        for message in messages:
            if "reasoning_content" in message:
                message = self._with_reasoning(message)
            if self._needs_reasoning and message["role"] == "assistant":
                message = _NO_REASONING | message
            prepared.append(message)
        return self._run(prepared, tools or self._no_tools, prompt)

    @cached_property
    def _no_tools(self) -> Tools:
        """Choose what a chat without tools passes for them. Command R+'s template fails on None."""
        if not self._accepts(REPLY, None) and self._accepts(REPLY, []):
            return []
        return None

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Tell whether the template refuses a reply with no reasoning, as K2 Horizon's does."""
        if self._accepts(REPLY, self._no_tools):
            return False
        return self._accepts(REPLY | _NO_REASONING, self._no_tools)

    def _accepts(self, reply: Message, tools: Tools) -> bool:
        try:
            self._run([USER, reply], tools, False)
        except BadRecord:
            return False
        return True

    def _run(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        arguments = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        # Jinja's `render` would copy the globals first, which takes as long as a short chat.
        context = self._compiled.new_context(self._variables | arguments, shared=True)
        try:
            return "".join(self._compiled.root_render_func(context))
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(f"the chat template refuses this chat: {error}") from None

    def attempt(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Render a trial chat. The result is empty if the template refuses it."""
        # Some templates write calls only beside tool definitions, and some fail without any.
        candidates: list[Tools]
        if tools:
            candidates = [tools]
        elif self._has_tools and any("tool_calls" in message for message in messages):
            candidates = [_SPARE_TOOLS, None]
        else:
            candidates = [None, _SPARE_TOOLS]
        for candidate in candidates:
            with suppress(BadRecord):
                chat = [self.with_content(message) for message in messages]
                return self.render(chat, candidate, prompt)
        return ""

    def _with_reasoning(self, message: Message) -> Message:
        """Copy `message`, with its reasoning in every place where the template may look for it."""
        reasoning, content = message["reasoning_content"], message["content"]
        if not self._thought_part:
            return {**message, **dict.fromkeys(REASONING_KEYS, reasoning)}
        if not isinstance(content, list):
            content = [{"type": "text", "text": content}] if content else []
        kind, key = self._thought_part
        rest = {name: value for name, value in message.items() if name != "reasoning_content"}
        return {**rest, "content": [{"type": kind, key: reasoning}, *content]}

    @cached_property
    def _thought_part(self) -> tuple[str, str] | None:
        """Find the type and key of a content part for reasoning, if the template needs one."""

        def with_part(kind: str, key: str) -> str:
            parts = [{"type": kind, key: THOUGHT}, {"type": "text", "text": ANSWERED}]
            return self.attempt([USER, {**REPLY, "content": parts}])

        named = {**REPLY, **dict.fromkeys(REASONING_KEYS, THOUGHT)}
        with suppress(BadRecord):
            chat = [self.with_content(USER), self.with_content(named)]
            tools = _SPARE_TOOLS if self._has_tools else self._no_tools
            if THOUGHT in self._run(chat, tools, False):
                return None
        for kind in REASONING_KEYS:
            if kind not in self.words:
                continue
            for key in (kind, "text"):
                text = with_part(kind, key)
                # A template that does not know the part may print it, or take it for the answer.
                as_data = re.search(f"[\"']{THOUGHT}", text)
                as_answer = text == with_part("text", "text")
                if THOUGHT in text and ANSWERED in text and not (as_data or as_answer):
                    return kind, key
        return None

    def with_content(self, message: Message) -> Message:
        """Return `message`, with its text as a content part if the template reads nothing else."""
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
        chat = [
            {**message, "content": [{"type": "text", "text": message["content"]}]}
            for message in (USER, REPLY)
        ]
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

    def writes_last_thought(self, inline: bool, calls: bool) -> bool:
        """Tell whether the last reply's reasoning is written. `inline` puts it in <think> tags."""
        if (inline, calls) not in self._last_thoughts:
            reply = self.calls.trial[1] if calls and self.calls else REPLY
            tagged = f"<think>\n{THOUGHT}\n</think>\n\n{reply['content'] or ''}"
            thought = {"content": tagged} if inline else {"reasoning_content": THOUGHT}
            self._last_thoughts[inline, calls] = THOUGHT in self.attempt([USER, reply | thought])
        return self._last_thoughts[inline, calls]

    @cached_property
    def writes_text_of_last_call(self) -> bool:
        """Tell whether the template writes what a chat's last reply says before its call."""
        if not self.calls:
            return False
        return ANSWERED in self.attempt([USER, {**self.calls.trial[1], "content": ANSWERED}])

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Tell whether a function's schema may come without its {"type", "function"} wrapper."""
        return "tool3917" in self.attempt([USER, REPLY], [_TOOL])

    @cached_property
    def calls(self) -> CallStyle | None:
        """Find the template's style of tool calls, or None if it has no place for them."""
        styles = []
        for ids in (False, True):
            style = self._call_style(ids)
            if style is not None:
                styles.append(style)
        # A style whose result gets written wins, and of equals the first, which needs no ids.
        return max(styles, key=lambda style: RESULT in self.attempt(style.trial), default=None)

    def _call_style(self, ids: bool) -> CallStyle | None:
        as_object = {"key": ARGUMENT}
        as_string = json.dumps(as_object)

        def written(arguments: Any, content: str | None) -> str:
            return self.attempt(_tool_use(arguments, ids, content)[:2])

        for content, arguments in product(("", None), (as_object, as_string)):
            text = written(arguments, content)
            if ARGUMENT in text:
                from_null = written(arguments, None)
                return CallStyle(
                    objects=arguments is as_object,
                    strings=written(as_string, content) == text,
                    ids=ids,
                    with_text=content is not None,
                    with_null=ARGUMENT in from_null and len(from_null) <= len(text),
                    trial=_tool_use(arguments, ids, content),
                )
        return None

    @cached_property
    def result_trial(self) -> list[Message]:
        """Return a trial chat that ends in a tool's result."""
        if self.calls:
            return self.calls.trial
        _, _, result = _tool_use({}, ids=False)
        return [USER, REPLY, result]

    @cached_property
    def takes_results(self) -> bool:
        return RESULT in self.attempt([*self.result_trial, REPLY])

    @cached_property
    def quotes_results(self) -> bool:
        """Tell whether the template writes a tool's result as JSON."""
        return f'"{RESULT}"' in self.attempt(self.result_trial)


def check_row_args(names: Iterable[str], tokenizer: Any) -> None:
    """Refuse a row's variables that would replace its chat, a special token or a function."""
    for name in names:
        if name in (*_OWN_ARGUMENTS, *_FUNCTIONS) or name in tokenizer.special_tokens_map:
            raise BadRecord(f"a row's chat_template_kwargs cannot set '{name}'")


@lru_cache(maxsize=16)
def words_of(source: str) -> frozenset[str]:
    """Return the words of a template. It cannot read a variable whose name is not among them."""
    return frozenset(re.findall(r"\w+", source))


@lru_cache(maxsize=16)  # so that it warns once, though a run makes several Templates of a source
def _check_unread_args(source: str, environment: Any, names: tuple[str, ...]) -> None:
    """Refuse a variable that the template never reads, as Jinja would ignore such a typo.

    So would another family's name for a switch, such as `enable_thinking` for `thinking`. A name
    that is like none of the template's may be meant for another model of the sweep.
    """
    from jinja2.meta import find_undeclared_variables

    for name in names:
        if name in words_of(source):
            continue
        problem = f"data.template_args.{name} has no effect, as the chat template does not read it."
        unset = find_undeclared_variables(environment.parse(source)) - {*_OWN_ARGUMENTS, *names}
        hint = misspelt(str(name), unset)
        for variable in sorted(unset):
            if str(name).removeprefix("enable_") == variable.removeprefix("enable_"):
                hint = f" Did you mean '{variable}'?"
        if hint:
            raise ConfigError(problem + hint)
        warn(problem)


def _tool_use(arguments: Any, ids: bool, content: str | None = "") -> list[Message]:
    """Make a trial chat of a question, a tool call and its result."""
    call = {"type": "function", "function": {"name": CALLED, "arguments": arguments}}
    result = {"role": "tool", "content": RESULT}
    if ids:
        call["id"] = result["tool_call_id"] = "call00001"
        result["name"] = CALLED
    return [USER, {"role": "assistant", "content": content, "tool_calls": [call]}, result]
