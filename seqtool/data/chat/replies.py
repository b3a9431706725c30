"""When a chat is rendered reply by reply, and how its renders merge into the fewest sequences."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from seqtool.config import DataConfig
from seqtool.data.chat.fitting import add_flag
from seqtool.types import TokenizedSequence, TokenizerInfo

_REASONING = re.compile("think|thought|reasoning|analysis", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class ChatTokens(TokenizedSequence):
    """Chat tokens cover a whole chat. `text` is the render, and `stops` the end-of-turn tokens.

    Under `data.turns=each` it ends with the last scored reply. `earlier` then has the replies that
    need a sequence of their own, because the template renders them differently once another
    follows. `flags` are those of all the replies.
    """

    flags: dict[str, str] = field(default_factory=dict)
    reply: int = 0  # under `each`: the number, from 1, of the reply that it ends with
    earlier: tuple[ChatTokens, ...] = ()


def resolved_turns(data: DataConfig, vocabulary: TokenizerInfo, trains: bool) -> str:
    """Return `data.turns`, with `auto` as `all` wherever no chat can be rendered reply by reply.

    That is outside training, and under a template that never speaks of reasoning.
    """
    if data.turns != "auto":
        return data.turns
    for holder in (vocabulary.tokenizer, vocabulary.processor):
        if trains and _REASONING.search(str(getattr(holder, "chat_template", ""))):
            return "auto"
    return "all"


def sequences_of(side: TokenizedSequence) -> tuple[TokenizedSequence, ...]:
    """Return all the sequences that make up one part, in order."""
    if isinstance(side, ChatTokens):
        return (*side.earlier, side)
    return (side,)


def followed_by(chat: ChatTokens, later: ChatTokens) -> ChatTokens:
    """Add the next reply, which `later` has, to the replies of `chat`. Both are changed.

    They share one sequence if `later` starts with the tokens of `chat`, up to its last target.
    """
    for rule, detail in later.flags.items():
        if rule in ("dropped-content", "dropped-tools"):
            for note in detail.split("; "):
                add_flag(chat.flags, rule, note)
        else:
            chat.flags.setdefault(rule, detail)
    if not later.targets.any():  # for example, `data.channels` leaves all of it out
        return chat
    later.flags = chat.flags
    later.earlier = chat.earlier
    chat.earlier = ()
    scored = np.flatnonzero(chat.targets)
    if not len(scored):
        return later
    end = int(scored[-1]) + 1  # what follows the last target changes no score
    if later.targets[:end].any() or not np.array_equal(chat.tokens[:end], later.tokens[:end]):
        later.earlier += (chat,)
        return later

    later.targets[:end] = chat.targets[:end]
    later.stops = chat.stops + later.stops
    assert chat.size is not None and later.size is not None
    later.size = chat.size[0] + later.size[0], chat.size[1] + later.size[1]
    if chat.channels is not None and later.channels is not None:
        later.channels[:end] = chat.channels[:end]
    if chat.weights is not None:
        if later.weights is None:
            later.weights = np.ones(len(later.tokens), np.float32)
        later.weights[:end] = chat.weights[:end]
    return later
