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
from seqtool.data.chat.delimiters import Delimiters, any_of, marker_pattern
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
from seqtool.data.chat.slots import SlotFinder, SlotMap
from seqtool.data.chat.template import Template, Tools, check_row_args, words_of
from seqtool.data.chat.turns import Turn, TurnFinder, cut_off
from seqtool.errors import BadRecord, ConfigError
from seqtool.types import TokenizerInfo

_MOST_DIALECTS = 64  # a cache's limit, as each row can bring template variables of its own


@dataclass(slots=True)
class Rendered:
    """A rendered chat has the template's text, and the stretches of it that are scored."""

    text: str
    stretches: list[Stretch]  # the scored ones, in order
    turn_ends: list[int]  # where each scored end-of-turn token ends in `text`
    has_channels: bool
    images: list[Image]
    flags: dict[str, str]
    own_texts: dict[int, int]  # a turn's start -> how much of it the template wrote
    reply: int = 0  # in the render of one reply, its number from 1


class _Chat(NamedTuple):
    """A `_Chat` has a conversation's full messages, before they are adapted to any template."""

    conversation: Conversation
    messages: list[Message]
    scored: dict[int, float]  # the weights, by index into `messages`
    harmony: bool
    images: list[Image]
    tools: Tools
    row_args: str


class _Dialect:
    """A dialect is a template with one set of variables, and what trial renders show about it."""

    def __init__(self, template: Template, markers: re.Pattern[str], eos: str | None) -> None:
        self.template = template
        self.slots = SlotFinder(template)
        self._markers = markers
        self._eos = eos

    @cached_property
    def turns(self) -> TurnFinder:
        return TurnFinder(Delimiters(self.template, self._markers, self._eos))


class Renderer:
    """A renderer applies a model's template, and finds the assistant's text in each render."""

    def __init__(self, vocabulary: TokenizerInfo, data: DataConfig, trains: bool) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._processor = vocabulary.processor
        self._data = data
        self._trains = trains
        self._appends_eos = trains if data.append_eos is None else data.append_eos
        learns_analysis = data.channels is None or "analysis" in data.channels
        self._expects_reasoning = trains and data.turns in ("all", "auto") and learns_analysis
        self._dialects: dict[tuple[bool, bool, str], _Dialect] = {}

    def render(self, conversation: Conversation) -> Rendered:
        """Render the whole chat."""
        chat, flags = self._full_chat(conversation)
        return self._rendered(chat, flags)

    def render_replies(self, conversation: Conversation) -> Iterator[Rendered]:
        """Render, for each scored reply, the chat that ends with it; or else the whole chat."""
        chat, flags = self._full_chat(conversation)
        roles = [message["role"] for message in chat.messages]
        replies = [index for index, role in enumerate(roles) if role == "assistant"]
        if chat.scored.keys().isdisjoint(replies):
            yield self._rendered(chat, flags)
            return
        # What is wrong with the keys and the replies shows only in the chat as a whole.
        template = self._dialect_of(chat).template
        fitted = fit_messages(template, chat.messages, chat.harmony, {})
        self._whole_render(template, chat, fitted, fit_tools(template, chat.tools), flags)
        new_from = 0
        for number, index in enumerate(replies, 1):
            if index not in chat.scored:
                continue
            messages = chat.messages[: index + 1]
            images = chat.images[: count_images(messages)] if chat.images else []
            scored = {index: chat.scored[index]}
            so_far = chat._replace(messages=messages, scored=scored, images=images)
            try:
                rendered = self._rendered(so_far, flags, new_from)
            except BadRecord as error:
                raise BadRecord(
                    f"up to reply {number}, for data.turns={self._data.turns}: {error}"
                ) from None
            rendered.reply = number
            new_from = index + 1
            flags = {}  # The flags of the whole chat go with its first render only.
            yield rendered

    def _full_chat(self, conversation: Conversation) -> tuple[_Chat, dict[str, str]]:
        flags: dict[str, str] = {}
        tools = read_tools(conversation.tools)
        row_args = self._row_args(conversation, tools is not None, flags)
        if conversation.harmony:
            template = self._dialect(tools is not None, False, row_args).template
            opened = fit_harmony_opening(template, conversation.messages)
            conversation = replace(conversation, messages=opened)
        messages, scored, harmony = spell_out(conversation, self._data.turns, flags)
        messages, images = place_images(
            messages, conversation, self._processor is not None, self._data.max_image_pixels
        )
        chat = _Chat(conversation, messages, scored, harmony, images, tools, row_args)
        self._remove_end_tokens(chat, flags)
        return chat, flags

    def _remove_end_tokens(self, chat: _Chat, flags: dict[str, str]) -> None:
        """Remove the end-of-turn token that a reply was decoded with, or it would get two."""
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or not isinstance(message["content"], str):
                continue
            content = message["content"].rstrip()
            if not content.endswith(self._special_texts):
                continue
            for stop in self._dialect_of(chat).turns.delimiters.last_stops:
                # A batch of samples may be padded with further copies of that token.
                while content.rstrip().endswith(stop):
                    content = content.rstrip().removesuffix(stop)
                    chat.messages[index] = {**message, "content": content}
                    flags["special-token"] = f"{stop} ends a reply's text, and is written only once"

    def _whole_render(
        self,
        template: Template,
        chat: _Chat,
        messages: list[Message],
        tools: Tools,
        flags: dict[str, str],
    ) -> tuple[str, list[Message], list[int] | None]:
        """Do as `_render` does, and add the flags that concern the chat as it was read."""
        conversation = chat.conversation
        fault = role_order_fault(tuple([message["role"] for message in chat.messages]))
        try:
            text, messages, origins = _render(template, chat.messages, messages, tools)
        except BadRecord as error:
            raise BadRecord(f"{error} ({fault})" if fault else str(error)) from None
        if fault:
            flags["role-order"] = fault
        flag_unread(template, conversation.messages, messages, tools, text, flags)
        if not self._trains:
            flag_unused_weights(conversation.messages, flags)
        is_side = conversation.first_scored > 0
        flag_empty_replies(template, chat.messages, chat.scored, is_side, flags)
        return text, messages, origins

    def _rendered(
        self, chat: _Chat, flags: dict[str, str], new_from: int | None = None
    ) -> Rendered:
        """Render a chat. In one reply's render, `new_from` is the first new message."""
        dialect = self._dialect_of(chat)
        template = dialect.template
        unfitted, scored = chat.messages, chat.scored

        messages = fit_messages(template, unfitted, chat.harmony, flags)
        tools = fit_tools(template, chat.tools)
        if new_from is None:
            text, messages, origins = self._whole_render(template, chat, messages, tools, flags)
        else:
            text, messages, origins = _render(template, unfitted, messages, tools)
        if origins:  # Tool results were joined, so the messages have new indices.
            unfitted = [unfitted[old] for old in origins]
            scored = {new: scored[old] for new, old in enumerate(origins) if old in scored}
            if new_from:
                new_from = bisect_left(origins, new_from)

        if tools and _is_render(text, template, messages):
            add_flag(flags, "dropped-tools", "the template has no place for tool definitions")
        slot_map = dialect.slots.find(messages, tools, text)
        has_losses = account_for_losses(
            template, messages, slot_map, scored, chat.harmony, flags, new_from
        )
        if has_losses and self._expects_reasoning and new_from is None:
            flag_lost_reasoning(template, messages, slot_map, scored, flags)
        self._flag_special_token(messages, slot_map, flags)

        has_channels = chat.harmony or template.is_harmony or self._data.channels is not None
        rendered = Rendered(
            text,
            stretches=[],
            turn_ends=[],
            has_channels=has_channels,
            images=chat.images,
            flags=flags,
            own_texts={},
        )
        turns = dialect.turns.find(messages, text, slot_map)
        for turn, following in zip_longest(turns, turns[1:]):
            if turn.message in scored:
                message, weight = unfitted[turn.message], scored[turn.message]
                self._add_turn(rendered, turn, following, message, weight, dialect, slot_map)
        return rendered

    def _flag_special_token(
        self, messages: list[Message], slot_map: SlotMap, flags: dict[str, str]
    ) -> None:
        for field in slot_map.fields:
            special = self._special_tokens.search(field.text)
            if special:
                role = messages[field.message]["role"]
                flags["special-token"] = f"{special[0]} in the text of a {role} message"
                return

    def _add_turn(
        self,
        rendered: Rendered,
        turn: Turn,
        following: Turn | None,
        message: Message,
        weight: float,
        dialect: _Dialect,
        slot_map: SlotMap,
    ) -> None:
        """Add a scored turn's stretches and its end-of-turn token to `rendered`."""
        goes_on = following is not None and following.message == turn.message
        is_cut = CUT in message and not goes_on
        if is_cut:
            turn = cut_off(turn, message, rendered.text, slot_map)
        elif self._appends_eos and turn.stop == turn.end:
            delimiters = dialect.turns.delimiters
            rendered.text, turn = self._closed(rendered.text, turn, message, delimiters)
        rendered.own_texts[turn.start] = turn.own_text - turn.start

        text = rendered.text
        if dialect.template.is_harmony:
            stretches = harmony_stretches(text, turn)
        elif rendered.has_channels:
            stretches = plain_stretches(text, turn, slot_map, "tool_calls" in message)
        else:
            stretches = [Stretch(turn.start, turn.end, "", text[turn.start : turn.stop])]
        channels = self._data.channels
        scores_the_end = channels is None or stretches[-1].channel in channels
        if channels is not None:
            stretches = [stretch for stretch in stretches if stretch.channel in channels]
        if self._trains and weight != 1:
            stretches = [stretch._replace(weight=weight) for stretch in stretches]
        rendered.stretches += stretches

        if is_cut:
            return
        if turn.stop < turn.end:
            if scores_the_end:
                rendered.turn_ends.append(turn.end)
        elif following is None or following.start != turn.end:  # Or else the next reply goes on.
            note = "the chat template puts no end-of-turn token after a reply"
            rendered.flags["missing-eos"] = note

    def _closed(
        self, text: str, turn: Turn, message: Message, delimiters: Delimiters
    ) -> tuple[str, Turn]:
        """Give a turn that lacks an end token the one that the model stops at.

        The token is added to the render if nothing follows the turn. Returns the render and the
        turn.
        """
        if "tool_calls" in message:
            closer = delimiters.call_closer
        else:
            closer = delimiters.reply_closer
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
        return any_of(self._special_texts)

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return marker_pattern(self._tokenizer)

    def _row_args(self, conversation: Conversation, tools: bool, flags: dict[str, str]) -> str:
        """Return the row's variables that a template may read, as JSON, to key their dialect."""
        if conversation.template_args is None:
            return "{}"
        words = words_of(self._source(tools))
        source = getattr(self._processor, "chat_template", None)
        if isinstance(source, str):
            words |= words_of(source)
        variables = read_template_args(conversation.template_args)
        check_row_args(variables, self._tokenizer)
        unread = [name for name in variables if name not in words]
        if unread:
            names = ", ".join(repr(name[:40]) for name in unread[:8])
            flags["unknown-key"] = f"the template does not read {names} of chat_template_kwargs"
        return json.dumps({name: variables[name] for name in sorted(variables) if name in words})

    def _dialect_of(self, chat: _Chat) -> _Dialect:
        return self._dialect(chat.tools is not None, bool(chat.images), chat.row_args)

    def _dialect(self, tools: bool, images: bool, row_args: str) -> _Dialect:
        key = (tools, images, row_args)
        if key not in self._dialects:
            if len(self._dialects) == _MOST_DIALECTS:
                self._dialects.clear()
            self._dialects[key] = self._learn_dialect(tools, images, row_args)
        return self._dialects[key]

    def _learn_dialect(self, tools: bool, images: bool, row_args: str) -> _Dialect:
        """Choose and examine a template. Tools and images may each have one of their own."""
        variables = json.loads(row_args)
        template = Template(self._source(tools), self._tokenizer, self._data, tools, variables)
        if images and not template.takes_parts:
            source = getattr(self._processor, "chat_template", None)
            if not isinstance(source, str):
                raise BadRecord("the chat template has no place for images")
            template = Template(source, self._tokenizer, self._data, tools, variables)
        return _Dialect(template, self._markers, self._tokenizer.eos_token)

    def _source(self, tools: bool) -> str:
        return template_source(self._tokenizer, "These records are chats", tools)


def template_source(tokenizer: Any, needed_as: str, tools: bool = False) -> str:
    """Return the tokenizer's chat template. `needed_as` opens the message if it has none."""
    source = getattr(tokenizer, "chat_template", None)
    if isinstance(source, dict):
        name = "tool_use" if tools and source.get("tool_use") else "default"
        source = source.get(name)
    if not source:
        raise ConfigError(
            f"{needed_as}, but the model's tokenizer has no chat template. Use an "
            "instruct model, such as model=HuggingFaceTB/SmolLM2-135M-Instruct, or give a "
            "template with model.chat_template=<file.jinja>."
        )
    return str(source)


def _render(
    template: Template, unfitted: list[Message], messages: list[Message], tools: Tools
) -> tuple[str, list[Message], list[int] | None]:
    """Return the render and its messages, and their indices in `unfitted` if any were joined."""
    try:
        return template.render(messages, tools), messages, None
    except BadRecord:
        # Many templates insist that the roles take turns.
        joined, origins = join_results(unfitted, messages)
        if len(joined) == len(messages):
            raise
        return template.render(joined, tools), joined, origins


def _is_render(text: str, template: Template, messages: list[Message]) -> bool:
    """Tell whether `text` is also the render without tool definitions."""
    try:
        return template.render(messages) == text
    except BadRecord:
        return False
