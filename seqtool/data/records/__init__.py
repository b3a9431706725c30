"""A record is a row whose shape is known and whose cells are checked."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from seqtool.data.chat import Conversation
from seqtool.types import Ints, Shape, TokenizedSequence


class UnreadList(NamedTuple):
    """A column that holds a list and is not read, kept to be compared with the token counts."""

    lengths: set[int]
    rule: str  # the rule that it breaks if it lines up with the tokens


@dataclass(slots=True, eq=False)
class _Record:
    shape: Shape
    label: int | None = field(default=None, kw_only=True)
    weight: float | None = field(default=None, kw_only=True)  # read only for training
    flags: dict[str, str] = field(default_factory=dict, kw_only=True)
    cut: Collection[int] = field(default=(), kw_only=True)  # the sides whose sampling was cut off
    # After tokenising, an unread list that has an entry for each token is flagged.
    unread: dict[str, UnreadList] | None = field(default=None, kw_only=True)


@dataclass(slots=True, eq=False)
class TextRecord(_Record):
    text: str


@dataclass(slots=True, eq=False)
class PromptRecord(_Record):
    """A completion, group or pair of plain strings."""

    prompt: str
    sides: list[str]


@dataclass(slots=True, eq=False)
class ChatRecord(_Record):
    """A chat, or a completion, group or pair of messages. Each side includes the prompt."""

    sides: list[Conversation]


@dataclass(slots=True, eq=False)
class TokenRecord(_Record):
    sides: list[TokenizedSequence]
    # The sides are then the documents of one row, which `protocol.window` applies to. Most rows
    # have one. A packed row has several, which get one score and do not attend to each other.
    is_document: bool = False
    prompt_ids: Ints | None = None  # the prompt, if the row has it apart from the completions
    may_be_cut: bool = False  # It is a rollout to learn from, and does not say why sampling ended.


Record = TextRecord | PromptRecord | ChatRecord | TokenRecord
