"""Make one Part of several sequences: a packed row's documents, or a chat's replies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seqtool.data.chat import ChatTokens
from seqtool.data.chat.harmony import NO_CHANNEL
from seqtool.data.weights import weights_of
from seqtool.types import Part, TokenizedSequence


def joined(pieces: list[Part], uncut: Sequence[TokenizedSequence]) -> Part:
    """The examples stay apart, so none attends to another. `uncut` is what each piece came from."""
    if len(pieces) == 1:
        return pieces[0]
    examples = [example for piece in pieces for example in piece.examples]
    part = Part([example for example in examples if example.num_targets] or examples[:1])
    if any(piece.kept is not None for piece in pieces):
        kept = [
            whole.targets[whole.targets] if piece.kept is None else piece.kept
            for piece, whole in zip(pieces, uncut, strict=True)
        ]
        part.kept = np.concatenate(kept)
    return part


def joined_replies(pieces: list[Part], uncut: Sequence[TokenizedSequence]) -> Part:
    """As `joined`, with all that a chat's part says of its text and its targets."""
    part = joined(pieces, uncut)
    if len(pieces) == 1:
        return part
    part.num_bytes = sum(piece.num_bytes or 0 for piece in pieces)
    part.num_words = sum(piece.num_words or 0 for piece in pieces)
    if spans := [piece.spans for piece in pieces if piece.spans is not None]:
        part.spans = np.concatenate(spans)
    if any(piece.channels is not None for piece in pieces):
        part.channels = [c for p in pieces for c in p.channels or [NO_CHANNEL] * p.num_targets]
    if any(piece.weights is not None for piece in pieces):
        part.weights = np.concatenate([weights_of(piece) for piece in pieces])
    if len(part.examples) > 1:
        part.by_reply = True
        part.replies = [
            whole.reply
            for piece, whole in zip(pieces, uncut, strict=True)
            for example in piece.examples
            if example.num_targets and isinstance(whole, ChatTokens)
        ]
    return part
