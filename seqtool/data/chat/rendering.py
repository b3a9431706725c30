"""One conversation to its render, with the stretches of text that are the assistant's."""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

from PIL.Image import Image

from seqtool.config import DataConfig
from seqtool.data.chat.channels import Stretch, harmony_stretches, plain_stretches
from seqtool.data.chat.conversation import Conversation, spell_out
from seqtool.data.chat.delimiters import Delimiters, marker_pattern
from seqtool.data.chat.findings import (
    account_for_losses,
    flag_empty_replies,
    flag_lost_reasoning,
    flag_unread,
    flag_unused_weights,
)
from seqtool.data.chat.fitting import (
    add_flag,
    fit_harmony_opening,
    fit_messages,
    fit_tools,
    join_results,
)
from seqtool.data.chat.keys import CUT
from seqtool.data.chat.messages import Message, read_template_args, read_tools, role_order_fault
from seqtool.data.chat.placeholders import count_images, place_images
from seqtool.data.chat.slots import SlotFinder
from seqtool.data.chat.template import Template, Tools, check_row_args, words_of
from seqtool.data.chat.turns import Turn, TurnFinder, cut_off
from seqtool.errors import BadRecord, ConfigError
from seqtool.types import TokenizerInfo

_MOST_DIALECTS = 64  # a cache's limit, as each row can bring template variables of its own


@dataclass(slots=True)
class Rendered:
    text: str
    stretches: list[Stretch]  # the scored ones, in order
    turn_ends: list[int]  # where each scored end-of-turn token ends in `text`
    has_channels: bool
    images: list[Image]
    flags: dict[str, str]
    own_texts: dict[int, int]  # a turn's start -> how much of it the template wrote
    reply: int = 0  # in the render of one reply, its number from 1


class _Chat(NamedTuple):
    """A conversation's full messages, before they are adapted to any template."""

    conversation: Conversation
    given: list[Message]
    scored: dict[int, float]  # the weights, by index into `given`
    harmony: bool
    images: list[Image]
    tools: Tools
    row_args: str


class _Dialect:
    """A template with one set of variables, and what trial renders have shown about it."""

    def __init__(self, template: Template, markers: re.Pattern[str], eos: str | None) -> None:
        self.template = template
        self.slots = SlotFinder(template)
        self._markers, self._eos = markers, eos

    @cached_property
    def turns(self) -> TurnFinder:
        return TurnFinder(Delimiters(self.template, self._markers, self._eos))


class Renderer:
    """Renders conversations with one template, and finds the assistant's text in each render."""

    def __init__(self, vocabulary: TokenizerInfo, data: DataConfig, trains: bool) -> None:
        self._tokenizer, self._processor = vocabulary.tokenizer, vocabulary.processor
        self._data, self._trains = data, trains
        self._appends_eos = trains if data.append_eos is None else data.append_eos
        learns_analysis = data.channels is None or "analysis" in data.channels
        self._expects_reasoning = trains and data.turns in ("all", "auto") and learns_analysis
        self._dialects: dict[tuple[bool, bool, str], _Dialect] = {}

    def render(self, conversation: Conversation) -> Rendered:
        """The whole chat."""
        chat, flags = self._full_chat(conversation)
        return self._rendered(chat, flags)

    def render_replies(self, conversation: Conversation) -> Iterator[Rendered]:
        """For each scored reply, the chat that ends with it. Without any, the whole chat."""
        chat, flags = self._full_chat(conversation)
        replies = [at for at, message in enumerate(chat.given) if message["role"] == "assistant"]
        if chat.scored.keys().isdisjoint(replies):
            yield self._rendered(chat, flags)
            return
        # What is wrong with the keys and the replies shows only in the chat as a whole.
        template = self._dialect(chat.tools is not None, bool(chat.images), chat.row_args).template
        messages = fit_messages(template, chat.given, chat.harmony, {})
        self._whole_render(template, chat, messages, fit_tools(template, chat.tools), flags)
        new_from = 0
        for number, index in enumerate(replies, 1):
            if index not in chat.scored:
                continue
            given = chat.given[: index + 1]
            images = chat.images[: count_images(given)] if chat.images else []
            so_far = chat._replace(given=given, scored={index: chat.scored[index]}, images=images)
            try:
                rendered = self._rendered(so_far, flags, new_from)
            except BadRecord as error:
                raise BadRecord(
                    f"up to reply {number}, for data.turns={self._data.turns}: {error}"
                ) from None
            rendered.reply, new_from, flags = number, index + 1, {}
            yield rendered

    def _full_chat(self, conversation: Conversation) -> tuple[_Chat, dict[str, str]]:
        flags: dict[str, str] = {}
        tools = read_tools(conversation.tools)
        row_args = self._row_args(conversation, tools is not None, flags)
        if conversation.harmony:
            template = self._dialect(tools is not None, False, row_args).template
            opened = fit_harmony_opening(template, conversation.messages)
            conversation = replace(conversation, messages=opened)
        given, scored, harmony = spell_out(conversation, self._data.turns, flags)
        given, images = place_images(
            given, conversation, self._processor is not None, self._data.max_image_pixels
        )
        chat = _Chat(conversation, given, scored, harmony, images, tools, row_args)
        self._remove_end_tokens(chat, flags)
        return chat, flags

    def _remove_end_tokens(self, chat: _Chat, flags: dict[str, str]) -> None:
        """A reply that was decoded with its end-of-turn token would get a second one."""
        for index, message in enumerate(chat.given):
            if message["role"] != "assistant" or not isinstance(message["content"], str):
                continue
            content = message["content"].rstrip()
            if not content.endswith(self._special_texts):
                continue
            dialect = self._dialect(chat.tools is not None, bool(chat.images), chat.row_args)
            for stop in dialect.turns.delimiters.last_stops:
                # A batch of samples may be padded with further copies of that token.
                while content.rstrip().endswith(stop):
                    content = content.rstrip().removesuffix(stop)
                    chat.given[index] = {**message, "content": content}
                    flags["special-token"] = f"{stop} ends a reply's text, and is written only once"

    def _whole_render(
        self,
        template: Template,
        chat: _Chat,
        messages: list[Message],
        tools: Tools,
        flags: dict[str, str],
    ) -> tuple[str, list[Message], list[int] | None]:
        """As `_render`, with the flags that concern the chat as it was read."""
        read, given = chat.conversation, chat.given
        fault = role_order_fault(tuple([message["role"] for message in given]))
        try:
            text, messages, origins = _render(template, given, messages, tools)
        except BadRecord as error:
            raise BadRecord(f"{error} ({fault})" if fault else str(error)) from None
        if fault:
            flags["role-order"] = fault
        flag_unread(template, read.messages, messages, tools, text, flags)
        if not self._trains:
            flag_unused_weights(read.messages, flags)
        flag_empty_replies(template, given, chat.scored, read.first_scored > 0, flags)
        return text, messages, origins

    def _rendered(
        self, chat: _Chat, flags: dict[str, str], new_from: int | None = None
    ) -> Rendered:
        """Render a chat. In one reply's render, `new_from` is the first new message."""
        _, given, scored, harmony, images, tools, row_args = chat
        dialect = self._dialect(tools is not None, bool(images), row_args)
        template = dialect.template

        messages, tools = fit_messages(template, given, harmony, flags), fit_tools(template, tools)
        if new_from is None:
            text, messages, origins = self._whole_render(template, chat, messages, tools, flags)
        else:
            text, messages, origins = _render(template, given, messages, tools)
        if origins:
            given = [given[index] for index in origins]
            scored = {at: scored[index] for at, index in enumerate(origins) if index in scored}
            new_from = new_from and bisect_left(origins, new_from)
        if tools and _is_render(text, template, messages):
            add_flag(flags, "dropped-tools", "the template has no place for tool definitions")
        slot_map = dialect.slots.find(messages, tools, text)
        has_losses = account_for_losses(
            template, messages, slot_map, scored, harmony, flags, new_from
        )
        if has_losses and self._expects_reasoning and new_from is None:
            flag_lost_reasoning(template, messages, slot_map, scored, flags)
        for field in slot_map.fields:
            if special := self._special_tokens.search(field.text):
                role = messages[field.message]["role"]
                flags["special-token"] = f"{special[0]} in the text of a {role} message"
                break

        wanted = self._data.channels
        has_channels = harmony or template.is_harmony or wanted is not None
        rendered = Rendered(text, [], [], has_channels, images, flags, {})
        turns = dialect.turns.find(messages, text, slot_map)
        for turn, following in zip_longest(turns, turns[1:]):
            if turn.message not in scored:
                continue
            goes_on = following is not None and following.message == turn.message
            is_cut = CUT in given[turn.message] and not goes_on
            if is_cut:
                turn = cut_off(turn, given[turn.message], text, slot_map)
            elif self._appends_eos and turn.stop == turn.end:
                text, turn = self._closed(text, turn, given[turn.message], dialect.turns.delimiters)
                rendered.text = text
            rendered.own_texts[turn.start] = turn.own_text - turn.start
            if template.is_harmony:
                stretches = harmony_stretches(text, turn)
            elif has_channels:
                stretches = plain_stretches(
                    text, turn, slot_map, "tool_calls" in given[turn.message]
                )
            else:
                stretches = [Stretch(turn.start, turn.end, "", text[turn.start : turn.stop])]
            if wanted is not None:
                last_is_wanted = stretches[-1].channel in wanted
                stretches = [stretch for stretch in stretches if stretch.channel in wanted]
            if self._trains and (weight := scored[turn.message]) != 1:
                stretches = [stretch._replace(weight=weight) for stretch in stretches]
            rendered.stretches += stretches
            if is_cut:
                continue
            if turn.stop < turn.end:
                if wanted is None or last_is_wanted:
                    rendered.turn_ends.append(turn.end)
            elif not following or following.start != turn.end:  # or else the next reply goes on
                flags["missing-eos"] = "the chat template puts no end-of-turn token after a reply"
        return rendered

    def _closed(
        self, text: str, turn: Turn, message: Message, delimiters: Delimiters
    ) -> tuple[str, Turn]:
        """The render and a turn that lacks an end token, with the token that the model stops at."""
        closer = delimiters.call_closer if "tool_calls" in message else delimiters.reply_closer
        token = closer.lstrip()
        if token not in self._added_texts:
            return text, turn
        if not text[turn.end :].strip():
            text = text[: turn.end] + closer
        if not text.startswith(closer, turn.end):
            return text, turn
        end = turn.end + len(closer)
        return text, turn._replace(stop=end - len(token), end=end)

    @cached_property
    def _added_texts(self) -> frozenset[str]:
        return frozenset(self._tokenizer.get_added_vocab())

    @cached_property
    def _special_texts(self) -> tuple[str, ...]:
        added = self._tokenizer.added_tokens_decoder.values()
        return tuple(token.content for token in added if token.special and token.content.strip())

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._special_texts)) or "(?!)")

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return marker_pattern(self._tokenizer)

    def _row_args(self, conversation: Conversation, tools: bool, flags: dict[str, str]) -> str:
        """The row's variables that a template may read, as JSON: the key to their dialect."""
        if conversation.template_args is None:
            return "{}"
        words = words_of(self._source(tools))
        if isinstance(source := getattr(self._processor, "chat_template", None), str):
            words |= words_of(source)
        given = read_template_args(conversation.template_args)
        check_row_args(given, self._tokenizer)
        if unread := [name for name in given if name not in words]:
            names = ", ".join(repr(name[:40]) for name in unread[:8])
            flags["unknown-key"] = f"the template does not read {names} of chat_template_kwargs"
        return json.dumps({name: given[name] for name in sorted(given) if name in words})

    def _dialect(self, tools: bool, images: bool, row_args: str) -> _Dialect:
        if (key := (tools, images, row_args)) not in self._dialects:
            if len(self._dialects) == _MOST_DIALECTS:
                self._dialects.clear()
            self._dialects[key] = self._learn_dialect(*key)
        return self._dialects[key]

    def _learn_dialect(self, tools: bool, images: bool, row_args: str) -> _Dialect:
        """A model can have one template for tools, and its processor another for images."""
        settings = self._tokenizer, self._data, tools, json.loads(row_args)
        template = Template(self._source(tools), *settings)
        if images and not template.takes_parts:
            source = getattr(self._processor, "chat_template", None)
            if not isinstance(source, str):
                raise BadRecord("the chat template has no place for images")
            template = Template(source, *settings)
        return _Dialect(template, self._markers, self._tokenizer.eos_token)

    def _source(self, tools: bool) -> str:
        return template_source(self._tokenizer, "These records are chats", tools)


def template_source(tokenizer: Any, needed_as: str, tools: bool = False) -> str:
    """The tokenizer's chat template. `needed_as` opens the message if it has none."""
    source = getattr(tokenizer, "chat_template", None)
    if isinstance(source, dict):
        source = (tools and source.get("tool_use")) or source.get("default")
    if not source:
        raise ConfigError(
            f"{needed_as}, but the model's tokenizer has no chat template. Use an "
            "instruct model, such as model=HuggingFaceTB/SmolLM2-135M-Instruct, or give a "
            "template with model.chat_template=<file.jinja>."
        )
    return str(source)


def _render(
    template: Template, given: list[Message], messages: list[Message], tools: Tools
) -> tuple[str, list[Message], list[int] | None]:
    """The render and its messages; and, if results had to be joined, their indices in `given`."""
    try:
        return template.render(messages, tools), messages, None
    except BadRecord:
        # Many templates insist that the roles take turns.
        joined, origins = join_results(given, messages)
        if len(joined) == len(messages):
            raise
        return template.render(joined, tools), joined, origins


def _is_render(text: str, template: Template, messages: list[Message]) -> bool:
    """Whether `text` is also the render without tool definitions."""
    try:
        return template.render(messages) == text
    except BadRecord:
        return False
