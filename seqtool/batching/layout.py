"""Lay sequences out in rows, for the engine's batches and every public collator: padded or packed.

A packed row stores each shared prefix once. Sequences in sorted order are the depth-first walk of
their prefix tree, so each one need only be compared with the one before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from seqtool.types import Ints

Side = Literal["left", "right"]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple


def pad_rows(rows: Sequence[Tensor], width: int, value: float, side: Side = "right") -> Tensor:
    """Stack rows of shape [n, ...] into a new [B, width, ...], filled out with `value`."""
    padded = rows[0].new_full((len(rows), width, *rows[0].shape[1:]), value)
    for index, row in enumerate(rows):
        start = width - len(row) if side == "left" else 0
        padded[index, start : start + len(row)] = row
    return padded


def real_positions(lengths: Sequence[int], width: int, side: Side = "right") -> Tensor:
    """Mark the real tokens in [B, width]. Lengths decide, since a real token may be the pad."""
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    if side == "left":
        return mask.flip(1)
    return mask


def position_ids(real: Tensor) -> Tensor:
    """Count positions [B, T] from each row's first real token. Padding gets 0."""
    return (real.cumsum(1) - 1).masked_fill(~real, 0)


# Sharing a lone BOS would save nothing, and cost a long document the mask-free attention kernel.
_SMALLEST_SHARE = 1 / 64


@dataclass(slots=True)
class PackedRow:
    """A packed row holds sequences end to end, in T positions."""

    tokens: Ints  # [T]
    positions: Ints  # [T]
    visible_until: Ints  # [T] position j is visible to i when j <= i < visible_until[j]
    paths: list[Ints]  # for each sequence, where its tokens lie in the row


def shared_length(before: Ints, sequence: Ints) -> int:
    """Count the leading tokens that `sequence` takes over from the sequence before it."""
    if not len(before) or not len(sequence) or before.item(0) != sequence.item(0):
        return 0
    length = min(len(before), len(sequence))
    differs = before[:length] != sequence[:length]
    # The first tokens are equal, so an argmax of 0 means that none differs.
    common = int(differs.argmax()) or length
    if common >= len(sequence) * _SMALLEST_SHARE:
        return common
    return 0


def pack(
    sequences: Sequence[Ints], share: bool = False, multiple: int = 1, pad_id: int = 0
) -> PackedRow:
    """Pack the sequences in order. Padding, up to a multiple of `multiple`, sees only itself."""
    shared_lengths = [0] * len(sequences)
    pieces = list(sequences)  # what each sequence adds to the row
    if share:
        for index in range(1, len(sequences)):
            shared = shared_length(sequences[index - 1], sequences[index])
            if shared:
                shared_lengths[index] = shared
                pieces[index] = sequences[index][shared:]
    sizes = np.array(list(map(len, pieces)), np.int64)
    ends = sizes.cumsum()
    real = int(sizes.sum())
    places = np.arange(round_up(real, multiple))
    tokens = np.concatenate([*pieces, np.full(len(places) - real, pad_id)], dtype=np.int64)

    # A piece's positions go on from the length of the prefix that it shares.
    origins = ends - sizes - np.array(shared_lengths, np.int64)
    positions = np.zeros(len(places), np.int64)
    positions[:real] = places[:real] - origins.repeat(sizes)

    visible_until = places + 1
    visible_until[:real] = ends.repeat(sizes)
    paths: list[Ints] = []
    for (start, end), shared in zip(pairwise([0, *ends.tolist()]), shared_lengths, strict=True):
        path = places[start:end]
        if shared:
            prefix = paths[-1][:shared]
            visible_until[prefix] = end
            path = np.concatenate([prefix, path])
        paths.append(path)
    return PackedRow(tokens, positions, visible_until, paths)
