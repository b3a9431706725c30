"""A row once its shape is known and its cells are checked."""

from __future__ import annotations

from dataclasses import dataclass, field

from seqtool.data.chat import Conversation
from seqtool.types import Shape, TokenizedSequence


@dataclass(slots=True, eq=False)
class _Record:
    shape: Shape
    label: int | None = field(default=None, kw_only=True)
    flags: dict[str, str] = field(default_factory=dict, kw_only=True)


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
    is_document: bool = False  # one run of ids, which `protocol.window` applies to


Record = TextRecord | PromptRecord | ChatRecord | TokenRecord
