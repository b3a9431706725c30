"""A row once its shape is known and its cells are checked, and a record's tokens before any cut."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from seqtool.types import Bools, Floats, Ints, Shape

if TYPE_CHECKING:
    from torch import Tensor

    from seqtool.data.chat import Conversation


@dataclass(slots=True, eq=False)
class TokenizedSequence:
    """All n tokens of one part, however many the model takes."""

    tokens: Ints  # [n]
    targets: Bools  # [n], False at 0
    text: str | None = None  # None for bare token ids
    size: tuple[int, int] | None = None  # bytes and words of the targets' text, if known yet
    added: int = 0  # how many tokens were put before those of `text`
    head: int = 0  # how many leading tokens (BOS) stay when the context after them is cut
    stops: tuple[int, ...] = ()  # positions of the scored tokens that end a reply or a document
    offsets: Ints | None = None  # [n, 2] into `text`
    channels: list[str] | None = None  # [n]
    sampler_logprobs: Floats | None = None  # [n]
    images: dict[str, Tensor] | None = None
    image_tokens: Bools | None = None  # [n]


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
