"""One conversation to its render, with the stretches of text that are the assistant's."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from PIL.Image import Image

from seqtool.config import DataConfig
from seqtool.data.chat.channels import Stretch, harmony_stretches, plain_stretches
from seqtool.data.chat.conversation import Conversation, spell_out
from seqtool.data.chat.fitting import add_flag, fit_harmony_opening, fit_messages, fit_tools
from seqtool.data.chat.messages import Message, read_tools, role_order_fault
from seqtool.data.chat.placeholders import place_images
from seqtool.data.chat.slots import SlotFinder, SlotMap
from seqtool.data.chat.template import Template
from seqtool.data.chat.turns import TurnFinder
from seqtool.errors import BadRecord, ConfigError
from seqtool.types import TokenizerInfo


@dataclass(slots=True)
class Rendered:
    text: str
    stretches: list[Stretch]  # the scored ones, in order
    turn_ends: list[int]  # where each scored end-of-turn token ends in `text`
    has_channels: bool
    images: list[Image]
    flags: dict[str, str]


class _Dialect:
    """A template, and what was learnt of it."""

    def __init__(self, source: str, tokenizer: Any, data: DataConfig) -> None:
        self.template = Template(source, tokenizer, data)
        self.slots = SlotFinder(self.template)
        self._tokenizer = tokenizer

    @cached_property
    def turns(self) -> TurnFinder:
        return TurnFinder(self.template, self._tokenizer)


class Renderer:
    """Renders conversations with one template, and finds the assistant's text in each render."""

    def __init__(self, vocabulary: TokenizerInfo, data: DataConfig) -> None:
        self._tokenizer, self._processor = vocabulary.tokenizer, vocabulary.processor
        self._data = data
        self._dialects: dict[tuple[bool, bool], _Dialect] = {}

    def render(self, conversation: Conversation) -> Rendered:
        tools = read_tools(conversation.tools)
        if conversation.harmony:
            template = self._dialect(tools is not None, False).template
            opened = fit_harmony_opening(template, conversation.messages)
            conversation = replace(conversation, messages=opened)
        given, scored, harmony = spell_out(conversation, self._data.turns)
        given, images = place_images(
            given, conversation, self._processor is not None, self._data.max_image_pixels
        )
        dialect = self._dialect(tools is not None, bool(images))
        template = dialect.template

        flags: dict[str, str] = {}
        messages, tools = fit_messages(template, given, harmony, flags), fit_tools(template, tools)
        fault = role_order_fault(tuple([message["role"] for message in given]))
        try:
            text = template.render(messages, tools)
        except BadRecord as error:
            raise BadRecord(f"{error} ({fault})" if fault else str(error)) from None
        if fault:
            flags["role-order"] = fault
        if tools and template.attempt(messages) == text:
            add_flag(flags, "dropped-tools", "the template has no place for tool definitions")
        layout = dialect.slots.find(messages, tools, text)
        _account_for_losses(template, messages, layout, scored, flags)
        for field in layout.fields:
            if special := self._special_tokens.search(field.text):
                role = messages[field.message]["role"]
                flags["special-token"] = f"{special[0]} in the text of a {role} message"
                break

        wanted = self._data.channels
        has_channels = harmony or template.is_harmony or wanted is not None
        rendered = Rendered(text, [], [], has_channels, images, flags)
        for turn in dialect.turns.find(messages, text, layout):
            if turn.message not in scored:
                continue
            if template.is_harmony:
                stretches = harmony_stretches(text, turn)
            elif has_channels:
                stretches = plain_stretches(text, turn, layout, "tool_calls" in given[turn.message])
            else:
                stretches = [Stretch(turn.start, turn.end, "", text[turn.start : turn.stop])]
            rendered.stretches += [s for s in stretches if wanted is None or s.channel in wanted]
            if turn.stop == turn.end:
                flags["missing-eos"] = "the chat template puts no end-of-turn token after a reply"
            elif wanted is None or stretches[-1].channel in wanted:
                rendered.turn_ends.append(turn.end)
        return rendered

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special and token.content.strip()]
        return re.compile("|".join(map(re.escape, special)) or "(?!)")

    def _dialect(self, tools: bool, images: bool) -> _Dialect:
        """A model can have one template for tools, and its processor another for images."""
        if dialect := self._dialects.get((tools, images)):
            return dialect
        source = getattr(self._tokenizer, "chat_template", None)
        if isinstance(source, dict):
            source = (tools and source.get("tool_use")) or source.get("default")
        if not source:
            raise ConfigError(
                "These records are chats, but the model's tokenizer has no chat template. Use an "
                "instruct model, such as model=HuggingFaceTB/SmolLM2-135M-Instruct, or give a "
                "template with model.chat_template=<file.jinja>."
            )
        dialect = _Dialect(source, self._tokenizer, self._data)
        if images and not dialect.template.takes_parts:
            source = getattr(self._processor, "chat_template", None)
            if not isinstance(source, str):
                raise BadRecord("the chat template has no place for images")
            dialect = _Dialect(source, self._tokenizer, self._data)
        self._dialects[tools, images] = dialect
        return dialect


def _account_for_losses(
    template: Template,
    messages: list[Message],
    layout: SlotMap,
    scored: set[int],
    flags: dict[str, str],
) -> None:
    """Text that the template leaves out is an error in a scored turn, and flagged elsewhere."""
    shown = {number for number, _, _ in layout.slots}.union(layout.unmarked)
    if len(shown) == len(layout.fields):
        return
    for number, (index, kind, text) in enumerate(layout.fields):
        if number in shown or not text:
            continue
        message = messages[index]
        if kind == "thought":
            # Dropping the thoughts of earlier turns is how reasoning models are meant to run.
            if index == len(messages) - 1 or not template.takes_reasoning:
                add_flag(flags, "dropped-content", "the template leaves out reasoning")
            continue
        what = "the text" if kind == "content" else "a tool call"
        # gpt-oss takes what is said before a call for a thought, so the turn is still there.
        if index in scored and (kind != "content" or "tool_calls" not in message):
            raise BadRecord(f"the chat template leaves out {what} of the reply in message {index}")
        rule = "dropped-content" if kind == "content" else "dropped-tools"
        rule = "dropped-tools" if message["role"] == "tool" else rule
        add_flag(flags, rule, f"the template leaves out {what} of a {message['role']} message")
