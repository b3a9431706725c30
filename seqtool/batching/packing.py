"""Lay sequences end to end in one row, storing each shared prefix once.

Sequences in sorted order are the depth-first walk of their prefix tree, so each one need only be
compared with the one before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seqtool.batching.padding import round_up
from seqtool.types import Ints

# Sharing a lone BOS would save nothing, and cost a long document the mask-free attention kernel.
_SMALLEST_SHARE = 1 / 64


@dataclass(slots=True)
class PackedRow:
    tokens: Ints  # [T]
    positions: Ints  # [T]
    visible_until: Ints  # [T] position j is visible to i when j <= i < visible_until[j]
    paths: list[Ints]  # for each sequence, where its tokens lie in the row


def shared_length(before: Ints, sequence: Ints) -> int:
    """How many leading tokens `sequence` takes over from the sequence before it."""
    length = min(len(before), len(sequence))
    differs = before[:length] != sequence[:length]
    common = int(differs.argmax()) if differs.any() else length
    return common if common >= len(sequence) * _SMALLEST_SHARE else 0


def pack(
    sequences: Sequence[Ints], share: bool = False, multiple: int = 1, pad_id: int = 0
) -> PackedRow:
    """Pack in the given order. Padding, up to a multiple of `multiple`, sees only itself."""
    capacity = round_up(sum(map(len, sequences)), multiple)
    tokens = np.full(capacity, pad_id, np.int64)
    positions = np.zeros(capacity, np.int64)
    visible_until = np.arange(1, capacity + 1)
    paths: list[Ints] = []
    end = 0
    for index, sequence in enumerate(sequences):
        shared = shared_length(sequences[index - 1], sequence) if share and index else 0
        start, end = end, end + len(sequence) - shared
        tokens[start:end] = sequence[shared:]
        positions[start:end] = np.arange(shared, len(sequence))
        path = np.arange(start, end)
        if shared:
            path = np.concatenate([paths[-1][:shared], path])
        visible_until[path] = end
        paths.append(path)
    width = round_up(end, multiple)
    return PackedRow(tokens[:width], positions[:width], visible_until[:width], paths)
