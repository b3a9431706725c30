"""Make one Part of several sequences: a packed row's documents, or a chat's replies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seqtool.data.chat import ChatTokens
from seqtool.data.chat.harmony import NO_CHANNEL
from seqtool.data.weights import weights_of
from seqtool.types import Bools, Example, Part, TokenizedSequence


def joined(pieces: list[Part], uncut: Sequence[TokenizedSequence]) -> Part:
    """Join parts into one. Their examples stay apart, so that none attends to another.

    `uncut` has the sequence that each piece came from.
    """
    if len(pieces) == 1:
        return pieces[0]
    examples: list[Example] = []
    for piece in pieces:
        examples += piece.examples
    with_targets = [example for example in examples if example.num_targets]
    part = Part(with_targets or examples[:1])
    if any(piece.kept is not None for piece in pieces):
        kept: list[Bools] = []
        for piece, whole in zip(pieces, uncut, strict=True):
            if piece.kept is None:  # It lost no target.
                kept.append(np.ones(np.count_nonzero(whole.targets), np.bool_))
            else:
                kept.append(piece.kept)
        part.kept = np.concatenate(kept)
    return part


def joined_replies(pieces: list[Part], uncut: Sequence[TokenizedSequence]) -> Part:
    """Do as `joined` does, and keep all that a chat's part says of its text and its targets."""
    part = joined(pieces, uncut)
    if len(pieces) == 1:
        return part
    part.num_bytes = 0
    part.num_words = 0
    spans = []
    for piece in pieces:
        part.num_bytes += piece.num_bytes or 0
        part.num_words += piece.num_words or 0
        if piece.spans is not None:
            spans.append(piece.spans)
    if spans:
        part.spans = np.concatenate(spans)
    if any(piece.channels is not None for piece in pieces):
        channels: list[str] = []
        for piece in pieces:
            channels += piece.channels or [NO_CHANNEL] * piece.num_targets
        part.channels = channels
    if any(piece.weights is not None for piece in pieces):
        part.weights = np.concatenate([weights_of(piece) for piece in pieces])
    if len(part.examples) > 1:
        part.by_reply = True
        part.replies = _reply_numbers(pieces, uncut)
    return part


def _reply_numbers(pieces: list[Part], uncut: Sequence[TokenizedSequence]) -> list[int]:
    """Return the number of the reply that each example with targets belongs to."""
    numbers = []
    for piece, whole in zip(pieces, uncut, strict=True):
        if not isinstance(whole, ChatTokens):
            continue
        for example in piece.examples:
            if example.num_targets:
                numbers.append(whole.reply)
    return numbers
